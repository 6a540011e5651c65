"""What stands in for Dataflow: its endpoint on loopback, and a worker's Python that lacks this package.

Beam's client looks for credentials unless it has --no_auth, asks gcloud unless it has --region, and asks Cloud Storage
about its buckets unless its endpoint is on localhost. `flags` gives all three, and `loopback_only` holds it to that.
"""

import http.server
import inspect
import json
import os
import subprocess
import sys
import threading
import venv
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path


def run_here(staging):
    """Runs a staged pipeline in this process. The worker is sent this function's source."""
    from pathlib import Path

    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.portability import python_urns
    from apache_beam.portability.api import beam_runner_api_pb2
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    job = beam_runner_api_pb2.Pipeline.FromString(Path(staging, "pipeline.pb").read_bytes())
    for environment in job.components.environments.values():
        environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
    FnApiRunner().run_via_runner_api(job, PipelineOptions([]))


_watches = []


def _audit(event, arguments):
    if not _watches:
        return
    host = None
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event == "socket.connect":
        host = arguments[1][0]
    elif event == "subprocess.Popen" and "gcloud" in str(arguments[0]):
        host = "gcloud"
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        _watches[-1].append(host)
        raise PermissionError(f"a test tried to reach {host}")


sys.addaudithook(_audit)


@contextmanager
def loopback_only():
    """The clients swallow some errors, so attempts are also remembered."""
    _watches.append([])
    try:
        yield
    finally:
        assert not _watches.pop()


def flags(staging, port):
    return [
        "--runner=DataflowRunner",
        "--project=some-project",
        "--region=some-region",
        "--no_auth",
        f"--dataflow_endpoint=http://localhost:{port}",
        f"--staging_location={staging}",
        f"--temp_location={staging}",
        "--experiments=disable_logging_submission_environment",
    ]


@contextmanager
def service():
    """It keeps the `jobs` that are submitted and their `failures`, and answers with the state that `run` returns."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.jobs.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            try:
                state = server.run()
            except Exception as error:  # Left without an answer, the client would submit it again and again.
                server.failures.append(str(error))
                print(error)
                state = "JOB_STATE_FAILED"
            body = json.dumps({"id": "job-1", "currentState": state}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.jobs, server.failures, server.run = [], [], lambda: "JOB_STATE_DONE"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class Worker:
    """A fresh virtual environment that sees the packages of this one, all but seqrecords and those `lacking`."""

    def __init__(self, home, lacking=("azure", "botocore", "isal")):  # Beam's container does not have these.
        self.home = home
        venv.create(home, symlinks=True)
        (home / "others").mkdir()
        for entry in Path(metadata.distribution("pip").locate_file("")).iterdir():
            ours = "seqrecords" in entry.name or entry.name in ("seqcodecs", "readers", "pipelines")
            if not ours and entry.suffix != ".pth" and not entry.name.startswith(lacking):
                (home / "others" / entry.name).symlink_to(entry)
        (next(home.glob("lib/*/site-packages")) / "others.pth").write_text(str(home / "others"))

    def python(self, *arguments):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        command = [self.home / "bin/python", "-I", *arguments]
        return subprocess.run(command, cwd=self.home, env=variables, capture_output=True, text=True)

    def run(self, staging, then=""):
        """Installs the staged packages, as a container does when it starts, and runs the staged pipeline."""
        for name in (staging / "extra_packages.txt").read_text().split():
            installed = self.python("-m", "pip", "--isolated", "install", "--no-index", "--no-compile", staging / name)
            assert installed.returncode == 0, installed.stderr
        done = self.python("-c", f"{inspect.getsource(run_here)}\nrun_here({str(staging)!r})\n{then}")
        assert done.returncode == 0, done.stderr
