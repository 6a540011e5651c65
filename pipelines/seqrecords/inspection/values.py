"""Summarizes the values of a leaf for `describe`, in memory that does not grow with the rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs.columns import Column
from seqrecords.tally.counts import Counts, add_counts, count_values, most_frequent, valid_values

MAX_COUNTED_BYTES = 256  # Longer strings are not compared.
_MAX_CANDIDATES = 1000


@dataclass
class NumberStats:
    """The range and the mean of a leaf's finite numbers."""

    count: int = 0
    not_finite: int = 0
    minimum: Any = None  # A NumPy scalar of the leaf's type.
    maximum: Any = None
    mean: float = 0

    def observe(self, column: Column) -> None:
        values = column.values if column.nulls is None else column.values[~column.nulls]
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            self.not_finite += len(values) - int(is_finite.sum())
            values = values[is_finite]
        if not len(values):
            return
        self.minimum = min(self.minimum, values.min()) if self.count else values.min()
        self.maximum = max(self.maximum, values.max()) if self.count else values.max()
        earlier, self.count = self.count, self.count + len(values)
        with np.errstate(all="ignore"):  # Dividing first avoids an overflow, and the clip undoes one from rounding.
            mean = self.mean * (earlier / self.count) + np.divide(values, self.count, dtype=np.float64).sum()
        self.mean = min(max(float(mean), float(self.minimum)), float(self.maximum))


def _no_counts() -> Counts:
    return Counts(pa.array([], pa.large_binary()), np.zeros(0, np.int64))


@dataclass
class StringStats:
    """The frequent values of a leaf, as a Misra-Gries summary. A count is too low by at most 0.1% of all values."""

    count: int = 0
    too_long: int = 0
    candidates: Counts = field(default_factory=_no_counts)

    def observe(self, column: Column) -> None:
        values = valid_values(column, pa.large_binary())
        short_values = values.filter(pc.less_equal(pc.binary_length(values), MAX_COUNTED_BYTES))
        self.count += len(values)
        self.too_long += len(values) - len(short_values)
        table, _ = add_counts([self.candidates, count_values([short_values])])
        if len(table.counts) > _MAX_CANDIDATES:
            counts = table.counts - np.partition(table.counts, -_MAX_CANDIDATES - 1)[-_MAX_CANDIDATES - 1]
            table = Counts(table.values.filter(counts > 0), counts[counts > 0])
        self.candidates = table

    def most_frequent(self, limit: int) -> Counts:
        values, counts = self.candidates
        chosen = most_frequent(self.candidates, np.arange(len(counts)), limit)
        return Counts(values.take(chosen), counts[chosen])
