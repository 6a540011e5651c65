"""Converts the elements of a PCollection to Arrow batches.

`pyarrow.array` takes the type from the first values or from its argument, and then loses data silently: it drops
unknown keys, removes the time from a datetime and splits a string into a list of characters. So this module inspects
all values at each level of nesting, and keeps their own types. They are cast to a schema later.
"""

import datetime
import decimal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.timestamp import Timestamp

from seqcodecs import Error
from seqcodecs.columns import offsets_of
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes, split_by_size

from ..tasks.inputs import TableFragment

# Python types that can share one Arrow column. The first match is used, so a subclass must come before its base.
_FAMILIES: dict[str, Any] = {
    "struct": Mapping | beam.Row,
    "list": list | tuple | np.ndarray,
    "bool": bool | np.bool_,
    "duration": datetime.timedelta | np.timedelta64,
    "number": int | float | np.integer | np.floating | decimal.Decimal,
    "bytes": str | bytes | bytearray | memoryview,
    "timestamp": datetime.datetime | np.datetime64 | Timestamp,
    "date": datetime.date,
    "time": datetime.time,
}

_MAX_PENDING = 4096  # The maximum number of rows, or of small batches, that wait to be joined into one batch.
_SMALL_BYTES = 64_000  # Smaller batches are joined, because each batch has a fixed cost in every later Beam step.


class ToFragments(beam.DoFn):
    """Joins rows and small tables, and splits large tables, to make fragments of about BATCH_BYTES at most."""

    def __init__(self, hint: pa.Schema, columns: Sequence[str] | None) -> None:
        super().__init__()
        self._hint = hint
        # Other keys are dropped first, so their values need not be convertible. If the set is empty, all are kept.
        self._selected_keys = {key for name in columns or () for key in _possible_keys(name)}

    def start_bundle(self) -> None:
        self._rows: list[Mapping[str, Any]] = []
        self._batches: list[pa.RecordBatch] = []
        self._batches_bytes = 0
        self._max_rows = 16  # It stays small until the size of a row is known.

    def process(self, element: Any) -> Iterator[TableFragment]:
        if isinstance(element, pa.Table | pa.RecordBatch):
            yield from self._add_table(element)
            return
        if type(element) is not dict and _family_of(type(element)) != "struct":
            raise Error(f"WriteRecords takes Arrow tables, dicts or rows with a schema, not {type(element).__name__}")
        row = _as_mapping(element)
        if self._selected_keys:
            self._rows.append({key: row[key] for key in row if key in self._selected_keys})
        else:
            self._rows.append(dict(row))
        if len(self._rows) >= self._max_rows:
            yield from self._flush_rows()

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value, [*self._flush_rows(), *self._flush_batches()])

    def _add_table(self, table: pa.Table | pa.RecordBatch) -> Iterator[TableFragment]:
        # A table with no rows becomes one empty batch, because its schema is still needed.
        batches = split_by_size(table) if len(table) else [pa.RecordBatch.from_pylist([], table.schema)]
        for batch in batches:
            size = estimate_record_bytes(batch)
            is_large = size >= _SMALL_BYTES
            if self._batches and (is_large or not batch.schema.equals(self._batches[0].schema)):
                yield from self._flush_batches()
            self._batches.append(batch)
            self._batches_bytes += size
            if is_large or self._batches_bytes >= BATCH_BYTES or len(self._batches) >= _MAX_PENDING:
                yield from self._flush_batches()

    def _flush_rows(self) -> list[TableFragment]:
        if not self._rows:
            return []
        batch = to_batch(self._rows, self._hint)
        self._rows = []
        # The next batch should have about BATCH_BYTES. The limit grows gradually, since later rows may be larger.
        rows_that_fit = len(batch) * BATCH_BYTES // estimate_record_bytes(batch)
        self._max_rows = max(1, min(rows_that_fit, 8 * len(batch), _MAX_PENDING))
        return [TableFragment(smaller) for smaller in split_by_size(batch)]

    def _flush_batches(self) -> list[TableFragment]:
        batches = self._batches
        self._batches = []
        self._batches_bytes = 0
        if len(batches) > 1:
            # Joining can fail, for example if the combined dictionary is too large for its index type.
            with suppress(pa.ArrowException):
                return [TableFragment(pa.concat_batches(batches))]
        return [TableFragment(batch) for batch in batches]


def _possible_keys(name: str) -> list[str]:
    """Returns the keys of a row that a column name can refer to: "a.b" is the key "a.b", or a field of the key "a"."""
    return [name, *(name[:i] for i, character in enumerate(name) if character == ".")]


def to_batch(rows: Sequence[Mapping[str, Any]], hint: pa.Schema) -> pa.RecordBatch:
    """Converts rows to a batch with the types of their values. `hint` only decides which dicts become maps."""
    return pa.RecordBatch.from_struct_array(_to_struct_array(rows, pa.struct(hint), prefix="", level=0))


def _family_of(python_type: type) -> str | None:
    if issubclass(python_type, tuple) and hasattr(python_type, "_fields"):  # It is a NamedTuple.
        return "struct"
    return next((name for name, members in _FAMILIES.items() if issubclass(python_type, members)), None)


def _as_mapping(row: Any) -> Mapping[Any, Any]:
    if isinstance(row, Mapping):
        return row
    return row.as_dict() if isinstance(row, beam.Row) else row._asdict()


def _to_array(values: Sequence[Any], hint: pa.DataType, name: str, level: int) -> pa.Array:
    if level > MAX_LEVELS:
        raise Error(f"column {name} nests deeper than the limit of {MAX_LEVELS} levels")
    python_types = set(map(type, values)) - {type(None)}
    families = set(map(_family_of, python_types))
    if not python_types:
        return pa.nulls(len(values))
    if isinstance(hint, pa.MapType) and families <= {"struct", "list"}:
        entries = [None if value is None else _map_entries(value, name) for value in values]
        return _to_list_array(entries, hint, name, level)
    if len(families) > 1 or None in families:
        type_names = " and ".join(sorted(python_type.__name__ for python_type in python_types))
        raise Error(f"column {name} holds {type_names}, which no one Arrow type does; convert its values first")
    if families == {"struct"}:
        if python_types != {dict}:
            values = [None if value is None else _as_mapping(value) for value in values]
        return _to_struct_array(values, hint, f"{name}.", level)
    if families == {"list"}:
        return _to_list_array(values, hint, name, level)
    try:
        return _to_timestamp_array(values) if families == {"timestamp"} else _to_leaf_array(values, python_types)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise Error(f"column {name} has values that no one Arrow type holds: {error}") from None


def _null_mask(values: Sequence[Any]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())


def _to_struct_array(rows: Sequence[Mapping[Any, Any] | None], hint: pa.DataType, prefix: str, level: int) -> pa.Array:
    hints = {field.name: arrow_types.plain(field.type) for field in arrow_types.children(hint)}
    keys = list(dict.fromkeys(chain.from_iterable(filter(None, rows))))  # All keys, in order of first appearance.
    if invalid_keys := [key for key in keys if not isinstance(key, str)]:
        raise Error(f"the key {prefix}{invalid_keys[0]!r} is not a string; for a map, give its type in schema=")
    if not keys:
        return pa.array(rows, pa.struct([]))
    fields = [
        _to_array([row.get(key) if row else None for row in rows], hints.get(key, pa.null()), prefix + key, level + 1)
        for key in keys
    ]
    return pa.StructArray.from_arrays(fields, keys, mask=_null_mask(rows))


def _map_entries(value: Any, name: str) -> list[dict[str, Any]]:
    pairs = list(value.items() if isinstance(value, Mapping) else value)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise Error(f"column {name} is a map, so it takes a dict or a list of (key, value) pairs")
    return [{"key": key, "value": item} for key, item in pairs]


def _to_list_array(values: Sequence[Any], hint: pa.DataType, name: str, level: int) -> pa.Array:
    element_hint = arrow_types.plain(arrow_types.children(hint)[0].type) if arrow_types.is_list(hint) else pa.null()
    lists = [value for value in values if value is not None]
    if any(isinstance(value, np.ndarray) and (not value.ndim or np.ma.isMaskedArray(value)) for value in lists):
        raise Error(f"column {name} holds a NumPy array that is masked or has no dimensions; use its tolist()")
    first = lists[0]
    are_numeric_vectors = all(
        type(value) is np.ndarray and value.ndim == 1 and value.dtype == first.dtype and value.dtype.kind in "biuf"
        for value in lists
    )
    if are_numeric_vectors:
        elements = pa.array(np.concatenate(lists))
    else:
        elements = _to_array(list(chain.from_iterable(lists)), element_hint, name, level + 1)
    offsets = offsets_of(np.array([0 if value is None else len(value) for value in values], np.int64))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), elements, mask=_null_mask(values))


def _to_leaf_array(values: Sequence[Any], python_types: set[type]) -> pa.Array:
    if len(python_types) > 1:
        # NumPy numbers become Python numbers. A timedelta64 (kind "m") is also an np.number, but must keep its unit.
        values = [
            value.item() if isinstance(value, np.number) and value.dtype.kind != "m" else value for value in values
        ]
    if datetime.time in python_types and any(value is not None and value.tzinfo for value in values):
        raise ValueError("a time of day has no zone in Arrow")
    # A pandas Timedelta has nanoseconds, which pyarrow drops unless it is given the type.
    from_pandas = any(python_type.__module__.startswith("pandas") for python_type in python_types)
    if from_pandas and any(getattr(value, "nanoseconds", 0) for value in values):
        return pa.array(values, pa.duration("ns"))
    try:
        array = pa.array(values)
    except OverflowError:
        array = pa.array(values, pa.uint64())
    if isinstance(array, pa.ChunkedArray):
        raise ValueError("they take more than 2 GB; hand them over as Arrow tables")
    return array


def _to_timestamp_array(values: Sequence[Any]) -> pa.Array:
    values = [value.to_utc_datetime(has_tz=True) if isinstance(value, Timestamp) else value for value in values]
    non_null = [value for value in values if value is not None]
    if all(isinstance(value, np.datetime64) for value in non_null):
        return pa.array(np.array(values, "datetime64"))
    has_zone = {getattr(value, "tzinfo", None) is not None for value in non_null}
    if has_zone == {True, False}:
        raise ValueError("some have a time zone, and some have none")
    unit = "ns" if any(getattr(value, "nanosecond", 0) for value in non_null) else "us"
    return pa.array(values, pa.timestamp(unit, "UTC" if True in has_zone else None))
