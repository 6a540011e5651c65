"""Caches a DataFrame as a dataset for training, and removes the dataset when it is no longer used."""

import atexit
import os
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from readers import Dataset, load
from readers.storage import layout
from readers.storage.locations import Location, PathLike, locate
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqrecords.commit.cleanup import remove_dataset
from seqrecords.spark.dataframe import check_dataframe, write


@dataclass(eq=False)
class _Entry:
    """A cached DataFrame, and the folder that stores it."""

    df: Any
    key: tuple[Any, ...]
    folder: Location
    url: str
    pid: int = field(default_factory=os.getpid)  # A forked process must not remove the files of its parent.
    write_lock: threading.Lock = field(default_factory=threading.Lock)
    # Each call of `cache` has a lease. This maps the lease's id to its number of open `with` blocks.
    leases: dict[str, int] = field(default_factory=dict)


_lock = threading.Lock()
_entries: list[_Entry] = []


@dataclass(frozen=True, eq=False, repr=False)
class Cached(Dataset):
    """A Dataset that releases its cached files at the end of a `with` block."""

    _lease: str = ""

    def __enter__(self) -> Self:
        with _lock:
            entry = _find_entry(self._lease)
            if entry is None:
                raise UsageError("this cache was given up when its `with` block ended; call cache again")
            entry.leases[self._lease] += 1
        return self

    def __exit__(self, *_: object) -> None:
        _release(self._lease)


def cache(df: Any, cache_dir: PathLike) -> Cached:
    """Returns the DataFrame as a Dataset that is stored in a folder under `cache_dir`.

    If this session has already cached the same query plan there, that folder is reused. The folder is removed when
    the `with` blocks of all calls that returned it have ended, or otherwise when Python exits.
    """
    check_dataframe(df)
    (root,) = locate([cache_dir])
    # Spark's comparison of plans ignores column names, and does not detect that an input file was rewritten.
    key = (root, df.schema, df.semanticHash(), _file_versions(df.inputFiles()))
    lease = uuid.uuid4().hex
    with _lock:
        similar = (entry for entry in _entries if entry.df.sparkSession is df.sparkSession and entry.key == key)
        entry = next((entry for entry in similar if df.sameSemantics(entry.df)), None)
        if entry is None:
            name = f"seqrecords-cache-{lease}"
            entry = _Entry(df, key, folder=root / name, url=_subfolder_url(os.fspath(cache_dir), root, name))
            _entries.append(entry)
        entry.leases[lease] = 0
    try:
        with entry.write_lock:
            if not (entry.folder / layout.SPEC).exists():
                write(df, entry.url, quiet=True)
        return Cached(load(entry.url)._chain, _lease=lease)
    except BaseException:
        with suppress(Error):
            _release(lease)
        raise


def _file_versions(urls: list[str]) -> object:
    """Returns a value that changes when a file changes. Files that pyarrow cannot access always count as changed."""
    try:
        files = locate(sorted(urls), retry_seconds=0)
        return list(zip(files, parallel_map(Location.stamp, files), strict=True))
    except Error:
        return uuid.uuid4()


def _subfolder_url(cache_dir: str, root: Location, name: str) -> str:
    """Returns the path or URL of `root / name`. A URL keeps the credentials and settings of `cache_dir`."""
    if root.is_local:
        return (root / name).path
    address, separator, query = cache_dir.partition("?")
    return f"{address.rstrip('/')}/{name}{separator}{query}"


def _find_entry(lease: str) -> _Entry | None:
    return next((entry for entry in _entries if lease in entry.leases), None)


def _release(lease: str) -> None:
    with _lock:
        entry = _find_entry(lease)
        if entry is None:
            return
        entry.leases[lease] -= 1
        if entry.leases[lease] <= 0:
            del entry.leases[lease]
        if entry.leases:
            return
        _entries.remove(entry)
    _remove(entry)


def _remove(entry: _Entry) -> None:
    """Removes the files that seqrecords wrote, and then the folder, unless it contains other files."""
    if entry.pid == os.getpid():
        remove_dataset(entry.folder)


@atexit.register
def _remove_all() -> None:
    """Removes all remaining caches, because a later session could not find them."""
    while _entries:
        with suppress(Error):
            _remove(_entries.pop())
