"""The Spark engine: its workers read Parquet and write shards themselves, so no row passes through the JVM."""

import math
import pickle
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from readers.udf.function import Function
from seqcodecs import Error
from seqcodecs.errors import TransientError

from ..remote.guard import Guard, raise_failure
from ..tasks.engine import DeferredJob, OnRows, T, Work
from . import outcomes
from .outcomes import TaskRunner
from .sessions import find_session, spark_context
from .shipping import for_workers, ship

_BYTES_PER_SPARK_TASK = 128_000_000
_PIECE_BYTES = 16 << 20  # Spark Connect limits the size of a row.

_slots_by_session: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class SparkEngine:
    deferred: DeferredJob | None = None

    def __init__(self, workers: int | None, functions: Sequence[Function]) -> None:
        self._workers = workers
        self._session = find_session(workers)
        self._for_workers = partial(for_workers, ship(self._session, *functions))

    def slots(self) -> int:
        if self._workers:
            return self._workers
        if context := spark_context(self._session):
            return int(context.defaultParallelism)
        if self._session not in _slots_by_session:
            # Spark Connect has no call for this number, but it divides a range into that many partitions.
            with _translate_errors():
                last_row = self._session.range(1 << 16).selectExpr("spark_partition_id()").tail(1)[0]
            _slots_by_session[self._session] = last_row[0] + 1
        return _slots_by_session[self._session]

    def run(self, work: Work[T], tasks: Sequence[Any], on_rows: OnRows) -> T:
        shares = self._divide(tasks, work.input_bytes)
        run_shares = partial(_run_shares, TaskRunner(work.folder), work)
        with _translate_errors():
            if work.folder and (context := spark_context(self._session)):  # An RDD needs no query plan and no shuffle.
                results = context.parallelize(shares, len(shares)).mapPartitions(self._for_workers(run_shares))
                return work.merge(raise_failure(map(pickle.loads, results.collect())))
            # One last Spark task merges the results, so the driver receives only one.
            results = self._map(self._distribute(shares), run_shares).repartition(1)
            pieces = self._map(results, partial(_merge, work.merge)).collect()
        return next(raise_failure([pickle.loads(b"".join(row[0] for row in pieces))]))

    def _divide(self, tasks: Sequence[Any], input_bytes: int) -> list[bytes]:
        """Returns a pickled list of tasks for each Spark task. There are few, because each has a fixed cost."""
        slots = self.slots()
        rounds = 1 if self._workers else max(1, math.ceil(input_bytes / (slots * _BYTES_PER_SPARK_TASK)))
        count = min(len(tasks), slots * rounds)
        return [pickle.dumps(tasks[i::count]) for i in range(count)]

    def _distribute(self, shares: list[bytes]) -> Any:
        # `repartition` assigns rows round-robin, which is even only if they all come from one partition.
        frame = self._session.createDataFrame([(share,) for share in shares], outcomes.SCHEMA)
        return frame.coalesce(1).repartition(len(shares))

    def _map(self, frame: Any, function: Callable[[Iterable[bytes]], Iterable[bytes]]) -> Any:
        return frame.mapInArrow(self._for_workers(partial(_on_batches, function)), outcomes.SCHEMA)


def _on_batches(
    function: Callable[[Iterable[bytes]], Iterable[bytes]], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    return map(outcomes.as_batch, function(outcomes.values_in(batches)))


def _run_shares(runner: TaskRunner, work: Work[Any], shares: Iterable[bytes]) -> Iterator[bytes]:
    def run(task: Any) -> list[Any]:
        return [work.run(task, lambda rows: None)]

    for share in shares:
        for task in pickle.loads(share):
            yield from map(pickle.dumps, runner.run(partial(run, task)))


def _merge(merge: Callable[[Iterable[T]], T], results: Iterable[bytes]) -> Iterator[bytes]:
    (outcome,) = Guard(None, retries=False).run(lambda: [merge(raise_failure(map(pickle.loads, results)))])
    merged = pickle.dumps(outcome)
    return (merged[start : start + _PIECE_BYTES] for start in range(0, len(merged), _PIECE_BYTES))


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raises the seqrecords error that made a Spark job fail. Other failures count as transient."""
    try:
        with outcomes.unwrap_errors():
            yield
    except Error:
        raise
    except Exception as error:  # For example, an executor was lost.
        raise TransientError(f"Spark failed: {_summarize_failure(str(error))}") from error


def _summarize_failure(text: str) -> str:
    """Returns the line in which Spark says why the job ended, or else the first line that is not blank."""
    match = re.search(r"Job aborted.*|Job \d+ cancelled.*", text) or re.search(r"\S.*", text)
    return match[0] if match else ""
