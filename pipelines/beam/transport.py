"""Sends jobs, tasks and rows to Beam's workers."""

import pickle
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, TypeVar

import apache_beam as beam
from apache_beam.internal.cloudpickle import cloudpickle

from seqcodecs import Error

from ..remote.package import module_names

T = TypeVar("T")

_unpacking = threading.Lock()
_folders: dict[frozenset[tuple[str, bytes]], Any] = {}  # They last until Python exits.


@dataclass(frozen=True)
class Payload(Generic[T]):
    """A value that is unpickled only once the modules that it names can be imported."""

    pickled: bytes
    sources: Mapping[str, bytes]
    version: str

    def __class_getitem__(cls, _: Any) -> type:
        """Beam checks annotations against values, which do not know their parameter."""
        return cls

    @classmethod
    def of(cls, value: T, sources: Mapping[str, bytes]) -> "Payload[T]":
        try:
            return cls(cloudpickle.dumps(value), sources, metadata.version("seqrecords"))
        except (pickle.PicklingError, TypeError) as error:
            raise Error(f"the transform cannot be sent to the workers: {error}; define it in a module") from None

    def open(self) -> T:
        if (installed := metadata.version("seqrecords")) != self.version:
            raise Error(f"the job is for seqrecords {self.version}, and the workers have {installed}; install it there")
        _unpack(self.sources)
        try:
            return pickle.loads(self.pickled)
        except ImportError as error:
            raise Error(f"the workers cannot import the transform: {error}; add it to --requirements_file") from None


def _unpack(sources: Mapping[str, bytes]) -> None:
    lacking = any(name not in sys.modules for name in module_names(sources))
    with _unpacking:
        if not lacking or (key := frozenset(sources.items())) in _folders:
            return
        folder = _folders[key] = tempfile.TemporaryDirectory(prefix="seqrecords-")
        for name, text in sources.items():
            path = Path(folder.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)
        sys.path.insert(0, folder.name)


class Distribute(beam.PTransform):
    """Gives each piece as its pickle. Create would deal them by chance, and takes more steps."""

    def __init__(self, pieces: Iterable[object]) -> None:
        super().__init__()
        self._pickles = list(map(pickle.dumps, pieces))

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        numbered = begin | beam.Impulse() | beam.FlatMap(_numbered, self._pickles)
        return numbered | beam.GroupByKey() | beam.FlatMap(_values)


def _numbered(_: bytes, pickles: list[bytes]) -> Iterable[tuple[int, bytes]]:
    return enumerate(pickles)


def _values(group: tuple[int, Iterable[bytes]]) -> Iterable[bytes]:
    return group[1]
