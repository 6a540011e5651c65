"""Sends the outcome of a Spark task, which is its results or its error, back to the driver."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from readers.storage.locations import Location
from seqcodecs import Error
from seqrecords.commit.state import lease_file
from seqrecords.remote.runner import TaskRunner, raise_failure
from seqrecords.remote.stop import StopSignal
from seqrecords.spark.bootstrap import Deployment
from seqrecords.spark.shipping import for_workers
from seqrecords.tasks.engine import T

SCHEMA = "outcome binary"
_PIECE_BYTES = 16 << 20  # Spark Connect limits the size of a row.


def new_runner(work: Location | None) -> TaskRunner:
    """`work` is the job's work folder, if it belongs to a write."""
    if work is None:
        return TaskRunner(None, retries=True)
    return TaskRunner(StopSignal.new(work), retries=True, check=partial(check_shared_output, work))


def check_shared_output(work: Location) -> None:
    """Checks that this worker sees the lease that the driver took. If the write was shut out, the driver says so."""
    if work.is_local and not lease_file(work).exists():
        output = work.parent.parent
        raise Error(f"Spark's workers do not see the driver's {output}; write to a shared file system or a URL")


def as_batch(outcome: bytes) -> pa.RecordBatch:
    """Returns a batch with one row, whose schema is SCHEMA."""
    return pa.record_batch({"outcome": pa.array([outcome], pa.binary())})


def as_batches(results: Iterable[Any]) -> Iterator[pa.RecordBatch]:
    return (as_batch(pickle.dumps(result)) for result in results)


def values_in(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    return (value.as_py() for batch in batches for value in batch[0])


def collect(frame: Any) -> list[Any]:
    """Returns the results in a DataFrame of outcomes, or raises the first error among them."""
    return list(raise_failure(pickle.loads(row[0]) for row in frame.collect()))


def collect_merged(frame: Any, deployment: Deployment, merge: Callable[[Iterable[T]], T]) -> T:
    """Works like `collect` for large results. One last Spark task merges them, so the driver receives only one."""
    pieces = frame.repartition(1).mapInArrow(for_workers(deployment, partial(_merge, merge)), SCHEMA).collect()
    if not pieces:  # Spark calls no function for a DataFrame without rows.
        return merge(())
    merged: T = next(raise_failure([pickle.loads(b"".join(row[0] for row in pieces))]))
    return merged


def _merge(merge: Callable[[Iterable[T]], T], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    results = raise_failure(map(pickle.loads, values_in(batches)))
    (outcome,) = TaskRunner(None, retries=False).run(lambda: [merge(results)])
    merged = pickle.dumps(outcome)
    return (as_batch(merged[start : start + _PIECE_BYTES]) for start in range(0, len(merged), _PIECE_BYTES))
