"""The parts that the HTTP clients for S3, GCS and Azure share."""

import base64
import builtins
import hashlib
import mmap
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import pyarrow as pa
import urllib3
from pyarrow import fs

from readers.storage.stores.client import MAX_REQUESTS, BadRequestError, Stamp

if TYPE_CHECKING:
    import requests

TIMEOUT_SECONDS = 30  # A request fails when nothing is sent or received for this long.
PART_BYTES = 16 << 20  # A larger file is uploaded in parts of this size. GCS needs a multiple of 256 KiB.
UPLOAD_THREADS = 8
_PIECE_BYTES = 128 << 10


class ConditionError(OSError):
    """The store refused a write because its condition did not hold."""


class RangeError(BadRequestError):
    """The store refused a read because it starts after the end of the object."""


class ObjectClient(ABC):
    """Makes a `Client` of the requests of an object store. A path is a bucket and a key."""

    @abstractmethod
    def _find(self, path: str) -> fs.FileInfo:
        """Describes the object of this very name."""

    @abstractmethod
    def _list(self, path: str, *, recursive: bool = True, page_size: int | None = None) -> Iterator[fs.FileInfo]:
        """Yields the objects below `path`, page by page. Markers and common prefixes are folders."""

    @abstractmethod
    def _download(self, path: str, headers: dict[str, str]) -> tuple[bytes, str | None, str | None]:
        """Returns the body, its Content-Range, and the version of the object."""

    @abstractmethod
    def _stamp(self, path: str) -> Stamp: ...

    @abstractmethod
    def _put_if(self, spool: str, path: str, version: str | None) -> None:
        """Raises ConditionError where `put_if` returns False."""

    @abstractmethod
    def _delete(self, path: str) -> None: ...

    def info(self, path: str) -> fs.FileInfo:
        is_bucket = "/" not in path
        if not is_bucket:
            with suppress(FileNotFoundError):
                return self._find(path)
        with suppress(FileNotFoundError):  # Credentials that may list a bucket may not read its properties.
            if next(self._list(path, page_size=1), None) or is_bucket:
                return folder_info(path)
        return fs.FileInfo(path, fs.FileType.NotFound)

    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        try:
            entries = list(self._list(path, recursive=recursive))
        except FileNotFoundError:
            return []
        keys = (entry.path if entry.is_file else f"{entry.path}/" for entry in entries)
        return [*map(folder_info, _implied_folders(path, keys)), *(entry for entry in entries if entry.is_file)]

    def first_files(self, path: str, count: int) -> builtins.list[str]:
        entries = self._list(path, recursive=False, page_size=count + 1)  # One may be the folder's own marker.
        return list(islice((entry.base_name for entry in entries if entry.is_file), count))

    def read_all(self, path: str) -> tuple[bytes, Stamp]:
        body, _, version = self._download(path, {})
        return body, Stamp(len(body), version)

    def read(self, path: str, start: int, length: int, expected: Stamp | None) -> tuple[bytes, Stamp]:
        if length:
            with suppress(RangeError):
                body, content_range, version = self._download(path, {"Range": f"bytes={start}-{start + length - 1}"})
                if total := re.search(r"/(\d+)$", content_range or ""):
                    return body, Stamp(int(total[1]), version)
                return body[start : start + length], Stamp(len(body), version)  # The reply has the whole object.
        return b"", self._stamp(path)

    def put_if(self, spool: str, path: str, scratch: str, version: str | None) -> bool:
        try:
            self._put_if(spool, path, version)
        except ConditionError:
            return False
        except FileNotFoundError:
            if version is None:  # No file was expected, so it is the bucket that is missing.
                raise
            return False
        return True

    def move(self, source: str, target: str) -> bool:
        return False

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._delete(path)

    def make_folder(self, path: str) -> None:  # noqa: B027
        """Does nothing, because a key needs no folder. Where a store has real folders, an upload creates them."""


class Body:
    """The body of a request, which `requests` sends in small pieces, and can send again.

    The timeout applies to each piece. For one large buffer, it would be a deadline, even while bytes flow.
    """

    def __init__(self, *buffers: bytes | memoryview) -> None:
        self._buffers = buffers

    def __len__(self) -> int:
        return sum(map(len, self._buffers))

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for buffer in self._buffers:
            for start in range(0, len(buffer), _PIECE_BYTES):
                yield buffer[start : start + _PIECE_BYTES]


def map_file(path: str) -> memoryview:
    """Returns the bytes of a local file, without reading them into memory."""
    with pa.memory_map(path) as file:
        return memoryview(file.read_buffer())  # The buffer keeps the mapping after the file is closed.


def content_md5(data: bytes | memoryview | mmap.mmap) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def configure_session(session: "requests.Session", endpoint: str) -> None:
    """Prepares a session for many requests at the same time, all of which go to `endpoint`."""
    from requests.adapters import HTTPAdapter  # S3 does not need this library.

    session.mount(endpoint, HTTPAdapter(pool_maxsize=2 * MAX_REQUESTS))
    # Otherwise each request would search the environment for proxies and certificates, which is a third of its cost.
    environment = session.merge_environment_settings(endpoint, {}, None, None, None)
    session.proxies, session.verify = environment["proxies"], environment["verify"]
    session.trust_env = False


def read_body(response: "requests.Response") -> bytes:
    """Returns the bytes as they are stored. `response.content` would decode them, and read them in small steps."""
    try:
        data = response.raw.read()
    except urllib3.exceptions.HTTPError as error:
        raise OSError(str(error)) from None
    response.raw.release_conn()
    return data


def folder_info(path: str) -> fs.FileInfo:
    return fs.FileInfo(path, fs.FileType.Directory)


def _implied_folders(path: str, keys: Iterable[str]) -> set[str]:
    """Returns the folders below `path` that the keys are in. A key that ends with a slash names a folder."""
    folders = set()
    for key in keys:
        folder = posixpath.dirname(key)
        while len(folder) > len(path) and folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    return folders
