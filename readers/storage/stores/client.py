"""Defines the operations that seqrecords needs from a store, in the terms of an object store."""

import builtins
import logging  # noqa: F401 (see `_setup_lock`)
import os
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from pyarrow import fs

from seqcodecs import libraries

MAX_REQUESTS = 64
"""How many requests a reader sends to a remote store at the same time."""

# A child would wait forever for a module that another thread of its parent was importing, so a fork takes this lock.
# It does so before it takes that of `logging`, which an import may need, because `logging` was registered earlier.
_setup_lock = threading.RLock()
os.register_at_fork(before=_setup_lock.acquire, after_in_parent=_setup_lock.release, after_in_child=_setup_lock.release)


def delaying_forks() -> AbstractContextManager[bool]:
    """Keeps other threads from forking during a short block that takes global locks. It must send no request."""
    return _setup_lock


@contextmanager
def importing(names: Collection[str]) -> Iterator[None]:
    """Checks the libraries of a remote store, for a block that imports them. They are too slow to import always."""
    with delaying_forks():
        libraries.check_libraries(names)
        yield


class BadRequestError(OSError):
    """The store said that a request is not valid, so sending it again cannot help."""


class Stamp(NamedTuple):
    """Identifies the content that a file had at one moment."""

    size: int
    # Changes whenever the file is written. It is None for a shard, whose name already identifies its content.
    version: str | None = None
    host: str = ""  # The machine that saw a local file. Another machine may have its own copy under the same path.

    def matches(self, now: "Stamp") -> bool:
        """Returns whether the file is unchanged, as far as the stamps can show."""
        comparable = self.version is not None and self.host == now.host
        return self.size == now.size and (not comparable or self.version == now.version)


class Client(Protocol):
    """One process's connection to a store. A method makes one attempt, and raises OSError if that fails.

    FileNotFoundError means that the store itself said "not found". PermissionError means that it refused access.
    """

    def info(self, path: str) -> fs.FileInfo: ...

    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        """Returns the files and folders below `path`, including folders without a marker. A missing folder is empty."""

    def first_files(self, path: str, count: int) -> builtins.list[str]:
        """Returns the names of the first `count` files directly in a folder, in the order of the store's listings."""

    def read_all(self, path: str) -> tuple[bytes, Stamp]:
        """Returns a whole file, and the stamp of those bytes. It has no version if `put_if` could not check one."""

    def read(self, path: str, start: int, length: int, expected: Stamp | None) -> tuple[bytes, Stamp]:
        """Returns up to `length` bytes, and the stamp of the file. Only if that matches `expected` are they its bytes.

        With a `length` of 0, it only gets the stamp.
        """

    def put(self, spool: str, path: str, scratch: str) -> None:
        """Stores a local file under `path`, and returns when the store has confirmed it.

        `scratch` is a folder in which a file system can keep the file until it is complete.
        """

    def put_if(self, spool: str, path: str, scratch: str, version: str | None) -> bool:
        """Works like `put` for a small file, if `path` still has `version`. With None, `path` must not exist.

        Returns whether it stored the file. A store that cannot check the condition stores it anyway. If a reply is
        lost, the next attempt finds the file that this one stored, and returns False.
        """

    def copy(self, source: str, target: str, size: int) -> bool:
        """Copies a shard inside the store. Returns False if the store cannot do that without sending the bytes.

        The target appears whole, and an existing one is never missing meanwhile.
        """

    def move(self, source: str, target: str) -> bool:
        """Renames a file or folder. Returns False if the store cannot rename."""

    def delete(self, path: str) -> None:
        """Deletes a file, if it exists."""

    def make_folder(self, path: str) -> None:
        """Creates a folder and its parents, if the store has real folders."""

    def remove_if_empty(self, path: str) -> None:
        """Removes a folder or its marker, unless there is a file below it."""
