"""Converts a column of any library to an Arrow array."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from readers.udf.values import CONVERSION_ERRORS, Converter, as_numpy, from_numpy, nest
from seqcodecs.schema import arrow_types


def to_arrow(values: Any, hint: pa.DataType | None = None, nan_is_null: Any = False) -> pa.Array | pa.ChunkedArray:
    """Converts a column to Arrow.

    `hint` is the type to use where the values alone do not determine one. `nan_is_null` says whether a NaN in a pandas
    column means null. It is one bool for the column, or an array with one bool for each row.
    """
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):  # Such as a polars Series, whose nulls NumPy would turn into NaNs.
        dtype = str(getattr(values, "dtype", ""))
        if dtype == "Object":  # polars would give the addresses of the objects.
            raise TypeError("it has Python objects")
        try:
            return to_arrow(values.to_arrow())
        except pa.ArrowInvalid as error:
            raise TypeError(f"it has the type {dtype}; cast it ({error})") from None
    if hasattr(values, "nested_row_splits"):  # A Ragged or a tf.RaggedTensor.
        array = to_arrow(values.flat_values)
        for splits in reversed(values.nested_row_splits):
            array = pa.ListArray.from_arrays(pa.array(as_numpy(splits), pa.int32()), array)
        return array
    if is_scalar(values):
        raise TypeError("it needs one value for each row")
    nulls = None
    if hasattr(values, "iloc") and values.ndim == 1:
        if not isinstance(values.dtype, np.dtype) or values.dtype.kind in "mM":
            return pa.array(values)
        nulls = values.isna().to_numpy() & (values.dtype.kind == "O" or nan_is_null)
    if not hasattr(values, "__array__"):
        return _from_python(list(values), hint)
    values = as_numpy(values)
    if values.ndim > 1:
        return nest(to_arrow(values.reshape(-1)), np.array([values.shape])).values
    if values.dtype.kind != "O":
        return from_numpy(values, nulls)
    return _from_python((values if nulls is None else np.where(nulls, np.array(None), values)).tolist(), hint)


def is_scalar(value: Any) -> bool:
    """Returns whether something cannot be a column: it has 0 dimensions, or neither dimensions nor a length."""
    if hasattr(value, "nested_row_splits"):
        return False
    return isinstance(value, str | bytes | bytearray | Mapping) or not getattr(value, "ndim", hasattr(value, "__len__"))


def _from_python(values: list[Any], hint: pa.DataType | None) -> pa.Array:
    """A function may give a column another type, so the hint comes second."""
    try:
        array = Converter().to_array(values)
    except CONVERSION_ERRORS:  # The pairs of a map may have two types.
        if hint is None:
            raise
        array = Converter().to_array(values, hint)
        with suppress(*CONVERSION_ERRORS):
            if (cast := array.cast(hint)).cast(array.type).equals(array):
                return cast
        return array
    if pa.types.is_decimal128(array.type):  # Later rows may need more digits than these.
        return array.cast(pa.decimal128(38, array.type.scale))
    if hint is not None and arrow_types.has_null_type(array.type):
        with suppress(*CONVERSION_ERRORS):
            return Converter().to_array(values, hint)
    return array
