"""The client for local disks, and for anything that is mounted like one."""

import builtins
import errno
import heapq
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from pyarrow import fs

from readers.storage.stores.client import Stamp
from seqcodecs.wire.records import read_file_ranges

T = TypeVar("T")

_HOST = socket.gethostname()
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_FOLDER_ATTEMPTS = 100


def stamp_of(status: os.stat_result) -> Stamp:
    # A program can set a file's modification time back, but not its change time.
    return Stamp(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}", _HOST)


def read_ranges(path: str, memory: memoryview, starts: list[int], sizes: list[int]) -> tuple[int, Stamp]:
    """Reads the ranges into `memory`. Returns how many bytes the file had for them, and its stamp afterwards."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return read_file_ranges(descriptor, memory, starts, sizes), stamp_of(os.fstat(descriptor))
    finally:
        os.close(descriptor)


def sync(path: str) -> None:
    """Waits until a file or folder is on the disk, where the file system can promise that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _replace(source: str, target: str) -> bool:
    if os.path.exists(target):  # Otherwise a power cut could leave neither the old content nor the new.
        sync(source)
    os.replace(source, target)
    return True


def _replace_version(source: str, target: str, version: str) -> bool:
    """Replaces a file if it has `version`. Another process can still replace it between the check and the rename."""
    with suppress(OSError):  # The file system's clock may be so coarse that both files would have the same version.
        os.utime(source, ns=(time.time_ns(),) * 2)
    sync(source)
    try:
        if stamp_of(os.stat(target)).version != version:
            return False
    except FileNotFoundError:
        return False
    os.replace(source, target)
    return True


def _create(source: str, target: str) -> bool:
    """Creates a file unless it exists. A file system without hard links cannot do that in one step, and replaces it."""
    try:
        return _link(source, target) or _replace(source, target)
    except FileExistsError:
        # Linux reports an existing target before it asks whether the file system has links at all.
        with _temporary_beside(source) as probe:
            has_links = _link(source, probe)
        return False if has_links else _replace(source, target)


def _link(source: str, target: str) -> bool:
    """Makes a hard link. Returns False if the file system has none."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM):
            raise
        return False
    return True


@contextmanager
def _temporary_beside(path: str) -> Iterator[str]:
    """Yields a free path in the same folder, and deletes that file afterwards. Readers skip its hidden name."""
    temporary = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def in_folder(folder: str, action: Callable[[], T]) -> T:
    """Creates a folder and calls `action`. Starts again if another process removes the folder while it is empty."""
    for _ in range(_FOLDER_ATTEMPTS - 1):
        # `makedirs` raises FileExistsError if it finds a folder that is gone when it looks again.
        with suppress(FileNotFoundError, FileExistsError):
            os.makedirs(folder, exist_ok=True)
            return action()
    os.makedirs(folder, exist_ok=True)
    return action()


def _publish(spool: str, path: str, scratch: str, place: Callable[[str, str], bool]) -> bool:
    """Returns `place(source, path)`, where `source` is the spool, or a copy of it on the disk of `path`."""

    def place_here(source: str) -> bool:
        try:
            return place(source, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        with _temporary_beside(path) as temporary:  # The folder is a link to another disk.
            return place(shutil.copyfile(source, temporary), path)

    if os.path.dirname(spool) == scratch:
        return in_folder(os.path.dirname(path), partial(place_here, spool))
    with _temporary_beside(f"{scratch}/spool") as copy:
        shutil.copyfile(spool, copy)
        return in_folder(os.path.dirname(path), partial(place_here, copy))


def _copy(source: str, target: str, size: int) -> None:
    with suppress(OSError):  # The target may exist or be on another disk, and some file systems have no hard links.
        os.link(os.path.realpath(source), target)
        return
    with suppress(FileNotFoundError):
        if os.path.getsize(target) == size:  # Another process has copied the shard, and may have deleted the source.
            return
    with _temporary_beside(target) as temporary:
        sync(shutil.copyfile(source, temporary))
        os.replace(temporary, target)


class LocalClient:
    _filesystem = fs.LocalFileSystem()

    def info(self, path: str) -> fs.FileInfo:
        return self._filesystem.get_file_info(path)

    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        return self._filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))

    def first_files(self, path: str, count: int) -> builtins.list[str]:
        with os.scandir(path) as entries:
            return heapq.nsmallest(count, (entry.name for entry in entries if entry.is_file()))

    def read_all(self, path: str) -> tuple[bytes, Stamp]:
        with open(path, "rb") as file:
            stamp = stamp_of(os.fstat(file.fileno()))  # Taken first, so that it is never newer than the bytes.
            return file.read(), stamp

    def read(self, path: str, start: int, length: int, expected: Stamp | None) -> tuple[bytes, Stamp]:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(length), stamp_of(os.fstat(file.fileno()))

    def put(self, spool: str, path: str, scratch: str) -> None:
        _publish(spool, path, scratch, _replace)

    def put_if(self, spool: str, path: str, scratch: str, version: str | None) -> bool:
        if version is None:
            return _publish(spool, path, scratch, _create)
        return os.path.exists(path) and _publish(spool, path, scratch, partial(_replace_version, version=version))

    def copy(self, source: str, target: str, size: int) -> bool:
        in_folder(os.path.dirname(target), partial(_copy, source, target, size))
        sync(os.path.dirname(target))
        return True

    def move(self, source: str, target: str) -> bool:
        os.replace(source, target)
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def make_folder(self, path: str) -> None:
        in_folder(path, lambda: None)

    def remove_if_empty(self, path: str) -> None:
        if os.path.islink(path):
            return
        for folder, _, _ in os.walk(path, topdown=False):
            try:
                os.rmdir(folder)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                    raise
