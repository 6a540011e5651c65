"""Casts the values of a leaf to the type that a user chose. A float may be rounded, and any other loss is an error.

Arrow's safe cast is not enough: it allows some losses (see `schema/casts.py`), and refuses some exact values.
"""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from seqcodecs.columns import Array
from seqcodecs.schema.arrow_types import BINARIES, STRINGS, is_bytes, without_view
from seqcodecs.schema.leaf_types import dtype_name

CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)

_WHOLE_NUMBER = r"^[+-]?[0-9]+$"
_MAX_SHOWN_CHARACTERS = 80


def cast_exactly(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Returns the values in the type `target`. Raises one of `CAST_ERRORS` if that type cannot hold one of them."""
    if values.type == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    values = _to_common_type(values)
    if is_bytes(target):
        return (values if is_bytes(values.type) else values.cast(pa.large_string())).cast(target)
    if is_bytes(values.type):
        return _parse(values.cast(pa.large_binary()).cast(pa.large_string()), target)
    if types.is_temporal(values.type) and types.is_temporal(target):
        return _cast_temporal(values, target)
    if types.is_temporal(values.type):  # It becomes the number that a batch has for it.
        return cast_exactly(values.view(_integer_like(values.type)), target)
    if types.is_temporal(target):
        result = cast_exactly(values, _integer_like(target)).view(target)
        result.validate(full=True)  # A time of day has a limited range.
        return result
    return _cast_number(values, target)


def find_loss(values: pa.Array, target: pa.DataType) -> tuple[int, str]:
    """Returns the index of the first value that `cast_exactly` refuses, and the cause for an error message."""
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            cast_exactly(values[start:middle], target)
            start = middle
        except CAST_ERRORS:
            stop = middle
    value = _to_common_type(values[start:stop])
    if value.type in STRINGS:
        text = repr(value.cast(pa.large_binary())[0].as_py().decode(errors="replace"))
    elif is_bytes(value.type):
        text = repr(value[0].as_py())
    else:
        try:
            text = value.cast(pa.string())[0].as_py()
        except CAST_ERRORS:
            text = "a value"
    shown = text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."
    return start, f"{shown} ({values.type}) cannot be cast to {target} without loss; choose another type"


def _to_common_type(values: pa.Array) -> pa.Array:
    """Widens the types that few of Arrow's kernels accept."""
    type_ = values.type
    if type_ == pa.float16():
        return values.cast(pa.float32())
    if types.is_decimal(type_) and type_.bit_width < 128:
        return values.cast(pa.decimal128(type_.precision, type_.scale))
    return values.cast(without_view(type_)) if type_ in STRINGS or type_ in BINARIES else values


def _integer_like(type_: pa.DataType) -> pa.DataType:
    return pa.int32() if type_.bit_width == 32 else pa.int64()


def _require(is_exact: bool | np.bool_) -> None:
    if not is_exact:
        raise pa.ArrowInvalid("the cast would change a value")


def _numbers(values: pa.Array) -> Array:
    return (values.fill_null(0) if values.null_count else values).to_numpy()


def _with_nulls(numbers: Array, like: pa.Array) -> pa.Array:
    return pa.array(numbers, mask=like.is_null().to_numpy(zero_copy_only=False) if like.null_count else None)


def _cast_temporal(values: pa.Array, target: pa.DataType) -> pa.Array:
    if getattr(values.type, "tz", None) and types.is_date(target):
        values = pc.local_timestamp(values)
    result = values.cast(target)
    _require(result.cast(values.type).equals(values))
    return result


def _cast_number(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Casts between booleans, integers, floats and decimals."""
    if values.type == pa.bool_():
        return cast_exactly(values.cast(pa.uint8()), target)
    if target == pa.bool_():
        integers = cast_exactly(values, pa.uint8())
        _require((_numbers(integers) <= 1).all())
        return integers.cast(target)
    if types.is_decimal(target):
        if types.is_floating(values.type):  # Its shortest text is the decimal that it stands for, such as 0.1.
            return _parse_decimals(values.cast(pa.large_string()), target)
        return _rescale(values if types.is_decimal(values.type) else values.cast(pa.decimal128(20, 0)), target)
    if types.is_decimal(values.type):
        if types.is_integer(target):
            return _rescale(values, pa.decimal128(20, 0)).cast(target)
        # Arrow's own cast does not always give the nearest float.
        texts = values.cast(pa.large_string())
        floats = _round(texts.cast(pa.float64()), target)
        _require_same_digits(texts, floats)
        return floats
    if types.is_floating(values.type) and types.is_floating(target):
        return _round(values, target)
    if types.is_integer(values.type) and types.is_integer(target):
        return values.cast(target)

    numbers = _numbers(values)
    with np.errstate(all="ignore"):
        converted = numbers.astype(dtype_name(target))
        integers, floats = (converted, numbers) if types.is_integer(target) else (numbers, converted)
        # What a float outside the integer's range is converted to depends on the processor.
        in_range = np.isfinite(floats) & (floats < np.float64(np.iinfo(integers.dtype).max + 1))
        _require((in_range & (converted.astype(numbers.dtype) == numbers)).all())
    return _with_nulls(converted, values)


def _round(floats: pa.Array, target: pa.DataType) -> pa.Array:
    numbers = _numbers(floats)
    with np.errstate(all="ignore"):
        rounded = numbers.astype(dtype_name(target))
    _require(np.array_equal(np.isinf(rounded), np.isinf(numbers)))
    return _with_nulls(rounded, floats)


def _rescale(decimals: pa.Array, target: pa.DataType) -> pa.Array:
    result = decimals.cast(pa.decimal256(target.precision, target.scale))
    _require(result.cast(decimals.type).equals(decimals))
    return result.cast(target)


def _require_same_digits(texts: pa.Array, floats: pa.Array) -> None:
    """Checks that each float is exactly the number in its text, or is printed as that number."""
    numbers = _numbers(_to_common_type(floats)).astype(dtype_name(floats.type))
    limits = np.finfo(numbers.dtype)
    digits = _numbers(pc.binary_length(pc.ascii_trim(texts, "-+0.")))
    doubtful = np.flatnonzero((digits > limits.precision) | ((digits > 0) & (np.abs(numbers) < limits.tiny)))
    for text, number in zip(texts.take(doubtful).to_pylist(), numbers[doubtful], strict=True):
        _require(Decimal(text) in (Decimal(str(number)), Decimal(float(number))))


def _parse(texts: pa.Array, target: pa.DataType) -> pa.Array:
    if types.is_integer(target):
        _require(not pc.match_substring_regex(texts, _WHOLE_NUMBER).false_count)  # Arrow reads 0xFF as -1 for int8.
        return pc.ascii_ltrim(texts, "+").cast(target)
    if types.is_decimal(target):
        return _parse_decimals(texts, target)
    if types.is_floating(target):  # The text of a float may be rounded, but not that of an integer.
        doubles = texts.cast(pa.float64())
        _require(not pc.match_substring_regex(texts.filter(pc.is_inf(doubles)), "[0-9]").true_count)
        floats = _round(doubles, target)
        is_whole = pc.match_substring_regex(texts, _WHOLE_NUMBER)
        _require_same_digits(texts.filter(is_whole), floats.filter(is_whole))
        return floats
    return texts.cast(target)


def _parse_decimals(texts: pa.Array, target: pa.DataType) -> pa.Array:
    result = texts.cast(pa.decimal256(target.precision, target.scale))
    # Arrow does not notice every overflow, but the result is then far from the number in the text.
    expected, actual = (_numbers(array.cast(pa.float64())) for array in (texts, result))
    _require(np.allclose(actual, expected, rtol=1e-12, atol=0))
    return result.cast(target)
