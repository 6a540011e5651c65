"""Finds the store and the path that a user's path or URL names."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from readers.storage.stores.store import LOCAL, Store, hide_secrets, open_filesystem, open_url
from seqcodecs import Error
from seqcodecs.errors import UsageError

# The path is not percent-decoded, because the stores' own tools do not decode it either.
# pyarrow's settings may follow the path as ?name=value.
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+]+)://(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=[^/]*(?:=.*|//.*)?)?", re.S
)
# `pathlib.Path` turns the two slashes of a URL into one.
_URL_WITH_ONE_SLASH = re.compile(r"(s3[an]?|gs|gcs|abfss?|wasbs?|az|adl|viewfs|https?|hf):/(?!/)", re.I)
_URL_IN_TEXT = re.compile(r"[a-zA-Z][\w+]+://\S+")
_SECRET_KEY = re.compile(r"//[^/@]*:(?!\d+/)[^@]*@")
_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3"}


class Address(NamedTuple):
    store: Store
    path: str
    display_path: str  # The path as the user wrote it, without secrets.


class Resolver:
    """Resolves paths and URLs. URLs of the same store share one `Store`."""

    def __init__(self, filesystem: Any, retry_seconds: float) -> None:
        self._retry_seconds = retry_seconds
        self._stores: dict[str, tuple[Store, str]] = {}  # The store and the root path for each store's URL.
        self._given: Store | None = None
        self._given_root = ""
        if filesystem is None:
            return
        if not isinstance(filesystem, fs.FileSystem):
            if not hasattr(filesystem, "info"):
                raise UsageError(f"filesystem is one of pyarrow or fsspec, not {type(filesystem).__name__}")
            filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
        while isinstance(filesystem, fs.SubTreeFileSystem):
            self._given_root = join(filesystem.base_path, self._given_root.lstrip("/"))
            filesystem = filesystem.base_fs
        self._given = open_filesystem(filesystem, retry_seconds)

    def resolve(self, text: str) -> Address:
        display_path = text.rstrip("/") or "/"
        text = _normalize(text)
        url = _URL.fullmatch(text)
        if url is None:
            return self._resolve_path(text, display_path)
        user, _, host = url["host"].rpartition("@")
        # An unescaped / or ? in a secret key ends the host early. The host then has a colon that no port follows.
        if not user and re.search(r":(?!\d+$)[^]]*$", host) and "@" in text:
            raise UsageError(f"in the secret key of the {url['scheme']}:// URL, write / as %2F and ? as %3F")
        if ":" not in user:  # There is no secret key to remove.
            host = url["host"]
        display_path = f"{url['scheme']}://{host}{url['path']}".rstrip("/")
        if self._given:
            bucket = "" if "hdfs" in self._given.kind else host.partition("@")[0]  # Azure's host is container@account.
            return self._resolve_path(bucket + url["path"], display_path)

        scheme = _SCHEME_ALIASES.get(url["scheme"], url["scheme"])
        store_url = f"{scheme}://{url['host']}/{url['query'] or ''}"
        if store_url not in self._stores:
            secrets = (user.partition(":")[2], url["query"] or "")
            try:
                self._stores[store_url] = open_url(store_url, self._retry_seconds, secrets)
            except (OSError, pa.ArrowException) as error:
                cause = str(error).replace(store_url, display_path).partition(" at character")[0]
                raise Error(f"cannot open {display_path}: {hide_secrets(cause, secrets)}") from None
        store, root = self._stores[store_url]
        return Address(store, join(root, url["path"].strip("/")).rstrip("/") or "/", display_path)

    def _resolve_path(self, path: str, display_path: str) -> Address:
        if self._given_root:
            path = join(self._given_root, path.lstrip("/"))
        if self._given in (None, LOCAL):
            return Address(LOCAL, _make_absolute(os.path.expanduser(path)), display_path)
        assert self._given
        return Address(self._given, path.rstrip("/") or "/", display_path)


def hide_url_secrets(text: str) -> str:
    """Removes the secret key and the settings from each URL in a message that repeats a user's arguments."""
    return _URL_IN_TEXT.sub(lambda url: hide_secrets(_SECRET_KEY.sub("//", url[0], count=1), ()), text)


def _normalize(text: str) -> str:
    """Returns a plain path, or a URL with two slashes. Refuses text that would be mistaken for a relative path."""
    if not text:
        raise UsageError("a path is empty")
    if "\0" in text:
        raise UsageError("a path holds a null character")
    if text.startswith("file:/"):
        file_url = re.fullmatch(r"file:(?://(?:localhost)?(?=/)|(?!//))(.*)", text, re.S)
        if not file_url:
            raise UsageError(f"{text.rstrip('/')} names another machine; a path on this one starts with file:///")
        return "/" + unquote(file_url[1]).lstrip("/")
    if text.startswith("dbfs:/"):
        path = "/" + text.removeprefix("dbfs:").lstrip("/")
        mounted = path if path.startswith("/Volumes/") else f"/dbfs{path}"
        raise UsageError(f"only Spark understands {text}; write the path where it is mounted, {mounted}")
    if re.match(r"hdfs:/(?!/)", text):  # Hadoop reads this as a path on the default cluster.
        return text.replace(":/", ":///", 1)
    if match := _URL_WITH_ONE_SLASH.match(text):
        raise UsageError(f"a URL starts with {match[1]}://, not with {match[0]}; pass it as a string, not as a Path")
    return text


def join(folder: str, name: str) -> str:
    return folder + name if folder.endswith("/") or not folder else f"{folder}/{name}"


def _make_absolute(path: str) -> str:
    """Returns an absolute path. A path with ".." is resolved, because "link/.." is the parent of the link's target."""
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
