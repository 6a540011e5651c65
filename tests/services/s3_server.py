"""A real S3 server on loopback: SeaweedFS. Import the `s3` fixture by name; one server serves the whole run."""

import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from pyarrow import fs

BUCKET, KEY, SECRET = "tests", "test-key", "test/secret+1"
running = ExitStack()  # conftest.py closes it.


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@functools.cache
def variables():
    """Starts the server, and returns the environment variables that make clients use only this server."""
    home = Path(tempfile.mkdtemp(prefix="weed-"))
    # The tests do not use the admin key, because the server creates a missing bucket for an admin.
    users = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in {"admin": ["Admin"], KEY: ["Read", "Write", "List"]}.items()
    ]
    (home / "s3.json").write_text(json.dumps({"identities": users}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = ports | {
        "dir": home,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 30,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": home / "filer.sock",
        "s3": "true",
        "s3.config": home / "s3.json",
        "s3.localSocket": home / "s3.sock",
        "s3.port.iceberg": 0,
    }
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())],
            cwd=home,
            env={
                "PATH": os.environ["PATH"],
                "HOME": str(home),
                "TMPDIR": str(home),
                "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",
            },
            stdout=log,
            stderr=log,
        )
    running.callback(_stop, server, ports, home)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    _wait_for(server, endpoint, ports["s3.port"], home / "log")
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _wait_for(server, endpoint, port, log):
    deadline = time.monotonic() + 120
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            store = fs.S3FileSystem(
                access_key="admin",
                secret_key=SECRET,
                region="us-east-1",
                endpoint_override=endpoint,
                allow_bucket_creation=True,
            )
            store.create_dir(BUCKET)
            with store.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"ready")
            return
        except OSError as error:
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start: {error}\n{log.read_text()[-3000:]}") from None
            time.sleep(0.1)


def _stop(server, ports, home):
    server.kill()  # A graceful shutdown takes many seconds.
    server.wait()
    shutil.rmtree(home)
    for port in ports.values():  # SeaweedFS has no flag for the location of these sockets.
        for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            path.unlink(missing_ok=True)


@pytest.fixture
def s3(monkeypatch):
    """Returns a new, empty S3 URL. Processes that are already running must be given `variables()` explicitly."""
    if not shutil.which("weed"):
        pytest.skip("the S3 tests need SeaweedFS, and there is no weed on the PATH")
    for name, value in variables().items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"
