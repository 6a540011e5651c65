"""The client for S3 and its clones, which uses botocore.

pyarrow's client cannot put conditionally. It also holds a global lock during each request, which hangs a forked child.
"""

import encodings.idna  # noqa: F401 (the first request would import it, and a fork at that moment could hang the child)
import mmap
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import botocore.session
import urllib3
from botocore import UNSIGNED, credentials, exceptions, httpsession, loaders, parsers, utils
from botocore.config import Config
from pyarrow import fs

from readers.storage.stores import rest, retry
from readers.storage.stores.client import MAX_REQUESTS, BadRequestError, Stamp, delaying_forks
from readers.storage.stores.s3_settings import S3Settings
from readers.threads import parallel_map

_MAX_PARTS = 10_000
_MAX_COPY_BYTES = 5_000_000_000
# A server may say nothing while it copies an object or joins the parts of one.
_SLOW_OPERATIONS = (".CopyObject", ".CompleteMultipartUpload")
_SLOW_SECONDS = 600
_NO_DELAY = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
_MIN_EXPECT_BYTES = 1 << 20  # Only for a larger body is it worth a round trip to ask whether the store wants it.

_ADVICE = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role in use"
_ANONYMOUS_ADVICE = "check that the bucket is public, or set AWS_ACCESS_KEY_ID or a profile: no credentials were sent"
_EXPIRED = "the session token has expired; renew AWS_SESSION_TOKEN, or the profile's credentials"
_EXPIRED_CODES = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
# These come with a status that otherwise means that the request itself is wrong.
_TRANSIENT_CODES = (
    *("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),
    *("NoSuchUpload", "InvalidPart", "Throttling"),
)
_TRANSIENT_ERRORS = (
    *(exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError),
    *(exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError),
    *(parsers.ResponseParserError, urllib3.exceptions.HTTPError),
)

# It keeps the descriptions of the services. Reading them again for each client would be most of a client's cost.
_loader = loaders.create_loader()


class _ExpiredError(PermissionError):
    pass


class _UnsupportedError(BadRequestError):
    pass


class S3Client(rest.ObjectClient):
    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings
        with _translate_errors(_ADVICE):
            self._connection = _Connection(settings)

    def first_files(self, path: str, count: int) -> list[str]:
        if path.partition("/")[0].endswith("--x-s3"):  # A directory bucket lists its keys in no order.
            return sorted(entry.base_name for entry in self._list(path, recursive=False) if entry.is_file)[:count]
        return super().first_files(path, count)

    def put(self, spool: str, path: str, scratch: str) -> None:
        size = os.path.getsize(spool)
        if size > rest.PART_BYTES:
            self._put_parts(spool, size, path)
        else:
            self._send("put_object", spool, 0, size, **_object(path))

    def copy(self, source: str, target: str, size: int) -> bool:
        if size > _MAX_COPY_BYTES:
            return False
        try:
            self._call("copy_object", **_object(target), CopySource=_object(source))
        except _UnsupportedError:
            return False
        return True

    def remove_if_empty(self, path: str) -> None:
        """Deletes the markers that other tools have written. This client writes none."""
        with suppress(FileNotFoundError):
            markers = []
            for entry in self._list(path):
                if entry.is_file:
                    return
                markers.append(entry.path)
            for marker in sorted(markers, reverse=True):  # The deepest comes first.
                self.delete(marker)

    def _find(self, path: str) -> fs.FileInfo:
        head = self._head(path)
        if head.get("ContentType", "").startswith("application/x-directory"):  # Clones with real folders.
            return rest.folder_info(path)
        return fs.FileInfo(path, fs.FileType.File, mtime=head.get("LastModified"), size=head["ContentLength"])

    def _download(self, path: str, headers: dict[str, str]) -> tuple[bytes, str | None, str | None]:
        reply = self._call("get_object", **_object(path), **headers)
        return reply["Body"], reply.get("ContentRange"), reply.get("ETag")

    def _stamp(self, path: str) -> Stamp:
        head = self._head(path)
        return Stamp(head["ContentLength"], head.get("ETag"))

    def _put_if(self, spool: str, path: str, version: str | None) -> None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self._send("put_object", spool, 0, os.path.getsize(spool), **_object(path), **condition)
        except _UnsupportedError:
            self.put(spool, path, "")

    def _delete(self, path: str) -> None:
        self._call("delete_object", **_object(path))

    def _head(self, path: str) -> dict[str, Any]:
        try:
            return self._call("head_object", **_object(path))
        except BadRequestError:
            # The reply to a HEAD has no body, so only a GET can tell the cause, such as an expired token.
            with suppress(rest.RangeError):
                self._download(path, {"Range": "bytes=0-0"})
        return self._call("head_object", **_object(path))

    def _put_parts(self, spool: str, size: int, path: str) -> None:
        """Uploads a file in parts. The object changes only with the last request."""
        part_bytes = rest.PART_BYTES * -(-size // (rest.PART_BYTES * _MAX_PARTS))
        upload = _object(path) | {"UploadId": self._call("create_multipart_upload", **_object(path))["UploadId"]}
        progress = retry.stored_parts()

        def put_part(start: int) -> dict[str, Any]:
            number = start // part_bytes + 1
            reply = self._send("upload_part", spool, start, min(part_bytes, size - start), PartNumber=number, **upload)
            progress.add(start)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            parts = parallel_map(put_part, range(0, size, part_bytes), rest.UPLOAD_THREADS)
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except BaseException:
            with suppress(OSError):  # The store would keep the parts, and charge for them.
                self._call("abort_multipart_upload", **upload)
            raise

    def _send(self, operation: str, spool: str, start: int, length: int, **parameters: Any) -> dict[str, Any]:
        """Calls an operation whose body is a range of a file."""
        with _map_range(spool, start, length) as body:
            # Every clone knows this checksum, unlike botocore's default, and a bucket with Object Lock needs one.
            return self._call(
                operation, Body=body, ContentLength=length, ContentMD5=rest.content_md5(body), **parameters
            )

    def _list(self, path: str, *, recursive: bool = True, page_size: int | None = None) -> Iterator[fs.FileInfo]:
        bucket, _, name = path.partition("/")
        parameters: dict[str, Any] = {} if recursive else {"Delimiter": "/"}
        if page_size:
            parameters["MaxKeys"] = page_size
        while True:
            page = self._call("list_objects_v2", Bucket=bucket, Prefix=f"{name}/" if name else "", **parameters)
            token = page.get("NextContinuationToken")
            if "IsTruncated" not in page or (page["IsTruncated"] and not token):
                raise OSError("the reply is not a complete listing")
            yield from (rest.folder_info(f"{bucket}/{item['Prefix']}") for item in page.get("CommonPrefixes", ()))
            yield from (_item_info(bucket, item) for item in page.get("Contents", ()))
            if not page["IsTruncated"]:
                return
            parameters["ContinuationToken"] = token

    def _call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Returns the reply to an operation of botocore. Its `Body`, if it has one, is bytes."""
        if not parameters["Bucket"]:
            raise BadRequestError("a path on S3 must start with a bucket")
        connection = self._connection
        try:
            with _translate_errors(_ADVICE if connection.credentials else _ANONYMOUS_ADVICE):
                reply = getattr(connection.client, operation)(**parameters)
                if "Body" in reply:
                    reply["Body"] = reply["Body"].read()
                return reply
        except PermissionError as error:
            may_help = isinstance(error, _ExpiredError) or not connection.credentials
            if may_help and self._find_other_credentials(connection):
                raise OSError("the credentials have changed during the request") from None
            raise

    def _find_other_credentials(self, old: "_Connection") -> bool:
        """botocore looks for credentials only once, but another program may have renewed those of a profile."""
        with _translate_errors(_ADVICE):
            new = _Connection(self._settings)
            if new.current_keys() in (None, old.current_keys()):
                return False
        self._connection = new
        return True


class _Connection:
    """The credentials that botocore found, and a client that uses them. It leaves retries to seqrecords."""

    def __init__(self, settings: S3Settings) -> None:
        session = _new_session(settings)
        if settings.keys:
            session.set_credentials(*settings.keys)
        elif settings.role:
            session.register_component("credential_provider", credentials.CredentialResolver([_AssumedRole(settings)]))
        # Without credentials, a public bucket can still be read.
        self.credentials = None if settings.anonymous else session.get_credentials()
        config = Config(
            signature_version=None if self.credentials else UNSIGNED,
            retries={"mode": "standard", "total_max_attempts": 1},
            parameter_validation=False,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"addressing_style": "virtual"} if settings.virtual_addressing else None,
        )
        with delaying_forks():
            self.client = session.create_client(
                "s3", endpoint_url=settings.endpoint, use_ssl=settings.use_tls, config=config
            )
            tls = httpsession.create_urllib3_context()
            tls.sslsocket_class = _TlsSocket
            if settings.verify_certificates and self.client.meta.endpoint_url.startswith("https:"):
                _load_certificates(tls, settings, session.get_config_variable("ca_bundle"))
        proxies = self.client.meta.config.proxies or utils.get_environ_proxies(self.client.meta.endpoint_url)
        seconds = settings.read_seconds or rest.TIMEOUT_SECONDS
        usual, slow = (_HttpSession(settings, tls, proxies, limit) for limit in (seconds, max(seconds, _SLOW_SECONDS)))

        def send(request: Any, event_name: str, **_: Any) -> Any:
            return (slow if event_name.endswith(_SLOW_OPERATIONS) else usual).send(request)

        self.client.meta.events.register("before-sign.s3", _send_small_body_at_once)
        self.client.meta.events.register("before-send.s3", send)

    def current_keys(self) -> object:
        return self.credentials.get_frozen_credentials() if self.credentials else None


class _HttpSession(httpsession.URLLib3Session):
    """Sends requests with certificates that are already loaded. botocore would load them for each connection."""

    def __init__(self, settings: S3Settings, tls: ssl.SSLContext, proxies: dict[str, str], read_seconds: float) -> None:
        self._tls = tls
        # urllib3 also uses the first timeout for sending each piece of a body.
        timeouts = (settings.connect_seconds or rest.TIMEOUT_SECONDS, read_seconds)
        super().__init__(settings.verify_certificates, proxies, timeouts, 2 * MAX_REQUESTS, _NO_DELAY)

    def _get_ssl_context(self) -> ssl.SSLContext:
        return self._tls

    def _setup_ssl_cert(self, conn: Any, url: str, verify: bool) -> None:
        conn.cert_reqs = "CERT_REQUIRED" if verify else "CERT_NONE"


class _TlsSocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        """Delays forks while OpenSSL computes, when it holds global locks, but not while it waits for the server."""
        seconds = self.gettimeout()
        self.setblocking(False)
        try:
            while True:
                try:
                    with delaying_forks():
                        return super().do_handshake()
                except ssl.SSLWantReadError:
                    is_ready = urllib3.util.wait_for_read(self, seconds)
                except ssl.SSLWantWriteError:
                    is_ready = urllib3.util.wait_for_write(self, seconds)
                if not is_ready:
                    raise TimeoutError("the TLS handshake timed out")
        finally:
            self.settimeout(seconds)


class _AssumedRole(credentials.CredentialProvider):
    """Gets temporary credentials for a role with the default credentials, and renews them before they expire."""

    METHOD = "assume-role"

    def __init__(self, settings: S3Settings) -> None:
        session = _new_session(settings)
        source = session.get_credentials()
        if source is None:
            raise PermissionError(f"no credentials were found with which to assume {settings.role}; {_ADVICE}")
        arguments = {"RoleSessionName": settings.role_session, "ExternalId": settings.external_id}
        self._fetcher = credentials.AssumeRoleCredentialFetcher(
            partial(session.create_client, verify=settings.ca_file),
            source,
            settings.role,
            {name: value for name, value in arguments.items() if value},
        )

    def load(self) -> credentials.Credentials:
        return credentials.DeferredRefreshableCredentials(self._fetcher.fetch_credentials, self.METHOD)


def _new_session(settings: S3Settings) -> botocore.session.Session:
    session = botocore.session.Session()
    session.register_component("data_loader", _loader)
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    if settings.region:
        session.set_config_variable("region", settings.region)
    if settings.proxy:
        session.set_default_client_config(Config(proxies={"http": settings.proxy, "https": settings.proxy}))
    return session


def _load_certificates(tls: ssl.SSLContext, settings: S3Settings, configured_file: str | None) -> None:
    """Trusts the certificates that the settings or the environment name, and otherwise those of the system."""
    file, folder = settings.ca_file, settings.ca_folder
    if folder and not os.path.isdir(folder):
        raise BadRequestError(f"the folder of certificates {folder} does not exist")
    if not file and not folder:
        system = ssl.get_default_verify_paths()
        file = configured_file or os.environ.get("REQUESTS_CA_BUNDLE")
        if not file:
            file, folder = system.cafile or httpsession.get_cert_path(True), system.capath
    try:
        tls.load_verify_locations(file, folder)
    except OSError as error:
        raise BadRequestError(f"cannot load the certificates in {file}: {error}") from None


def _send_small_body_at_once(request: Any, **_: Any) -> None:
    if int(request.headers.get("Content-Length", 0)) < _MIN_EXPECT_BYTES:
        del request.headers["Expect"]


def _parse_time(value: Any) -> datetime:
    """Parses the two formats of S3 directly, because botocore's parser would be most of the cost of a listing."""
    try:
        return datetime.fromisoformat(value) if value.endswith("Z") else parsedate_to_datetime(value)
    except (AttributeError, ValueError):
        return utils.parse_timestamp(value)


@contextmanager
def _map_range(path: str, start: int, length: int) -> Iterator[mmap.mmap | bytes]:
    """Yields a range of a file, which botocore can read like a file of its own."""
    if not length:
        yield b""
        return
    with open(path, "rb") as file, mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as mapped:
        yield mapped


def _object(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    if not key:
        raise IsADirectoryError("it is a bucket, not a file")
    return {"Bucket": bucket, "Key": key}


def _item_info(bucket: str, item: dict[str, Any]) -> fs.FileInfo:
    path = f"{bucket}/{item['Key']}"
    if path.endswith("/"):
        return rest.folder_info(path)
    return fs.FileInfo(path, fs.FileType.File, mtime=item.get("LastModified"), size=item["Size"])


@contextmanager
def _translate_errors(advice: str) -> Iterator[None]:
    """Turns the errors of botocore into those that `Client` describes."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _error_of_reply(error.response, advice) from None
    except _TRANSIENT_ERRORS as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        remedy = "; to trust that server, set tls_ca_file_path or AWS_CA_BUNDLE" if is_untrusted else ""
        raise OSError(f"{error}{remedy}") from None
    except UnicodeError:
        raise
    # A file that is not found here is one of this machine, such as a token. It says nothing about the store.
    except (exceptions.BotoCoreError, ValueError, FileNotFoundError) as error:
        raise BadRequestError(str(error)) from None
    except RuntimeError as error:
        if "still expired" in str(error):  # botocore knows the end of the credentials, and sent no request.
            raise _ExpiredError(_EXPIRED) from None
        raise


def _error_of_reply(reply: dict[str, Any], advice: str) -> OSError:
    status, details = reply["ResponseMetadata"]["HTTPStatusCode"], reply.get("Error", {})
    code = details.get("Code") or ""
    cause = f"HTTP {status} {details.get('Message') or ''}".strip() + (f" [{code}]" if code[:1].isalpha() else "")
    if code in _EXPIRED_CODES:
        return _ExpiredError(f"{_EXPIRED} ({cause})")
    if status in (401, 403) or code == "InvalidToken":
        return PermissionError(f"access was denied; {advice} ({cause})")
    if status == 501 or code == "NotImplemented":
        return _UnsupportedError(cause)
    # With 409, S3 says that another write of the same key was under way, and that the request can be sent again.
    if status >= 500 or status in (408, 409, 429) or code in _TRANSIENT_CODES:
        return OSError(cause)
    if status == 404:
        return FileNotFoundError("the bucket does not exist" if code == "NoSuchBucket" else cause)
    if status == 412:
        return rest.ConditionError(cause)
    return rest.RangeError(cause) if status == 416 else BadRequestError(cause)
