"""Ctrl-C ends a process whose request is stalled."""

import signal
import threading
from contextlib import ExitStack

import pytest

from readers import threads
from tests.helpers.converting import convert
from tests.services.stores.marks import quick_remote_stores
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import finish, noise, parquet_bytes, start_python, wait_until

PRELUDE = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits a handler that ignores it.
import seqrecords
from readers.storage.stores import rest
from seqrecords.__main__ import main
rest.TIMEOUT_SECONDS = 3600  # A process that waits for a stalled request fails the test.
"""
TRAINING = """
for batch in seqrecords.load(sys.argv[1]).shuffle(0).batches(4):
    pass
"""
CATCHING = """
try:
    loop = iter(seqrecords.load(sys.argv[1]).batches(4))
    next(loop)
except KeyboardInterrupt:
    sys.exit(5)
"""
COMMAND = "sys.exit(main(sys.argv[1:]))"


def is_range(request):
    return bool(request.range) and request.range != "bytes=0-11"


def is_shard(request):
    return ".tfrecord" in request.target


def is_upload(request):
    return request.method in ("PUT", "POST") and is_shard(request)


def test_ctrl_c_waits_for_the_threads_that_it_cancels(monkeypatch):
    """A thread that was still inside pyarrow when Python ended would abort the process."""
    monkeypatch.setattr(threads, "_JOIN_TIMEOUT_SECONDS", 60)
    all_started = threading.Barrier(2)
    ended = []

    def work(number):
        all_started.wait()
        try:
            threads.sleep(0.1)
            if number == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threads.sleep(60)
        finally:
            threading.Event().wait(0.3 if number == 0 else 0)
            ended.append(number)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.parallel_map(work, [0, 1])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sorted(ended) == [0, 1]


@quick_remote_stores("gcs")
def test_ctrl_c_ends_the_process_whatever_is_stalled(remote_store):
    convert(noise(20, 10_000), remote_store / "records", shards=2)
    (remote_store / "a.parquet").write(parquet_bytes(noise(20, 10_000), row_group_size=5))
    cases = [
        (TRAINING, ["/records"], is_shard, -signal.SIGINT),
        (CATCHING, ["/a.parquet"], is_range, 5),
        (COMMAND, ["convert", "--input", "/a.parquet", "--output", "/out", "--shards", "2"], is_upload, 1),
        (COMMAND, ["restore", "--input", "/records", "--output", "/restored"], is_shard, 1),
    ]
    with ExitStack() as stack:
        runs = []
        for script, words, is_stalled, exit_code in cases:
            proxy = stack.enter_context(Proxy(remote_store.server.port))
            proxy.fault = lambda request, is_stalled=is_stalled: "stall" if is_stalled(request) else None
            arguments = [remote_store.through(proxy) / word[1:] if word[0] == "/" else word for word in words]
            process = start_python(PRELUDE + script, *arguments)
            stack.callback(process.kill)
            runs.append((process, proxy, is_stalled, exit_code))
        for process, proxy, is_stalled, exit_code in runs:
            wait_until(lambda: any(map(is_stalled, proxy.requests)) or process.poll() is not None)  # noqa: B023
            process.send_signal(signal.SIGINT)
            output = finish(process)
            assert process.returncode == exit_code, output
