"""Exchanges the runs of a shuffled conversion with Spark's own shuffle, and writes their shards."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel

from seqcodecs.wire.encoder import BATCH_BYTES
from seqrecords.job.job import Job, Receipt
from seqrecords.remote.progress import Progress
from seqrecords.remote.runner import TaskRunner
from seqrecords.shuffle.encoding import in_pieces
from seqrecords.shuffle.groups import Groups, Summary
from seqrecords.shuffle.runs import Run
from seqrecords.shuffle.writing import combine_receipts, write_received
from seqrecords.spark import outcomes
from seqrecords.spark.batch_size import small_arrow_batches
from seqrecords.spark.bootstrap import Deployment
from seqrecords.spark.sessions import count_slots
from seqrecords.spark.shipping import for_workers

_SCHEMA = f"{outcomes.SCHEMA}, number long"
_NOT_A_RUN = -1
BYTES_PER_SPARK_TASK = 128_000_000

Encode = Callable[[Iterable[pa.RecordBatch]], Iterable[Any]]
"""Takes the batches of a partition, and yields runs, and summaries or failures."""


def write_shuffled(
    frame: Any, encode: Encode, deployment: Deployment, runner: TaskRunner, job: Job, progress: Progress
) -> list[Receipt]:
    # The groups depend on all summaries, so the runs wait on the executors' disks until those are there.
    encoded = frame.mapInArrow(for_workers(deployment, partial(_encode, encode)), _SCHEMA)
    encoded.persist(StorageLevel.DISK_ONLY)
    try:
        summary = outcomes.collect_merged(encoded.where(f"number = {_NOT_A_RUN}"), deployment, Summary.merge)
        groups = Groups(summary, job.options)
        # Spark assigns the groups by a hash, so it needs several tasks for each slot to keep all of them busy.
        by_size = math.ceil(sum(group.memory for group in groups.all) / BYTES_PER_SPARK_TASK)
        count = job.options.workers or min(2 * len(groups.all), max(4 * count_slots(frame.sparkSession), by_size))
        runs = encoded.where(f"number != {_NOT_A_RUN}")
        pieces = runs.mapInArrow(for_workers(deployment, partial(_cut, groups)), _SCHEMA)
        pieces = pieces.repartition(max(count, 1), "number").sortWithinPartitions("number")
        write = for_workers(deployment, partial(_write, runner, job, groups, progress))
        with small_arrow_batches(frame.sparkSession):
            return combine_receipts(summary, outcomes.collect(pieces.mapInArrow(write, outcomes.SCHEMA)))
    finally:
        encoded.unpersist()


def _encode(encode: Encode, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return _as_batches((0 if isinstance(result, Run) else _NOT_A_RUN, result) for result in in_pieces(encode(batches)))


def _cut(groups: Groups, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return _as_batches(piece for run in outcomes.values_in(batches) for piece in groups.cut(pickle.loads(run)))


def _write(
    runner: TaskRunner, job: Job, groups: Groups, progress: Progress, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    rows = (row for batch in batches for row in zip(batch[0], batch[1].to_pylist(), strict=True))

    def write_all() -> Iterator[Receipt]:
        for number, own in groupby(rows, lambda row: row[1]):
            receipt = write_received(job, groups.all[number], (pickle.loads(piece.as_buffer()) for piece, _ in own))
            progress.report(f"group-{number}", sum(shard.rows for _, shard in receipt.shards))
            yield receipt

    return outcomes.as_batches(runner.run(write_all))


def _as_batches(numbered: Iterable[tuple[int, Any]]) -> Iterator[pa.RecordBatch]:
    numbers, values, size = [], [], 0
    for number, value in numbered:
        numbers.append(number)
        values.append(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        size += len(values[-1])
        if size >= BATCH_BYTES:
            yield pa.record_batch({"outcome": values, "number": numbers})
            numbers, values, size = [], [], 0
    if values:
        yield pa.record_batch({"outcome": values, "number": numbers})
