"""Runs conversions in processes that are killed at a chosen step of their work on the file system.

They are forked from a separate server process, which has no threads or clients that a fork would break. Requests that a
command sends together go one after the other here, so a step is the same one in every run.
"""

import importlib
import itertools
import json
import os
import signal
import subprocess
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from pyarrow import fs

from readers import threads
from readers.storage import upload
from readers.storage.locations import locate
from readers.storage.stores import arrow
from readers.storage.stores.azure import AzureClient
from readers.storage.stores.gcs import GcsClient
from readers.storage.stores.local import LocalClient
from readers.storage.stores.s3 import S3Client
from seqrecords import conversion
from seqrecords.commands.clean import clean
from seqrecords.job.options import make_options
from seqrecords.maintenance.compaction import compact
from seqrecords.maintenance.deletion import delete
from seqrecords.maintenance.partitions import drop
from seqrecords.tasks import run
from tests.helpers.converting import convert


@contextmanager
def emulate_store(store, step=int):
    """Makes local folders behave like pyarrow's "hdfs", where replacing a file takes two steps."""
    local = fs.LocalFileSystem()

    def move(_, source, target):
        Path(target).unlink(missing_ok=True)
        step()
        local.move(source, target)

    def open_output_stream(_, path, metadata):
        stream = local.open_output_stream(path, compression=None)
        step()
        return stream

    def delegate(name):
        return lambda _, *arguments: getattr(local, name.removesuffix("_selector"))(*arguments)

    methods = {name: delegate(name) for name in fs.FileSystemHandler.__abstractmethods__} | {
        "get_type_name": lambda _: store,
        "create_dir": lambda _, path, recursive: local.create_dir(path),
        "move": move,
        "open_output_stream": open_output_stream,
    }
    with ExitStack() as stack:
        if store:
            wrapped = fs.PyFileSystem(type("Handler", (fs.FileSystemHandler,), methods)())
            stack.enter_context(mock.patch.object(conversion, "locate", partial(locate, filesystem=wrapped)))
        yield


def _send_in_turn(backwards):
    """Replaces `parallel_map` everywhere. With `backwards`, what it would run at the same time goes last to first."""
    real = threads.parallel_map

    def in_turn(function, items, threads=threads.IO_THREADS):
        direction = -1 if backwards and threads > 1 else 1
        return [function(item) for item in list(items)[::direction]][::direction]

    for name, module in list(sys.modules.items()):
        if name.startswith(("readers.", "seqrecords.")) and vars(module).get("parallel_map") is real:
            module.parallel_map = in_turn


def _convert(request):
    """Runs one conversion until the requested step kills it, and prints the number of each part that finishes."""
    steps = itertools.count()

    def step():
        if next(steps) == request["step"]:
            os.kill(os.getpid(), signal.SIGKILL)

    def stepping(function):
        return lambda *arguments: (step(), function(*arguments))[1]

    def publish_receipt(text, *places):
        upload.publish_bytes(text, *places)
        print(json.loads(text)["number"], flush=True)

    os.environ |= request["variables"]
    os.fsync = lambda descriptor: None  # A kill loses nothing that the system has been given.
    _send_in_turn(request["backwards"])
    run.publish_bytes = publish_receipt
    for client in (LocalClient, arrow.FileSystemClient, S3Client, GcsClient, AzureClient):
        for name in ("put", "put_if", "copy", "delete", "remove_if_empty"):
            setattr(client, name, stepping(getattr(client, name)))
    with emulate_store(request["store"], step), warnings.catch_warnings(action="ignore"):
        run_command(request["source"], request["output"], request["options"])


def run_command(source, output, options):
    """Converts `source`. If that is "drop", "delete", "compact" or "clean", runs this command instead."""
    if not isinstance(source, str) or source not in ("drop", "delete", "compact", "clean"):
        return convert(source, output, workers=1, **options)
    options = options | {"quiet": True}
    if source in ("drop", "delete"):
        return (drop if source == "drop" else delete)(output, options.pop("where"), make_options(options))
    return (compact if source == "compact" else clean)(output, make_options(options))


def _serve():
    for name in ("pandas", "tenacity", "multiprocessing.synchronize"):  # Otherwise every child would import them.
        importlib.import_module(name)

    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                _convert(json.loads(line))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print("exit", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


@pytest.fixture(scope="module")
def kill():
    """Yields a function that runs a conversion and kills it at a given step.

    The function returns the numbers of the finished parts, or None if the conversion ended before that step.
    """
    command, pipe = [sys.executable, "-m", "tests.services.killing"], subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, text=True) as server:

        def run_until(step, source, output, options, store=None, backwards=True):
            variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "TMPDIR"))}
            request = {"step": step, "source": source, "output": output, "options": options, "store": store}
            request |= {"variables": variables, "backwards": backwards}
            print(json.dumps(request, default=str), file=server.stdin, flush=True)
            finished = set()
            while not (line := server.stdout.readline()).startswith("exit"):
                finished.add(int(line))
            code = int(line.split()[1])
            assert code in (0, -signal.SIGKILL)
            return finished if code else None

        yield run_until


if __name__ == "__main__":
    _serve()
