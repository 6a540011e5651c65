"""The parts that the HTTP clients for S3, GCS and Azure share."""

import base64
import hashlib
import mmap
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import urllib3
from pyarrow import fs

from readers.storage.stores.client import MAX_REQUESTS, ConditionError

if TYPE_CHECKING:
    import requests

TIMEOUT_SECONDS = 30  # A request fails when nothing is sent or received for this long.
RANGE_NOT_SATISFIABLE = 416
PART_BYTES = 16 << 20  # A larger file is uploaded in parts of this size. GCS needs a multiple of 256 KiB.
UPLOAD_THREADS = 8
_PIECE_BYTES = 128 << 10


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


def try_conditional_put(put: Callable[[], object], version: str | None) -> bool:
    """Calls `put`, which has the condition that `Client.put_if` describes. Returns whether the condition held."""
    try:
        put()
    except ConditionError:
        return False
    except FileNotFoundError:
        if version is None:  # No file was expected, so it is the bucket that is missing.
            raise
        return False
    return True


def configure_session(session: "requests.Session", endpoint: str) -> None:
    """Prepares a session for many requests at the same time, all of which go to `endpoint`."""
    from requests.adapters import HTTPAdapter  # S3 does not need this library.

    session.mount(endpoint, HTTPAdapter(pool_maxsize=2 * MAX_REQUESTS))
    # Otherwise each request would search the environment for proxies and certificates, which is a third of its cost.
    environment = session.merge_environment_settings(endpoint, {}, None, None, None)
    session.proxies, session.verify = environment["proxies"], environment["verify"]
    session.trust_env = False


def range_header(start: int, length: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{start + length - 1}"}


def read_body(response: "requests.Response") -> bytes:
    """Returns the bytes as they are stored. `response.content` would decode them, and read them in small steps."""
    try:
        data = response.raw.read()
    except urllib3.exceptions.HTTPError as error:
        raise OSError(str(error)) from None
    response.raw.release_conn()
    return data


def cut_range(content_range: str | None, body: bytes, start: int, length: int) -> tuple[bytes, int]:
    """Returns the bytes that a `range_header` asked for, and the size of the whole object."""
    if total := re.search(r"/(\d+)$", content_range or ""):
        return body, int(total[1])
    return body[start : start + length], len(body)  # The reply has the whole object.


def implied_folders(path: str, keys: Iterable[str]) -> list[fs.FileInfo]:
    """Returns the folders below `path` that the keys are in. A key that ends with a slash names a folder."""
    folders = set()
    for key in keys:
        folder = posixpath.dirname(key)
        while len(folder) > len(path) and folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    return [fs.FileInfo(folder, fs.FileType.Directory) for folder in folders]
