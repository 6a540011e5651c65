"""Writes a DataFrame. Spark passes each partition to Python as Arrow batches, which are written as shards."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from pyspark import TaskContext

from readers.storage.locations import Location, PathLike, locate
from seqcodecs import Spec
from seqcodecs.errors import UsageError, rows_start_at
from seqcodecs.wire.batches import regroup
from seqcodecs.wire.encoder import split_by_size
from seqrecords.commit.protocol import before_writing
from seqrecords.commit.state import read_snapshot
from seqrecords.job import transforms
from seqrecords.job.job import Job, Receipt
from seqrecords.job.misfits import cast_sample
from seqrecords.job.options import Options, make_options
from seqrecords.modes.transaction import begun, commit, finish_without_writing, prepare
from seqrecords.remote.errors import unwrap_errors
from seqrecords.remote.progress import UNWATCHED
from seqrecords.remote.runner import TaskRunner
from seqrecords.reporting import report
from seqrecords.shuffle.encoding import encode_tables
from seqrecords.spark import outcomes
from seqrecords.spark.batch_size import small_arrow_batches
from seqrecords.spark.bootstrap import Deployment
from seqrecords.spark.shipping import for_workers, ship
from seqrecords.spark.shuffle import write_shuffled
from seqrecords.spark.types import needed_columns, receive_batches, source_schema
from seqrecords.tasks.run import write_tables

SOURCE = "a Spark DataFrame"  # What the history calls the input.
_MAX_SAMPLE_BATCHES = 32
_OVERWRITE_MODE = "spark.sql.sources.partitionOverwriteMode"


def write(df: Any, output: PathLike, **options: Any) -> Spec:
    """Converts a DataFrame, and returns the dataset's spec. The options are those of `seqrecords.to_records`.

    Each partition becomes a shard, or several if it is large. `shards` repartitions the DataFrame first. With
    `shuffle`, the partitions do not decide the shards.
    """
    started = time.perf_counter()
    check_dataframe(df)
    parsed_options = make_options({"engine": "spark"} | options)
    if options.get("engine") not in (None, "spark"):
        raise UsageError(f"a DataFrame is written by Spark, not by the engine {parsed_options.engine}")
    (target,) = locate([output], retry_seconds=parsed_options.retry_seconds)
    schema = source_schema(df.schema, parsed_options)
    indices = needed_columns(df.schema, parsed_options)
    names = [df.schema[i].name for i in indices]
    all_columns = df.schema.names
    # mapInArrow finds columns by name, and reads a dot as a nested field. So the columns get simple temporary names.
    if len(indices) < len(df.schema) or not all(name.isidentifier() for name in names):
        df = df.toDF(*(f"c{i}" for i in range(len(df.schema)))).select(*(f"c{i}" for i in indices))
    deployment = ship(df.sparkSession, transforms.load_transform(parsed_options))
    sample = _sample_batches(df, deployment, names, schema, parsed_options)
    with before_writing():
        if df.sparkSession.conf.get(_OVERWRITE_MODE).lower() == "dynamic":
            parsed_options = overwrite_dynamically(target, parsed_options)
        transaction = prepare(target, schema, parsed_options, sources=[SOURCE], all_columns=all_columns, sample=sample)
    if not transaction.needs_writing:
        return report(transaction, finish_without_writing(transaction), [], started)
    if parsed_options.shards and parsed_options.shuffle is None:
        df = df.repartition(parsed_options.shards)
    elif parsed_options.workers:
        df = df.coalesce(parsed_options.workers)
    with begun(transaction) as transaction:
        job = transaction.job
        runner = outcomes.new_runner(job.work)
        convert = partial(_convert_partition, runner, job, names)
        with unwrap_errors(), small_arrow_batches(df.sparkSession, job.source_plan):
            if job.options.shuffle is None:
                write_task = for_workers(deployment, lambda batches: outcomes.as_batches(convert(batches)))
                receipts = outcomes.collect(df.mapInArrow(write_task, outcomes.SCHEMA))
            else:
                receipts = write_shuffled(df, convert, deployment, runner, job, UNWATCHED)
        result = commit(transaction, receipts)
    return report(transaction, result, receipts, started)


def overwrite_dynamically(output: Location, options: Options) -> Options:
    """Returns the options for Spark's dynamic mode, in which an overwrite replaces only partitions that get rows."""
    if options.mode != "overwrite":
        return options
    keys = options.partition_by
    if keys is None:
        keys = next((spec.partition_by for spec in read_snapshot(output).parse_specs(output).values()), ())
    return replace(options, mode="overwrite-partitions") if keys else options


def check_dataframe(df: Any) -> None:
    if not hasattr(type(df), "mapInArrow"):
        raise UsageError(f"this takes a Spark DataFrame, not {type(df).__module__}.{type(df).__name__}")
    if df.isStreaming:
        raise UsageError(
            "this takes a bounded DataFrame; for a stream, append each batch in foreachBatch, with an append_id"
        )


def write_partition(job: Job, batches: Iterable[pa.RecordBatch]) -> Receipt:
    """Writes the partition of the current Spark task."""
    number = TaskContext.get().partitionId()
    return write_tables(job, number, batches, f"partition {number}")


def _convert_partition(
    runner: TaskRunner, job: Job, names: list[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[Any]:
    """Yields the receipt of the current Spark task's partition, or for a shuffle its runs and its summary."""
    received = receive_batches(chain.from_iterable(regroup(batches)), names, job.source_schema)
    if job.options.shuffle is None:
        return runner.run(lambda: [write_partition(job, received)])
    number = TaskContext.get().partitionId()
    return runner.run(partial(encode_tables, job, number, received, f"partition {number}"))


def _sample_batches(
    df: Any, deployment: Deployment, names: list[str], schema: pa.Schema, options: Options
) -> Iterator[pa.RecordBatch]:
    """Yields the first batches of the DataFrame, on which a transform is tried.

    Spark computes nothing until a batch is requested, and then only the first partitions. One batch is usually enough,
    so the others are fetched by a second Spark job.
    """
    yielded = 0
    for count in (1, _MAX_SAMPLE_BATCHES):
        first_batches = partial(_first_batches, names, schema, replace(options, transform=None, like=None), count)
        with unwrap_errors():
            rows = df.mapInArrow(for_workers(deployment, first_batches), outcomes.SCHEMA).take(count)
        yield from (pa.ipc.read_record_batch(pa.py_buffer(row[0]), schema) for row in rows[yielded:])
        yielded = len(rows)
        if not yielded:
            return


def _first_batches(
    names: list[str], schema: pa.Schema, options: Options, count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yields the first `count` batches of a partition, each serialized into one row."""
    small_batches = (small for batch in receive_batches(batches, names, schema) for small in split_by_size(batch))
    first_row = 0
    for batch in islice(small_batches, count):
        with rows_start_at(first_row):
            for cast in cast_sample([batch], schema, options):
                yield outcomes.as_batch(cast.serialize().to_pybytes())
        first_row += len(batch)
