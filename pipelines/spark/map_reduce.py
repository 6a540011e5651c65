"""Runs a MapReduce on Spark. One last Spark task merges the results, so the driver receives only one."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from readers.udf.function import Function

from ..remote.map_reduce import MapReduce, make_outcome, open_outcome
from . import outcomes
from .engine import count_slots, translate_errors
from .sessions import find_session
from .shipping import for_workers, ship

T = TypeVar("T")

_PIECE_BYTES = 16 << 20  # Spark Connect limits the size of a row.


def run_on_spark(job: MapReduce[T], functions: Sequence[Function], workers: int | None) -> T:
    """`functions` are the user's functions that the job calls."""
    session = find_session(workers)
    deployment = ship(session, *functions)
    with translate_errors():
        tasks = min(job.max_tasks, workers or count_slots(session))
        frame = session.range(0, tasks, 1, tasks)
        frame = frame.mapInArrow(for_workers(deployment, partial(_run, job, tasks)), outcomes.SCHEMA).repartition(1)
        pieces = frame.mapInArrow(for_workers(deployment, partial(_merge, job)), outcomes.SCHEMA).collect()
    return open_outcome(b"".join(row[0] for row in pieces))


def _run(job: MapReduce[Any], tasks: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for task in batch[0].to_pylist():
            yield outcomes.as_batch(make_outcome(partial(job.run, task, tasks), retry=True))


def _merge(job: MapReduce[Any], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    results = (open_outcome(outcome.as_py()) for batch in batches for outcome in batch[0])
    merged = make_outcome(partial(job.merge, results), retry=False)
    for start in range(0, len(merged), _PIECE_BYTES):
        yield outcomes.as_batch(merged[start : start + _PIECE_BYTES])
