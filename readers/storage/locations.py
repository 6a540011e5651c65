"""Defines `Location`, a path on a store. Its methods send requests, and raise errors that name it."""

import builtins
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import fs

from readers.storage.stores import local, retry
from readers.storage.stores.client import MAX_REQUESTS, Client, Stamp
from readers.storage.stores.store import Store
from readers.storage.stores.urls import Resolver, join
from readers.threads import IO_THREADS, parallel_map
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.errors import TransientError, UsageError

T = TypeVar("T")

PathLike = str | os.PathLike[str]

_SLOW_BYTES_PER_SECOND = 500_000  # A large read is not stalled before it has had time at this speed.


class MissingFileError(TransientError):
    """The store said that a file does not exist."""


@contextmanager
def suppress_damage() -> Iterator[None]:
    """Suppresses the error for a file that is missing or damaged, but not that for a failure of its store."""
    try:
        yield
    except Error as error:
        if isinstance(error, TransientError) and not isinstance(error, MissingFileError):
            raise


@dataclass(frozen=True, slots=True, eq=False)
class Location:
    store: Store
    path: str
    display_path: str  # The path as the user wrote it, without secrets. Messages show this one.

    def __str__(self) -> str:
        return self.display_path

    def __hash__(self) -> int:
        return hash(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and (self.path, self.store.address) == (other.path, other.store.address)

    def __truediv__(self, name: str) -> "Location":
        if not name:
            return self
        return Location(self.store, join(self.path, name), join(self.display_path, name))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        path = self.path.rpartition("/")[0]
        if not path and self.path.startswith("/"):
            path = "/"
        display_parent, _, display_name = self.display_path.rpartition("/")
        if display_parent and display_name == self.name:
            return Location(self.store, path, display_parent)
        return Location(self.store, path, path)

    @property
    def is_local(self) -> bool:
        return self.store.kind == "local"

    @property
    def is_bucket(self) -> bool:
        """A bucket has no parent folder. A name beside it would be another bucket, which may be someone else's."""
        return self.store.is_object_store and "/" not in self.path

    @property
    def max_requests(self) -> int:
        """How many small requests to this store are worth sending at the same time."""
        return IO_THREADS if self.is_local else MAX_REQUESTS

    @property
    def threads_for_reads(self) -> int:
        """Works like `max_requests` for quick reads. On a local disk, threads would cost more than they save."""
        return 1 if self.is_local else MAX_REQUESTS

    def run_together(self, *functions: Callable[[], Any]) -> Sequence[Any]:
        """Returns the results of functions that use this store. For a remote store, they run at the same time."""
        return parallel_map(lambda function: function(), functions, self.threads_for_reads)

    def relative_to(self, folder: "Location") -> str | None:
        """Returns the path relative to `folder`, or None if this location is not inside `folder`."""
        prefix = join(folder.path, "")
        inside = self.path.startswith(prefix) and self.store.kind == folder.store.kind
        return self.path[len(prefix) :] if inside else None

    def resolved(self) -> "Location":
        """Returns this location with symbolic links resolved."""
        return replace(self, path=os.path.realpath(self.path)) if self.is_local else self

    def with_brief_retries(self) -> "Location":
        return replace(self, store=self.store.with_brief_retries())

    def info(self) -> fs.FileInfo:
        return self.request(lambda client: client.info(self.path), stall_seconds=retry.STALL_SECONDS)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def list(self, *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        """Returns the entries of this folder by relative path, in sorted order."""
        prefix_length = len(join(self.path, ""))

        def list_by_path(client: Client) -> dict[str, fs.FileInfo]:
            return {info.path[prefix_length:]: info for info in client.list(self.path, recursive)}

        try:
            return dict(sorted(self.request(list_by_path).items()))
        except MissingFileError:
            return {}

    def first_files(self, count: int) -> builtins.list[str]:
        """Returns the names of the first `count` files directly in this folder, in the order of the store."""
        try:
            return self.request(lambda client: client.first_files(self.path, count), stall_seconds=retry.STALL_SECONDS)
        except MissingFileError:
            return []

    def read(self) -> bytes | None:
        """Returns the contents of a small file, or None if it does not exist."""
        found = self.read_versioned()
        return found[0] if found else None

    def read_versioned(self) -> tuple[bytes, str | None] | None:
        """Works like `read`, and also returns the version of those bytes, if the store can check one in a put."""
        try:
            data, stamp = self.request(lambda client: client.read_all(self.path), stall_seconds=retry.STALL_SECONDS)
        except MissingFileError:
            return None
        return data, stamp.version

    def read_range(self, start: int, length: int, expected: Stamp | None = None) -> tuple[bytes, Stamp]:
        """Returns up to `length` bytes from `start`, and the file's stamp. See `check_unchanged` for `expected`."""
        stall_seconds = retry.STALL_SECONDS + length / _SLOW_BYTES_PER_SECOND
        data, stamp = self.request(
            lambda client: client.read(self.path, start, length, expected), "read", stall_seconds
        )
        self.check_unchanged(expected, stamp)
        return data, stamp

    def read_into(self, memory: Array, start: int, expected: Stamp) -> tuple[int, Stamp]:
        """Works like `read_range`, but puts the bytes into `memory`, and returns their number."""
        if not self.is_local:
            data, stamp = self.read_range(start, len(memory), expected)
            memory[: len(data)] = np.frombuffer(data, np.uint8)
            return len(data), stamp
        return self.read_local_ranges(memory, [start], [len(memory)], expected)

    def read_local_ranges(
        self, memory: Array, starts: builtins.list[int], sizes: builtins.list[int], expected: Stamp
    ) -> tuple[int, Stamp]:
        """Works like `read_into` for several ranges of a local file, which fill `memory` one after the other."""
        with self.translate_errors():
            count, stamp = local.read_ranges(self.path, memory.data, starts, sizes)
        self.check_unchanged(expected, stamp)
        return count, stamp

    def stamp(self) -> Stamp:
        _, stamp = self.read_range(0, 0)
        return stamp

    def check_unchanged(self, expected: Stamp | None, now: Stamp) -> None:
        """Raises an error if `expected` has a version, and the file is no longer that one."""
        if expected and expected.version is not None and not expected.matches(now):
            raise self.changed_error()

    def changed_error(self) -> Error:
        return Error(f"{self} has changed since it was opened")

    def request(self, call: Callable[[Client], T], action: str = "read", stall_seconds: float | None = None) -> T:
        """Returns `call(client)`. If that fails for good, raises an error that says "cannot `action` this"."""
        try:
            with self.translate_errors(action):
                return self.store.request(call, f"cannot {action} {self}", stall_seconds)
        except UnicodeError as error:
            name = getattr(error, "object", self.path)
            raise Error(f"the path {name!a} is not UTF-8, which pyarrow needs; rename it") from None
        except pa.ArrowInvalid as error:
            raise Error(f"{self} is not a valid path: {error}") from None

    @contextmanager
    def translate_errors(self, action: str = "read") -> Iterator[None]:
        """Turns a failure of the file system into an error that names this location."""
        try:
            yield
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            error_type = MissingFileError if is_missing else TransientError
            raise error_type(f"cannot {action} {self}: {self.store.explain(error)}") from None


def parse_retry_seconds(value: Any) -> float:
    """Returns a number of seconds, given as a number or as text. Raises ValueError for anything else."""
    seconds = math.nan
    with suppress(ValueError, TypeError):
        seconds = float(value)
    if isinstance(value, bool) or not seconds >= 0:
        raise ValueError(f"it is a number of seconds, at least 0, not {value!r}")
    return seconds


def locate(
    paths: Sequence[PathLike], filesystem: Any = None, retry_seconds: float = retry.DEFAULT_SECONDS
) -> list[Location]:
    """Returns a location for each path or URL. URLs of the same store share one client."""
    resolver = Resolver(filesystem, retry_seconds)
    if wrong_types := [type(path).__name__ for path in paths if not isinstance(path, str | os.PathLike)]:
        raise UsageError(f"a path or URL is needed, not {wrong_types[0]}")
    return [Location(*resolver.resolve(os.fspath(path))) for path in paths]
