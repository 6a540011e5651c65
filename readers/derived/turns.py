"""Decides which source gives each row of a mix. The rule is Tijdeman's, and docs/orders.md describes it.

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
_MAX_TURNS_PER_CALL = 1 << 16  # A native call cannot be interrupted.


class Turns:
    """The endless sequence of turns for some weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        fractions = [Fraction(weight) for weight in weights]
        total = sum(fractions)
        self.weights = [math.floor(fraction / total * _WEIGHT_SCALE) for fraction in fractions]

    def counts_before(self, position: int) -> list[int]:
        """Returns how many of the first `position` rows each source gives."""
        credits = self.credits_at(position).tolist()
        total = sum(self.weights)
        return [(position * weight - credit) // total for weight, credit in zip(self.weights, credits, strict=True)]

    def credits_at(self, position: int) -> Array:
        """Returns the state from which `take` goes on at `position`.

        The position fixes each credit, except for whether the source has had its current turn yet. The rule serves
        the earliest deadline first, so a wrong guess about that has no effect once all those deadlines have passed.
        They pass within one period of the rarest source. So this starts that much earlier, with a guess.
        """
        total = sum(self.weights)
        start = max(position - total // min(filter(None, self.weights)) - 1, 0)
        guess = [start * weight % total for weight in self.weights]
        credits = np.array(guess, np.int64)
        credits[np.argsort(-credits)[: sum(guess) // total]] -= total  # Credits always add up to 0.
        for passed in range(start, position, _MAX_TURNS_PER_CALL):
            self.take(credits, min(position - passed, _MAX_TURNS_PER_CALL))
        return credits

    def take(self, credits: Array, count: int) -> Array:
        """Returns the sources of the next `count` rows, and updates `credits`."""
        return np.frombuffer(_native.take_turns(np.array(self.weights, np.int64), credits, count), np.uint16)
