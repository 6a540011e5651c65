"""The Spark engine: its workers read Parquet and write shards themselves, so no row passes through the JVM."""

import math
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from readers.udf.function import Function
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqrecords.job.job import Job, Receipt
from seqrecords.remote.guard import raise_failure
from seqrecords.shuffle.encoding import encode_part, place_parts
from seqrecords.spark import outcomes
from seqrecords.spark.outcomes import TaskRunner
from seqrecords.spark.sessions import count_slots, find_session, spark_context
from seqrecords.spark.shipping import for_workers, ship
from seqrecords.spark.shuffle import write_shuffled
from seqrecords.tasks.engine import DeferredJob, OnRows, T, Work
from seqrecords.tasks.plan import Task, count_input_bytes

_BYTES_PER_SPARK_TASK = 128_000_000


class SparkEngine:
    deferred: DeferredJob | None = None

    def __init__(self, workers: int | None, functions: Sequence[Function]) -> None:
        self._workers = workers
        self._session = find_session(workers)
        self._deployment = ship(self._session, *functions)

    def slots(self) -> int:
        with _translate_errors():
            return self._workers or count_slots(self._session)

    def run(self, work: Work[T], tasks: Sequence[Any], on_rows: OnRows) -> T:
        shares = self._divide(tasks, work.input_bytes)
        run_shares = partial(_run_shares, TaskRunner(work.folder), work)
        with _translate_errors():
            if work.folder and (context := spark_context(self._session)):  # An RDD needs no query plan and no shuffle.
                function = for_workers(self._deployment, run_shares)
                results = context.parallelize(shares, len(shares)).mapPartitions(function)
                return work.merge(raise_failure(map(pickle.loads, results.collect())))
            function = for_workers(self._deployment, partial(_on_batches, run_shares))
            results = self._distribute(shares).mapInArrow(function, outcomes.SCHEMA)
            return outcomes.collect_merged(results, self._deployment, work.merge)

    def shuffle(self, job: Job, tasks: Sequence[Task], on_rows: OnRows) -> list[Receipt]:
        shares, runner = self._divide(place_parts(tasks), count_input_bytes(tasks)), TaskRunner(job.work)
        encode = partial(_encode_shares, runner, job)
        with _translate_errors():
            return write_shuffled(self._distribute(shares), encode, self._deployment, runner, job)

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


def _encode_shares(runner: TaskRunner, job: Job, batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    for share in outcomes.values_in(batches):
        for part in pickle.loads(share):
            yield from runner.run(partial(encode_part, job, part))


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
