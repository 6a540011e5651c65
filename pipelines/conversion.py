"""A conversion from start to end: plan the tasks, have an engine run them, commit."""

import time
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from readers.storage.locations import PathLike, locate
from seqcodecs import Spec
from seqcodecs.errors import UsageError, needs_extra

from .commit.transaction import commit, execute, prepare
from .job.job import Receipt
from .job.options import make_options
from .reporting import progress_bar, report, report_nothing
from .tasks import local
from .tasks.engine import Deferred, Engine
from .tasks.inputs import open_input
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
    started = time.perf_counter()
    chosen = make_options(options)
    if beam_options and chosen.engine != "beam":
        raise UsageError(f"unrecognized arguments: {' '.join(beam_options)}")
    (target,) = locate([output])
    given = open_input(source, target, chosen)
    transaction = prepare(target, given.schema, chosen, sample=given.sample(), files=given.files)
    if not transaction.needed:
        return report_nothing(transaction, commit(transaction, []))
    job = transaction.job
    parts = plan_parts(given, chosen)
    rows = sum(part.rows for part in parts)
    run_tasks = _engine(chosen.engine)(job, [file.location for file in given.files or ()], beam_options)
    if isinstance(run_tasks, Deferred):
        run_tasks.build(transaction, group_into_tasks(parts))
        return job.contract.spec

    def write(earlier: list[Receipt]) -> list[Receipt]:
        finished = {receipt.number for receipt in earlier}
        tasks = group_into_tasks([part for part in parts if part.number not in finished])
        with progress_bar(rows, sum(receipt.rows_read for receipt in earlier), chosen.quiet or not tasks) as bar:
            return run_tasks(tasks, bar.update) if tasks else []

    return report(job, *execute(transaction, write, rows=rows), started)


def _engine(name: str) -> Engine:
    """Imports Spark or Beam only when it is asked for."""
    with needs_extra(name):
        if name == "spark":
            from .spark.engine import engine as spark_engine

            return spark_engine
        if name == "beam":
            from .beam.engine import engine as beam_engine

            return beam_engine
    return local.engine
