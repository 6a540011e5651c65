"""Data to put on a store, and the ways in which the tests of stores read it."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers.tfrecords import example, framed

_PATIENCE_SECONDS = 60


def noise(count, row_bytes, seed=0):
    """Returns a table that does not compress, so that few rows fill several blocks."""
    random = np.random.default_rng(seed)
    return pa.table({"id": range(count), "noise": [random.bytes(row_bytes) for _ in range(count)]})


def parquet_bytes(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return sink.getvalue().to_pybytes()


def tfrecord_bytes(ids):
    """Returns a file as another tool would write it."""
    return framed(*(example(id=number) for number in ids))


def copy_folder(folder, place):
    """Copies a local folder to a place, as a tool that writes no folder markers would."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            (place / str(path.relative_to(folder))).write(path.read_bytes())


def batch_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def start_python(code, *arguments, **options):
    """Starts a script that may import the tests' modules. All its output goes to `stdout`."""
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=Path(__file__).parents[3],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process, seconds=_PATIENCE_SECONDS):
    """Waits for a process, and returns its output. A process that hangs is killed, and fails the test."""
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return output


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.01)
