"""Gives each row the key by which it is sorted. docs/orders.md describes this order, which never changes."""

from dataclasses import dataclass

import numpy as np

from seqcodecs.columns import SPLITMIX_STEP, Array, mix_bits

KEY_BITS = 64


@dataclass(frozen=True)
class Positions:
    """The positions that the rows of one part have in the input."""

    first: int = 0
    count: int = 2**63
    total: int = 0  # The rows of the whole input.

    def keys(self, seed: int, numbers: Array) -> Array:
        """Returns the keys of the part's rows with these numbers. Different positions never have the same key."""
        # If a transform adds rows, they get positions after the end of the input that no other part uses.
        numbers = numbers.astype(np.uint64)
        rounds = numbers // np.uint64(self.count)
        positions = np.uint64(self.first) + numbers + rounds * np.uint64((self.total - self.count) % 2**64)
        return mix_bits(mix_bits(np.array([seed], np.uint64)) + (positions + np.uint64(1)) * np.uint64(SPLITMIX_STEP))
