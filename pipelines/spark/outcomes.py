"""Brings a Spark task's receipts, or its error, back to the driver."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import pyarrow as pa

from readers.storage.upload import publish_bytes
from seqcodecs import Error
from seqcodecs.errors import TransientError

from ..job.job import Job, Receipt
from ..remote.errors import as_text, from_text

COLUMN = "outcome binary"


@dataclass(frozen=True)
class TaskRunner:
    """Runs the Spark tasks of one job."""

    job: Job
    alarm: str = field(default_factory=lambda: f"failed-{uuid.uuid4().hex}")

    def run(self, work: Callable[[], list[Receipt]]) -> bytes:
        """An error that would come again is returned, so that Spark does not retry it. Later tasks then do nothing."""
        job = self.job
        try:
            require_shared(job)
            return pickle.dumps([] if (job.work / self.alarm).exists() else work())
        except TransientError as error:
            raise RuntimeError(as_text(error)) from error
        except Error as error:
            with suppress(Error):
                publish_bytes(b"", job.work / self.alarm, job.work)
            return pickle.dumps(str(error))


def require_shared(job: Job) -> None:
    if job.work.is_local and not job.work.exists():
        raise Error(f"Spark's workers do not see the driver's {job.output}; write to a shared file system or a URL")


def as_batch(outcome: bytes) -> pa.RecordBatch:
    """Of the schema COLUMN."""
    return pa.record_batch({"outcome": pa.array([outcome], pa.binary())})


def receipts_of(outcomes: Iterable[bytes]) -> list[Receipt]:
    receipts = []
    for outcome in map(pickle.loads, outcomes):
        if isinstance(outcome, str):
            raise Error(outcome)
        receipts += outcome
    return receipts


@contextmanager
def unwrapping() -> Iterator[None]:
    """Where Spark gave up over an error of ours, that is raised in place of its two stack traces."""
    try:
        yield
    except Exception as error:
        if original := from_text(str(error)):
            raise original from None
        raise
