"""Says what a cast between two leaf types can lose. Each caller decides which losses it accepts."""

import pyarrow as pa
from pyarrow import types

from seqcodecs.schema.arrow_types import BINARIES, STRINGS


def cast_loss(source: pa.DataType, target: pa.DataType) -> str | None:
    """Returns which of the following losses a cast from `source` to `target` has, or None if it has none of them.

    meaning: the result is another kind of value: anything as a boolean, a timestamp as a date or a time of day,
        or a float as a decimal.
    bits: the last bits of a float, in a narrower float.
    digits: the last digits of a decimal, in a float.
    range: large 64-bit integers, in a float or a signed integer.
    bytes: binary values that are not UTF-8, in a string.

    Arrow's safe cast checks each value for `range` and `bytes`, but allows the other three silently. It also
    checks each value in casts that are not listed here, such as int64 to int8.
    """
    to_float = types.is_floating(target)
    if types.is_boolean(target) and source not in (target, pa.null()):
        return "meaning"
    if types.is_timestamp(source) and (types.is_date(target) or types.is_time(target)):
        return "meaning"
    if types.is_floating(source) and types.is_decimal(target):
        return "meaning"
    if to_float and types.is_floating(source) and source.bit_width > target.bit_width:
        return "bits"
    if to_float and types.is_decimal(source):
        return "digits"
    if source == pa.int64() and to_float:
        return "range"
    if source == pa.uint64() and (to_float or types.is_signed_integer(target)):
        return "range"
    if source in BINARIES and target in STRINGS:
        return "bytes"
    return None
