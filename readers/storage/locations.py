"""Turns paths and URLs into locations on pyarrow's file systems."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from seqcodecs import Error
from seqcodecs.errors import TransientError, UsageError

PathLike = str | os.PathLike[str]

# The path is not percent-decoded, because the stores' own tools do not decode it either.
# pyarrow's settings may follow the path as ?name=value.
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+]+)://(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=[^/]*(?:=.*|//.*)?)?", re.S
)
_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3"}
_LOCAL_FILESYSTEM = fs.LocalFileSystem()
# Maps a pattern for S3's error codes to an explanation for the user.
_REMEDIES = {
    "NO_SUCH_BUCKET": "the bucket does not exist",
    "ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH": (
        "access was denied; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role in use"
    ),
}


@dataclass(frozen=True, slots=True)
class Location:
    """A path on one of pyarrow's file systems."""

    filesystem: Any
    path: str
    display_path: str  # The path as the user wrote it, without secrets. Messages show this one.

    def __str__(self) -> str:
        return self.display_path

    def __hash__(self) -> int:
        return hash(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.filesystem, _join(self.path, name), _join(self.display_path, name))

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
            return Location(self.filesystem, path, display_parent)
        return Location(self.filesystem, path, path)

    @property
    def is_local(self) -> bool:
        return self.filesystem.type_name == "local"

    def relative_to(self, folder: "Location") -> str | None:
        """Returns the path relative to `folder`, or None if this location is not inside `folder`."""
        prefix = _join(folder.path, "")
        inside = self.path.startswith(prefix) and self.filesystem.type_name == folder.filesystem.type_name
        return self.path[len(prefix) :] if inside else None

    def info(self) -> fs.FileInfo:
        with self._translate_read_errors():
            return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def list(self, *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        """Returns the entries of this folder by relative path, in sorted order."""
        prefix_length = len(_join(self.path, ""))
        with self._translate_read_errors():
            infos = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
            return {info.path[prefix_length:]: info for info in sorted(infos, key=lambda info: info.path)}

    def resolved(self) -> "Location":
        """Returns this location with symbolic links resolved."""
        return Location(self.filesystem, os.path.realpath(self.path), self.display_path) if self.is_local else self

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def create(self) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.path)

    def move_to(self, target: "Location") -> None:
        self.filesystem.move(self.path, target.path)

    def read(self, max_bytes: int | None = None) -> bytes | None:
        """Returns the contents of the file, or None if it does not exist."""
        with self._translate_read_errors():
            try:
                with self.open() as file:
                    return file.read(max_bytes)
            except (FileNotFoundError, NotADirectoryError):
                return None

    @contextmanager
    def translate_errors(self, action: str = "read") -> Iterator[None]:
        """Turns a failure of the file system into an error that names this location."""
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else " ".join(str(error).split())
            for code_pattern, remedy in _REMEDIES.items():
                if match := re.search(code_pattern, cause):
                    cause = f"{remedy} ({match[0]})"
                    break
            raise TransientError(f"cannot {action} {self}: {cause}") from None

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        """Works like `translate_errors`, and also explains paths that pyarrow rejects."""
        try:
            with self.translate_errors():
                yield
        except UnicodeError as error:
            name = getattr(error, "object", self.path)
            raise Error(f"the path {name!a} is not UTF-8, which pyarrow needs; rename it") from None
        except pa.ArrowInvalid as error:
            raise Error(f"{self} is not a valid path: {error}") from None


@dataclass(frozen=True)
class MemoryFileSystem:
    """A minimal file system for reading bytes that are already in memory."""

    data: pa.Buffer
    type_name = "memory"

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self.data)


def locate(paths: Sequence[PathLike], filesystem: Any = None) -> list[Location]:
    """Returns a location for each path or URL. URLs of the same store share one client."""
    if filesystem is not None and not isinstance(filesystem, fs.FileSystem):
        if not hasattr(filesystem, "info"):
            raise UsageError(f"filesystem is one of pyarrow or fsspec, not {filesystem!r}")
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    if wrong_types := [type(path).__name__ for path in paths if not isinstance(path, str | os.PathLike)]:
        raise UsageError(f"a path or URL is needed, not {wrong_types[0]}")
    stores: dict[str, tuple[fs.FileSystem, str]] = {}  # The file system and the root path for each store's URL.
    return [_locate(os.fspath(path), filesystem, stores) for path in paths]


def _locate(text: str, filesystem: Any, stores: dict[str, tuple[fs.FileSystem, str]]) -> Location:
    if not text:
        raise UsageError("a path is empty")
    if "\0" in text:
        raise UsageError("a path holds a null character")
    display_path = text.rstrip("/") or "/"
    if text.startswith("file:/"):
        file_url = re.fullmatch(r"file:(?://(?:localhost)?(?=/)|(?!//))(.*)", text, re.S)
        if not file_url:
            raise UsageError(f"{display_path} names another machine; a path on this one starts with file:///")
        text = "/" + unquote(file_url[1]).lstrip("/")
    url = _URL.fullmatch(text)
    if url is None:
        if filesystem is None or filesystem.type_name == "local":
            return Location(_LOCAL_FILESYSTEM, _make_absolute(os.path.expanduser(text)), display_path)
        return Location(filesystem, display_path, display_path)
    user, _, host = url["host"].rpartition("@")
    # An unescaped / or ? in a secret key ends the host early. The host then has a colon that no port follows.
    if not user and re.search(r":(?!\d+$)[^]]*$", host) and "@" in text:
        raise UsageError(f"in the secret key of the {url['scheme']}:// URL, write / as %2F and ? as %3F")
    if ":" not in user:  # There is no secret key to remove.
        host = url["host"]
    display_path = f"{url['scheme']}://{host}{url['path']}".rstrip("/")
    if filesystem is not None:
        bucket = "" if "hdfs" in filesystem.type_name else host.partition("@")[0]  # Azure's host is container@account.
        return Location(filesystem, (bucket + url["path"]).rstrip("/") or "/", display_path)
    scheme = _SCHEME_ALIASES.get(url["scheme"], url["scheme"])
    store = f"{scheme}://{url['host']}/{url['query'] or ''}"
    if store not in stores:
        try:
            stores[store] = fs.FileSystem.from_uri(store)
        except (OSError, pa.ArrowException) as error:
            cause = str(error).replace(store, display_path).partition(" at character")[0]
            secret_key = user.partition(":")[2]
            for secret in (secret_key, url["query"]):
                if secret:
                    cause = cause.replace(secret, "...")
            raise Error(f"cannot open {display_path}: {cause}") from None
    filesystem, root = stores[store]
    return Location(filesystem, _join(root, url["path"].strip("/")).rstrip("/") or "/", display_path)


def _join(folder: str, name: str) -> str:
    return folder + name if folder.endswith("/") or not folder else f"{folder}/{name}"


def _make_absolute(path: str) -> str:
    """Returns an absolute path. A path with ".." is resolved, because "link/.." is the parent of the link's target."""
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
