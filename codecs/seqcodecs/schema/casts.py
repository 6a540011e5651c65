"""Says what a cast between two leaf types can lose. Each caller decides which losses it accepts."""

import pyarrow as pa
from pyarrow import types

from seqcodecs.schema.arrow_types import BINARIES, STRINGS


def cast_loss(given: pa.DataType, wanted: pa.DataType) -> str | None:
    """Names the kind of loss. Arrow's safe cast checks each value for the last two, but allows the others silently.

    meaning: a part of every value, such as the time of day in a timestamp.
    bits: the last bits of a float, in a narrower float.
    digits: the last digits of a decimal, in a float.
    range: large 64-bit integers, in a float or a signed integer.
    bytes: binary values that are not UTF-8, in a string.
    """
    to_float = types.is_floating(wanted)
    losses = {
        "meaning": (types.is_boolean(wanted) and given not in (wanted, pa.null()))
        or (types.is_timestamp(given) and (types.is_date(wanted) or types.is_time(wanted)))
        or (types.is_floating(given) and types.is_decimal(wanted)),
        "bits": to_float and types.is_floating(given) and given.bit_width > wanted.bit_width,
        "digits": to_float and types.is_decimal(given),
        "range": (given == pa.int64() and to_float)
        or (given == pa.uint64() and (to_float or types.is_signed_integer(wanted))),
        "bytes": given in BINARIES and wanted in STRINGS,
    }
    return next((kind for kind, applies in losses.items() if applies), None)
