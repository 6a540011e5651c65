"""Starts real servers on loopback: SeaweedFS for S3, fake-gcs-server for GCS, and Azurite for Azure.

A process has one server of each kind, which starts on first use. Each URL names its endpoint and its credentials, so
that no client looks for them elsewhere.
"""

import base64
import hmac
import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest
from pyarrow import fs

HOST, BUCKET, REGION = "127.0.0.1", "tests", "us-east-1"
KEY, SECRET = "test-key", "test/secret+1"  # For S3.
ACCOUNT, ACCOUNT_KEY = "account", b"test-account-key"  # For Azure.
REMOTE_KINDS = ("s3", "gcs", "azure")
KINDS = ("local", *REMOTE_KINDS)

_CACHE = Path(__file__).parents[3] / ".cache"
# The name of each server's program, and the folder where .ci/run installs it.
_PROGRAMS = {
    "s3": ("weed", _CACHE / "seaweedfs/bin"),
    "gcs": ("fake-gcs-server", _CACHE / "fake-gcs-server/bin"),
    "azure": ("azurite-blob", _CACHE / "azurite/node_modules/.bin"),
}
_START_SECONDS = 120

# pyarrow's client waits for many seconds if "100 Continue" and the reply arrive together, as they can for a request
# without a body. It also waits if the server has closed an idle connection, and Azurite's flag for that has no effect.
# Every ten minutes Azurite collects its garbage, and with many blobs it then answers no request for a long time.
_AZURITE_SETUP = """
const main = require("fs").realpathSync(process.argv[1]);
require(require("path").join(main, "../utils/constants")).DEFAULT_GC_INTERVAL_MS = 24 * 60 * 60 * 1000;
const http = require("http");
const createServer = http.createServer;
http.createServer = (...options) => {
  const server = createServer(...options);
  server.on("listening", () => (server.keepAliveTimeout = 0));
  server.on("checkContinue", (request, response) => {
    if (request.headers["content-length"] !== "0") response.writeContinue();
    server.emit("request", request, response);
  });
  return server;
};
"""

# Cloud clients ask a metadata address for credentials and regions unless told not to.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}

running = ExitStack()  # Closing it stops the servers.
_servers = {}
_starting = threading.Lock()


def _sign_sas(parameters, template):
    """Returns the parameters of a SAS with their signature. The template is the text that is signed."""
    parameters = parameters | {"se": "2099-01-01T00:00:00Z", "sv": "2019-12-12"}
    text = template.format(account=ACCOUNT, container=BUCKET, **parameters)
    return parameters | {"sig": base64.b64encode(hmac.digest(ACCOUNT_KEY, text.encode(), "sha256")).decode()}


# URLs have a SAS for the container, because with one for the account, Azurite fails every `delete_dir` with a 500.
# This kind cannot read the container's own properties, which `create_dir` does.
SAS = _sign_sas({"sp": "racwdl", "sr": "c"}, "{sp}\n\n{se}\n/blob/{account}/{container}\n\n\n\n{sv}\n{sr}" + "\n" * 6)
_ACCOUNT_SAS = _sign_sas({"sp": "rwc", "ss": "b", "srt": "c"}, "{account}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n")


@dataclass(frozen=True)
class Server:
    """The address of a running server, which has one bucket."""

    kind: str
    port: int

    def url(self, path, port=None):
        """Returns the complete URL of a path in the bucket. `port` is that of a proxy. The path is not quoted."""
        endpoint = f"{HOST}:{port or self.port}"
        if self.kind == "s3":
            root = f"s3://{KEY}:{quote(SECRET, safe='')}@{BUCKET}"
            settings = {"region": REGION, "scheme": "http", "endpoint_override": endpoint}
        elif self.kind == "gcs":
            root = f"gs://anonymous@{BUCKET}"
            settings = {"scheme": "http", "endpoint_override": endpoint}
        else:
            root = f"abfs://{ACCOUNT}@{endpoint}/{BUCKET}"
            settings = {"enable_tls": "false", **SAS}
        return f"{root}/{path}?{urlencode(settings, safe=':')}"


@dataclass(frozen=True)
class Place:
    """A file or folder, local or on a server. As a string or a path, it is the complete URL.

    `write`, `read` and `files` use pyarrow directly. They never go through a proxy, and write no folder markers.
    """

    path: str  # A local path, or a path in the server's bucket.
    server: Server | None = None
    proxy_port: int | None = None

    def __fspath__(self):
        return self.server.url(self.path, self.proxy_port) if self.server else self.path

    def __str__(self):
        return os.fspath(self)

    def __truediv__(self, name):
        return replace(self, path=f"{self.path}/{name}")

    @property
    def kind(self):
        return self.server.kind if self.server else "local"

    @property
    def shown(self):
        """Returns the URL as messages show it. Never open this URL: it lacks the endpoint and the credentials."""
        if self.kind == "local":
            return self.path
        if self.kind == "s3":
            return f"s3://{BUCKET}/{self.path}"
        return str(self).rpartition("?")[0]

    def through(self, proxy):
        """Returns the same place, reached through a proxy."""
        if not self.server:
            raise ValueError("a local path cannot go through a proxy")
        return replace(self, proxy_port=proxy.port)

    def write(self, data):
        filesystem, path = self._connect()
        if not self.server:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        with filesystem.open_output_stream(path, compression=None) as file:
            file.write(data)

    def read(self):
        return _read(*self._connect())

    def files(self):
        """Returns the contents of all files below this folder, by relative path, in sorted order."""
        filesystem, path = self._connect()
        infos = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
        paths = sorted(info.path for info in infos if info.is_file)
        return {file[len(path) + 1 :]: _read(filesystem, file) for file in paths}

    def _connect(self):
        """Returns a file system and the path on it. The client is new, so that forks never share its sockets."""
        if not self.server:
            return fs.LocalFileSystem(), self.path
        return fs.FileSystem.from_uri(self.server.url(""))[0], f"{BUCKET}/{self.path}"


def _read(filesystem, path):
    with filesystem.open_input_stream(path, compression=None) as file:
        return file.read()


def find_program(kind):
    """Returns the path of a server's program, or None if it is not installed."""
    name, folder = _PROGRAMS[kind]
    return shutil.which(name) or shutil.which(name, path=folder)


def server(kind):
    """Returns the server of a kind, and starts it if needed. Skips the test if its program is not installed."""
    with _starting:
        if kind not in _servers:
            _servers[kind] = _start(kind, *_SETUPS[kind])
            running.callback(_servers.pop, kind)
        return _servers[kind]


def new_place(kind):
    """Returns a new place that has no files. It does not exist yet, not even as a local folder."""
    if kind != "local":
        return Place(uuid.uuid4().hex, server(kind))
    parent = os.path.realpath(tempfile.mkdtemp(prefix="store-"))
    running.callback(shutil.rmtree, parent, ignore_errors=True)
    return Place(f"{parent}/store")


def start_azure_with_tls(pem):
    """Starts another server for Azure, which also accepts tokens. `pem` is a file with a key and its certificate."""

    def configure(home):
        port, arguments, variables = _configure_azurite(home)
        return port, [*arguments, "--oauth", "basic", "--cert", str(pem), "--key", str(pem)], variables

    return _start("azure", configure, partial(_create_azure_container, tls=ssl.create_default_context(cafile=pem)))


def azure_with_key(port, key=ACCOUNT_KEY):
    """Returns pyarrow's file system for the whole account on Azurite."""
    settings = {f"{api}_storage_authority": f"{HOST}:{port}" for api in ("blob", "dfs")}
    settings |= {f"{api}_storage_scheme": "http" for api in ("blob", "dfs")}
    return fs.AzureFileSystem(ACCOUNT, account_key=base64.b64encode(key).decode(), **settings)


def _start(kind, configure, create_bucket):
    program = find_program(kind)
    if not program:
        pytest.skip(f"the {kind} tests need {_PROGRAMS[kind][0]} on the PATH; .ci/run installs it")
    home = Path(tempfile.mkdtemp(prefix=f"{kind}-"))
    running.callback(shutil.rmtree, home)
    port, arguments, variables = configure(home)
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            [program, *arguments],
            cwd=home,
            env={"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home), **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    running.callback(process.wait)
    running.callback(process.kill)  # A graceful shutdown takes many seconds.
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            socket.create_connection((HOST, port)).close()
            create_bucket(port)
            return Server(kind, port)
        except OSError as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{program} did not start: {error}\n{(home / 'log').read_text()[-3000:]}") from None
            time.sleep(0.1)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _configure_seaweedfs(home):
    """Returns the port, the arguments and the environment variables of the server."""
    # The tests do not use the admin key, because the server creates a missing bucket for an admin.
    users = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in {"admin": ["Admin"], KEY: ["Read", "Write", "List"]}.items()
    ]
    (home / "s3.json").write_text(json.dumps({"identities": users}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    running.callback(_remove_seaweedfs_sockets, ports.values())
    flags = ports | {
        "dir": home,
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 100,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": home / "filer.sock",
        "s3": "true",
        "s3.config": home / "s3.json",
        "s3.localSocket": home / "s3.sock",
        "s3.port.iceberg": 0,
    }
    arguments = ["server", *(f"-{name}={value}" for name, value in flags.items())]
    return ports["s3.port"], arguments, {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}


def _remove_seaweedfs_sockets(ports):
    for port in ports:  # SeaweedFS has no flag for the location of these sockets.
        for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            path.unlink(missing_ok=True)


def _configure_fake_gcs(home):
    (port,) = _free_ports(1)
    flags = {
        "scheme": "http",
        "host": HOST,
        "port": port,
        "backend": "memory",
        "external-url": f"http://{HOST}:{port}",
        "public-host": f"{HOST}:{port}",
        "log-level": "error",
    }
    return port, [f"-{name}={value}" for name, value in flags.items()], {}


def _configure_azurite(home):
    (port,) = _free_ports(1)
    switches = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    accounts = f"{ACCOUNT}:{base64.b64encode(ACCOUNT_KEY).decode()}"
    (home / "setup.js").write_text(_AZURITE_SETUP)
    variables = {"AZURITE_ACCOUNTS": accounts, "NODE_OPTIONS": "--require ./setup.js"}
    return port, ["--blobHost", HOST, "--blobPort", str(port), *switches], variables


def _create_s3_bucket(port):
    admin = fs.S3FileSystem(
        access_key="admin",
        secret_key=SECRET,
        region=REGION,
        endpoint_override=f"http://{HOST}:{port}",
        allow_bucket_creation=True,
    )
    admin.create_dir(BUCKET)
    # After its first write, a new server delays all others until it is about 15 s old. No test should see that delay.
    for _ in range(2):
        with admin.open_output_stream(f"{BUCKET}/ready") as file:
            file.write(b"ready")


def _create_gcs_bucket(port):
    _request(port, "POST", "/storage/v1/b", json.dumps({"name": BUCKET}))


def _create_azure_container(port, tls=None):
    _request(port, "PUT", f"/{ACCOUNT}/{BUCKET}?restype=container&{urlencode(_ACCOUNT_SAS)}", tls=tls)


_SETUPS = {
    "s3": (_configure_seaweedfs, _create_s3_bucket),
    "gcs": (_configure_fake_gcs, _create_gcs_bucket),
    "azure": (_configure_azurite, _create_azure_container),
}


def _request(port, method, target, body=None, tls=None):
    connect = partial(http.client.HTTPSConnection, context=tls) if tls else http.client.HTTPConnection
    with closing(connect(HOST, port, timeout=_START_SECONDS)) as connection:
        connection.request(method, target, body)
        reply = connection.getresponse()
        if reply.status >= 300:
            raise RuntimeError(f"{method} {target} failed with status {reply.status}: {reply.read()}")


@pytest.fixture(params=KINDS)
def store(request):
    """Returns a new, empty place on the local disk, and on each server."""
    return new_place(request.param)


@pytest.fixture(params=REMOTE_KINDS)
def remote_store(request):
    """Returns a new, empty place on each server."""
    return new_place(request.param)


def pytest_sessionfinish():
    """Stops the servers. A worker of pytest-xdist may not live to run exit handlers."""
    running.close()
