"""Hands a table to a function as a DataFrame, and undoes what pandas changed in the columns that come back."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from readers.udf.to_arrow import CONVERSION_ERRORS, to_arrow
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch, cast_table
from seqcodecs.plan import make_plan
from seqcodecs.schema import arrow_types, schemas


class PandasRoundTrip:
    """pandas has one mark for null and NaN, and fewer types. So values that come back unchanged are not converted."""

    def __init__(self, table: pa.Table) -> None:
        self._columns = dict(zip(table.column_names, table.columns, strict=True))
        self._given = {name: _series(name, column) for name, column in self._columns.items()}
        self._rows = table.num_rows
        self._by_content: dict[tuple[Any, bytes], str] = {}

    def frame(self) -> Any:
        """A copy, which the function may write to."""
        import pandas

        return pandas.DataFrame(self._given, copy=True)

    def take_back(self, name: str, series: Any) -> pa.Array | pa.ChunkedArray:
        rows = self._rows_of(series)
        source = name if name in self._given else self._renamed(series)
        if source is None:
            return to_arrow(series)
        before, given = self._columns[source], self._given[source]
        if rows is not None and _same(series, given.iloc[rows]) and not _written_into(series, source, before, rows):
            return before if isinstance(rows, slice) else _take(before, rows)
        # A NaN stands for a null only where there was one.
        nulls = before.is_null().to_numpy()[rows] if rows is not None else np.bool_(before.null_count)
        array = to_arrow(series, before.type, nulls)
        if array.type != before.type and series.dtype == given.dtype:
            with suppress(Error, *CONVERSION_ERRORS):
                if array.type == to_arrow(given, before.type).type:  # It was pandas that changed the type.
                    return _retyped(array, before.type)
        return array

    def _rows_of(self, series: Any) -> Any:
        """The rows that its index points to, if it can be the one that was given."""
        labels = series.index.to_numpy()
        if labels.dtype.kind != "i" or not ((labels >= 0) & (labels < self._rows)).all():
            return None
        return slice(None) if np.array_equal(labels, np.arange(self._rows)) else labels

    def _renamed(self, series: Any) -> str | None:
        if not self._by_content:
            self._by_content = {key: name for name, given in self._given.items() if (key := _content(given))}
        key = _content(series)
        return self._by_content.get(key) if key and series.notna().any() else None


def _series(name: str, column: pa.ChunkedArray) -> Any:
    """Without integer_object_nulls, pandas would round integers to doubles where some are null."""
    schema = pa.schema({name: column.type})
    try:
        table = pa.table([column], schema=schema)
        if "view" in str(column.type) or "extension" in str(column.type):
            plan = make_plan(schemas.concat_safe(schema))
            table = pa.Table.from_batches([cast_batch(batch, plan) for batch in table.to_batches()], plan.schema)
        return table.to_pandas(integer_object_nulls=True, use_threads=False).iloc[:, 0]
    except CONVERSION_ERRORS as error:
        raise Error(
            f'pandas cannot hold the column {name} ({error}); leave it out, or use the format "arrow"'
        ) from None


def _content(series: Any) -> tuple[Any, bytes] | None:
    """The bits of numbers, or the addresses of objects."""
    return (series.dtype, series.to_numpy().tobytes()) if isinstance(series.dtype, np.dtype) else None


def _same(series: Any, given: Any) -> bool:
    if series.dtype != given.dtype:
        return False
    return (
        _content(series) == _content(given) if isinstance(given.dtype, np.dtype) else series.array.equals(given.array)
    )


def _written_into(series: Any, name: str, before: pa.ChunkedArray, rows: Any) -> bool:
    """The arrays and dicts of a nested column can change while they stay the same objects."""
    if not arrow_types.children(before.type):
        return False
    fresh = _series(name, before).iloc[rows]
    ways: list[Callable[[Any], object]] = [_serialized, _spelled]
    for way in ways:
        with suppress(*CONVERSION_ERRORS):
            return way(series) != way(fresh)
    return True


def _serialized(series: Any) -> bytes:
    return pa.record_batch([pa.array(series.to_numpy())], [""]).serialize().to_pybytes()


def _spelled(value: Any) -> object:
    """Slower, for values whose type Arrow cannot infer."""
    if isinstance(value, dict):
        return {key: _spelled(inner) for key, inner in value.items()}
    nested = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return [_spelled(inner) for inner in value] if nested else repr(value)


def _take(column: pa.ChunkedArray, rows: Any) -> pa.ChunkedArray:
    concat_safe = schemas.concat_safe(pa.schema({"": column.type}))[0].type
    return _retyped(_retyped(column, concat_safe).take(rows), column.type)


def _retyped(values: pa.Array | pa.ChunkedArray, type_: pa.DataType) -> pa.ChunkedArray:
    plan = make_plan(pa.schema({"": type_}))
    tables = [cast_table(batch, plan) for batch in pa.table({"": values}).to_batches()]
    return pa.chunked_array([chunk for table in tables for chunk in table[0].chunks], type_)
