"""A path on one of pyarrow's file systems, and the name by which the user knows it."""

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

# The path is taken as written, as the stores' own tools take it. pyarrow's settings may follow as ?name=value.
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+]+)://(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=[^/]*(?:=.*|//.*)?)?", re.S
)
_SCHEMES = {"s3a": "s3", "s3n": "s3"}
_LOCAL = fs.LocalFileSystem()
_REMEDIES = {
    "NO_SUCH_BUCKET": "the bucket does not exist",
    "ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH": (
        "access was denied; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role in use"
    ),
}


@dataclass(frozen=True, slots=True)
class Location:
    filesystem: Any
    path: str
    display_path: str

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
        path = self.path.rpartition("/")[0] or self.path[: self.path.startswith("/")]
        above, _, last = self.display_path.rpartition("/")
        return Location(self.filesystem, path, above if above and last == self.name else path)

    @property
    def is_local(self) -> bool:
        return self.filesystem.type_name == "local"

    def relative_to(self, folder: "Location") -> str | None:
        """The path from `folder` to here, if it lies in there."""
        prefix = _join(folder.path, "")
        inside = self.path.startswith(prefix) and self.filesystem.type_name == folder.filesystem.type_name
        return self.path[len(prefix) :] if inside else None

    def info(self) -> fs.FileInfo:
        with self._looking():
            return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def list(self, *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        """What a folder holds, by relative path and in order."""
        start = len(_join(self.path, ""))
        with self._looking():
            found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
            return {info.path[start:]: info for info in sorted(found, key=lambda info: info.path)}

    def resolved(self) -> "Location":
        """With symbolic links followed."""
        return Location(self.filesystem, os.path.realpath(self.path), self.display_path) if self.is_local else self

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def create(self) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.path)

    def move_to(self, target: "Location") -> None:
        self.filesystem.move(self.path, target.path)

    def read(self, most: int | None = None) -> bytes | None:
        """None if there is no such file."""
        with self._looking():
            try:
                with self.open() as file:
                    return file.read(most)
            except (FileNotFoundError, NotADirectoryError):
                return None

    @contextmanager
    def translate_errors(self, action: str = "read") -> Iterator[None]:
        """Turns a failure of the file system into an error that names this place."""
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else " ".join(str(error).split())
            known = (
                f"{remedy} ({found[0]})" for code, remedy in _REMEDIES.items() if (found := re.search(code, cause))
            )
            raise TransientError(f"cannot {action} {self}: {next(known, cause)}") from None

    @contextmanager
    def _looking(self) -> Iterator[None]:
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
    """As much of a file system as it takes to read bytes that are in memory."""

    data: pa.Buffer
    type_name = "memory"

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self.data)


def _join(folder: str, name: str) -> str:
    return folder + name if folder.endswith("/") or not folder else f"{folder}/{name}"


def _absolute(path: str) -> str:
    """After a symbolic link, .. is the parent of its target."""
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def locate(paths: Sequence[PathLike], filesystem: Any = None) -> list[Location]:
    """URLs of one store share one client."""
    if filesystem is not None and not isinstance(filesystem, fs.FileSystem):
        if not hasattr(filesystem, "info"):
            raise UsageError(f"filesystem is one of pyarrow or fsspec, not {filesystem!r}")
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    if wrong := [type(path).__name__ for path in paths if not isinstance(path, str | os.PathLike)]:
        raise UsageError(f"a path or URL is needed, not {wrong[0]}")
    stores: dict[str, tuple[fs.FileSystem, str]] = {}
    return [_locate(os.fspath(path), filesystem, stores) for path in paths]


def _locate(text: str, filesystem: Any, stores: dict[str, tuple[fs.FileSystem, str]]) -> Location:
    if not text:
        raise UsageError("a path is empty")
    if "\0" in text:
        raise UsageError("a path holds a null character")
    display_path = text.rstrip("/") or "/"
    if text.startswith("file:/"):
        if not (local := re.fullmatch(r"file:(?://(?:localhost)?(?=/)|(?!//))(.*)", text, re.S)):
            raise UsageError(f"{display_path} names another machine; a path on this one starts with file:///")
        text = "/" + unquote(local[1]).lstrip("/")
    if (url := _URL.fullmatch(text)) is None:
        if filesystem is None or filesystem.type_name == "local":
            return Location(_LOCAL, _absolute(os.path.expanduser(text)), display_path)
        return Location(filesystem, display_path, display_path)
    user, _, host = url["host"].rpartition("@")
    if not user and re.search(r":(?!\d+$)[^]]*$", host) and "@" in text:
        raise UsageError(f"in the secret key of the {url['scheme']}:// URL, write / as %2F and ? as %3F")
    host = host if ":" in user else url["host"]
    display_path = f"{url['scheme']}://{host}{url['path']}".rstrip("/")  # Without secrets.
    if filesystem is not None:
        bucket = "" if "hdfs" in filesystem.type_name else host.partition("@")[0]  # Azure has container@account.
        return Location(filesystem, (bucket + url["path"]).rstrip("/") or "/", display_path)
    store = f"{_SCHEMES.get(url['scheme'], url['scheme'])}://{url['host']}/{url['query'] or ''}"
    if store not in stores:
        try:
            stores[store] = fs.FileSystem.from_uri(store)
        except (OSError, pa.ArrowException) as error:
            cause = str(error).replace(store, display_path).partition(" at character")[0]
            for secret in filter(None, (user.partition(":")[2], url["query"])):
                cause = cause.replace(secret, "...")
            raise Error(f"cannot open {display_path}: {cause}") from None
    filesystem, root = stores[store]
    return Location(filesystem, _join(root, url["path"].strip("/")).rstrip("/") or "/", display_path)
