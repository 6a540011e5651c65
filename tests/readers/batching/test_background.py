"""The threads behind batches: they stay a bounded way ahead, pass errors on, and end when the loop does."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

import seqrecords
from readers.device import PREFETCH_BATCHES, prefetch_batches
from seqcodecs import Error
from tests.helpers.training import (
    FILE_KINDS,
    KINDS,
    CountingFileSystem,
    heavy,
    ids_of,
    reader_threads,
    store,
    wait_until_stable,
)

ROWS = 4000
BYTES = ROWS * 1024


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    table, folder = heavy(ROWS), tmp_path_factory.mktemp("background")
    return {kind: store(table, kind, folder, 20) for kind in KINDS}


@pytest.fixture(params=KINDS)
def data(request, sources):
    return seqrecords.load(sources[request.param]).shuffle(0, buffer_bytes=1_000_000)


@pytest.fixture
def started():
    """The reader's threads that have started during the test, and are still alive."""
    before = reader_threads()
    gc.disable()  # Threads must end without its help.
    yield lambda: reader_threads() - before
    gc.enable()


def test_threads_start_with_the_loop_and_end_with_it(data, started):
    batches = data.batches(500, epochs=30)
    assert not started()
    for step, _ in enumerate(batches):
        assert step or started()
    assert not started()


def test_break_ends_the_threads(data, started):
    for _ in data.batches(64, epochs=None):
        assert started()
        break
    assert not started()


def test_an_exception_in_the_loop_ends_the_threads(data, started):
    def train():
        for _ in data.batches(64, epochs=None):
            assert started()
            raise ArithmeticError

    # `_caught` keeps the traceback, and with it the loop's frame, alive. So does a debugger or a notebook.
    with pytest.raises(ArithmeticError) as _caught:
        train()
    assert not started()


def test_ctrl_c_reaches_a_loop_that_waits_and_ends_the_threads(data, started):
    def interrupting(table):
        if threading.current_thread() is not threading.main_thread():
            if once.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
        return table

    once = threading.Lock()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores the signal.
    try:
        with pytest.raises(KeyboardInterrupt):
            list(data.map(interrupting).batches(64, epochs=20))
    finally:
        signal.signal(signal.SIGINT, usual)
    assert not wait_until_stable(started)


def test_two_loops_over_the_same_batches_do_not_disturb_each_other(data):
    batches = data.batches(100)
    first, second = zip(*zip(batches, batches, strict=True), strict=True)
    assert ids_of(first) == ids_of(second) == ids_of(batches)


def test_an_error_in_the_background_arrives_in_its_turn_with_its_message(sources, started):
    def failing(table):
        if ROWS - 1 in table["id"].to_pylist():
            raise ArithmeticError("the last row is odd")
        return table

    seen = []
    with pytest.raises(Exception, match="the last row is odd"):
        seen.extend(seqrecords.load(sources["records"]).map(failing).batches(100))
    assert ids_of(seen) == ids_of(seqrecords.load(sources["records"]).batches(100))[: len(seen)] != []
    assert not started()


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_a_file_that_vanishes_is_named(kind, tmp_path, started):
    batches = seqrecords.load(folder := store(heavy(50), kind, tmp_path, 2)).shuffle(0).batches(10)
    list(batches)
    (path := max(Path(folder).glob("part*"))).unlink()
    with pytest.raises(Error, match=path.name):
        list(batches)
    assert not started()


@pytest.mark.parametrize("kind", FILE_KINDS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_reading_waits_for_a_slow_consumer(sources, kind, shuffled):
    data = (meter := CountingFileSystem()).load(sources[kind])
    batches = iter((data.shuffle(0, buffer_bytes=1_000_000) if shuffled else data).batches(64, epochs=1000))
    next(batches)
    assert BYTES / 2 < wait_until_stable(lambda: meter.bytes) < 40 * BYTES
    batches.close()


def test_a_batch_that_is_dropped_is_freed(data):
    batches = iter(data.batches(64, epochs=None))
    array = weakref.ref(next(batches)["noise"])
    assert array() is None
    batches.close()


def run(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)


def test_python_exits_cleanly_with_live_iterators(sources):
    script = """
import sys, seqrecords
live = [iter(seqrecords.load(path).shuffle(0).batches(64, epochs=None)) for path in sys.argv[1:]]
print([len(next(batches)["id"]) for batches in live])
"""
    result = run(script, *(sources[kind] for kind in FILE_KINDS))
    assert (result.returncode, result.stdout, result.stderr) == (0, "[64, 64, 64]\n", "")


@pytest.mark.parametrize("kind", ["records", "parquet"])
def test_memory_is_flat_over_epochs(sources, kind):
    script = """
import os, pathlib, sys, seqrecords
batches = seqrecords.load(sys.argv[1]).shuffle(0, buffer_bytes=1_000_000).batches(500, epochs=80)
for step, batch in enumerate(batches):
    if step in (8 * 20, 8 * 70):
        if sys.platform == "linux":  # A slim container has no ps.
            print(pathlib.Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])
        else:
            print(os.popen(f"ps -o rss= -p {os.getpid()}").read())
"""
    early, late = (int(kilobytes) * 1024 for kilobytes in run(script, sources[kind]).stdout.split())
    assert late - early < 20 * BYTES


def test_prefetching_runs_a_few_batches_ahead_and_closes_its_source(sources, started):
    moved = []
    batches = prefetch_batches(iter(seqrecords.load(sources["records"]).batches(64, epochs=None)), moved.append)
    next(batches)
    assert wait_until_stable(lambda: len(moved)) == 1 + PREFETCH_BATCHES
    batches.close()
    assert not started()
