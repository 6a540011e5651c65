"""Stores a DataFrame once, as a dataset to train on, and removes it when nobody uses it any more."""

import atexit
import os
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from readers import Dataset, load
from readers.storage import layout
from readers.storage.delete import remove_if_empty
from readers.storage.locations import Location, PathLike, locate
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.errors import UsageError

from ..commit.cleanup import clean_up
from ..commit.contents import list_contents
from .dataframe import require_frame, write


@dataclass(eq=False)
class _Entry:
    df: Any
    key: tuple[Any, ...]
    place: Location
    url: str
    process: int = field(default_factory=os.getpid)  # A forked one must not remove what its parent uses.
    writing: threading.Lock = field(default_factory=threading.Lock)
    leases: dict[str, int] = field(default_factory=dict)  # One for each call of `cache`, with its open `with` blocks.


_lock = threading.Lock()
_entries: list[_Entry] = []


@dataclass(frozen=True, eq=False, repr=False)
class Cached(Dataset):
    """A Dataset that gives up its files at the end of a `with` block."""

    _lease: str = ""

    def __enter__(self) -> Self:
        with _lock:
            if (entry := _holder(self._lease)) is None:
                raise UsageError("this cache was given up when its `with` block ended; call cache again")
            entry.leases[self._lease] += 1
        return self

    def __exit__(self, *_: object) -> None:
        _release(self._lease)


def cache(df: Any, cache_dir: PathLike) -> Cached:
    """Writes the frame to a new folder under `cache_dir`, unless this session has stored the same plan there.

    The folder is removed when every call that returned it has left its `with` block, or else when Python exits.
    """
    require_frame(df)
    (root,) = locate([cache_dir])
    # Spark's comparison of plans overlooks the names of columns, and files that were written again.
    key = (root, df.schema, df.semanticHash(), _states(df.inputFiles()))
    lease = uuid.uuid4().hex
    with _lock:
        entry = next((entry for entry in _entries if _serves(entry, df, key)), None)
        if entry is None:
            name = f"seqrecords-cache-{lease}"
            _entries.append(entry := _Entry(df, key, root / name, _below(os.fspath(cache_dir), root, name)))
        entry.leases[lease] = 0
    try:
        with entry.writing:
            if not (entry.place / layout.SPEC).exists():
                write(df, entry.url, quiet=True)
        return Cached(load(entry.url)._chain, _lease=lease)
    except BaseException:
        with suppress(Error):
            _release(lease)
        raise


def _states(urls: list[str]) -> object:
    """Files that pyarrow cannot look at are taken to have changed."""
    try:
        found = parallel_map(Location.info, locate(sorted(urls)))
    except Error:
        return uuid.uuid4()
    return [(info.path, info.size, info.mtime_ns) for info in found]


def _below(given: str, root: Location, name: str) -> str:
    """A URL keeps its credentials and settings."""
    address, mark, settings = given.partition("?")
    return (root / name).path if root.is_local else f"{address.rstrip('/')}/{name}{mark}{settings}"


def _serves(entry: _Entry, df: Any, key: tuple[Any, ...]) -> bool:
    return entry.df.sparkSession is df.sparkSession and entry.key == key and df.sameSemantics(entry.df)


def _holder(lease: str) -> _Entry | None:
    return next((entry for entry in _entries if lease in entry.leases), None)


def _release(lease: str) -> None:
    with _lock:
        if (entry := _holder(lease)) is None:
            return
        entry.leases[lease] -= 1
        if entry.leases[lease] <= 0:
            del entry.leases[lease]
        if entry.leases:
            return
        _entries.remove(entry)
    _remove(entry)


def _remove(entry: _Entry) -> None:
    """Only our own files, should someone have put others there."""
    if entry.process == os.getpid():
        clean_up(entry.place, list_contents(entry.place), {}, entry.place / layout.WORK)
        remove_if_empty(entry.place)


@atexit.register
def _remove_all() -> None:
    """No later session could find them."""
    while _entries:
        entry = _entries.pop()
        if entry.process == os.getpid():
            with suppress(Error):
                _remove(entry)
