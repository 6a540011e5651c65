"""The two things that a preprocessor holds: vocabularies, and the figures that standardize a leaf."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from seqcodecs.columns import Column

UNKNOWN_ID = 1  # Padding and nulls have the id 0.
FIRST_ID = 2  # The id of a vocabulary's first value.

VALUE_TYPES = {"string": pa.large_binary(), "binary": pa.large_binary(), "int64": pa.int64(), "uint64": pa.uint64()}
"""The kinds of vocabulary, and the type of their values. Strings are held as bytes, as they may not be valid UTF-8."""


@dataclass(frozen=True)
class Vocabulary:
    """The values that have ids, for one leaf or for several that share them."""

    leaves: tuple[str, ...]  # The names of the leaves, as in `Node.name`.
    kind: str  # A key of VALUE_TYPES. It is "binary" if any leaf is binary, and "uint64" if any leaf is uint64.
    # One array of the type VALUE_TYPES[kind], with no nulls and no repeats. `values[i]` has the id `FIRST_ID + i`.
    values: pa.Array = field(hash=False, repr=False)


@dataclass(frozen=True)
class Scaling:
    """The figures with which a leaf is standardized."""

    leaf: str  # The name of the leaf, as in `Node.name`.
    type: str  # The leaf's type when it was fitted, as `str(Node.arrow)`: "double", "float", "int32", ...
    width: int | None  # The length of the innermost lists, if all that are not null had the same.
    # One finite number for each position of the width, or a single number if the width is None.
    means: tuple[float, ...]
    deviations: tuple[float, ...]  # Each is above 0: a deviation of 0 is stored as 1.


_digests: WeakKeyDictionary[Vocabulary, dict[int, str]] = WeakKeyDictionary()


def column_of(vocabulary: Vocabulary) -> Column:
    """Returns the values without a copy. Integers are viewed as int64, and the offsets of strings may start above 0."""
    values = vocabulary.values
    if vocabulary.kind in ("int64", "uint64"):
        return Column(values.to_numpy().view(np.int64))
    if not len(values):  # An empty array may have no buffers.
        return Column(offsets=np.zeros(1, np.int64), text=np.zeros(0, np.uint8))
    _, offsets, text = values.buffers()
    return Column(
        offsets=np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset),
        text=np.frombuffer(text or b"", np.uint8),
    )


def digest_of(figures: Vocabulary | Scaling, count: int) -> str:
    """Covers the first `count` values, or means and deviations. Files and states store it, so it must never change."""
    if isinstance(figures, Scaling):
        return _digest(np.array([figures.means[:count], figures.deviations[:count]], "<f8").tobytes())
    known = _digests.setdefault(figures, {})
    if count not in known:
        numbers, offsets, text, _ = column_of(replace(figures, values=figures.values[:count]))
        known[count] = (
            _digest(numbers) if offsets is None else _digest(np.diff(offsets), text[offsets[0] : offsets[-1]])
        )
    return known[count]


def _digest(*buffers: Any) -> str:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()[:32]
