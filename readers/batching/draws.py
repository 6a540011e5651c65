"""Computes a random number for each row, as a pure function of a seed, its use, the epoch and the row's position.

A resumed run must get the same numbers in every later release, so never change the formula. docs/orders.md has it.
"""

from dataclasses import dataclass, replace

import numpy as np

from readers.batching import order
from readers.sources.base import Source
from readers.threads import lazy_property
from seqcodecs.columns import Array, mix_bits

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # That of SplitMix64. Without it, 0 would stay 0.


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws for the rows of a chain. A row's position is the one that it has after `ordering`."""

    seed: int
    use: int
    source: Source
    ordering: tuple[order.Ordering, ...]  # Slices, and the shuffles that they fix.
    # If rows were selected or sorted later, these lead from a row's present number to its number in `source`.
    lookups: tuple[Array, ...] = ()

    def after_selection(self, numbers: Array) -> "Draws":
        return replace(self, lookups=(numbers, *self.lookups))

    def of(self, numbers: Array, epoch: int | Array) -> Array:
        """Returns a uint64 for each of the rows that have these numbers."""
        for lookup in self.lookups:
            numbers = lookup[numbers]
        numbers = numbers % self.source.rows  # The numbers of a mix go on counting in later epochs.
        if selected := order.contiguous_range(self.source.rows, self.ordering):
            return self.at(numbers - selected.start, epoch)
        sorted_numbers, positions = self._positions
        if not len(positions):
            return self.at(numbers, epoch)
        # A later `map` infers its spec from rows that may not be in the slice. Any position will do for them.
        return self.at(positions.take(np.searchsorted(sorted_numbers, numbers), mode="clip"), epoch)

    def at(self, positions: Array, epoch: int | Array) -> Array:
        state = np.zeros(1, np.uint64)
        for value in (np.uint64(self.seed % 2**64), self.use, epoch, positions):
            state = mix_bits(state + _INCREMENT + np.asarray(value).astype(np.uint64))
        return state

    @lazy_property
    def _positions(self) -> tuple[Array, Array]:
        """The numbers of the rows that `ordering` gives, sorted, and the position of each."""
        rows, _, _ = order.count_rows(self.source.rows, self.ordering)
        numbers = order.row_numbers(self.source, self.ordering, 0, np.arange(rows))
        positions = np.argsort(numbers)
        return numbers[positions], positions
