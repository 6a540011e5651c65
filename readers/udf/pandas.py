"""Converts a table to a DataFrame for a user's function, and undoes pandas' changes in the returned columns."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from readers.udf.to_arrow import to_arrow
from readers.udf.values import CONVERSION_ERRORS
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch, cast_table
from seqcodecs.plan import make_plan
from seqcodecs.schema import arrow_types, schemas


class PandasRoundTrip:
    """Converts one table to pandas, and the columns of the function's result back to Arrow.

    The conversion loses information: pandas does not distinguish null from NaN, and has fewer types than Arrow. So a
    column that is returned unchanged is taken from the original table instead of being converted back.
    """

    def __init__(self, table: pa.Table) -> None:
        self._columns = dict(zip(table.column_names, table.columns, strict=True))
        self._series = {name: _to_series(name, column) for name, column in self._columns.items()}
        self._num_rows = table.num_rows
        self._names_by_content: dict[tuple[Any, bytes], str] = {}

    def to_dataframe(self) -> Any:
        """Returns a copy of the data, which the function may modify."""
        import pandas

        return pandas.DataFrame(self._series, copy=True)

    def restore_column(self, name: str, series: Any) -> pa.Array | pa.ChunkedArray:
        """Converts a returned column to Arrow, with the nulls and the type of its input column where possible."""
        rows = self._input_rows(series)
        input_name = name if name in self._series else self._find_original_name(series)
        if input_name is None:
            return to_arrow(series)
        input_column = self._columns[input_name]
        input_series = self._series[input_name]
        if (
            rows is not None
            and _is_same(series, input_series.iloc[rows])
            and not _was_modified_in_place(series, input_name, input_column, rows)
        ):
            return input_column if isinstance(rows, slice) else _take(input_column, rows)
        # A NaN means null only in rows where the input was null. If the rows are unknown, any null in the input counts.
        nan_is_null = np.bool_(input_column.null_count) if rows is None else input_column.is_null().to_numpy()[rows]
        array = to_arrow(series, input_column.type, nan_is_null)
        if array.type != input_column.type and series.dtype == input_series.dtype:
            with suppress(Error, *CONVERSION_ERRORS):
                # If the unchanged input converts to the same type, then pandas changed the type, not the function.
                if array.type == to_arrow(input_series, input_column.type).type:
                    return _cast(array, input_column.type)
        return array

    def _input_rows(self, series: Any) -> Any:
        """Returns the input rows that the index of `series` refers to: a slice for all rows in order, else an array.

        Returns None if the index cannot come from the input.
        """
        labels = series.index.to_numpy()
        if labels.dtype.kind != "i" or not ((labels >= 0) & (labels < self._num_rows)).all():
            return None
        return slice(None) if np.array_equal(labels, np.arange(self._num_rows)) else labels

    def _find_original_name(self, series: Any) -> str | None:
        """Returns the name of the input column with the same content, in case the function renamed it."""
        if not self._names_by_content:
            keys = ((_content_key(input_series), name) for name, input_series in self._series.items())
            self._names_by_content = {key: name for key, name in keys if key}
        key = _content_key(series)
        return self._names_by_content.get(key) if key and series.notna().any() else None


def _to_series(name: str, column: pa.ChunkedArray) -> Any:
    schema = pa.schema({name: column.type})
    try:
        table = pa.table([column], schema=schema)
        if "view" in str(column.type) or "extension" in str(column.type):
            plan = make_plan(schemas.concat_safe(schema))
            table = pa.Table.from_batches([cast_batch(batch, plan) for batch in table.to_batches()], plan.schema)
        # Without integer_object_nulls, pandas would round integers to doubles in a column that has nulls.
        return table.to_pandas(integer_object_nulls=True, use_threads=False).iloc[:, 0]
    except CONVERSION_ERRORS as error:
        raise Error(
            f'pandas cannot hold the column {name} ({error}); leave it out, or use the format "arrow"'
        ) from None


def _content_key(series: Any) -> tuple[Any, bytes] | None:
    """Returns the dtype and the raw bytes of a series, or None if its dtype is not a NumPy dtype.

    The bytes are the bits of numbers, or the addresses of objects.
    """
    return (series.dtype, series.to_numpy().tobytes()) if isinstance(series.dtype, np.dtype) else None


def _is_same(series: Any, input_series: Any) -> bool:
    if series.dtype != input_series.dtype:
        return False
    if isinstance(input_series.dtype, np.dtype):
        return _content_key(series) == _content_key(input_series)
    return series.array.equals(input_series.array)


def _was_modified_in_place(series: Any, name: str, input_column: pa.ChunkedArray, rows: Any) -> bool:
    """Checks the contents of a nested column, whose arrays and dicts can change while they stay the same objects."""
    if not arrow_types.children(input_column.type):
        return False
    unmodified = _to_series(name, input_column).iloc[rows]
    converters: list[Callable[[Any], object]] = [_serialize, _to_nested_reprs]
    for to_comparable in converters:
        with suppress(*CONVERSION_ERRORS):
            return to_comparable(series) != to_comparable(unmodified)
    return True


def _serialize(series: Any) -> bytes:
    return pa.record_batch([pa.array(series.to_numpy())], [""]).serialize().to_pybytes()


def _to_nested_reprs(value: Any) -> object:
    """Replaces each scalar with its repr. It is slower than `_serialize`, but works if Arrow cannot infer a type."""
    if isinstance(value, dict):
        return {key: _to_nested_reprs(item) for key, item in value.items()}
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return [_to_nested_reprs(item) for item in value] if is_sequence else repr(value)


def _take(column: pa.ChunkedArray, rows: Any) -> pa.ChunkedArray:
    concat_safe_type = schemas.concat_safe(pa.schema({"": column.type}))[0].type
    return _cast(_cast(column, concat_safe_type).take(rows), column.type)


def _cast(values: pa.Array | pa.ChunkedArray, type_: pa.DataType) -> pa.ChunkedArray:
    plan = make_plan(pa.schema({"": type_}))
    tables = [cast_table(batch, plan) for batch in pa.table({"": values}).to_batches()]
    return pa.chunked_array([chunk for table in tables for chunk in table[0].chunks], type_)
