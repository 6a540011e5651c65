"""The two things that a preprocessor holds: vocabularies, and the figures that standardize a leaf."""

from dataclasses import dataclass, field

import pyarrow as pa

PADDING_ID = 0  # Also the id of a null.
UNKNOWN_ID = 1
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
    width: int | None  # The length of the innermost lists, if the spec fixed it.
    # One finite number for each position of the width, or a single number if the width is None.
    means: tuple[float, ...]
    deviations: tuple[float, ...]  # Each is above 0: a deviation of 0 is stored as 1.
