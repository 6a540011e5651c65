"""Epochs that also count their CPU seconds under Python's lock. The process must have preloaded lock_clock.cc."""

import ctypes
import os
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import seqrecords
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.tuning import drain


def seconds_with_lock(work: Callable[[], object]) -> float:
    clock = ctypes.PyDLL(None).seconds_with_lock
    clock.restype = ctypes.c_double
    start = clock()
    work()
    return float(clock() - start)


def check_clock() -> None:
    """Raise unless the clock tells Python from native code. It cannot if Python calls its own functions directly."""

    def share(work: Callable[[], object]) -> float:
        start = time.thread_time()
        return seconds_with_lock(work) / (time.thread_time() - start)

    noise = os.urandom(1 << 20)
    if share(lambda: sum(range(1_000_000))) < 0.9 or share(lambda: zlib.compress(noise)) > 0.1:
        raise RuntimeError("this Python's lock cannot be watched; use one that was built with --enable-shared")


def epoch(source: str, folder: str, way: str, batch_size: int) -> Trial:
    """`way` is "NumPy", or a method of Batches."""
    check_clock()
    batches = seqrecords.load(folder).shuffle(0).batches(batch_size, pad=True)
    loader: Iterable[Any] = batches if way == "NumPy" else getattr(batches, way)()
    counts = {}

    def run() -> None:
        counts["locked"] = seconds_with_lock(lambda: drain(loader))

    def check() -> None:
        ids = np.concatenate([np.asarray(batch["id"]) for batch in loader])
        if not np.array_equal(np.sort(ids), pq.read_table(source, columns=["id"])["id"]):
            raise values.Mismatch("the epoch has other rows")

    return Trial(run, check, counts=counts.copy)
