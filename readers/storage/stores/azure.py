"""The client for Azure Blob Storage, which uses the store's REST API.

pyarrow's client repeats a download without limit while its replies are cut, until the stack overflows. It also empties
a blob before it replaces it, and shares its connections with forked processes. The Python library azure-storage-blob
needs six times the CPU for a large read.
"""

import base64
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import formatdate, parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

import requests
from pyarrow import fs

from readers.storage.stores import azure_auth, rest, retry
from readers.storage.stores.client import BadRequestError, Stamp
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


class AzureClient(rest.ObjectClient):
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

    def put(self, spool: str, path: str, scratch: str) -> None:
        self._upload(spool, path, {})

    def copy(self, source: str, target: str, size: int) -> bool:
        return False  # Azure copies in the background, and the target is empty until then.

    def remove_if_empty(self, path: str) -> None:
        with suppress(FileNotFoundError, _FolderNotEmptyError):
            folders = []
            for entry in self._list(path):
                if entry.is_file:
                    return
                folders.append(entry.path)
            for folder in sorted(folders, reverse=True):  # The deepest comes first.
                self.delete(folder)
            if "/" in path and not self._find(path).is_file:
                self.delete(path)

    def _find(self, path: str) -> fs.FileInfo:
        response, _ = self._call("HEAD", path)
        is_folder = response.headers.get(f"x-ms-meta-{_FOLDER_KEY}") == "true"
        return rest.folder_info(path) if is_folder else _file_info(path, response.headers)

    def _download(self, path: str, headers: dict[str, str]) -> tuple[bytes, str | None, str | None]:
        response, body = self._call("GET", path, headers=headers)
        return body, response.headers.get("Content-Range"), response.headers["ETag"]

    def _stamp(self, path: str) -> Stamp:
        response, _ = self._call("HEAD", path)
        return Stamp(int(response.headers["Content-Length"]), response.headers["ETag"])

    def _put_if(self, spool: str, path: str, version: str | None) -> None:
        self._upload(spool, path, {"If-Match": version} if version else {"If-None-Match": "*"})

    def _delete(self, path: str) -> None:
        self._call("DELETE", path)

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

    def _list(self, path: str, *, recursive: bool = True, page_size: int | None = None) -> Iterator[fs.FileInfo]:
        container, _, name = path.partition("/")
        parameters = {"delimiter": "" if recursive else "/", "maxresults": page_size, "prefix": name and f"{name}/"}
        for item in self._list_items(container, {key: str(value) for key, value in parameters.items() if value}):
            text = item.findtext("Name", "")
            is_encoded = item.find("Name[@Encoded='true']") is not None  # The name has a character that XML forbids.
            key = f"{container}/{unquote(text) if is_encoded else text}"
            metadata = {field.tag.lower(): field.text for field in item.iterfind("Metadata/*")}
            if key.endswith("/") or metadata.get(_FOLDER_KEY) == "true":
                yield rest.folder_info(key)
            else:
                yield _file_info(key, {field.tag: field.text or "" for field in item.iterfind("Properties/*")})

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
        if response.status_code >= 300:
            raise _error(response)
        return response, body


def _file_info(path: str, properties: Mapping[str, str]) -> fs.FileInfo:
    modified = parsedate_to_datetime(properties["Last-Modified"])
    return fs.FileInfo(path, fs.FileType.File, mtime=modified, size=int(properties["Content-Length"]))


def _error(response: requests.Response) -> OSError:
    status, code = response.status_code, response.headers.get("x-ms-error-code")
    cause = f"HTTP {status} {response.reason}" + (f" [{code}]" if code else "")
    if status == 404:
        return FileNotFoundError(cause)
    if status in (401, 403) or code == "PublicAccessNotPermitted":
        return PermissionError(f"access was denied; {azure_auth.ADVICE} ({cause})")
    if code in ("BlobAlreadyExists", "ConditionNotMet"):
        return rest.ConditionError(cause)
    if status == 416:
        return rest.RangeError(cause)
    if code == "DirectoryIsNotEmpty":
        return _FolderNotEmptyError(cause)
    # If two tasks upload the same shard, the first to finish discards the blocks of the other, which can try again.
    may_pass = status >= 500 or status in (408, 429) or code in ("InvalidBlockList", "Md5Mismatch")
    return OSError(cause) if may_pass else BadRequestError(cause)
