"""Python values to Arrow, with their own types.

`pyarrow.array` goes by the first values or by a given type, and then drops unknown keys, cuts the time off a datetime
and spells out a string as a list. So each level is looked at as a whole here, and is cast to a schema only later.
"""

import datetime
import decimal
from collections.abc import Iterator, Mapping, Sequence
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
from seqcodecs.wire.encoder import BATCH_BYTES, decoded_size, split_by_size

from ..tasks.inputs import TableFragment

_FAMILIES: dict[str, Any] = {  # A subclass comes before its base.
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

_MAX_HELD = 4096
_SMALL_BYTES = 64_000  # Tables below this are joined, since a batch has a fixed cost in every later step.


def family(kind: type) -> str | None:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "struct"
    return next((name for name, members in _FAMILIES.items() if issubclass(kind, members)), None)


def as_mapping(row: Any) -> Mapping[Any, Any]:
    return row if isinstance(row, Mapping) else row.as_dict() if isinstance(row, beam.Row) else row._asdict()


def to_batch(rows: Sequence[Mapping[str, Any]], hint: pa.Schema) -> pa.RecordBatch:
    """`hint` only says which dicts are maps."""
    return pa.RecordBatch.from_struct_array(_struct(rows, pa.struct(hint), "", 0))


def _array(values: Sequence[Any], hint: pa.DataType, name: str, level: int) -> pa.Array:
    if level > MAX_LEVELS:
        raise Error(f"column {name} nests deeper than the limit of {MAX_LEVELS} levels")
    kinds = set(map(type, values)) - {type(None)}
    families = set(map(family, kinds))
    if not kinds:
        return pa.nulls(len(values))
    if isinstance(hint, pa.MapType) and families <= {"struct", "list"}:
        return _list([None if value is None else _entries(value, name) for value in values], hint, name, level)
    if len(families) > 1 or None in families:
        shown = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise Error(f"column {name} holds {shown}, which no one Arrow type does; convert its values first")
    if families == {"struct"}:
        return _struct(
            values if kinds == {dict} else [v if v is None else as_mapping(v) for v in values], hint, f"{name}.", level
        )
    if families == {"list"}:
        return _list(values, hint, name, level)
    try:
        return _timestamps(values) if families == {"timestamp"} else _leaf(values, kinds)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise Error(f"column {name} has values that no one Arrow type holds: {error}") from None


def _mask(values: Sequence[Any]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())


def _struct(rows: Sequence[Mapping[Any, Any] | None], hint: pa.DataType, prefix: str, level: int) -> pa.Array:
    hints = {field.name: arrow_types.plain(field.type) for field in arrow_types.children(hint)}
    keys = list(dict.fromkeys(chain.from_iterable(filter(None, rows))))
    if odd := [key for key in keys if not isinstance(key, str)]:
        raise Error(f"the key {prefix}{odd[0]!r} is not a string; for a map, give its type in schema=")
    if not keys:
        return pa.array(rows, pa.struct([]))
    fields = [
        _array([row.get(key) if row else None for row in rows], hints.get(key, pa.null()), prefix + key, level + 1)
        for key in keys
    ]
    return pa.StructArray.from_arrays(fields, keys, mask=_mask(rows))


def _entries(value: Any, name: str) -> list[dict[str, Any]]:
    pairs = list(value.items() if isinstance(value, Mapping) else value)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise Error(f"column {name} is a map, so it takes a dict or a list of (key, value) pairs")
    return [{"key": key, "value": item} for key, item in pairs]


def _list(values: Sequence[Any], hint: pa.DataType, name: str, level: int) -> pa.Array:
    inner = arrow_types.plain(arrow_types.children(hint)[0].type) if arrow_types.is_list(hint) else pa.null()
    lists = [value for value in values if value is not None]
    if any(isinstance(value, np.ndarray) and (not value.ndim or np.ma.isMaskedArray(value)) for value in lists):
        raise Error(f"column {name} holds a NumPy array that is masked or has no dimensions; use its tolist()")
    first = lists[0]
    if all(type(v) is np.ndarray and v.ndim == 1 and v.dtype == first.dtype and v.dtype.kind in "biuf" for v in lists):
        elements = pa.array(np.concatenate(lists))
    else:
        elements = _array(list(chain.from_iterable(lists)), inner, name, level + 1)
    offsets = offsets_of(np.array([0 if value is None else len(value) for value in values], np.int64))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), elements, mask=_mask(values))


def _leaf(values: Sequence[Any], kinds: set[type]) -> pa.Array:
    if len(kinds) > 1:
        values = [
            value.item() if isinstance(value, np.number) and value.dtype.kind != "m" else value for value in values
        ]
    if datetime.time in kinds and any(value is not None and value.tzinfo for value in values):
        raise ValueError("a time of day has no zone in Arrow")
    if any(getattr(value, "nanoseconds", 0) for value in values) if _from_pandas(kinds) else False:
        return pa.array(values, pa.duration("ns"))
    try:
        array = pa.array(values)
    except OverflowError:
        array = pa.array(values, pa.uint64())
    if isinstance(array, pa.ChunkedArray):
        raise ValueError("they take more than 2 GB; hand them over as Arrow tables")
    return array


def _from_pandas(kinds: set[type]) -> bool:
    """Its times have nanoseconds, which pyarrow drops unless it is told of them."""
    return any(kind.__module__.startswith("pandas") for kind in kinds)


def _timestamps(values: Sequence[Any]) -> pa.Array:
    values = [value.to_utc_datetime(has_tz=True) if isinstance(value, Timestamp) else value for value in values]
    real = [value for value in values if value is not None]
    if all(isinstance(value, np.datetime64) for value in real):
        return pa.array(np.array(values, "datetime64"))
    if len(zoned := {getattr(value, "tzinfo", None) is not None for value in real}) > 1:
        raise ValueError("some have a time zone, and some have none")
    unit = "ns" if any(getattr(value, "nanosecond", 0) for value in real) else "us"
    return pa.array(values, pa.timestamp(unit, "UTC" if True in zoned else None))


class ToFragments(beam.DoFn):
    def __init__(self, hint: pa.Schema, columns: Sequence[str] | None) -> None:
        super().__init__()
        self._hint = hint
        # A key that is not chosen need not be convertible. A name with dots may be a column, or a field of one.
        self._keys = columns and {
            name[:at] for name in columns for at, letter in enumerate(f"{name}.") if letter == "."
        }

    def start_bundle(self) -> None:
        self._rows: list[Mapping[str, Any]] = []
        self._small: list[pa.RecordBatch] = []
        self._small_bytes = 0
        self._most_rows = 16  # Until their size is known.

    def process(self, element: Any) -> Iterator[TableFragment]:
        if isinstance(element, pa.Table | pa.RecordBatch):
            yield from self._take_table(element)
            return
        if type(element) is not dict and family(type(element)) != "struct":
            raise Error(f"WriteRecords takes Arrow tables, dicts or rows with a schema, not {type(element).__name__}")
        row = as_mapping(element)
        self._rows.append({key: row[key] for key in row if key in self._keys} if self._keys else dict(row))
        if len(self._rows) >= self._most_rows:
            yield from self._flush_rows()

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value, [*self._flush_rows(), *self._flush_tables()])

    def _take_table(self, table: pa.Table | pa.RecordBatch) -> Iterator[TableFragment]:
        # A table with no rows still tells its schema.
        for batch in split_by_size(table) if len(table) else [pa.RecordBatch.from_pylist([], table.schema)]:
            size = decoded_size(batch)
            if self._small and (size >= _SMALL_BYTES or not batch.schema.equals(self._small[0].schema)):
                yield from self._flush_tables()
            self._small.append(batch)
            self._small_bytes += size
            if size >= _SMALL_BYTES or self._small_bytes >= BATCH_BYTES or len(self._small) >= _MAX_HELD:
                yield from self._flush_tables()

    def _flush_rows(self) -> list[TableFragment]:
        if not self._rows:
            return []
        batch, self._rows = to_batch(self._rows, self._hint), []
        self._most_rows = max(1, min(len(batch) * BATCH_BYTES // decoded_size(batch), 8 * len(batch), _MAX_HELD))
        return [TableFragment(piece) for piece in split_by_size(batch)]

    def _flush_tables(self) -> list[TableFragment]:
        batches, self._small, self._small_bytes = self._small, [], 0
        try:
            return [TableFragment(batch) for batch in ([pa.concat_batches(batches)] if len(batches) > 1 else batches)]
        except pa.ArrowException:  # Such as dictionaries that together outgrow their indices.
            return [TableFragment(batch) for batch in batches]
