"""The Beam steps that run a conversion's tasks, commit its output and count its rows."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence

import apache_beam as beam
from apache_beam.metrics import Metrics

from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError

from ..commit.changes import combine_splits
from ..commit.protocol import give_up
from ..job.job import Job, Receipt
from ..modes.transaction import Transaction, begin_without_driver, commit
from ..remote.errors import as_text
from ..remote.stop import StopSignal
from ..tasks.plan import Task
from ..tasks.run import run_task
from .transport import Distribute, Payload


def add_tasks(
    pipeline: beam.Pipeline, job: Payload[Job], tasks: Sequence[Task], stop: StopSignal, remote: bool
) -> None:
    """Adds the steps that run the tasks, for a driver that waits and then commits.

    `remote` means that the runner is a service, which retries a failed bundle.
    """
    errors = pipeline | "Tasks" >> Distribute(tasks) | "Convert" >> beam.ParDo(_RunTasks(job, stop, remote))
    _ = errors | "Errors" >> beam.GroupByKey() | "Fail" >> beam.Map(_report_error, stop, remote)


class _RunTasks(beam.DoFn):
    """Runs tasks, and outputs their errors as elements, all with the key 0.

    The job then fails only after all tasks have ended, so no task still writes while the driver cleans up.
    """

    def __init__(self, job: Payload[Job], stop: StopSignal, remote: bool) -> None:
        super().__init__()
        self._payload = job
        self._stop = stop
        self._remote = remote
        self._job: Job | None = None

    def process(self, task: bytes) -> Iterator[tuple[int, str]]:
        try:
            if not self._stop.is_set():
                self._job = self._job or self._payload.open()
                _run_and_count(self._job, pickle.loads(task))
        except Error as error:
            if self._remote and isinstance(error, TransientError):
                raise RuntimeError(as_text(error)) from error  # The runner retries the bundle.
            self._stop.set()
            yield 0, as_text(error)


def _run_and_count(job: Job, task: Task) -> list[Receipt]:
    receipts = run_task(job, task)
    for receipt in receipts:
        increment_counters(rows_read=receipt.rows_read)
        count_written(receipt)
    return receipts


def _report_error(group: tuple[int, Iterable[str]], stop: StopSignal, remote: bool) -> None:
    """Stores one of the errors where the driver reads it.

    A remote job also fails, so that the service shows the error. A local job fails only if the error cannot be
    stored, because its workers would print a traceback.
    """
    _, errors = group
    text = min(errors)
    if not stop.write_reason(text) or remote:
        raise RuntimeError(text)


def add_conversion(
    pipeline: beam.Pipeline, transaction: Transaction, tasks: Sequence[Task], sources: Mapping[str, bytes]
) -> None:
    """Adds the steps of a whole conversion, for a job that begins and commits without a driver."""
    planned = pipeline | "Plan" >> beam.Create([Payload.of(transaction, sources)])
    begun = planned | "Begin" >> beam.Map(_begin)
    start = begun | "Job" >> beam.Map(_describe_start)
    new = (
        pipeline
        | "Tasks" >> Distribute(tasks)
        | "Convert" >> beam.FlatMap(_run_unfinished_parts, beam.pvalue.AsSingleton(start))
    )
    receipts = (new, begun | "Earlier" >> beam.FlatMap(_list_finished)) | "Receipts" >> beam.Flatten()
    add_commit(begun, receipts, sum(part.rows for task in tasks for part in task))


def _begin(transaction: Payload[Transaction]) -> Payload[Transaction]:
    return Payload.of(begin_without_driver(transaction.open()), transaction.sources)


def _describe_start(payload: Payload[Transaction]) -> Payload[tuple[Job, set[int]]]:
    """Returns what every task needs: the job, and the numbers of the parts that an earlier run has finished."""
    transaction = payload.open()
    return Payload.of((transaction.job, {receipt.number for receipt in transaction.finished}), payload.sources)


def _list_finished(transaction: Payload[Transaction]) -> list[Receipt]:
    return list(transaction.open().finished)


def _run_unfinished_parts(task: bytes, start: Payload[tuple[Job, set[int]]]) -> list[Receipt]:
    job, finished = start.open()
    return _run_and_count(job, tuple(part for part in pickle.loads(task) if part.number not in finished))


def add_commit(transaction: beam.PCollection, receipts: beam.PCollection, rows: int | None = None) -> beam.PCollection:
    """Adds the step that commits, and returns a PCollection with the dataset's Spec.

    A runner keeps the receipts of only one attempt at each bundle. The commit removes the shards of other attempts.
    """
    return transaction | "Commit" >> beam.Map(_commit, beam.pvalue.AsIter(receipts), rows)


def _commit(payload: Payload[Transaction], receipts: Iterable[Receipt], rows: int | None) -> Spec:
    # A retry must produce the same spec, even if it gets the receipts in another order.
    ordered = sorted(receipts, key=lambda receipt: [shard.path for _, shard in receipt.shards])
    transaction = payload.open()
    try:
        return combine_splits(commit(transaction, ordered, rows=rows).specs)
    except Error as error:
        if not isinstance(error, TransientError):  # A retry would be refused too.
            give_up(transaction.write, error, resumable=False)
        raise


def increment_counters(**amounts: int) -> None:
    for name, amount in amounts.items():
        Metrics.counter("seqrecords", name).inc(amount)


def count_written(receipt: Receipt) -> None:
    size = sum(shard.bytes for _, shard in receipt.shards)
    increment_counters(rows_written=receipt.rows_kept, bytes_written=size, shards_written=len(receipt.shards))
