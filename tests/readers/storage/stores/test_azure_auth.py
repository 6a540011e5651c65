"""Each kind of credentials for Azure. Azurite checks the signatures, and the audience and the time of the tokens."""

import base64
import http.server
import json
import os
import pickle
import threading
import time
import traceback
import warnings
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import pytest
from azure import identity
from pyarrow import fs

import seqrecords
from readers.storage.locations import locate
from readers.storage.stores import retry
from seqcodecs import Error
from tests.helpers.converting import convert, ids, rows
from tests.services.dataflow import loopback_only
from tests.services.stores.servers import ACCOUNT, BUCKET, HOST, azure_with_key, new_place, start_azure_with_tls
from tests.services.stores.tls import key_and_certificate

RESOURCE = "https://storage.azure.com"


@pytest.fixture(autouse=True)
def _no_credentials_of_this_machine(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "IDENTITY_", "MSI_"))]:
        monkeypatch.delenv(name)
    with loopback_only():
        yield


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    pem.write_text("".join(key_and_certificate()))
    return start_azure_with_tls(pem), pem


@pytest.fixture
def url(tls_server, monkeypatch):
    """The URL of a new folder on a server that accepts tokens."""
    server, pem = tls_server
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    return f"abfs://{ACCOUNT}@{HOST}:{server.port}/{BUCKET}/{os.urandom(8).hex()}"


def make_token(resource):
    now = int(time.time())
    claims = {"aud": resource, "iss": "https://sts.windows.net/tenant/", "iat": now, "nbf": now - 60, "exp": now + 600}
    parts = [json.dumps(part).encode() for part in ({"alg": "RS256", "typ": "JWT"}, claims, "signature")]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


class TokenHandler(http.server.BaseHTTPRequestHandler):
    """Gives out tokens as the managed identity of an App Service does."""

    def do_GET(self):
        query = {name: value for name, (value,) in parse_qs(urlsplit(self.path).query).items()}
        self.server.queries.append(query)
        expiry = int(time.time()) + 3600
        token = {"access_token": make_token(query["resource"]), "expires_on": expiry, "token_type": "Bearer"}
        token["resource"] = query["resource"]
        body = json.dumps({"message": "no such identity"} if query.get("client_id") == "unknown" else token).encode()
        self.send_response(400 if query.get("client_id") == "unknown" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def token_queries(monkeypatch):
    with http.server.HTTPServer((HOST, 0), TokenHandler) as server:
        server.queries = []
        monkeypatch.setenv("IDENTITY_ENDPOINT", f"http://{HOST}:{server.server_port}/token")
        monkeypatch.setenv("IDENTITY_HEADER", "header")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.queries
        finally:
            server.shutdown()


@pytest.fixture
def answer_az(tmp_path, monkeypatch):
    """Puts a stand-in for Azure's command line on the PATH. The function sets the token and its lifetime."""
    (tmp_path / "az").write_text(f"#!/bin/sh\ncat '{tmp_path}/answer'\n")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def answer(token, seconds=3600):
        expiry = int(time.time()) + seconds
        local_expiry = time.strftime("%Y-%m-%d %H:%M:%S.000000", time.localtime(expiry))
        text = json.dumps({"accessToken": token, "expires_on": expiry, "expiresOn": local_expiry})
        (tmp_path / "answer").write_text(text if token else "offline")

    return answer


@pytest.mark.parametrize(("query", "client_id"), [("", None), ("?client_id=trainer", "trainer")])
def test_the_identity_of_the_machine_writes_and_reads_with_one_token_for_all_threads(
    url, token_queries, query, client_id
):
    convert(rows(0, 8), url + query, shards=8)
    token_queries.clear()
    assert ids(url + query) == list(range(8))
    assert [query.get("client_id") for query in token_queries] == [client_id]


def test_refused_credentials_fail_at_once_and_name_the_cause(url, token_queries, answer_az):
    with pytest.raises(Error, match=r"access was denied; check .*no such identity"):
        seqrecords.load(f"{url}?client_id=unknown")
    with pytest.raises(Error, match=r"access was denied; check .*EnvironmentCredential"):
        seqrecords.load(f"{url}?credential_kind=environment")
    with pytest.raises(Error, match=r"access was denied; check .*tenant_id"):
        seqrecords.load(f"{url}?credential_kind=workload_identity")
    with pytest.raises(Error, match=r"access was denied; check .*HTTP 403"):
        seqrecords.load(f"{url}?credential_kind=anonymous")
    answer_az(token := make_token("https://another.invalid"))
    with pytest.raises(Error, match=r"access was denied; check .*HTTP 403") as caught:
        seqrecords.load(f"{url}?credential_kind=cli")
    assert token not in "".join(traceback.format_exception(caught.value))


def test_a_token_is_renewed_and_a_failure_to_renew_it_is_an_outage(url, answer_az, monkeypatch):
    monkeypatch.setattr(retry, "_QUIET_SECONDS", 0)
    answer_az(make_token(RESOURCE), seconds=0)
    convert(rows(0, 4), f"{url}?credential_kind=cli")
    data = seqrecords.load(f"{url}?credential_kind=cli")
    answer_az(None)
    messages = []

    def end_outage(message, *_):
        messages.append(str(message))
        answer_az(make_token(RESOURCE))

    with warnings.catch_warnings(action="always", category=UserWarning):
        monkeypatch.setattr(warnings, "showwarning", end_outage)
        assert data.to_arrow() == rows(0, 4)
    assert any("the token could not be renewed" in message for message in messages)


def test_the_secret_of_a_url_goes_to_the_library_as_it_was_meant(url, answer_az):
    answer_az(make_token(RESOURCE))
    with mock.patch.object(identity, "ClientSecretCredential", return_value=identity.AzureCliCredential()) as made:
        convert(rows(0, 4), f"{url}?tenant_id=tenant&client_id=client&client_secret=a%2Bb~c")
    made.assert_called_with("tenant", "client", "a+b~c")


def test_no_token_is_fetched_without_tls(token_queries):
    with pytest.raises(Error, match="without TLS, Azure needs a SAS token"):
        seqrecords.load(f"{new_place('azure').shown}?enable_tls=false")
    assert not token_queries


def test_a_given_file_system_is_used_for_its_endpoint_and_its_key():
    place = new_place("azure")
    path, filesystem = f"{BUCKET}/{place.path}", azure_with_key(place.server.port)
    convert(rows(0, 4), place)
    data = seqrecords.load(path, filesystem=filesystem)
    assert pickle.loads(pickle.dumps(data)).to_arrow() == rows(0, 4)
    with mock.patch("os.getpid", return_value=0):
        assert data.to_arrow() == rows(0, 4)
    with pytest.raises(Error, match=r"access was denied; check .*HTTP 403"):
        seqrecords.load(path, filesystem=azure_with_key(place.server.port, b"another key"))


def test_a_given_file_system_that_hides_its_settings_is_used_itself_but_not_after_a_fork():
    place = new_place("azure")
    filesystem, path = fs.FileSystem.from_uri(f"{place}&background_writes=false")
    convert(rows(0, 4), place)
    data = seqrecords.load(path, filesystem=filesystem)
    assert data.to_arrow() == rows(0, 4)
    with mock.patch("os.getpid", return_value=0), pytest.raises(Error, match="pass its URL instead of filesystem="):
        data.to_arrow()


@pytest.mark.parametrize(
    ("root", "endpoint"),
    [
        ("abfss://data@me.dfs.core.windows.net", "me.blob.core.windows.net"),
        ("abfss://data@me.blob.core.windows.net", "me.blob.core.windows.net"),
        ("abfs://me.blob.core.windows.net/data", "me.blob.core.windows.net"),
        ("abfss://data@me.dfs.core.chinacloudapi.cn", "me.blob.core.chinacloudapi.cn"),
        ("abfss://me.dfs.core.usgovcloudapi.net/data", "me.blob.core.usgovcloudapi.net"),
        ("abfss://data@dfs.z12.dfs.storage.azure.net:443", "dfs.z12.blob.storage.azure.net:443"),
        ("abfss://data@onelake.dfs.fabric.microsoft.com", "onelake.blob.fabric.microsoft.com"),
        ("abfss://data@westus-onelake.dfs.fabric.microsoft.com", "westus-onelake.blob.fabric.microsoft.com"),
        ("abfss://data@api.onelake.fabric.microsoft.com", "api.onelake.fabric.microsoft.com"),
        ("abfs://me@127.0.0.1:1/data", "127.0.0.1:1/me"),
    ],
)
def test_the_url_of_an_account_leads_to_its_blob_endpoint(monkeypatch, root, endpoint):
    urls = []

    def record(session, method, url, **options):
        urls.append(url)
        raise PermissionError("nothing is sent")

    monkeypatch.setattr("requests.Session.request", record)
    (file,) = locate([f"{root}/a b?sv=1&sig=a%2Bb"])
    assert (file.path, str(file)) == ("data/a b", f"{root}/a b")
    with pytest.raises(Error, match="nothing is sent"):
        file.read()
    assert urls == [f"https://{endpoint}/data/a%20b?sv=1&sig=a%2Bb"]
