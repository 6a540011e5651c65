"""Keeps bytes of a remote store in a local folder, which the processes of one machine share.

An entry is one file: its bytes, and then a checksum of its key and those bytes. Whatever goes wrong with the folder or
an entry, the bytes are fetched again.
"""

import errno
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isal import isal_zlib

from readers import threads

_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(entry|partial)")
_CHECKSUM_BYTES = 4
_DISK_BLOCK_BYTES = 4096
_USAGE_BYTES = 8
_MAX_WAIT_SECONDS = 30  # After this, a process stops waiting for another one, which may be suspended.
_LOCK_POLL_SECONDS = 0.005


@dataclass
class Cache:
    """A folder of entries that together take at most `max_bytes`.

    To make room, it removes the entries that were used longest ago, but none that was used since it was opened. So if
    a dataset is larger than the cache, the same part of it stays there for all epochs.
    """

    folder: Path
    max_bytes: int | None
    opened_ns: int = field(default_factory=time.time_ns)
    _evictable: list[Path] | None = None  # The entries that may be removed, the oldest last.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_evictable": None}

    def get(self, key: str, fetch: Callable[[], bytes], is_intact: Callable[[bytes], bool]) -> bytes | memoryview:
        """Returns the bytes of an entry. If there is none, calls `fetch`, and stores its result if that is intact."""
        name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        path = self.folder / f"seqrecords-{name[:2]}" / f"{name}.entry"
        if (cached := _read_entry(path)) is not None:
            return cached
        # The lock makes other processes wait for this fetch, instead of repeating it.
        partial_path = path.with_suffix(".partial")
        with _lock(partial_path) as descriptor:
            try:
                if (cached := _read_entry(path)) is not None:
                    return cached
                data = fetch()
                if descriptor is not None and is_intact(data):
                    with suppress(OSError):
                        self._store(data, descriptor, path)
                        descriptor = None
                return data
            finally:
                if descriptor is not None:
                    with suppress(OSError):
                        partial_path.unlink()

    def _store(self, data: bytes, descriptor: int, path: Path) -> None:
        """Writes the locked partial file, and renames it to `path`. Raises OSError if there is no room."""
        size = len(data) + _CHECKSUM_BYTES
        partial_path = path.with_suffix(".partial")
        with self._usage() as usage:
            with suppress(FileNotFoundError):
                path.unlink()
                self._evictable = None  # That entry was damaged. Only a new scan can tell how much room it had.
            growth = _disk_bytes(size) - _disk_bytes(os.fstat(descriptor).st_size)
            if not self._make_room(usage, growth):
                raise OSError("the cache is full")
            usage.add(growth)  # If this process is killed now, the usage is too high, but never too low.
            try:
                os.ftruncate(descriptor, size)
            except OSError:
                usage.add(-growth)
                raise
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(data)
                file.write(_checksum(path, data))
            os.replace(partial_path, path)
        except OSError:
            # Otherwise each failure on a full disk would use up some of `max_bytes`.
            with self._usage() as usage:
                reserved = _disk_bytes(os.fstat(descriptor).st_size)
                os.truncate(descriptor, 0)
                usage.add(-reserved)
            raise
        _mark_used(path)

    def _make_room(self, usage: "_Usage", needed: int) -> bool:
        if self.max_bytes is None:
            return True
        if needed > self.max_bytes:
            return False
        if usage.bytes + needed > self.max_bytes and self._evictable is None:
            self._scan(usage)
        while usage.bytes + needed > self.max_bytes and self._evictable:
            path = self._evictable.pop()
            with suppress(FileNotFoundError):
                status = path.stat()
                if status.st_mtime_ns < self.opened_ns:
                    path.unlink()
                    usage.bytes -= _disk_bytes(status.st_size)
        usage.save()
        return usage.bytes + needed <= self.max_bytes

    def trim(self) -> None:
        """Creates the folder, and removes entries if it holds more than `max_bytes`."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        with suppress(OSError), self._usage() as usage:
            self._make_room(usage, 0)

    def _scan(self, usage: "_Usage") -> None:
        """Corrects the usage, and finds the entries that may be removed."""
        found = []
        for path in self.folder.glob("seqrecords-??/*"):
            with suppress(FileNotFoundError):
                if _ENTRY_NAME.fullmatch(path.name):
                    found.append((path.stat(), path))
        usage.bytes = sum(_disk_bytes(status.st_size) for status, _ in found)
        found.sort(key=lambda pair: pair[0].st_mtime_ns, reverse=True)
        self._evictable = [path for _, path in found]

    @contextmanager
    def _usage(self) -> Iterator["_Usage"]:
        path = self.folder / "seqrecords-usage"
        with _lock(path) as descriptor:
            if descriptor is None:
                raise OSError(f"cannot lock {path}")
            stored = os.pread(descriptor, _USAGE_BYTES + _CHECKSUM_BYTES, 0)
            usage = _Usage(path, descriptor, int.from_bytes(stored[:_USAGE_BYTES], "little"))
            if stored[_USAGE_BYTES:] != _checksum(path, stored[:_USAGE_BYTES]):
                self._scan(usage)
            yield usage


@dataclass
class _Usage:
    """The locked file that says how many bytes the entries take."""

    path: Path
    descriptor: int
    bytes: int

    def add(self, growth: int) -> None:
        self.bytes += growth
        self.save()

    def save(self) -> None:
        data = max(self.bytes, 0).to_bytes(_USAGE_BYTES, "little")
        os.pwrite(self.descriptor, data + _checksum(self.path, data), 0)


def _disk_bytes(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


def _checksum(path: Path, data: bytes | memoryview) -> bytes:
    return isal_zlib.crc32(data, isal_zlib.crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES, "little")


def _read_entry(path: Path) -> memoryview | None:
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    data = stored[:-_CHECKSUM_BYTES]
    if stored[-_CHECKSUM_BYTES:] != _checksum(path, data):
        return None
    _mark_used(path)
    return data


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock may lag behind the one of `Cache.opened_ns`.
    with suppress(OSError):
        os.utime(path, ns=(now, now))


@contextmanager
def _lock(path: Path) -> Iterator[int | None]:
    """Creates and locks a file, and yields its descriptor, or None if that is not possible."""
    with ExitStack() as stack:
        locked = None
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            while locked is None and time.monotonic() < deadline:
                locked = _try_lock(path, stack)
                if locked is None:
                    threads.sleep(_LOCK_POLL_SECONDS)
        yield locked


def _try_lock(path: Path, stack: ExitStack) -> int | None:
    """Returns the descriptor of the locked file, which `stack` unlocks. Returns None if another thread has the lock."""
    with ExitStack() as attempt, suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        attempt.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # Closing is not enough if a forked child has a copy.
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # Otherwise the last owner renamed or removed it.
            stack.push(attempt.pop_all())
            return descriptor
    return None
