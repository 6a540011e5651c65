"""Converts a column that a user's function returned to an Arrow array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs.columns import offsets_of
from seqcodecs.schema import arrow_types, schemas

CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
"""The exceptions that conversions between Python values and Arrow values can raise."""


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
            array = pa.ListArray.from_arrays(pa.array(np.asarray(splits), pa.int32()), array)
        return array
    null_mask = None
    if hasattr(values, "iloc") and values.ndim == 1:
        if not isinstance(values.dtype, np.dtype) or values.dtype.kind in "mM":
            return pa.array(values)
        null_mask = values.isna().to_numpy() & (values.dtype.kind == "O" or nan_is_null)
    if hasattr(values, "__array__"):
        values = np.asanyarray(values)
    # A scalar is not a column: it has 0 dimensions, or it has neither dimensions nor a length.
    if isinstance(values, str | bytes | Mapping) or not getattr(values, "ndim", hasattr(values, "__len__")):
        raise TypeError("it needs one value for each row")
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _nest(values.reshape(-1), np.array([values.shape])).values
    if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
        rows = values if null_mask is None or not null_mask.any() else np.where(null_mask, None, values)
        first_row: Any = next((row for row in rows if row is not None), None)
        # The only arrays that Arrow accepts as rows are NumPy arrays with one dimension.
        max_arrow_ndim = 1 if isinstance(first_row, np.ndarray) else 0
        if getattr(first_row, "ndim", 0) > max_arrow_ndim:
            return _from_tensors(rows, np.ndim(first_row))
    return _convert_with_inferred_type(values, hint, null_mask)


def _convert_with_inferred_type(values: Any, hint: pa.DataType | None, null_mask: Any) -> pa.Array | pa.ChunkedArray:
    try:
        array = _from_values(values, null_mask)
    except CONVERSION_ERRORS:  # Arrow cannot infer some types, such as maps and uint64.
        if hint is None:
            raise
        return pa.array(values, hint, mask=null_mask)
    if pa.types.is_decimal128(array.type):  # Later rows may need more digits than these.
        return array.cast(pa.decimal128(38, array.type.scale))
    if hint is None or not arrow_types.has_null_type(array.type):
        return array
    try:
        unified_type = schemas.unify(pa.schema({"": array.type}), pa.schema({"": hint}))[0].type
        return pa.array(values, unified_type, mask=null_mask)
    except schemas.TypeConflictError:
        return array


def _from_values(values: Any, null_mask: Any = None) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, np.ndarray) and values.dtype.kind in "SU":
        # pyarrow would cut each of NumPy's fixed-width strings at its first zero byte.
        return pa.array(values.astype(object), pa.binary() if values.dtype.kind == "S" else pa.string(), mask=null_mask)
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        unit, multiplier = np.datetime_data(values.dtype)
        if multiplier != 1:  # pyarrow would take datetime64[10s] for datetime64[s].
            values = values.astype(f"{values.dtype.kind}8[{unit}]")
    return pa.array(values, mask=null_mask)


def _from_tensors(rows: Any, rank: int) -> pa.Array:
    """Converts rows to nested lists. Each row is None or an array with `rank` dimensions."""
    tensors = [np.asanyarray(row) for row in rows if row is not None]
    if any(row.ndim != rank for row in tensors):
        raise ValueError(f"its rows do not all have {rank} dimensions")
    concatenate = np.ma.concatenate if any(map(np.ma.isMaskedArray, tensors)) else np.concatenate
    nested = _nest(concatenate(tensors, axis=None), np.array([row.shape for row in tensors]))
    if len(tensors) == len(rows):
        return nested
    null_mask = np.array([row is None for row in rows])
    return nested.take(pa.array(np.cumsum(~null_mask) - 1, mask=null_mask))


def _nest(flat: Any, shapes: Any) -> pa.Array:
    """Builds nested lists from the values in `flat`, with one row for each shape in `shapes`."""
    array = _from_values(flat)
    for level in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, level], shapes[:, :level].prod(axis=1))
        array = pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), array)
    return array
