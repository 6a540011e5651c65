"""The two pipelines that map a conversion's tasks: one for a driver that waits, and one that commits by itself."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import apache_beam as beam
from apache_beam.metrics import Metrics

from readers.storage.locations import Location
from readers.storage.upload import publish_bytes
from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError

from ..commit.transaction import Transaction, begin, commit
from ..job.job import Job, Receipt
from ..remote.errors import as_text
from ..tasks.plan import Task
from ..tasks.run import run_task
from .transport import Distribute, Payload


class _RunTasks(beam.DoFn):
    """Gives errors as results, so that the job fails only once no task writes behind the driver's clean-up."""

    def __init__(self, job: Payload[Job], stop: Location, remote: bool) -> None:
        super().__init__()
        self._payload, self._stop, self._remote = job, stop, remote
        self._job: Job | None = None

    def process(self, task: bytes) -> Iterator[tuple[int, str]]:
        try:
            if not self._stop.exists():
                self._job = self._job or self._payload.open()
                _run(self._job, pickle.loads(task))
        except Error as error:
            if self._remote and isinstance(error, TransientError):
                raise RuntimeError(as_text(error)) from error
            signal(self._stop)
            yield 0, as_text(error)


def _run(job: Job, task: Task) -> list[Receipt]:
    receipts = run_task(job, task)
    for receipt in receipts:
        count(rows_read=receipt.rows_read)
        count_written(receipt)
    return receipts


def signal(stop: Location, reason: str = "") -> bool:
    """Tells the workers to start no more tasks, if the store still takes a file."""
    with suppress(Error):
        publish_bytes(reason.encode(), stop, stop.parent)
        return True
    return False


def _fail(group: tuple[int, Iterable[str]], stop: Location, remote: bool) -> None:
    """Leaves the error for the driver. A service should also show it, where local workers would print a traceback."""
    text = min(group[1])
    if not signal(stop, text) or remote:
        raise RuntimeError(text)


def add_tasks(pipeline: beam.Pipeline, job: Payload[Job], tasks: Sequence[Task], stop: Location, remote: bool) -> None:
    """A `remote` runner tries a failed bundle again."""
    errors = pipeline | "Tasks" >> Distribute(tasks) | "Convert" >> beam.ParDo(_RunTasks(job, stop, remote))
    _ = errors | "Errors" >> beam.GroupByKey() | "Fail" >> beam.Map(_fail, stop, remote)


def add_conversion(
    pipeline: beam.Pipeline, transaction: Transaction, tasks: Sequence[Task], sources: Mapping[str, bytes]
) -> None:
    opened = pipeline | "Plan" >> beam.Create([Payload.of(transaction, sources)])
    earlier = opened | "Begin" >> beam.Map(_begin)
    job = Payload.of(transaction.job, sources)
    new = (
        pipeline
        | "Tasks" >> Distribute(tasks)
        | "Convert" >> beam.FlatMap(_resume, job, beam.pvalue.AsSingleton(earlier))
    )
    receipts = (new, earlier | "Earlier" >> beam.FlatMap(_receipts)) | "Receipts" >> beam.Flatten()
    commit_step(opened, receipts, sum(part.rows for task in tasks for part in task))


def _begin(transaction: Payload[Transaction]) -> dict[int, Receipt]:
    return {receipt.number: receipt for receipt in begin(transaction.open())}


def _receipts(earlier: dict[int, Receipt]) -> list[Receipt]:
    return list(earlier.values())


def _resume(task: bytes, job: Payload[Job], earlier: dict[int, Receipt]) -> list[Receipt]:
    return _run(job.open(), tuple(part for part in pickle.loads(task) if part.number not in earlier))


def commit_step(transaction: beam.PCollection, receipts: beam.PCollection, rows: int | None = None) -> beam.PCollection:
    """A runner keeps the receipts of one attempt at each bundle. The commit removes the shards of all others."""
    return transaction | "Commit" >> beam.Map(_commit, beam.pvalue.AsIter(receipts), rows)


def _commit(transaction: Payload[Transaction], receipts: Iterable[Receipt], rows: int | None) -> Spec:
    # A retry must arrive at the same spec, in whatever order it is given the receipts.
    ordered = sorted(receipts, key=lambda receipt: [shard.path for _, shard in receipt.shards])
    return commit(transaction.open(), ordered, rows=rows)


def count(**amounts: int) -> None:
    for name, amount in amounts.items():
        Metrics.counter("seqrecords", name).inc(amount)


def count_written(receipt: Receipt) -> None:
    size = sum(shard.bytes for _, shard in receipt.shards)
    count(rows_written=receipt.rows_kept, bytes_written=size, shards_written=len(receipt.shards))
