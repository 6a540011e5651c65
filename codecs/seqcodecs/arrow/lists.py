"""Picks the elements of lists of any type. Arrow's own kernels fail on nested extensions, views and some maps."""

import numpy as np
import pyarrow as pa

from seqcodecs.columns import Array, offsets_of
from seqcodecs.schema import arrow_types


def values_of(lists: pa.Array) -> pa.Array:
    """What the offsets point into. A map's fields are called `key` and `value`."""
    values = lists.values
    if isinstance(lists, pa.MapArray) and [field.name for field in values.type] != ["key", "value"]:
        return pa.StructArray.from_arrays(values.flatten(), ["key", "value"])
    return values


def elements_of(lists: pa.Array, nulls: Array | None) -> tuple[Array, pa.Array]:
    """Offsets from 0, and the elements of the lists that are not null. These keep their values, but not their type."""
    starts, sizes = _spans(lists)
    offsets = offsets_of(sizes := sizes if nulls is None else sizes * ~nulls)
    shifts = (starts - offsets[:-1])[sizes > 0]
    if not len(shifts) or (shifts == shifts[0]).all():
        return offsets, values_of(lists).slice(int(shifts[0]) if len(shifts) else 0, int(offsets[-1]))
    return offsets, _take(values_of(lists), np.repeat(shifts, sizes[sizes > 0]) + np.arange(offsets[-1]))


def _spans(lists: pa.Array) -> tuple[Array, Array]:
    """Where each list starts, and its length."""
    count, type_ = len(lists), lists.type
    if not count or isinstance(type_, pa.FixedSizeListType):
        size = getattr(type_, "list_size", 0)
        return (lists.offset + np.arange(count)) * size, np.full(count, size, np.int64)
    width = np.dtype(np.int64 if isinstance(type_, pa.LargeListType | pa.LargeListViewType) else np.int32)

    def buffer(index: int, length: int) -> Array:
        return np.frombuffer(lists.buffers()[index], width, length, lists.offset * width.itemsize).astype(np.int64)

    if isinstance(type_, pa.ListViewType | pa.LargeListViewType):
        return buffer(1, count), buffer(2, count)
    offsets = buffer(1, count + 1)
    return offsets[:-1], np.diff(offsets)


def _take(array: pa.Array, positions: Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return _take(array.storage, positions)
    if not array.type.num_fields:
        return array.cast(arrow_types.without_view(array.type)).take(positions)
    validity = array.is_valid().take(positions).buffers()[1] if array.null_count else None
    if isinstance(array, pa.StructArray):
        fields = [_take(array.field(at), positions) for at in range(array.type.num_fields)]
        type_ = pa.struct([(field.name, held.type) for field, held in zip(array.type, fields, strict=True)])
        return pa.Array.from_buffers(type_, len(positions), [validity], children=fields)
    values, buffers = values_of(array), [pa.py_buffer(part[positions]) for part in _spans(array)]
    return pa.Array.from_buffers(
        pa.large_list_view(values.type), len(positions), [validity, *buffers], children=[values]
    )
