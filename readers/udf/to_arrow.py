"""Makes an Arrow array of a column that a user's function returned."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs.columns import offsets_of
from seqcodecs.schema import arrow_types, schemas

CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
"""What the conversions between Python's values and Arrow's raise."""


def to_arrow(values: Any, hint: pa.DataType | None = None, nan_is_null: Any = False) -> pa.Array | pa.ChunkedArray:
    """`hint` settles what the values alone cannot. `nan_is_null` is for a pandas column, as a whole or by row."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    missing = None
    if hasattr(values, "iloc") and values.ndim == 1:
        if not isinstance(values.dtype, np.dtype) or values.dtype.kind in "mM":
            return pa.array(values)
        missing = values.isna().to_numpy() & (values.dtype.kind == "O" or nan_is_null)
    if hasattr(values, "__array__"):
        values = np.asanyarray(values)
    if isinstance(values, str | bytes | Mapping) or not getattr(values, "ndim", hasattr(values, "__len__")):
        raise TypeError("it needs one value for each row")
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _nest(values.reshape(-1), np.array([values.shape])).values
    if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
        rows = values if missing is None or not missing.any() else np.where(missing, None, values)
        first: Any = next((row for row in rows if row is not None), None)
        if getattr(first, "ndim", 0) > isinstance(first, np.ndarray):  # Arrow takes only NumPy's, of one dimension.
            return _from_tensors(rows, np.ndim(first))
    return _inferred(values, hint, missing)


def _inferred(values: Any, hint: pa.DataType | None, missing: Any) -> pa.Array | pa.ChunkedArray:
    try:
        array = pa.array(values, mask=missing)
    except CONVERSION_ERRORS:  # Maps and uint64, for instance.
        if hint is None:
            raise
        return pa.array(values, hint, mask=missing)
    if pa.types.is_decimal128(array.type):  # Later rows may need more digits than these.
        return array.cast(pa.decimal128(38, array.type.scale))
    if hint is None or not arrow_types.has_null_type(array.type):
        return array
    try:
        return pa.array(values, schemas.unify(pa.schema({"": array.type}), pa.schema({"": hint}))[0].type, mask=missing)
    except schemas.TypeConflictError:
        return array


def _from_tensors(rows: Any, rank: int) -> pa.Array:
    """Each row is None or an array of `rank` dimensions."""
    real = [np.asarray(row) for row in rows if row is not None]
    if any(row.ndim != rank for row in real):
        raise ValueError(f"its rows do not all have {rank} dimensions")
    nested = _nest(np.concatenate(real, axis=None), np.array([row.shape for row in real]))
    if len(real) == len(rows):
        return nested
    missing = np.array([row is None for row in rows])
    return nested.take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _nest(flat: Any, shapes: Any) -> pa.Array:
    """Nested lists, one row for each shape."""
    array = pa.array(flat)
    for level in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, level], shapes[:, :level].prod(axis=1))
        array = pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), array)
    return array
