"""Gathers rows of Python values into batches, and finds one schema for such batches."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from readers.udf.values import Converter, as_numpy
from seqcodecs import _native
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.arrow_types import MAX_LEVELS, children, plain, with_children
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes

_MAX_ROWS = 4096
_SEQUENCES = (list, tuple)
_IMMUTABLE = {type(None), bool, int, float, str, bytes}


class RowBatcher:
    """Holds rows until they make a batch of about BATCH_BYTES."""

    def __init__(self, converter: Converter, hint: pa.Schema, columns: Sequence[str] | None) -> None:
        self._converter = converter
        self._hint = hint
        # Other keys are dropped first, so their values need not be convertible. If the set is empty, all are kept.
        # "a.b" is the key "a.b", or a field of the key "a".
        self._keys = {name[:i] for name in columns or () for i, letter in enumerate(f"{name}.") if letter == "."}
        self._rows: list[dict[str, Any]] = []
        self._max_rows = 16  # It stays small until the size of a row is known.

    def add(self, row: Mapping[str, Any], *, copy: bool = False) -> list[pa.RecordBatch]:
        """Returns the batch that this row completes, if any. With `copy`, the caller may reuse its lists and arrays."""
        selected = {key: row[key] for key in row if key in self._keys} if self._keys else dict(row)
        self._rows.append(_copy(selected, MAX_LEVELS) if copy else selected)
        return self.flush() if len(self._rows) >= self._max_rows else []

    def flush(self) -> list[pa.RecordBatch]:
        if not self._rows:
            return []
        batch = self._converter.to_batch(self._rows, self._hint)
        self._rows = []
        # The limit grows gradually, since later rows may be larger.
        rows_that_fit = len(batch) * BATCH_BYTES // estimate_record_bytes(batch)
        self._max_rows = max(1, min(rows_that_fit, 8 * len(batch), _MAX_ROWS))
        return [batch]


def _copy(value: Any, levels: int) -> Any:
    """Works like `copy.deepcopy`, but is fast for long lists, and copies only the visible part of a tensor."""
    if type(value) in _IMMUTABLE or levels < 0:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_copy(item, levels - 1) for item in value))
    if isinstance(value, _SEQUENCES):
        is_flat = _native.classes_of(value) <= _IMMUTABLE
        return list(value) if is_flat else [_copy(item, levels - 1) for item in value]
    if isinstance(value, Mapping):  # This test is slow, so it comes after those of lists.
        return {key: item if type(item) in _IMMUTABLE else _copy(item, levels - 1) for key, item in value.items()}
    if isinstance(value, set):
        return set(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return as_numpy(value).copy() if hasattr(value, "ndim") and not isinstance(value, np.generic) else value


def unify_inferred(first: pa.Schema, second: pa.Schema, cast: Collection[str]) -> pa.Schema:
    """Works like `schemas.unify`, but gives mixed Python numbers or time zones one type, however they are batched."""
    left, right = pa.struct(first), pa.struct(second)
    return schemas.unify(pa.schema(_promote(left, right)), pa.schema(_promote(right, left)), cast)


def _promote(type_: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Replaces int64 with float64 or uint64, wherever `other` has a float or uint64. The cast checks every value.

    A time zone becomes UTC wherever `other` has another.
    """
    if pa.types.is_timestamp(type_) and pa.types.is_timestamp(other) and type_.tz and other.tz not in (None, type_.tz):
        return pa.timestamp(type_.unit, "UTC")
    if type_ == pa.int64() and (pa.types.is_floating(other) or other == pa.uint64()):
        return other if other == pa.uint64() else pa.float64()
    if type_ == other or not children(type_) or not children(other):
        return type_
    if arrow_types.is_list(plain(type_)):
        other_element = children(other)[0].type
        fields = [field.with_type(_promote(field.type, other_element)) for field in children(type_)]
    else:
        other_types = {field.name: field.type for field in children(other)}
        fields = [
            field.with_type(_promote(field.type, other_types.get(field.name, field.type))) for field in children(type_)
        ]
    return with_children(type_, fields)
