"""Writes a DataFrame: each partition passes to Python as Arrow batches, and becomes shards there."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
from pyspark import TaskContext

from readers.storage.locations import PathLike, locate
from seqcodecs import Spec
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import UsageError
from seqcodecs.plan import make_plan
from seqcodecs.wire.encoder import split_by_size

from ..commit.transaction import commit, execute, prepare
from ..job import transforms
from ..job.job import Job, Receipt
from ..job.options import make_options
from ..reporting import report, report_nothing
from ..tasks.run import write_tables
from . import outcomes
from .bootstrap import Deployment
from .outcomes import TaskRunner
from .shipping import for_workers, ship
from .types import needed_columns, received, source_schema

_SAMPLE_BATCHES = 32


def write(df: Any, output: PathLike, **options: Any) -> Spec:
    """Converts a DataFrame, and returns the dataset's spec. The options are those of `pipelines.to_records`.

    Each partition becomes a shard, or several if it is large. `shards` repartitions the frame first.
    """
    started = time.perf_counter()
    require_frame(df)
    chosen = make_options({"engine": "spark"} | options)
    if options.get("engine") not in (None, "spark"):
        raise UsageError(f"a DataFrame is written by Spark, not by the engine {chosen.engine}")
    (target,) = locate([output])
    schema, needed = source_schema(df.schema, chosen), needed_columns(df.schema, chosen)
    names = [df.schema[at].name for at in needed]
    # mapInArrow looks its columns up by name, and takes a dot for nesting.
    if len(needed) < len(df.schema) or not all(name.isidentifier() for name in names):
        df = df.toDF(*(f"c{at}" for at in range(len(df.schema)))).select(*(f"c{at}" for at in needed))
    deployment = ship(df.sparkSession, transforms.find(chosen))
    transaction = prepare(target, schema, chosen, sample=_sample(df, deployment, names, schema))
    if not transaction.needed:
        return report_nothing(transaction, commit(transaction, []))
    if chosen.shards or chosen.workers:
        df = df.repartition(chosen.shards) if chosen.shards else df.coalesce(chosen.workers)
    done = df.mapInArrow(for_workers(deployment, partial(_write, TaskRunner(transaction.job), names)), outcomes.COLUMN)

    def collect(_: list[Receipt]) -> list[Receipt]:
        with outcomes.unwrapping():
            return outcomes.receipts_of([row[0] for row in done.collect()])

    # A frame may give other rows next time, so a later run cannot resume this one.
    return report(transaction.job, *execute(transaction, collect, resumable=False), started)


def require_frame(df: Any) -> None:
    if not hasattr(type(df), "mapInArrow"):
        raise UsageError(f"this takes a Spark DataFrame, not {type(df).__module__}.{type(df).__name__}")
    if df.isStreaming:
        raise UsageError(
            "this takes a bounded DataFrame; for a stream, append each batch in foreachBatch, with its id as a column"
        )


def write_partition(job: Job, batches: Iterable[pa.RecordBatch]) -> Receipt:
    """Within a Spark task."""
    number = TaskContext.get().partitionId()
    return write_tables(job, number, batches, f"partition {number}")


def _write(runner: TaskRunner, names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    yield outcomes.as_batch(runner.run(lambda: [write_partition(runner.job, received(batches, names))]))


def _sample(df: Any, deployment: Deployment, names: list[str], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Spark computes nothing until this is asked, and then only the first partitions. One batch is mostly enough."""
    seen = 0
    for count in (1, _SAMPLE_BATCHES):
        head = df.mapInArrow(for_workers(deployment, partial(_head, names, schema, count)), outcomes.COLUMN)
        with outcomes.unwrapping():
            rows = head.take(count)
        yield from (pa.ipc.read_record_batch(pa.py_buffer(row[0]), schema) for row in rows[seen:])
        if not (seen := len(rows)):
            return


def _head(
    names: list[str], schema: pa.Schema, count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    plan = make_plan(schema)
    for piece in islice((piece for batch in received(batches, names) for piece in split_by_size(batch)), count):
        yield outcomes.as_batch(cast_batch(piece, plan).serialize().to_pybytes())
