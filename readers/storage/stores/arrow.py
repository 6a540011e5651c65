"""The clients that use pyarrow's file systems: for HDFS, and for a file system that the user passes."""

import builtins
import ctypes
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from pyarrow import fs

from readers.storage.stores.client import Stamp
from seqcodecs import Error

_java_pid: int | None = None  # The process that started a Java VM for HDFS.


def prepare_java() -> None:
    """Call this before a process uses HDFS. It raises an error if that would hang."""
    global _java_pid
    if _java_pid not in (None, os.getpid()):
        raise Error(
            "HDFS needs a Java VM, which does not work in a forked process; start the workers with 'spawn', as in"
            " DataLoader(..., multiprocessing_context='spawn')"
        )
    _java_pid = os.getpid()


def keep_forever(value: object) -> None:
    """Keeps an object from being freed, even when Python ends, because its destructor would do harm."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@contextmanager
def _translate_denial() -> Iterator[None]:
    """Turns a refusal by Azure into a PermissionError. pyarrow gives no error number, so its message is matched."""
    try:
        yield
    except OSError as error:
        if match := re.search(r"Azure Error: \[\w*\] (40[13])", str(error)):
            advice = "check the SAS token, or the credentials in use"
            raise PermissionError(f"access was denied; {advice} ({match[1]})") from None
        raise


class FileSystemClient:
    """A client for a file system that has real folders, and can rename files."""

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self._filesystem = filesystem

    def info(self, path: str) -> fs.FileInfo:
        return self._filesystem.get_file_info(path)

    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        return self._filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))

    def first_files(self, path: str, count: int) -> builtins.list[str]:
        return sorted(info.base_name for info in self.list(path, recursive=False) if info.is_file)[:count]

    def read_all(self, path: str) -> tuple[bytes, Stamp]:
        with self._filesystem.open_input_file(path) as file:
            data = file.read()
        return data, Stamp(len(data))

    def read(self, path: str, start: int, length: int, expected: Stamp | None) -> tuple[bytes, Stamp]:
        with self._filesystem.open_input_file(path) as file:
            size = file.size()
            data = _read_range(file, start, length)
        if expected and expected.version is None:
            return data, Stamp(size)
        return data, Stamp(size, str(self.info(path).mtime_ns))

    def put(self, spool: str, path: str, scratch: str) -> None:
        temporary = f"{scratch}/{uuid.uuid4().hex}.tmp"
        self.make_folder(posixpath.dirname(path))
        _upload(self._filesystem, spool, temporary)
        self._filesystem.move(temporary, path)

    def put_if(self, spool: str, path: str, scratch: str, version: str | None) -> bool:
        self.put(spool, path, scratch)  # pyarrow cannot check a condition.
        return True

    def copy(self, source: str, target: str, size: int) -> bool:
        return False

    def move(self, source: str, target: str) -> bool:
        try:
            self._filesystem.move(source, target)
        except OSError:
            # An earlier attempt may have moved the file, and then lost the reply.
            if self._exists(source) or not self._exists(target):
                raise
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(path)

    def make_folder(self, path: str) -> None:
        self._filesystem.create_dir(path)

    def remove_if_empty(self, path: str) -> None:
        # `delete_dir` is pyarrow's only way to remove a folder or a marker, and it would remove files too.
        try:
            entries = self._filesystem.get_file_info(fs.FileSelector(path, recursive=True))
        except FileNotFoundError:
            return
        if not any(entry.is_file for entry in entries):
            with suppress(FileNotFoundError):
                self._filesystem.delete_dir(path)

    def _exists(self, path: str) -> bool:
        return self.info(path).type != fs.FileType.NotFound


class HdfsClient(FileSystemClient):
    """A client for HDFS. When the cluster is down, pyarrow says "not found", except from a strict listing."""

    def info(self, path: str) -> fs.FileInfo:
        info = super().info(path)
        if info.type == fs.FileType.NotFound:
            with suppress(FileNotFoundError):
                self._filesystem.get_file_info(fs.FileSelector(path))
                return fs.FileInfo(path, fs.FileType.Directory)
        return info

    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        try:
            return self._filesystem.get_file_info(fs.FileSelector(path, recursive=recursive))
        except OSError:
            if self.info(path).type == fs.FileType.Directory:
                raise
            return []

    def read_all(self, path: str) -> tuple[bytes, Stamp]:
        if not self._exists(path):  # Opening a missing file would print a Java stack trace.
            raise FileNotFoundError(path)
        return super().read_all(path)

    def delete(self, path: str) -> None:
        try:
            super().delete(path)
        except OSError:  # A missing file gives EIO.
            if self._exists(path):
                raise


class GivenAzureClient(FileSystemClient):
    """Reads from Azure with the user's own file system, if that `hides_settings`."""

    @_translate_denial()
    def info(self, path: str) -> fs.FileInfo:
        return super().info(path)

    @_translate_denial()
    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        return super().list(path, recursive)

    @_translate_denial()
    def read_all(self, path: str) -> tuple[bytes, Stamp]:
        return super().read_all(path)

    @_translate_denial()
    def read(self, path: str, start: int, length: int, expected: Stamp | None) -> tuple[bytes, Stamp]:
        file, stamp = self._open(path)
        data = _read_range(file, start, length)
        if expected and expected.version and length:  # pyarrow cannot ask for the bytes of one version only.
            _, stamp = self._open(path)
        return data, stamp

    def _open(self, path: str) -> tuple[pa.NativeFile, Stamp]:
        file = self._filesystem.open_input_file(path)
        return file, Stamp(file.size(), file.metadata().get("ETag", b"").decode())


def _read_range(file: pa.NativeFile, start: int, length: int) -> bytes:
    length = min(length, file.size() - start)
    return file.read_at(length, start) if length > 0 else b""


def _upload(filesystem: fs.FileSystem, spool: str, path: str) -> None:
    """Uploads a file. `pyarrow.fs.copy_files` would ignore a failure of `close`, which sends a small file."""
    with pa.memory_map(spool) as source:
        data = source.read_buffer()
        stream = filesystem.open_output_stream(path, compression=None)
        try:
            stream.write(data)
            stream.close()
        except BaseException:
            # pyarrow cannot abort an upload. Freeing the stream would close it, and publish what it has by then.
            keep_forever(stream)
            raise


def wrap(filesystem: fs.FileSystem) -> FileSystemClient:
    """Returns the client for one of pyarrow's file systems."""
    if filesystem.type_name == "abfs":
        return GivenAzureClient(filesystem)
    return HdfsClient(filesystem) if filesystem.type_name == "hdfs" else FileSystemClient(filesystem)


def settings_of(filesystem: fs.FileSystem) -> dict[str, Any]:
    """Returns the arguments with which pyarrow's client for an object store was made."""
    _, (settings,) = filesystem.__reduce__()
    return settings


def hides_settings(filesystem: fs.FileSystem) -> bool:
    """Returns whether `settings_of` lacks something. For Azure, that can be the credentials of a URL."""
    return not type(filesystem)(**settings_of(filesystem)).equals(filesystem)


def parse_url(url: str) -> tuple[fs.FileSystem, str]:
    """Returns pyarrow's file system for a URL, and the path that the URL names there."""
    if url.startswith(("hdfs:", "viewfs:")):
        prepare_java()
    if url.startswith("hdfs:///"):  # `from_uri` cannot use the cluster that Hadoop's configuration names.
        return fs.HadoopFileSystem("default"), "/"
    return fs.FileSystem.from_uri(url)


def connect_to_url(url: str) -> FileSystemClient:
    filesystem, _ = parse_url(url)
    return wrap(filesystem)
