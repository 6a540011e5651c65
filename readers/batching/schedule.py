"""Determines how many rows each step of an epoch takes, so that all workers take the same number of steps."""

from dataclasses import dataclass

import numpy as np

from seqcodecs import Error
from seqcodecs.columns import Array

REMAINDERS = ("keep", "drop", "pad")
SPLIT = "split"
"""What "keep" becomes for `max_elements`. There a row of the schedule is a batch, and some are halved to fill it."""


@dataclass(frozen=True)
class Schedule:
    """How one worker divides its rows into the steps of an epoch."""

    steps: int  # The number of steps in an epoch.
    size: int  # The batch size.
    rows: int  # The number of rows that this worker uses in an epoch.
    split_last: bool = False  # The last two steps each take half of one batch.
    drop_remainder: bool = False  # Rows that do not fill a batch are left out.

    def first_row(self, step: int) -> int:
        """Returns the position of a step's first row. For `step == steps`, it returns the number of rows."""
        if self.split_last and step == self.steps - 1:
            return self.rows - self.size // 2
        return min(step * self.size, self.rows)

    def batch_sizes(self, start: int, stop: int) -> Array:
        """Returns the number of rows in each of the steps `start:stop`."""
        sizes = np.full(stop - start, self.size)
        for step in range(max(start, self.rows // self.size - 1), stop):  # All earlier steps are full.
            sizes[step - start] = self.first_row(step + 1) - self.first_row(step)
        return sizes


def make_schedule(rows: int, min_rows: int, max_rows: int, size: int, remainder: str) -> Schedule:
    """Returns the schedule of a worker that has `rows` rows, when all workers have from `min_rows` to `max_rows`."""
    if remainder == "drop":
        steps = min_rows // size
        return Schedule(steps, size, steps * size, drop_remainder=True)
    steps = -(-max_rows // size)  # Rounds up.
    if remainder == SPLIT:
        return Schedule(steps, size, steps * size)
    if remainder == "pad":
        return Schedule(steps, size, rows)
    if min_rows < steps:
        raise Error(
            f"each worker must take {steps} steps, but one has only {min_rows} rows, so a batch would be empty;"
            ' use remainder="pad"'
        )
    # Shares differ by at most one row. A worker that has no row left for the last step divides its last batch in two.
    return Schedule(steps, size, rows, split_last=steps > 0 and rows == (steps - 1) * size)


def steps_between(start: int, stop: int | None) -> int:
    """Returns the `len` of batches. Like other objects that have no length, endless batches raise TypeError."""
    if stop is None:
        raise TypeError("batches with epochs=None have no end, and so no length")
    return stop - start
