"""The Beam steps that convert without a driver, and commit the output."""

import pickle
from collections.abc import Iterable, Mapping, Sequence

import apache_beam as beam

from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError
from seqrecords.beam.counters import count_receipts
from seqrecords.beam.shuffle import shuffle_tasks
from seqrecords.beam.transport import Distribute, Payload
from seqrecords.commit.changes import combine_splits
from seqrecords.commit.protocol import give_up
from seqrecords.job.job import Job, Receipt
from seqrecords.modes.transaction import Transaction, begin_without_driver, commit
from seqrecords.tasks.plan import Task
from seqrecords.tasks.run import run_task


def add_conversion(
    pipeline: beam.Pipeline, transaction: Transaction, tasks: Sequence[Task], sources: Mapping[str, bytes]
) -> None:
    """Adds the steps of a whole conversion, for a job that begins and commits without a driver."""
    planned = pipeline | "Plan" >> beam.Create([Payload.of(transaction, sources)])
    begun = planned | "Begin" >> beam.Map(_begin)
    if transaction.job.options.shuffle is not None:
        receipts = shuffle_tasks(pipeline, job_of(begun), tasks) | "Each" >> beam.FlatMap()
    else:
        start = beam.pvalue.AsSingleton(begun | "Job" >> beam.Map(_describe_start))
        new = pipeline | "Tasks" >> Distribute(tasks) | "Convert" >> beam.FlatMap(_run_unfinished_parts, start)
        receipts = (new, begun | "Earlier" >> beam.FlatMap(_list_finished)) | "Receipts" >> beam.Flatten()
    add_commit(begun, receipts, sum(part.rows for task in tasks for part in task))


def job_of(transaction: beam.PCollection) -> beam.pvalue.AsSingleton:
    return beam.pvalue.AsSingleton(transaction | "Job" >> beam.Map(_extract_job))


def _extract_job(transaction: Payload[Transaction]) -> Payload[Job]:
    return Payload.of(transaction.value.job, transaction.sources)


def _begin(transaction: Payload[Transaction]) -> Payload[Transaction]:
    return Payload.of(begin_without_driver(transaction.value), transaction.sources)


def _describe_start(payload: Payload[Transaction]) -> Payload[tuple[Job, set[int]]]:
    """Returns what every task needs: the job, and the numbers of the parts that an earlier run has finished."""
    transaction = payload.value
    return Payload.of((transaction.job, {receipt.number for receipt in transaction.finished}), payload.sources)


def _list_finished(transaction: Payload[Transaction]) -> list[Receipt]:
    return list(transaction.value.finished)


def _run_unfinished_parts(task: bytes, start: Payload[tuple[Job, set[int]]]) -> list[Receipt]:
    job, finished = start.value
    return count_receipts(run_task(job, tuple(part for part in pickle.loads(task) if part.number not in finished)))


def add_commit(transaction: beam.PCollection, receipts: beam.PCollection, rows: int | None = None) -> beam.PCollection:
    """Adds the step that commits, and returns a PCollection with the dataset's Spec.

    A runner keeps the receipts of only one attempt at each bundle. The commit removes the shards of other attempts.
    """
    return transaction | "Commit" >> beam.Map(_commit, beam.pvalue.AsIter(receipts), rows)


def _commit(payload: Payload[Transaction], receipts: Iterable[Receipt], rows: int | None) -> Spec:
    # A retry must produce the same spec, even if it gets the receipts in another order.
    ordered = sorted(receipts, key=lambda receipt: [shard.path for _, shard in receipt.shards])
    transaction = payload.value
    try:
        return combine_splits(commit(transaction, ordered, rows=rows).specs)
    except Error as error:
        if not isinstance(error, TransientError):  # A retry would be refused too.
            give_up(transaction.write, error, resumable=False)
        raise
