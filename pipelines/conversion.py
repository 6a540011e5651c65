"""Runs a conversion from start to end: plans the tasks, runs them on an engine, and commits the result."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from readers.storage.locations import PathLike, locate
from seqcodecs import Spec
from seqcodecs.columns import mix_bits
from seqcodecs.errors import RowError, UsageError, needs_extra
from seqcodecs.plan import Plan
from seqcodecs.wire.encoder import Encoder, split_by_size

from .commit.transaction import before_writing, check_former_appends, commit, execute, prepare
from .job import transforms
from .job.job import Job, Receipt
from .job.options import make_options
from .reporting import print_nothing_written, print_summary, progress_bar
from .tasks import local
from .tasks.engine import DeferredJob, Engine
from .tasks.inputs import Input, open_input, read_fragments
from .tasks.plan import group_into_tasks, plan_parts


def to_records(
    source: PathLike | Sequence[PathLike] | pa.Table,
    output: PathLike,
    *,
    beam_options: Sequence[str] = (),
    **options: Any,
) -> Spec:
    """Converts Parquet files, folders, globs or URLs, or a pyarrow Table, and returns the dataset's spec.

    The options are the flags of `seqrecords convert` in snake_case. `beam_options` are Beam's own flags.
    """
    start_time = time.perf_counter()
    parsed_options = make_options(options)
    if beam_options and parsed_options.engine != "beam":
        raise UsageError(f"unrecognized arguments: {' '.join(beam_options)}")
    with before_writing():
        (output_location,) = locate([output], retry_seconds=parsed_options.retry_seconds)
        input_ = open_input(source, output_location, parsed_options)
        transaction = prepare(
            output_location,
            input_.schema,
            parsed_options,
            sources=input_.sources,
            sample=input_.sample(parsed_options.types),
            files=input_.files,
        )
        transaction = check_former_appends(transaction, partial(_encode_input, transaction.job, input_))
    if not transaction.needs_writing:
        return print_nothing_written(transaction, commit(transaction, []))

    job = transaction.job
    parts = plan_parts(input_, parsed_options)
    total_rows = sum(part.rows for part in parts)
    engine = _import_engine(parsed_options.engine)
    run_tasks = engine(job, [file.location for file in input_.files or ()], beam_options)
    if isinstance(run_tasks, DeferredJob):
        run_tasks.build(transaction, group_into_tasks(parts))
        return job.contract.spec

    def write_unfinished_parts(earlier_receipts: list[Receipt]) -> list[Receipt]:
        finished_numbers = {receipt.number for receipt in earlier_receipts}
        finished_rows = sum(receipt.rows_read for receipt in earlier_receipts)
        tasks = group_into_tasks([part for part in parts if part.number not in finished_numbers])
        with progress_bar(total_rows, finished_rows, quiet=parsed_options.quiet or not tasks) as bar:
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
