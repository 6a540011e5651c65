"""The Spark engine: its workers read Parquet and write shards themselves, so no row passes through the JVM."""

import pickle
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.errors import TransientError

from ..job.job import Job, Receipt
from ..tasks.engine import RunTasks
from ..tasks.plan import Task
from ..tasks.run import run_task
from . import outcomes
from .bootstrap import Deployment
from .outcomes import TaskRunner
from .sessions import context_of, find_session
from .shipping import for_workers, ship

_BYTES_PER_SPARK_TASK = 128_000_000

_slots: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def engine(job: Job, inputs: Sequence[Location], arguments: Sequence[str]) -> RunTasks:
    session = find_session(job.options.workers)
    return partial(_run_tasks, session, ship(session, job.transform), job)


def _run_tasks(
    session: Any, deployment: Deployment, job: Job, tasks: Sequence[Task], on_rows: Callable[[int], object]
) -> list[Receipt]:
    try:
        with outcomes.unwrapping():
            count = min(len(tasks), job.options.workers or _spark_tasks(tasks, _slots_of(session)))
            shares = [pickle.dumps(tasks[at::count]) for at in range(count)]
            receipts = outcomes.receipts_of(_map(session, deployment, TaskRunner(job), shares))
    except Error:
        raise
    except Exception as error:  # Such as a lost executor.
        cause = re.search(r"Job aborted.*|Job \d+ cancelled.*", str(error)) or re.search(r"\S.*|$", str(error))
        raise TransientError(f"Spark failed: {cause and cause[0]}") from error
    on_rows(sum(receipt.rows_read for receipt in receipts))
    return receipts


def _spark_tasks(tasks: Sequence[Task], slots: int) -> int:
    """Each has a fixed cost, so they are few, in whole rounds of the cluster's slots."""
    files = {fragment.file for task in tasks for part in task for fragment in part.fragments if fragment.file}
    return slots * max(1, -(-sum(file.size for file in files) // (slots * _BYTES_PER_SPARK_TASK)))


def _slots_of(session: Any) -> int:
    if context := context_of(session):
        return int(context.defaultParallelism)
    if session not in _slots:  # Spark Connect tells it only by how it divides a range.
        _slots[session] = session.range(1 << 16).selectExpr("spark_partition_id()").tail(1)[0][0] + 1
    return _slots[session]


def _map(session: Any, deployment: Deployment, runner: TaskRunner, shares: list[bytes]) -> list[bytes]:
    """One Spark task for each share, which it alone is sent."""
    if context := context_of(session):  # An RDD needs no query plan and no shuffle.
        function = for_workers(deployment, partial(_run_shares, runner))
        return context.parallelize(shares, len(shares)).mapPartitions(function).collect()
    # Rows are dealt out in turn, which is even only if they come from one partition.
    frame = session.createDataFrame([(share,) for share in shares], "share binary").coalesce(1).repartition(len(shares))
    done = frame.mapInArrow(for_workers(deployment, partial(_run_batches, runner)), outcomes.COLUMN)
    return [row[0] for row in done.collect()]


def _run_shares(runner: TaskRunner, shares: Iterable[bytes]) -> Iterator[bytes]:
    for share in shares:
        for task in pickle.loads(share):
            yield runner.run(partial(run_task, runner.job, task))


def _run_batches(runner: TaskRunner, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    shares = (share for batch in batches for share in batch[0].to_pylist())
    return map(outcomes.as_batch, _run_shares(runner, shares))
