"""Sends the outcome of a Spark task, which is its receipts or its error, back to the driver."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from seqcodecs import Error
from seqcodecs.errors import TransientError

from ..commit.state import lease_file
from ..job.job import Job, Receipt
from ..remote.errors import as_text, from_text
from ..remote.stop import StopSignal

SCHEMA = "outcome binary"


class TaskRunner:
    """Runs the Spark tasks of one job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._stop = StopSignal.new(job.work)

    def run(self, write: Callable[[], list[Receipt]]) -> bytes:
        """Calls `write`, and returns its receipts or the message of its error, pickled.

        A transient error is raised, so that Spark retries the task. Any other seqrecords error would happen again, so
        it is returned, and later tasks do nothing.
        """
        try:
            check_shared_output(self.job)
            return pickle.dumps([] if self._stop.is_set() else write())
        except TransientError as error:
            raise RuntimeError(as_text(error)) from error
        except Error as error:
            self._stop.set()
            return pickle.dumps(str(error))


def check_shared_output(job: Job) -> None:
    """Checks that this worker sees the lease that the driver took. If the write was shut out, the driver says so."""
    if job.output.is_local and not lease_file(job.work).exists():
        raise Error(f"Spark's workers do not see the driver's {job.output}; write to a shared file system or a URL")


def as_batch(outcome: bytes) -> pa.RecordBatch:
    """Returns a batch with one row, whose schema is SCHEMA."""
    return pa.record_batch({"outcome": pa.array([outcome], pa.binary())})


def to_receipts(outcomes: Iterable[bytes]) -> list[Receipt]:
    """Returns the receipts of all outcomes, or raises the first error among them."""
    receipts = []
    for outcome in map(pickle.loads, outcomes):
        if isinstance(outcome, str):
            raise Error(outcome)
        receipts += outcome
    return receipts


@contextmanager
def unwrap_errors() -> Iterator[None]:
    """If a seqrecords error made the Spark job fail, raises that error instead of Spark's two stack traces."""
    try:
        yield
    except Exception as error:
        if original := from_text(str(error)):
            raise original from None
        raise
