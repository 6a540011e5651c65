"""Runs a conversion from start to end: plans the tasks, runs them on an engine, and commits the result."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import pyarrow as pa

from readers.storage.locations import PathLike, locate
from seqcodecs import Spec
from seqcodecs.columns import mix_bits
from seqcodecs.errors import RowError, UsageError, needs_extra
from seqcodecs.plan import Plan
from seqcodecs.wire.encoder import Encoder, split_by_size

from .commit.transaction import (
    Transaction,
    abort_on_failure,
    before_writing,
    begin,
    check_former_appends,
    commit,
    execute,
    prepare,
)
from .job import transforms
from .job.job import Job, Receipt
from .job.options import make_options
from .reporting import print_nothing_written, print_summary, progress_bar
from .tasks import local
from .tasks.engine import DeferredJob, Engine
from .tasks.inputs import Input, open_input, read_fragments
from .tasks.plan import group_into_tasks, plan_parts
from .tasks.stream import Stream, is_stream, open_stream
from .tasks.stream_writer import spool_stream, write_stream


def to_records(
    source: PathLike | Sequence[PathLike] | pa.Table | Iterable[Any] | Any,
    output: PathLike,
    *,
    beam_options: Sequence[str] = (),
    **options: Any,
) -> Spec:
    """Converts a table to records, and returns the dataset's spec.

    `source` is one of these:

    - Paths, globs or URLs of Parquet, Arrow IPC or TFRecord files, or of their folders.
    - A pyarrow Table, a pandas or polars DataFrame, or a dict of columns.
    - A stream: an object with `__arrow_c_stream__`, a `pyarrow.dataset`, a `readers.Dataset`, or an iterable of
      batches, tables or dicts of columns. It is read once, by the calling thread. If it raises, the old data stays.

    The options are the flags of `seqrecords convert` in snake_case. `beam_options` are Beam's own flags.
    """
    start_time = time.perf_counter()
    parsed_options = make_options(options)
    if beam_options and parsed_options.engine != "beam":
        raise UsageError(f"unrecognized arguments: {' '.join(beam_options)}")
    with ExitStack() as stack:
        with before_writing():
            (output_location,) = locate([output], retry_seconds=parsed_options.retry_seconds)
            input_: Input | Stream
            if is_stream(source):
                input_ = stack.enter_context(open_stream(source, parsed_options))
            else:
                input_ = open_input(source, output_location, parsed_options)
            transaction = prepare(
                output_location,
                input_.schema,
                parsed_options,
                sources=input_.sources,
                sample=input_.sample(parsed_options.types),
                files=input_.files,
                all_columns=input_.all_columns,
                input_spec=input_.stored_spec,
            )
        if isinstance(input_, Stream):
            return _convert_stream(input_, transaction, start_time)
        return _convert(input_, transaction, beam_options, start_time)


def _convert_stream(stream: Stream, transaction: Transaction, start_time: float) -> Spec:
    job = transaction.job
    if not transaction.needs_writing:
        return print_nothing_written(transaction, commit(transaction, []))
    if job.options.shards or transaction.former_schemas:
        with ExitStack() as stack:
            with abort_on_failure(transaction, resumable=False):
                begin(transaction)
                input_ = stack.enter_context(spool_stream(job, stream))
            return _convert(input_, transaction, (), start_time)

    def write(_: list[Receipt]) -> list[Receipt]:
        with progress_bar(None, 0, quiet=job.options.quiet) as bar:
            return [write_stream(job, stream, bar.update)]

    return print_summary(job, *execute(transaction, write, resumable=False), start_time)


def _convert(input_: Input, transaction: Transaction, beam_options: Sequence[str], start_time: float) -> Spec:
    with before_writing():
        transaction = check_former_appends(transaction, partial(_encode_input, transaction.job, input_))
    if not transaction.needs_writing:
        return print_nothing_written(transaction, commit(transaction, []))

    job = transaction.job
    parts = plan_parts(input_, job.options)
    total_rows = sum(part.rows for part in parts)
    engine = _import_engine(job.options.engine)
    run_tasks = engine(job, [file.location for file in input_.files or ()], beam_options)
    if isinstance(run_tasks, DeferredJob):
        run_tasks.build(transaction, group_into_tasks(parts))
        return job.contract.spec

    def write_unfinished_parts(earlier_receipts: list[Receipt]) -> list[Receipt]:
        finished_numbers = {receipt.number for receipt in earlier_receipts}
        finished_rows = sum(receipt.rows_read for receipt in earlier_receipts)
        tasks = group_into_tasks([part for part in parts if part.number not in finished_numbers])
        with progress_bar(total_rows, finished_rows, quiet=job.options.quiet or not tasks) as bar:
            return run_tasks(tasks, bar.update) if tasks else []

    spec, total, resumed = execute(transaction, write_unfinished_parts, rows=total_rows)
    return print_summary(job, spec, total, resumed, start_time)


def _encode_input(job: Job, input_: Input, plan: Plan) -> Receipt:
    """Returns the number and the digest of the records that the input gives with `plan`, as tasks compute them."""
    encoder = Encoder(plan)
    total = Receipt()
    for batch, origin, _ in read_fragments(input_.fragments, job.source_plan):
        table = pa.Table.from_batches([batch])
        for result in split_by_size(transforms.apply(job.transform, table, origin) if job.transform else table):
            try:
                checksums = encoder.encode(encoder.flatten(result)).checksums
            except RowError:  # No append can have written this row with that plan.
                return Receipt(rows_kept=-1)
            total.rows_kept += len(result)
            total.digest = (total.digest + int(mix_bits(checksums).sum())) % 2**64
    return total


def _import_engine(name: str) -> Engine:
    """Returns the engine of that name. Spark and Beam are imported only when they are used."""
    with needs_extra(name):
        if name == "spark":
            from .spark.engine import engine as spark_engine

            return spark_engine
        if name == "beam":
            from .beam.engine import engine as beam_engine

            return beam_engine
    return local.engine
