"""The client for Google Cloud Storage, which uses the store's JSON API.

pyarrow's client cannot read a range without also starting a download of the whole object, during which it holds the
GIL. It also leaves out folders that have no marker, and reports some failed listings as "not found".
"""

import base64
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlsplit

import google.auth
import requests
from google.auth import credentials, exceptions, impersonated_credentials
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials
from pyarrow import fs

from readers.storage.stores import rest, retry
from readers.storage.stores.client import BadRequestError, Stamp
from seqcodecs.wire.records import masked_crc

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ADVICE = "check GOOGLE_APPLICATION_CREDENTIALS, or the account of this machine"
_ANONYMOUS_ADVICE = "check that the bucket is public, because no credentials were sent"
_CONTENT_TYPE = "application/octet-stream"
_UPLOAD_INCOMPLETE = 308
_CRC_MASK = 0xA282EAD8


class _UploadLostError(OSError):
    """The store cannot finish this upload, but a new one may succeed."""


class GcsClient(rest.ObjectClient):
    """`settings` are the arguments of pyarrow's GcsFileSystem."""

    def __init__(self, settings: dict[str, Any]) -> None:
        emulator = os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT")  # Google's C++ client reads it too.
        self._endpoint = emulator or _endpoint(settings)
        found = credentials.AnonymousCredentials() if emulator else _credentials(settings)
        is_anonymous = isinstance(found, credentials.AnonymousCredentials)
        self._advice = _ANONYMOUS_ADVICE if is_anonymous else _ADVICE
        # After a 401, the session renews its token. Without credentials, that would only hide the store's answer.
        self._session = AuthorizedSession(found, refresh_status_codes=() if is_anonymous else (401,))
        rest.configure_session(self._session, self._endpoint)
        self._unfinished_uploads: dict[tuple[str, str], str] = {}  # The URL of each, by its spool and its path.

    def put(self, spool: str, path: str, scratch: str) -> None:
        data = rest.map_file(spool)
        if len(data) <= rest.PART_BYTES:
            self._put_at_once(data, path)
            return
        try:
            self._put_parts(data, spool, path)
        except _UploadLostError:
            self._unfinished_uploads.pop((spool, path), None)
            raise

    def copy(self, source: str, target: str, size: int) -> bool:
        url = f"{_object_url(source)}/rewriteTo{_object_url(target).removeprefix('/storage/v1')}"
        progress: dict[str, Any] = {}
        while not progress.get("done"):
            progress = self._call("POST", url, params={"rewriteToken": progress.get("rewriteToken")}, json={}).json()
        return True

    def remove_if_empty(self, path: str) -> None:
        """Does nothing, because this client never writes a marker."""

    def _find(self, path: str) -> fs.FileInfo:
        return _item_info(path.partition("/")[0], self._call("GET", _object_url(path)).json())

    def _download(self, path: str, headers: dict[str, str]) -> tuple[bytes, str | None, str | None]:
        # Accepting gzip keeps the store from decompressing an object that has the content encoding gzip.
        headers = headers | {"Accept-Encoding": "gzip"}
        response = self._call("GET", _object_url(path), params={"alt": "media"}, headers=headers, stream=True)
        return rest.read_body(response), response.headers.get("Content-Range"), response.headers["X-Goog-Generation"]

    def _stamp(self, path: str) -> Stamp:
        item = self._call("GET", _object_url(path)).json()
        return Stamp(int(item.get("size", 0)), item["generation"])

    def _put_if(self, spool: str, path: str, version: str | None) -> None:
        self._put_at_once(rest.map_file(spool), path, ifGenerationMatch=version or "0")

    def _delete(self, path: str) -> None:
        self._call("DELETE", _object_url(path))

    def _put_at_once(self, data: memoryview, path: str, **parameters: str) -> None:
        """Sends the metadata and the bytes in one request. The store verifies the checksum in the metadata."""
        metadata = _metadata(path, data)
        boundary = uuid.uuid4().hex
        head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{json.dumps(metadata)}\r\n"
            f"--{boundary}\r\nContent-Type: {_CONTENT_TYPE}\r\n\r\n"
        )
        self._call(
            "POST",
            _upload_url(path),
            params={"uploadType": "multipart", "name": metadata["name"], **parameters},
            headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            data=rest.Body(head.encode(), data, f"\r\n--{boundary}--".encode()),
        )

    def _put_parts(self, data: memoryview, spool: str, path: str) -> None:
        """Uploads the bytes that no earlier attempt has stored. The object changes only with the last request."""
        metadata = _metadata(path, data)
        if url := self._unfinished_uploads.get((spool, path)):
            response = self._put_part(url, data, len(data))  # An empty part asks how much the store has.
        else:
            parameters = {"uploadType": "resumable", "name": metadata["name"]}
            response = self._call("POST", _upload_url(path), params=parameters, json=metadata)
            # The store may name another host than the endpoint that the user chose.
            url = f"{_upload_url(path)}?{urlsplit(response.headers['Location']).query}"
            self._unfinished_uploads[spool, path] = url
            response = self._put_part(url, data, 0)
        while response.status_code == _UPLOAD_INCOMPLETE:
            if (start := _stored_bytes(response)) >= len(data):
                raise OSError("the store has all bytes of the upload, but has not finished it")
            response = self._put_part(url, data, start)
        # An emulator can take the question above for the end of the upload, and then stores too little.
        if response.json().get("crc32c") != metadata["crc32c"]:
            raise _UploadLostError("the stored object has another checksum than the file")
        del self._unfinished_uploads[spool, path]

    def _put_part(self, url: str, data: memoryview, start: int) -> requests.Response:
        part = data[start : start + rest.PART_BYTES]
        span = f"{start}-{start + len(part) - 1}" if part else "*"
        headers = {"Content-Range": f"bytes {span}/{len(data)}"}
        try:
            response = self._call("PUT", url, headers=headers, data=rest.Body(part))
        except FileNotFoundError as error:
            raise _UploadLostError(f"the store no longer has the unfinished upload ({error})") from None
        if part:
            if response.status_code == _UPLOAD_INCOMPLETE and _stored_bytes(response) <= start:
                raise OSError("the store has kept nothing of a part of the upload")
            retry.stored_parts().add(start // rest.PART_BYTES)
        return response

    def _list(self, path: str, *, recursive: bool = True, page_size: int | None = None) -> Iterator[fs.FileInfo]:
        bucket, _, name = path.partition("/")
        parameters = {
            "delimiter": None if recursive else "/",
            "maxResults": page_size,
            "prefix": f"{name}/" if name else "",
            "fields": "items(name,size,updated),prefixes,nextPageToken",
        }
        while True:
            page = self._call("GET", f"/storage/v1/b/{quote(bucket)}/o", params=parameters).json()
            yield from (rest.folder_info(f"{bucket}/{prefix}") for prefix in page.get("prefixes", ()))
            yield from (_item_info(bucket, item) for item in page.get("items", ()))
            if not page.get("nextPageToken"):
                return
            parameters["pageToken"] = page["nextPageToken"]

    def _call(self, method: str, url: str, **options: Any) -> requests.Response:
        try:
            response = self._session.request(method, self._endpoint + url, timeout=rest.TIMEOUT_SECONDS, **options)
        except exceptions.GoogleAuthError as error:
            if error.retryable or isinstance(error.__cause__ or error, exceptions.TransportError):
                raise OSError(str(error)) from None
            raise PermissionError(f"access was denied; {self._advice} ({error})") from None
        if response.ok:
            return response
        cause = f"HTTP {response.status_code} {response.reason}"
        with suppress(ValueError, KeyError, TypeError):
            cause += f": {response.json()['error']['message']}"
        if response.status_code == 404:
            raise FileNotFoundError(cause)
        if response.status_code == 410 or "match calculated CRC32C" in cause:
            raise _UploadLostError(cause)
        if response.status_code == 412:
            raise rest.ConditionError(cause)
        if response.status_code == 416:
            raise rest.RangeError(cause)
        if response.status_code in (401, 403):
            raise PermissionError(f"access was denied; {self._advice} ({cause})")
        raise BadRequestError(cause) if response.status_code == 400 else OSError(cause)


def _endpoint(settings: dict[str, Any]) -> str:
    # pyarrow sets the scheme "http" for every anonymous client, but uses it only with another endpoint.
    if not settings["endpoint_override"]:
        return "https://storage.googleapis.com"
    return f"{settings['scheme'] or 'https'}://{settings['endpoint_override']}"


def _credentials(settings: dict[str, Any]) -> credentials.Credentials:
    # Like pyarrow, it never sends the machine's own credentials over a connection that is not encrypted.
    has_named_credentials = settings["access_token"] or settings["target_service_account"]
    if settings["anonymous"] or (_endpoint(settings).startswith("http:") and not has_named_credentials):
        return credentials.AnonymousCredentials()
    if settings["access_token"]:
        found = Credentials(settings["access_token"])
    else:
        try:
            found, _ = google.auth.default(_SCOPES)
        except exceptions.DefaultCredentialsError as error:
            raise PermissionError(f"{error} For a public bucket, write gs://anonymous@bucket/path") from None
    account = settings["target_service_account"]
    return impersonated_credentials.Credentials(found, account, _SCOPES) if account else found


def _object_url(path: str) -> str:
    bucket, _, name = path.partition("/")
    return f"/storage/v1/b/{quote(bucket)}/o/{quote(name, safe='')}"


def _upload_url(path: str) -> str:
    bucket, _, _ = path.partition("/")
    return f"/upload/storage/v1/b/{quote(bucket)}/o"


def _metadata(path: str, data: memoryview) -> dict[str, str]:
    """Describes a new object. Its checksum is the CRC-32C of TFRecord files, without their mask and rotation."""
    rotated = (masked_crc(data) - _CRC_MASK) & 0xFFFFFFFF
    crc = (rotated << 15 | rotated >> 17) & 0xFFFFFFFF
    _, _, name = path.partition("/")
    return {"name": name, "contentType": _CONTENT_TYPE, "crc32c": base64.b64encode(crc.to_bytes(4, "big")).decode()}


def _stored_bytes(response: requests.Response) -> int:
    """Returns how much of an incomplete upload the store has. That may be less than was sent."""
    stored = response.headers.get("Range")  # For example "bytes=0-99".
    return int(stored.rpartition("-")[2]) + 1 if stored else 0


def _item_info(bucket: str, item: dict[str, Any]) -> fs.FileInfo:
    path = f"{bucket}/{item['name']}"
    if path.endswith("/"):
        return rest.folder_info(path)
    modified = datetime.fromisoformat(item["updated"])
    return fs.FileInfo(path, fs.FileType.File, mtime=modified, size=int(item.get("size", 0)))
