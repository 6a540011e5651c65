"""How many rows each step of an epoch takes, so that every worker takes as many steps."""

from dataclasses import dataclass

from seqcodecs import Error


@dataclass(frozen=True)
class Schedule:
    steps: int
    size: int
    rows: int  # That this worker uses.
    split_last: bool = False
    dropping: bool = False  # Rows that do not fill a batch are left out.

    def first_row(self, step: int) -> int:
        if self.split_last and step == self.steps - 1:
            return self.rows - self.size // 2
        return min(step * self.size, self.rows)


def make_schedule(rows: int, fewest: int, most: int, size: int, remainder: str) -> Schedule:
    """`fewest` and `most` are the rows of the workers that have the fewest and the most."""
    if remainder == "drop":
        return Schedule(fewest // size, size, fewest // size * size, dropping=True)
    steps = -(-most // size)
    if remainder == "pad":
        return Schedule(steps, size, rows)
    if fewest < steps:
        raise Error(
            f"each worker must take {steps} steps, but one has only {fewest} rows, so a batch would be empty;"
            ' use remainder="pad"'
        )
    # A worker is at most one row short of another. If that leaves it none for the last step, it halves a batch.
    return Schedule(steps, size, rows, split_last=steps > 0 and rows == (steps - 1) * size)


def steps_between(start: int, stop: int | None) -> int:
    if stop is None:
        raise TypeError("batches with epochs=None have no end, and so no length")
    return stop - start
