"""What the client for Google Cloud Storage does by itself: endpoints, credentials and encodings."""

import gzip
import http.server
import json
import os
import pickle
import ssl
import threading
import warnings
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import requests
from pyarrow import fs

import seqrecords
from readers.storage.locations import locate
from readers.storage.stores import gcs, rest
from readers.storage.upload import publish_bytes
from seqcodecs import Error
from seqrecords.commands import compact, describe, drop, verify
from tests.helpers.converting import convert, ids, rows
from tests.services.dataflow import loopback_only
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import parquet_bytes, tfrecord_bytes
from tests.services.stores.servers import BUCKET, HOST, new_place
from tests.services.stores.tls import key_and_certificate


@pytest.fixture(autouse=True)
def _no_credentials_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.delenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", raising=False)
    with loopback_only():
        yield


@pytest.fixture
def place():
    return new_place("gcs")


class GateHandler(http.server.BaseHTTPRequestHandler):
    """Gives out tokens, and passes on to the store the requests that have a valid one."""

    def handle_request(self):
        gate = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/token":
            if gate.token_failures:
                return self.reply(*gate.token_failures.pop(0))
            gate.tokens.append(f"token-{len(gate.tokens)}")
            return self.reply(200, {"access_token": gate.tokens[-1], "expires_in": 3600})
        if self.headers.get("Authorization", "").removeprefix("Bearer ") not in gate.tokens[gate.expired_tokens :]:
            return self.reply(401, {"error": {"message": "Invalid Credentials"}})
        if gate.rejects:
            return self.reply(400, {"error": {"message": "Invalid argument"}})
        headers = {name: self.headers[name] for name in ("Range", "Content-Type") if name in self.headers}
        answer = requests.request(self.command, gate.store + self.path, data=body, headers=headers)
        kept = {name: answer.headers[name] for name in ("Content-Range", "X-Goog-Generation") if name in answer.headers}
        return self.reply(answer.status_code, answer.content, kept)

    do_GET = do_POST = do_DELETE = handle_request

    def reply(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Gate(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def gate(place, tmp_path, monkeypatch):
    """A server with TLS in front of the store, and a service account whose tokens come from it."""
    key, certificate = key_and_certificate()
    (tmp_path / "server.pem").write_text(key + certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    with Gate((HOST, 0), GateHandler) as gate:
        gate.socket = context.wrap_socket(gate.socket, server_side=True)
        gate.tokens, gate.expired_tokens, gate.token_failures, gate.rejects = [], 0, [], False
        gate.store, gate.endpoint = f"http://{HOST}:{place.server.port}", f"{HOST}:{gate.server_port}"
        gate.url = f"gs://{BUCKET}/{place.path}?endpoint_override={gate.endpoint}"
        account = {
            "type": "service_account",
            "project_id": "some-project",
            "client_email": "tests@some-project.invalid",
            "private_key": key,
            "token_uri": f"https://{gate.endpoint}/token",
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "server.pem"))
        threading.Thread(target=gate.serve_forever, args=(0.01,)).start()
        try:
            yield gate
        finally:
            gate.shutdown()


def test_a_service_account_writes_and_reads_and_renews_its_token(gate, place):
    convert(rows(0, 4), gate.url)
    data = seqrecords.load(gate.url)
    (file,) = locate([gate.url])
    file.exists()
    gate.expired_tokens = len(gate.tokens)
    assert data.to_arrow() == rows(0, 4)
    publish_bytes(b"sent twice", file / "_note", file)
    assert (place / "_note").read() == b"sent twice"


def test_an_outage_of_the_token_server_is_tried_again_and_a_refusal_is_not(gate, place, monkeypatch):
    monkeypatch.setattr("google.auth._exponential_backoff.time", SimpleNamespace(sleep=lambda seconds: None))
    convert(rows(0, 4), place)
    data = seqrecords.load(gate.url)
    gate.expired_tokens, gate.token_failures = len(gate.tokens), [(503, {})] * 4
    with warnings.catch_warnings(action="ignore"):
        assert data.to_arrow() == rows(0, 4)
    gate.token_failures = [(400, {"error": "invalid_grant"})]
    with pytest.raises(Error, match=r"access was denied; check GOOGLE_APPLICATION_CREDENTIALS.*invalid_grant"):
        seqrecords.load(gate.url)


def test_missing_or_wrong_credentials_are_explained(gate, monkeypatch, tmp_path):
    with pytest.raises(Error, match=r"check that the bucket is public.*401"):
        seqrecords.load(gate.url.replace("//", "//anonymous@") + "&scheme=https")
    (tmp_path / "account.json").write_text("{}")
    with pytest.raises(Error, match=r"account\.json"):
        seqrecords.load(gate.url)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    with pytest.raises(Error, match="write gs://anonymous@bucket/path"):
        seqrecords.load(gate.url)


def test_a_request_that_the_store_calls_invalid_is_not_tried_again(gate, place):
    convert(rows(0, 4), place)
    data = seqrecords.load(gate.url)
    gate.rejects = True
    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(Error, match="Invalid argument"):
        data.to_arrow()


def test_a_given_file_system_is_used_for_its_endpoint_and_its_token(gate, place):
    convert(rows(0, 4), place)
    gate.tokens.append("my-token")
    expiry = datetime.now(UTC) + timedelta(hours=1)
    given = fs.GcsFileSystem(
        access_token="my-token", credential_token_expiration=expiry, endpoint_override=gate.endpoint
    )
    data = seqrecords.load(place.path, filesystem=fs.SubTreeFileSystem(BUCKET, given))
    assert pickle.loads(pickle.dumps(data)).to_arrow() == rows(0, 4)
    assert ids(f"gs://{BUCKET}/{place.path}", filesystem=given) == [0, 1, 2, 3]
    assert gate.tokens == ["my-token"]
    gate.expired_tokens = 1
    with pytest.raises(Error, match="access was denied") as caught:
        data.to_arrow()
    assert "my-token" not in str(caught.value)


def test_the_credentials_of_the_machine_are_not_sent_without_tls(gate, place):
    convert(rows(0, 4), place)
    assert ids(str(place).replace("anonymous@", "")) == [0, 1, 2, 3]
    assert not gate.tokens


def test_a_public_bucket_is_read_with_tls(monkeypatch):
    urls = []

    def record(session, method, url, **options):
        urls.append(url)
        raise PermissionError("nothing is sent")

    monkeypatch.setattr(gcs.AuthorizedSession, "request", record)
    with pytest.raises(Error, match="nothing is sent"):
        seqrecords.load("gs://anonymous@bucket/a.parquet")
    assert urls == ["https://storage.googleapis.com/storage/v1/b/bucket/o/a.parquet"]


def test_an_object_with_the_content_encoding_gzip_is_read_as_it_is_stored(place):
    stored = gzip.compress(tfrecord_bytes(range(50)))
    name = quote(f"{place.path}/data.gz", safe="")
    url = f"http://{HOST}:{place.server.port}/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={name}"
    requests.post(f"{url}&contentEncoding=gzip", data=stored).raise_for_status()
    (file,) = locate([place / "data.gz"])
    assert file.read() == stored
    assert file.read_range(5, 10)[0] == stored[5:15]
    assert ids(place) == list(range(50))


@pytest.mark.parametrize("fault", ["refuse", "cut", "lose", "miss"])
def test_an_upload_goes_on_from_the_bytes_that_are_stored(place, monkeypatch, fault):
    monkeypatch.setattr(rest, "PART_BYTES", 100)
    data, sent = os.urandom(350), []
    body = rest.Body
    monkeypatch.setattr(rest, "Body", lambda part: sent.append(len(part)) or body(part))
    for failing, size in enumerate([100, 100, 100, 50], start=1):  # The first request starts the upload.
        sent.clear()
        with Proxy(place.server.port, fault=lambda request, n=failing: fault if request.number == n else None) as proxy:
            (file,) = locate([place.through(proxy) / str(failing)])
            publish_bytes(data, file, file.parent)
        assert (place / str(failing)).read() == data
        # After a 404, the store no longer has the upload.
        sent_twice = {"refuse": size, "cut": size // 2, "lose": 0, "miss": 100 * (failing - 1) + size}[fault]
        assert sum(sent) == len(data) + sent_twice


def test_an_upload_that_an_emulator_ends_too_early_starts_again(place, monkeypatch):
    monkeypatch.setattr(rest, "PART_BYTES", 100)
    data, parts = os.urandom(350), []

    def fail_once(part, body=rest.Body):
        parts.append(part)
        if len(parts) == 2:
            raise ConnectionResetError
        return body(part)

    monkeypatch.setattr(rest, "Body", fail_once)
    (file,) = locate([place])
    publish_bytes(data, file, file.parent)
    assert place.read() == data


def test_a_split_that_was_copied_to_a_bucket_of_its_name_is_a_dataset_of_its_own(place, tmp_path, capsys):
    source = tmp_path / "source.parquet"
    source.write_bytes(parquet_bytes(rows(0, 8)))
    convert(source, place, split={"train": 1}, split_by="id", partition_by="day", shards=2)
    endpoint = f"http://{HOST}:{place.server.port}"
    requests.post(f"{endpoint}/storage/v1/b", json={"name": "train"}).raise_for_status()
    for name, data in (place / "train").files().items():
        query = {"uploadType": "media", "name": name}
        requests.post(f"{endpoint}/upload/storage/v1/b/train/o", params=query, data=data).raise_for_status()
    with Proxy(place.server.port) as proxy:
        bucket = f"gs://anonymous@train?scheme=http&endpoint_override={HOST}:{proxy.port}"
        assert describe.main([bucket, "--history"]) == 0
        assert verify.main([bucket, "--against", str(source)]) == 0
        assert compact.main([bucket]) == 0
        assert drop.main([bucket, "day=a"]) == 0
        assert set(seqrecords.load(bucket).to_arrow()["day"].to_pylist()) == {"b"}
        assert verify.main([bucket, "--against", str(source)]) == 1
        assert "which has all" not in capsys.readouterr().err
        assert all("/b/train" in request.target for request in proxy.requests)
