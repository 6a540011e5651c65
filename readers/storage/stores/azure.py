"""The client for Azure Blob Storage, which uses the store's REST API.

pyarrow's client repeats a download without limit while its replies are cut, until the stack overflows. It also empties
a blob before it replaces it, and shares its connections with forked processes. The Python library azure-storage-blob
needs six times the CPU for a large read.
"""

import base64
import builtins
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import formatdate, parsedate_to_datetime
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

import requests
from pyarrow import fs

from readers.storage.stores import azure_auth, rest, retry
from readers.storage.stores.client import BadRequestError, ConditionError, Stamp
from readers.threads import parallel_map

_API_VERSION = "2021-12-02"
_MAX_BLOCKS = 50_000
# An account with a hierarchical namespace shows each folder as an empty blob with this metadata.
_FOLDER_KEY = "hdi_isfolder"
_SIGNATURE = re.compile(r"(?<=[?&]sig=)[^&\s\"']+")


def _hide_signature(record: logging.LogRecord) -> bool:
    text, count = _SIGNATURE.subn("...", record.getMessage())
    if count:
        record.msg, record.args = text, ()
    return True


# urllib3 logs the URL of each request at the level DEBUG, and that of a malformed reply as a warning.
for _logger in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_logger).addFilter(_hide_signature)


class _FolderNotEmptyError(OSError):
    pass


class _Entry(NamedTuple):
    key: str  # The container and the name of a blob. For a prefix, it ends with a slash.
    file: fs.FileInfo | None  # None for a folder.


class AzureClient:
    """`settings` are the arguments of pyarrow's AzureFileSystem, and may also have the `credential_kind` of a URL."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        account, authority = settings["account_name"], settings["blob_storage_authority"]
        host = account + authority if authority.startswith(".") else f"{authority}/{account}"
        self._endpoint = f"{settings['blob_storage_scheme']}://{host}/"
        self._sas_token = settings.get("sas_token", "").removeprefix("?")
        self._session = requests.Session()
        self._session.headers.update({"x-ms-version": _API_VERSION, "Accept-Encoding": "identity"})
        self._session.auth = azure_auth.choose(settings)
        rest.configure_session(self._session, self._endpoint)
        # For the spool and the path of each unfinished upload, the ids of its stored blocks, by their offsets.
        self._stored_blocks: dict[tuple[str, str], dict[int, str]] = {}

    def info(self, path: str) -> fs.FileInfo:
        if "/" in path and (entry := self._find(path)):
            return entry.file or fs.FileInfo(path, fs.FileType.Directory)
        with suppress(FileNotFoundError):
            # A SAS token for a container does not allow reading its properties, so this also finds containers.
            if next(self._list_blobs(path, maxresults="1"), None) or "/" not in path:
                return fs.FileInfo(path, fs.FileType.Directory)
        return fs.FileInfo(path, fs.FileType.NotFound)

    def list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        try:
            entries = list(self._list_blobs(path) if recursive else self._list_blobs(path, delimiter="/"))
        except FileNotFoundError:
            return []
        folders = rest.implied_folders(path, (key if file else f"{key}/" for key, file in entries))
        return [*folders, *(file for _, file in entries if file)]

    def first_files(self, path: str, count: int) -> builtins.list[str]:
        entries = self._list_blobs(path, delimiter="/", maxresults=str(count + 1))  # One may be the folder's marker.
        try:
            return list(islice((file.base_name for _, file in entries if file), count))
        except FileNotFoundError:
            return []

    def read_all(self, path: str) -> tuple[bytes, Stamp]:
        response, body = self._call("GET", path)
        return body, Stamp(len(body), response.headers["ETag"])

    def read(self, path: str, start: int, length: int, expected: Stamp | None) -> tuple[bytes, Stamp]:
        if length:
            response, body = self._call("GET", path, headers=rest.range_header(start, length))
            if response.status_code != rest.RANGE_NOT_SATISFIABLE:
                data, size = rest.cut_range(response.headers.get("Content-Range"), body, start, length)
                return data, Stamp(size, response.headers["ETag"])
        response, _ = self._call("HEAD", path)
        return b"", Stamp(int(response.headers["Content-Length"]), response.headers["ETag"])

    def put(self, spool: str, path: str, scratch: str) -> None:
        self._upload(spool, path, {})

    def put_if(self, spool: str, path: str, scratch: str, version: str | None) -> bool:
        condition = {"If-Match": version} if version else {"If-None-Match": "*"}
        return rest.try_conditional_put(lambda: self._upload(spool, path, condition), version)

    def copy(self, source: str, target: str, size: int) -> bool:
        return False  # Azure copies in the background, and the target is empty until then.

    def move(self, source: str, target: str) -> bool:
        return False

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._call("DELETE", path)

    def make_folder(self, path: str) -> None:
        """Does nothing, because a key needs no folder. With a hierarchical namespace, an upload creates its folders."""

    def remove_if_empty(self, path: str) -> None:
        with suppress(FileNotFoundError, _FolderNotEmptyError):
            folders = []
            for entry in self._list_blobs(path):
                if entry.file:
                    return
                folders.append(entry.key)
            if "/" in path and (own := self._find(path)) and not own.file:
                folders.append(path)
            for folder in sorted(folders, reverse=True):  # The deepest comes first.
                self.delete(folder)

    def _find(self, path: str) -> _Entry | None:
        try:
            response, _ = self._call("HEAD", path)
        except FileNotFoundError:
            return None
        if response.headers.get(f"x-ms-meta-{_FOLDER_KEY}") == "true":
            return _Entry(path, None)
        return _file_entry(path, response.headers)

    def _upload(self, spool: str, path: str, condition: dict[str, str]) -> None:
        if "./" in f"{path}/":
            raise BadRequestError("Azure removes the dot at the end of a name, so choose a name without it")
        data = rest.map_file(spool)
        if len(data) > rest.PART_BYTES and not condition:
            self._put_blocks(data, spool, path)
        else:
            self._send(path, data, {}, {"x-ms-blob-type": "BlockBlob", **condition})

    def _put_blocks(self, data: memoryview, spool: str, path: str) -> None:
        """Uploads the blocks that no earlier attempt has stored. The blob changes only with the last request."""
        size = max(rest.PART_BYTES, -(-len(data) // _MAX_BLOCKS))
        starts = range(0, len(data), size)
        stored = self._stored_blocks.setdefault((spool, path), {})
        progress = retry.stored_parts()

        def put_block(start: int) -> None:
            # All ids of a blob must be equally long, and those of pyarrow have 11 bytes.
            block_id = base64.b64encode(os.urandom(11)).decode()
            self._send(path, data[start : start + size], {"comp": "block", "blockid": block_id}, {})
            stored[start] = block_id
            progress.add(start)

        parallel_map(put_block, [start for start in starts if start not in stored], rest.UPLOAD_THREADS)
        del self._stored_blocks[spool, path]  # If the last request fails, the store may no longer have the blocks.
        blocks = "".join(f"<Uncommitted>{stored[start]}</Uncommitted>" for start in starts)
        text = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
        self._send(path, text.encode(), {"comp": "blocklist"}, {})

    def _send(self, path: str, data: bytes | memoryview, parameters: dict[str, str], headers: dict[str, str]) -> None:
        """Puts `data` with its checksum, which the store verifies."""
        self._call("PUT", path, parameters, headers | {"Content-MD5": rest.content_md5(data)}, rest.Body(data))

    def _list_blobs(self, path: str, **parameters: str) -> Iterator[_Entry]:
        container, _, name = path.partition("/")
        if name:
            parameters["prefix"] = f"{name}/"
        for item in self._list_items(container, parameters):
            text = item.findtext("Name", "")
            is_encoded = item.find("Name[@Encoded='true']") is not None  # The name has a character that XML forbids.
            key = f"{container}/{unquote(text) if is_encoded else text}"
            metadata = {field.tag.lower(): field.text for field in item.iterfind("Metadata/*")}
            if key.endswith("/") or metadata.get(_FOLDER_KEY) == "true":
                yield _Entry(key, None)
            else:
                yield _file_entry(key, {field.tag: field.text or "" for field in item.iterfind("Properties/*")})

    def _list_items(self, container: str, parameters: dict[str, str]) -> Iterator[ElementTree.Element]:
        """Yields the items of all pages of a listing. A page may be empty although more follow."""
        parameters = parameters | {"restype": "container", "comp": "list", "include": "metadata"}
        while True:
            _, body = self._call("GET", container, parameters)
            try:
                page = ElementTree.fromstring(body)
            except ElementTree.ParseError as error:
                raise OSError(f"the reply is not a listing: {error}") from None
            if page.tag != "EnumerationResults":
                raise OSError(f"the reply is not a listing, but <{page.tag}>")
            yield from page.iterfind("Blobs/*")
            if not (marker := page.findtext("NextMarker")):
                return
            parameters["marker"] = marker

    def _call(
        self,
        method: str,
        path: str,
        parameters: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        data: Any = None,
    ) -> tuple[requests.Response, bytes]:
        """Returns the reply and its body."""
        if {"", ".", ".."} & set(path.removesuffix("/").split("/")):  # The URL would name another blob.
            raise BadRequestError("a path on Azure must name a container, and cannot have // or the names . and ..")
        query = "&".join(filter(None, [urlencode(parameters or {}, quote_via=quote), self._sas_token]))
        response = self._session.request(
            method,
            f"{self._endpoint}{quote(path)}?{query}",
            headers={"x-ms-date": formatdate(usegmt=True), **(headers or {})},
            data=data,
            timeout=rest.TIMEOUT_SECONDS,
            allow_redirects=False,
            stream=True,
        )
        body = rest.read_body(response)
        if response.status_code >= 300 and response.status_code != rest.RANGE_NOT_SATISFIABLE:
            raise _error(response)
        return response, body


def _file_entry(key: str, properties: Mapping[str, str]) -> _Entry:
    modified = parsedate_to_datetime(properties["Last-Modified"])
    return _Entry(key, fs.FileInfo(key, fs.FileType.File, mtime=modified, size=int(properties["Content-Length"])))


def _error(response: requests.Response) -> OSError:
    status, code = response.status_code, response.headers.get("x-ms-error-code")
    cause = f"HTTP {status} {response.reason}" + (f" [{code}]" if code else "")
    if status == 404:
        return FileNotFoundError(cause)
    if status in (401, 403) or code == "PublicAccessNotPermitted":
        return PermissionError(f"access was denied; {azure_auth.ADVICE} ({cause})")
    if code in ("BlobAlreadyExists", "ConditionNotMet"):
        return ConditionError(cause)
    if code == "DirectoryIsNotEmpty":
        return _FolderNotEmptyError(cause)
    # If two tasks upload the same shard, the first to finish discards the blocks of the other, which can try again.
    may_pass = status >= 500 or status in (408, 429) or code in ("InvalidBlockList", "Md5Mismatch")
    return OSError(cause) if may_pass else BadRequestError(cause)
