"""Decides which source gives each row of a mix. The rule is Tijdeman's, and docs/rows.md describes it.

A resumed run must get the same order in every later release, so never change the rule or the rounding.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from seqcodecs import _native
from seqcodecs.columns import Array

MAX_SOURCES = 4096
_WEIGHT_SCALE = 2**48
_CHECKPOINT_ROWS = 1 << 16


class Turns:
    """The endless sequence of turns for some weights. Finding a position takes time in proportion to it, once."""

    def __init__(self, weights: Sequence[float]) -> None:
        fractions = [Fraction(weight) for weight in weights]
        total = sum(fractions)
        self.weights = [math.floor(fraction / total * _WEIGHT_SCALE) for fraction in fractions]
        # The credits at every multiple of `_CHECKPOINT_ROWS` that was passed so far. Threads only add equal entries.
        self._checkpoints = {0: np.zeros(len(weights), np.int64)}

    def counts_before(self, position: int) -> list[int]:
        """Returns how many of the first `position` rows each source gives."""
        credits = self.credits_at(position).tolist()
        total = sum(self.weights)
        return [(position * weight - credit) // total for weight, credit in zip(self.weights, credits, strict=True)]

    def credits_at(self, position: int) -> Array:
        """Returns the state from which `take` goes on at `position`."""
        checkpoint, rest = divmod(position, _CHECKPOINT_ROWS)
        for passed in range(len(self._checkpoints) - 1, checkpoint):
            credits = self._checkpoints[passed].copy()
            self.take(credits, _CHECKPOINT_ROWS)
            self._checkpoints[passed + 1] = credits
        credits = self._checkpoints[checkpoint].copy()
        self.take(credits, rest)
        return credits

    def take(self, credits: Array, count: int) -> Array:
        """Returns the sources of the next `count` rows, and updates `credits`."""
        return np.frombuffer(_native.take_turns(np.array(self.weights, np.int64), credits, count), np.uint16)
