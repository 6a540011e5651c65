"""Sends jobs, tasks and the code of a transform to Beam's workers."""

import pickle
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

import apache_beam as beam
from apache_beam.internal.cloudpickle import cloudpickle

from seqcodecs import Error
from seqrecords.remote.package import installed_version, lasting_folder, module_names

T = TypeVar("T")

_install_lock = threading.Lock()


@dataclass(frozen=True)
class Payload(Generic[T]):
    """A pickled value with the source files of the user's modules, which it makes importable before it unpickles."""

    pickled: bytes
    sources: Mapping[str, bytes]
    version: str

    def __class_getitem__(cls, _: Any) -> type:
        """Drops the type parameter. Beam checks values against annotations, and a value has no type parameter."""
        return cls

    @classmethod
    def of(cls, value: T, sources: Mapping[str, bytes]) -> "Payload[T]":
        try:
            return cls(cloudpickle.dumps(value), sources, installed_version())
        except (pickle.PicklingError, TypeError) as error:
            raise Error(f"the transform cannot be sent to the workers: {error}; define it in a module") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out `value`, which only cloudpickle can pickle."""
        return Payload, (self.pickled, self.sources, self.version)

    @cached_property
    def value(self) -> T:
        if (installed := installed_version()) != self.version:
            raise Error(f"the job is for seqrecords {self.version}, and the workers have {installed}; install it there")
        if any(name not in sys.modules for name in module_names(self.sources)):
            with _install_lock:
                _install_sources(frozenset(self.sources.items()))
        try:
            return pickle.loads(self.pickled)
        except ImportError as error:
            raise Error(f"the workers cannot import the transform: {error}; add it to --requirements_file") from None


@cache
def _install_sources(sources: frozenset[tuple[str, bytes]]) -> None:
    """Writes the source files to a new folder on `sys.path`."""
    folder = lasting_folder()
    for name, text in sources:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)
    sys.path.insert(0, str(folder))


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
