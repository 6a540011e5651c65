"""The timed cases of the suite `formats`, and their checks. They are the same for seqrecords and for each peer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.tuning import drain, fastest, fastest_iterable

Batches = Iterable[Mapping[str, Any]]

BATCH_SIZE = 256
SCATTERED_ROWS = 1000
TUNING_ROWS = 30
TWO_COLUMNS = ["label", "recent0"]


@dataclass(frozen=True)
class Reader:
    """An open dataset. Each case has one or more ways to read it, and the fastest way is timed."""

    folder: str
    shuffled: Sequence[Callable[[], Batches]]
    columns: Sequence[Callable[[], Batches]]  # Only `TWO_COLUMNS`, in order.
    row: Sequence[Callable[[int], dict[str, Any]]]
    listed: Sequence[Callable[[np.ndarray], Batches]]


@cache
def source_table(source: str) -> pa.Table:
    return pq.read_table(source).combine_chunks()


@cache
def source_leaves(source: str) -> pa.Table:
    return values.leaves(source_table(source), nulls=True)


def trial(reader: Reader, source: str, case: str) -> Trial:
    return {"shuffled": _shuffled, "columns": _columns, "row": _row, "listed": _listed}[case](reader, source)


def _shuffled(reader: Reader, source: str) -> Trial:
    epoch = fastest_iterable(reader.shuffled)
    size = {"disk_mb": sum(path.stat().st_size for path in Path(reader.folder).rglob("*") if path.is_file()) / 1e6}

    def check() -> None:
        values.compare_shuffled(_normalize(epoch()), source_leaves(source))

    return Trial(lambda: drain(epoch()), check, counts=size.copy)


def _columns(reader: Reader, source: str) -> Trial:
    epoch = fastest_iterable(reader.columns)
    return Trial(
        lambda: drain(epoch()), lambda: values.compare(_normalize(epoch()), source_leaves(source).select(TWO_COLUMNS))
    )


class _Positions:
    """Random positions of rows. Each pass draws new ones, so that a cache of the last pass does not serve it."""

    def __init__(self, source: str) -> None:
        self.rows, self.rng = len(source_table(source)), np.random.default_rng(0)
        self.draw()

    def draw(self) -> None:
        self.drawn = self.rng.choice(self.rows, min(SCATTERED_ROWS, self.rows), replace=False)

    def counts(self) -> dict[str, float]:
        return {"rows": len(self.drawn)}


def _row(reader: Reader, source: str) -> Trial:
    positions = _Positions(source)
    row = fastest(reader.row, lambda way: drain(map(way, positions.drawn[:TUNING_ROWS].tolist())))

    def check() -> None:
        if list(map(row, positions.drawn.tolist())) != source_table(source).take(positions.drawn).to_pylist():
            raise values.Mismatch("a row differs from the source")

    return Trial(
        lambda: drain(map(row, positions.drawn.tolist())), check, reset=positions.draw, counts=positions.counts
    )


def _listed(reader: Reader, source: str) -> Trial:
    positions = _Positions(source)
    batches = fastest_iterable([partial(lambda way: way(positions.drawn), way) for way in reader.listed])

    def check() -> None:
        values.compare(_normalize(batches()), source_leaves(source).take(positions.drawn))

    return Trial(lambda: drain(batches()), check, reset=positions.draw, counts=positions.counts)


def _normalize(batches: Batches) -> pa.Table:
    table = values.from_batches(batches)
    sizes = [len(chunk) for chunk in table.column(0).chunks]
    if set(sizes[:-1]) - {BATCH_SIZE} or sizes[-1] > BATCH_SIZE:
        raise values.Mismatch(f"the batches do not have {BATCH_SIZE} rows")
    return table
