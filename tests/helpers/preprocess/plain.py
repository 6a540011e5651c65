"""Makes preprocessors from given figures, and applies their rules in plain Python."""

import math
import struct

import pyarrow as pa

from seqcodecs import Preprocessor
from seqcodecs.preprocess.figures import VALUE_TYPES, Scaling, Vocabulary


def vocabulary(leaves, values, kind=None):
    kind = kind or ("int64" if isinstance(values[0], int) else "binary")
    return Vocabulary(tuple(leaves.split(",")), kind, pa.array(values, VALUE_TYPES[kind]))


def scaling(leaf, mean, std, type_="double"):
    """Lists of figures give a width."""
    if isinstance(mean, list):
        return Scaling(leaf, type_, len(mean), tuple(mean), tuple(std))
    return Scaling(leaf, type_, None, (mean,), (std,))


def preprocessor(*parts):
    """The result has been through its file."""
    vocabularies, scalings = (tuple(part for part in parts if type(part) is kind) for kind in (Vocabulary, Scaling))
    return Preprocessor.from_json(Preprocessor(vocabularies, scalings).to_json())


def plain_id(value, values):
    return 2 + values.index(value) if value in values else 1


def plain_standardized(value, mean, std):
    double = (float(value) - mean) / std
    try:
        (rounded,) = struct.unpack("<f", struct.pack("<f", double))
    except OverflowError:
        return math.copysign(math.inf, double)
    return math.copysign(0, rounded) if abs(rounded) < 2**-126 else rounded
