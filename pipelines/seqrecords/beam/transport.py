"""Sends jobs, tasks and the code of a transform to Beam's workers."""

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
from seqrecords.remote.package import module_names

T = TypeVar("T")

_install_lock = threading.Lock()
# These references keep the temporary folders until Python exits.
_source_folders: dict[frozenset[tuple[str, bytes]], Any] = {}


@dataclass(frozen=True)
class Payload(Generic[T]):
    """A pickled value with the source files of the user's modules, which `open` makes importable first."""

    pickled: bytes
    sources: Mapping[str, bytes]
    version: str

    def __class_getitem__(cls, _: Any) -> type:
        """Drops the type parameter. Beam checks values against annotations, and a value has no type parameter."""
        return cls

    @classmethod
    def of(cls, value: T, sources: Mapping[str, bytes]) -> "Payload[T]":
        try:
            return cls(cloudpickle.dumps(value), sources, metadata.version("seqrecords"))
        except (pickle.PicklingError, TypeError) as error:
            raise Error(f"the transform cannot be sent to the workers: {error}; define it in a module") from None

    def open(self) -> T:
        installed = metadata.version("seqrecords")
        if installed != self.version:
            raise Error(f"the job is for seqrecords {self.version}, and the workers have {installed}; install it there")
        _install_sources(self.sources)
        try:
            return pickle.loads(self.pickled)
        except ImportError as error:
            raise Error(f"the workers cannot import the transform: {error}; add it to --requirements_file") from None


def _install_sources(sources: Mapping[str, bytes]) -> None:
    """Writes the source files to a folder on `sys.path`, unless all their modules are already imported."""
    any_missing = any(name not in sys.modules for name in module_names(sources))
    with _install_lock:
        if not any_missing:
            return
        key = frozenset(sources.items())
        if key in _source_folders:
            return
        folder = _source_folders[key] = tempfile.TemporaryDirectory(prefix="seqrecords-")
        for name, text in sources.items():
            path = Path(folder.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)
        sys.path.insert(0, folder.name)


class Distribute(beam.PTransform):
    """Distributes items to the workers, as pickles. `beam.Create` would assign them randomly, and has more steps."""

    def __init__(self, items: Iterable[object]) -> None:
        super().__init__()
        self._pickles = list(map(pickle.dumps, items))

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        numbered = begin | beam.Impulse() | beam.FlatMap(_number_items, self._pickles)
        return numbered | beam.GroupByKey() | beam.FlatMap(_drop_key)


def _number_items(_: bytes, pickles: list[bytes]) -> Iterable[tuple[int, bytes]]:
    return enumerate(pickles)


def _drop_key(group: tuple[int, Iterable[bytes]]) -> Iterable[bytes]:
    _, pickles = group
    return pickles
