"""Runs a conversion from start to end: plans the tasks, runs them on an engine, and commits the result."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from readers.storage.locations import Location, PathLike, locate
from seqcodecs import Spec
from seqrecords.commit.changes import OutdatedError
from seqrecords.commit.protocol import before_writing
from seqrecords.engines.choice import check_beam_options, open_engine
from seqrecords.engines.local import LocalEngine
from seqrecords.job.job import Job, Receipt
from seqrecords.job.misfits import advising_on_casts
from seqrecords.job.options import Options, make_options
from seqrecords.modes.transaction import Transaction, begun, commit, finish_without_writing, prepare
from seqrecords.reporting import progress_bar, report
from seqrecords.tasks.engine import Engine, OnRows, Work, join_lists
from seqrecords.tasks.inputs import Input, open_input
from seqrecords.tasks.overlap import outdated_by_compaction
from seqrecords.tasks.plan import Part, Task, count_input_bytes, group_into_tasks, plan_parts
from seqrecords.tasks.run import run_task
from seqrecords.tasks.stream import Stream, is_stream, open_stream
from seqrecords.tasks.stream_writer import spool_stream, write_stream

_MAX_PLANS = 3  # How often a conversion starts, if other writes change its input or append some of it meanwhile.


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
    - A stream: an object with `__arrow_c_stream__`, a `pyarrow.dataset`, a `seqrecords.Dataset`, or an iterable of
      batches, tables, dicts of arrays or rows. It is read once, by the calling thread. If it raises, the old data
      stays.

    The options are the flags of `seqrecords convert` in snake_case. `beam_options` are Beam's own flags.
    """
    start_time = time.perf_counter()
    parsed_options = make_options(options)
    check_beam_options(parsed_options, beam_options)
    with before_writing():
        (output_location,) = locate([output], retry_seconds=parsed_options.retry_seconds)
    convert = partial(_convert, source, output_location, parsed_options, beam_options, start_time)
    for _ in range(0 if is_stream(source) else _MAX_PLANS - 1):
        with suppress(OutdatedError):
            return convert()
    return convert()


def _convert(source: Any, output: Location, options: Options, beam_options: Sequence[str], start_time: float) -> Spec:
    with ExitStack() as stack:
        with before_writing():
            stack.enter_context(advising_on_casts(options))
            stack.enter_context(outdated_by_compaction(source, output, options))
            input_: Input | Stream
            if is_stream(source):
                input_ = stack.enter_context(open_stream(source, options))
            else:
                input_ = open_input(source, output, options)
            transaction = prepare(
                output,
                input_.schema,
                options,
                sources=input_.sources,
                sample=input_.sample(options),
                files=input_.files,
                all_columns=input_.all_columns,
                input_spec=input_.stored_spec,
                input_shards=input_.shard_names,
                input_splits=input_.split_rules,
            )
        if not transaction.needs_writing:
            return report(transaction, finish_without_writing(transaction), [], start_time)
        if isinstance(input_, Stream):
            return _convert_stream(input_, transaction, start_time)
        return _convert_input(input_.without(transaction.intent.left_out), transaction, beam_options, start_time)


def _convert_stream(stream: Stream, transaction: Transaction, start_time: float) -> Spec:
    with begun(transaction) as transaction:
        job = transaction.job
        if job.options.shards and job.options.shuffle is None:
            with spool_stream(job, stream) as input_:
                receipts = _write_parts(transaction, plan_parts(input_, job.options), LocalEngine(job.options.workers))
        else:
            with progress_bar(None, 0, quiet=job.options.quiet) as bar:
                if job.options.shuffle is None:
                    receipts = [write_stream(job, stream, bar.update)]
                else:
                    receipts = LocalEngine(job.options.workers).shuffle_stream(job, stream, bar.update)
        result = commit(transaction, receipts)
    return report(transaction, result, receipts, start_time)


def _convert_input(input_: Input, transaction: Transaction, beam_options: Sequence[str], start_time: float) -> Spec:
    job = transaction.job
    parts = plan_parts(input_, job.options)
    locations = [*(file.location for file in input_.files or ()), job.output]
    locations += [transaction.bad_rows_folder] if transaction.bad_rows_folder else []
    engine = open_engine(job.options, beam_options, locations, [job.transform] if job.transform else [])
    if engine.deferred:
        engine.deferred(transaction, group_into_tasks(parts))
        return job.contract.spec
    with begun(transaction) as transaction:
        receipts = _write_parts(transaction, parts, engine)
        result = commit(transaction, receipts, rows=sum(part.rows for part in parts))
    return report(transaction, result, receipts, start_time)


def _write_parts(transaction: Transaction, parts: Sequence[Part], engine: Engine) -> list[Receipt]:
    """Converts the parts that no earlier run has finished. Returns the receipts of all parts."""
    job, finished = transaction.job, transaction.finished
    numbers = {receipt.number for receipt in finished}
    tasks = group_into_tasks([part for part in parts if part.number not in numbers])
    total_rows, finished_rows = sum(part.rows for part in parts), sum(receipt.rows_read for receipt in finished)
    with progress_bar(total_rows, finished_rows, quiet=job.options.quiet or not tasks) as bar:
        return [*finished, *(_run_tasks(engine, job, tasks, bar.update) if tasks else ())]


def _run_tasks(engine: Engine, job: Job, tasks: Sequence[Task], on_rows: OnRows) -> list[Receipt]:
    if job.options.shuffle is not None:  # It stores no receipts, so there are never finished parts to leave out.
        return engine.shuffle(job, tasks, on_rows)
    work = Work(partial(run_task, job), join_lists, job.work, count_input_bytes(tasks), returns_receipts=True)
    return engine.run(work, tasks, on_rows)
