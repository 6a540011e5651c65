"""The client for local disks, and for anything that is mounted like one."""

import errno
import os
import shutil
import socket
import uuid
from collections.abc import Iterable
from contextlib import suppress

from pyarrow import fs

from readers.storage.stores.client import Stamp
from seqcodecs.wire.records import read_file_ranges

_HOST = socket.gethostname()
_SYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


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


def sync(paths: Iterable[str]) -> None:
    """Waits until the files or folders are on the disk, where the file system can promise that."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _SYNC_UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def _replace(source: str, target: str) -> None:
    if os.path.exists(target):  # Otherwise a power cut could leave neither the old content nor the new.
        sync([source])
    os.replace(source, target)


class LocalClient:
    _filesystem = fs.LocalFileSystem()

    def info(self, path: str) -> fs.FileInfo:
        return self._filesystem.get_file_info(path)

    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        return self._filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))

    def read_all(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def read(self, path: str, start: int, length: int, expected: Stamp | None) -> tuple[bytes, Stamp]:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(length), stamp_of(os.fstat(file.fileno()))

    def put(self, spool: str, path: str, scratch: str) -> None:
        self.make_folder(os.path.dirname(path))
        if os.path.dirname(spool) != scratch:
            spool = shutil.copyfile(spool, f"{scratch}/{uuid.uuid4().hex}.tmp")
        try:
            _replace(spool, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # The folder is a link to another disk. Readers skip a hidden name.
            temporary = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.{uuid.uuid4().hex}.tmp")
            try:
                _replace(shutil.copyfile(spool, temporary), path)
            finally:
                self.delete(temporary)

    def copy(self, source: str, target: str, size: int) -> bool:
        self.make_folder(os.path.dirname(target))
        self.delete(target)
        try:
            os.link(os.path.realpath(source), target)
        except OSError:  # Some file systems have no hard links.
            sync([shutil.copyfile(source, target)])
        sync([os.path.dirname(target)])
        return True

    def move(self, source: str, target: str) -> bool:
        os.replace(source, target)
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def make_folder(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def remove_if_empty(self, path: str) -> None:
        if os.path.islink(path):
            return
        for folder, _, _ in os.walk(path, topdown=False):
            try:
                os.rmdir(folder)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                    raise
