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
from seqrecords.remote.errors import unwrap_errors
from seqrecords.remote.progress import Progress, watch_progress
from seqrecords.remote.runner import TaskRunner, raise_failure
from seqrecords.shuffle.encoding import PlacedPart, encode_part, place_parts
from seqrecords.spark import outcomes
from seqrecords.spark.sessions import count_slots, find_session, spark_context
from seqrecords.spark.shipping import for_workers, ship
from seqrecords.spark.shuffle import BYTES_PER_SPARK_TASK, write_shuffled
from seqrecords.tasks.engine import DeferredJob, OnRows, T, Work
from seqrecords.tasks.plan import Task, count_input_bytes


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
        shares = self._divide(list(enumerate(tasks)), work.input_bytes)
        with _translate_errors(), watch_progress(work.folder, on_rows) as progress:
            run = partial(_run_shares, outcomes.new_runner(work.folder), partial(_run_task, work, progress))
            if work.folder and (context := spark_context(self._session)):  # An RDD needs no query plan and no shuffle.
                function = for_workers(self._deployment, lambda own: map(pickle.dumps, run(own)))
                results = context.parallelize(shares, len(shares)).mapPartitions(function)
                return work.merge(raise_failure(map(pickle.loads, results.collect())))
            function = for_workers(self._deployment, lambda own: outcomes.as_batches(run(outcomes.values_in(own))))
            results = self._distribute(shares).mapInArrow(function, outcomes.SCHEMA)
            return outcomes.collect_merged(results, self._deployment, work.merge)

    def shuffle(self, job: Job, tasks: Sequence[Task], on_rows: OnRows) -> list[Receipt]:
        shares, runner = self._divide(place_parts(tasks), count_input_bytes(tasks)), outcomes.new_runner(job.work)
        with _translate_errors(), watch_progress(job.work, on_rows, stages=2) as progress:

            def encode(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
                return _run_shares(runner, partial(_encode_part, job, progress), outcomes.values_in(batches))

            return write_shuffled(self._distribute(shares), encode, self._deployment, runner, job, progress)

    def _divide(self, tasks: Sequence[Any], input_bytes: int) -> list[bytes]:
        """Returns a pickled list of tasks for each Spark task. There are few, because each has a fixed cost."""
        slots = self.slots()
        rounds = 1 if self._workers else max(1, math.ceil(input_bytes / (slots * BYTES_PER_SPARK_TASK)))
        count = min(len(tasks), slots * rounds)
        return [pickle.dumps(tasks[i::count]) for i in range(count)]

    def _distribute(self, shares: list[bytes]) -> Any:
        # `repartition` assigns rows round-robin, which is even only if they all come from one partition.
        frame = self._session.createDataFrame([(share,) for share in shares], outcomes.SCHEMA)
        return frame.coalesce(1).repartition(len(shares))


def _run_shares(runner: TaskRunner, run: Callable[[Any], Iterable[Any]], shares: Iterable[bytes]) -> Iterator[Any]:
    for share in shares:
        for task in pickle.loads(share):
            yield from runner.run(partial(run, task))


def _run_task(work: Work[T], progress: Progress, numbered: tuple[int, Any]) -> Iterator[T]:
    number, task = numbered
    with progress.counting(f"task-{number}") as on_rows:
        yield work.run(task, on_rows)


def _encode_part(job: Job, progress: Progress, placed: PlacedPart) -> Iterator[Any]:
    with progress.counting(f"part-{placed[0].number}") as on_rows:
        yield from encode_part(job, placed, on_rows)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raises the seqrecords error that made a Spark job fail. Other failures count as transient."""
    try:
        with unwrap_errors():
            yield
    except Error:
        raise
    except Exception as error:  # For example, an executor was lost.
        raise TransientError(f"Spark failed: {_summarize_failure(str(error))}") from error


def _summarize_failure(text: str) -> str:
    """Returns the line in which Spark says why the job ended, or else the first line that is not blank."""
    match = re.search(r"Job aborted.*|Job \d+ cancelled.*", text) or re.search(r"\S.*", text)
    return match[0] if match else ""
