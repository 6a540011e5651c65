"""Defines `Store`, which describes a store, and gives each process its own client for it."""

import os
import pickle
import pkgutil
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

import pyarrow as pa
from pyarrow import fs

from readers.storage.stores import arrow, azure_auth, retry, s3_settings
from readers.storage.stores.client import Client, importing
from readers.storage.stores.local import LocalClient
from seqcodecs import Error, libraries

T = TypeVar("T")

_IN_PROCESS = ("local", "memory")
# The class of each client, which is imported only when it is needed, and the libraries that it imports.
_OBJECT_STORES: dict[str, tuple[str, tuple[str, ...]]] = {
    "s3": ("s3:S3Client", libraries.FOR_S3),
    "gcs": ("gcs:GcsClient", libraries.FOR_GCS),
    "abfs": ("azure:AzureClient", libraries.FOR_AZURE),
}
# pyarrow's settings for Azure. It takes any other part of a URL's query for a SAS token.
_AZURE_SETTINGS = {
    *("blob_storage_authority", "dfs_storage_authority", "enable_tls", "background_writes"),
    *("credential_kind", "tenant_id", "client_id", "client_secret"),
}
# The host of an account in any of Azure's clouds, or of OneLake. pyarrow knows only those of the public cloud.
_AZURE_ACCOUNT_URL = re.compile(
    r"(?P<scheme>abfss?)://(?:(?P<container>[^:@/]+)@)?"
    r"(?P<account>[^.@/]+)(?P<domain>(?:\.[^.@/]+)*\.(?:dfs|blob|onelake)\.[^@/]+)/"
)
_URL_QUERY = re.compile(r"\?\w+=[^\s'\"]*")

_live_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def _keep_inherited_clients() -> None:
    """Closing a client that a parent process made would also end the parent's TLS sessions."""
    for client in list(_live_clients):
        arrow.keep_forever(client)


os.register_at_fork(after_in_child=_keep_inherited_clients)


@dataclass(eq=False, repr=False)
class Store:
    """A file system or object store. It can be pickled, and used after a fork."""

    kind: str  # pyarrow's name for the store, such as "local", "s3" or "gcs". Fingerprints contain it.
    address: str  # Stores with the same address have the same files. It may contain secrets.
    connect: Callable[[], Client]
    retry_seconds: float = retry.DEFAULT_SECONDS
    secrets: tuple[str, ...] = ()
    client_libraries: tuple[str, ...] = ()  # What a process must have to connect, beside what it needs to retry.
    _has_answered: bool = False
    _clients: dict[int, Client] = field(default_factory=dict)  # By process id.
    _connect_locks: dict[int, threading.Lock] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clients": {}, "_connect_locks": {}}

    @property
    def is_object_store(self) -> bool:
        return self.kind in _OBJECT_STORES

    @property
    def replaces_atomically(self) -> bool:
        """Whether a file can be replaced without being missing for a moment. On HDFS, pyarrow first removes it."""
        return self.kind == "local" or self.is_object_store

    @property
    def needed_libraries(self) -> tuple[str, ...]:
        """The libraries that this store needs, of those that are not always needed."""
        return () if self.kind in _IN_PROCESS else (*libraries.FOR_REMOTE_STORES, *self.client_libraries)

    def with_brief_retries(self) -> "Store":
        """Returns a store that shares its clients with this one."""
        return replace(self, retry_seconds=min(self.retry_seconds, retry.BRIEF_SECONDS))

    def request(self, call: Callable[[Client], T], subject: str, stall_seconds: float | None = None) -> T:
        """Returns `call(client)`. A remote store is tried again, as `retry.run` describes.

        `subject` starts the warning about an outage, as in "cannot read s3://bucket/path".
        """
        if self.kind in _IN_PROCESS:
            return call(self._client())
        # Until the store has answered, a failure is more likely a wrong address than an outage.
        seconds = self.retry_seconds if self._has_answered else min(self.retry_seconds, retry.BRIEF_SECONDS)
        stall_seconds = stall_seconds if self._has_answered else None  # Finding the credentials may take long.
        try:
            result = retry.run(
                lambda: call(self._client()), seconds, stall_seconds, lambda error: f"{subject}: {self.explain(error)}"
            )
        except FileNotFoundError:
            self._has_answered = True
            raise
        self._has_answered = True
        return result

    def explain(self, error: OSError) -> str:
        """Returns the cause of an error, in one line and without secrets."""
        if error.errno and self.kind == "local":
            return os.strerror(error.errno)
        return hide_secrets(" ".join(str(error).split()), self.secrets)

    def _client(self) -> Client:
        pid = os.getpid()
        if pid not in self._clients:
            with self._connect_locks.setdefault(pid, threading.Lock()):
                if pid not in self._clients:
                    if self.kind == "hdfs":
                        arrow.prepare_java()
                    client = self.connect()
                    _live_clients.add(client)
                    self._clients[pid] = client
        return self._clients[pid]


LOCAL = Store("local", "", LocalClient)


def hide_secrets(text: str, secrets: tuple[str, ...]) -> str:
    for secret in filter(None, secrets):
        text = text.replace(secret, "...")
    return _URL_QUERY.sub("?...", text)  # Azure's errors have the URL of the request, with its signature.


def open_url(url: str, retry_seconds: float, secrets: tuple[str, ...]) -> tuple[Store, str]:
    """Returns the store that a URL names, and the path that it names there."""
    settings: Any
    if url.startswith("s3:"):
        kind = "s3"
        settings, root = s3_settings.from_url(url)
    elif url.startswith(("abfs:", "abfss:")):
        kind = "abfs"
        settings, root = _parse_azure_url(url)
    else:
        filesystem, root = retry.run(partial(arrow.parse_url, url), 0, None, str)  # Ctrl-C need not wait for HDFS.
        kind = filesystem.type_name
        if kind != "gcs":
            return Store(kind, url, partial(arrow.connect_to_url, url), retry_seconds, secrets), root
        settings = arrow.settings_of(filesystem)
    return _object_store(kind, url, settings, retry_seconds, secrets), root


def open_filesystem(filesystem: fs.FileSystem, retry_seconds: float) -> Store:
    """Returns the store for a file system that the user passed."""
    kind = filesystem.type_name
    if kind == "local":
        return LOCAL
    if kind not in _OBJECT_STORES or (kind == "abfs" and arrow.hides_settings(filesystem)):
        return Store(kind, kind, _GivenFileSystem(filesystem), retry_seconds)
    settings = arrow.settings_of(filesystem)
    return _object_store(
        kind, kind, s3_settings.from_pyarrow(settings) if kind == "s3" else settings, retry_seconds, ()
    )


def _object_store(kind: str, address: str, settings: Any, retry_seconds: float, secrets: tuple[str, ...]) -> Store:
    _, needed = _OBJECT_STORES[kind]
    if kind == "abfs" and azure_auth.needs_token(settings):
        needed += libraries.FOR_AZURE_TOKENS
    return Store(kind, address, partial(_connect_to_object_store, kind, settings), retry_seconds, secrets, needed)


def _connect_to_object_store(kind: str, settings: Any) -> Client:
    name, needed = _OBJECT_STORES[kind]
    with importing(needed):
        client_class = pkgutil.resolve_name(f"{__package__}.{name}")
    return client_class(settings)


def open_bytes(data: pa.Buffer) -> Store:
    """Returns a store in which every path has these bytes."""
    return Store("memory", "memory", partial(arrow.FileSystemClient, _BytesFileSystem(data)))


def _parse_azure_url(url: str) -> tuple[dict[str, Any], str]:
    """Returns the settings of the client, and the container if the host names one."""
    match = _AZURE_ACCOUNT_URL.match(url)
    if not match:  # The host is a container, or a server such as Azurite.
        filesystem, root = arrow.parse_url(url)
        return arrow.settings_of(filesystem) | _azure_credentials(url), root
    # pyarrow checks the query, and provides the defaults.
    filesystem, _ = arrow.parse_url(f"{match['scheme']}://account.blob.core.windows.net/{url[match.end() :]}")
    host = {"account_name": match["account"], "blob_storage_authority": match["domain"].replace(".dfs.", ".blob.", 1)}
    return arrow.settings_of(filesystem) | host | _azure_credentials(url), unquote(match["container"] or "")


def _azure_credentials(url: str) -> dict[str, str]:
    """Returns the settings in a URL's query, which pyarrow has already checked, but does not always reveal."""
    query = url.partition("?")[2]
    settings = dict(parse_qsl(query))
    return settings if settings.keys() <= _AZURE_SETTINGS else {"sas_token": query}


@dataclass(frozen=True)
class _GivenFileSystem:
    """Connects with the user's own file system, or in a forked process with a copy that has its own connections."""

    filesystem: fs.FileSystem
    pid: int = field(default_factory=os.getpid)

    def __call__(self) -> Client:
        if self.pid == os.getpid():
            return arrow.wrap(self.filesystem)
        if self.filesystem.type_name == "abfs":
            if not arrow.hides_settings(self.filesystem):  # It was pickled, and now has the default credentials.
                return _connect_to_object_store("abfs", arrow.settings_of(self.filesystem))
            raise Error(
                "this AzureFileSystem would share its connections with the parent process; pass its URL instead of"
                " filesystem="
            )
        try:
            pickled = pickle.dumps(self.filesystem)
        except (pickle.PicklingError, TypeError, AttributeError):  # Then it must itself be able to survive a fork.
            return arrow.wrap(self.filesystem)
        return arrow.wrap(pickle.loads(pickled))


@dataclass(frozen=True)
class _BytesFileSystem:
    data: pa.Buffer

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self.data)

    def get_file_info(self, path: str) -> fs.FileInfo:
        return fs.FileInfo(path, fs.FileType.File, size=self.data.size)
