"""Converts frames in memory to Arrow tables. It imports neither pandas nor polars."""

import sys
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from readers.udf.to_arrow import CONVERSION_ERRORS, to_arrow
from seqcodecs import Error


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """Works like `isinstance` for a class of a library. If the library was not imported, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_frame(data: Any) -> bool:
    """Returns whether `as_table` takes the data."""
    is_dataframe = is_instance(data, "pandas", "DataFrame") or is_instance(data, "polars", "DataFrame")
    return is_dataframe or isinstance(data, pa.Table | pa.RecordBatch | Mapping)


def as_table(data: Any) -> pa.Table | None:
    """Returns a Table, a RecordBatch, a pandas or polars DataFrame or a dict of columns as a Table. Otherwise None."""
    if isinstance(data, pa.Table):
        return data
    if isinstance(data, pa.RecordBatch):
        return pa.Table.from_batches([data])
    if isinstance(data, Mapping):
        return _from_columns(data)
    try:
        if is_instance(data, "pandas", "DataFrame"):
            has_named_index = any(name is not None for name in data.index.names)
            return pa.Table.from_pandas(data.rename(columns=str), preserve_index=has_named_index)
        if is_instance(data, "polars", "DataFrame"):
            return _from_polars(data)
    except CONVERSION_ERRORS as error:
        raise Error(f"Arrow cannot hold this DataFrame: {'; '.join(map(str, error.args))}") from None
    return None


def _from_polars(frame: Any) -> pa.Table:
    for name, dtype in frame.schema.items():
        if dtype.is_object():  # polars would give the addresses of the objects.
            raise TypeError(f"column {name} has Python objects")
    return frame.to_arrow()


def _from_columns(columns: Mapping[Any, Any]) -> pa.Table:
    arrays = []
    for name, values in columns.items():
        try:
            arrays.append(to_arrow(values, nan_is_null=True))
        except CONVERSION_ERRORS as error:
            raise Error(f"Arrow cannot hold the column {name} of this dict of columns: {error}") from None
    if len(set(map(len, arrays))) > 1:
        raise Error(f"the columns have different lengths: {dict(zip(columns, map(len, arrays), strict=True))}")
    return pa.table(arrays, names=list(map(str, columns)))
