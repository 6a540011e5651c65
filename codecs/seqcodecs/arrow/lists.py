"""Extracts the elements of lists of any type. Arrow's own kernels fail on nested extensions, views and some maps."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.columns import Array, offsets_of
from seqcodecs.schema import arrow_types

_MIN_NUMBERS_PER_RANGE = 8  # With fewer, Arrow's `take` is as fast as `copy_numbers`.


def values_of(lists: pa.Array) -> pa.Array:
    """Returns the array that the lists' offsets point into. A map's fields are renamed to `key` and `value`."""
    values = lists.values
    if isinstance(lists, pa.MapArray) and [field.name for field in values.type] != ["key", "value"]:
        return pa.StructArray.from_arrays(values.flatten(), ["key", "value"])
    return values


def elements_of(lists: pa.Array, nulls: Array | None) -> tuple[Array, pa.Array]:
    """Returns offsets that start at 0, and the elements of the lists that are not null.

    The elements keep their values, but their Arrow type may change.
    """
    starts, sizes = starts_and_sizes(lists)
    if nulls is not None:
        sizes = sizes * ~nulls  # A null list gets the size 0.
    offsets = offsets_of(sizes)
    # A shift is the distance from a list's position in the result to its position in the values.
    shifts = (starts - offsets[:-1])[sizes > 0]
    if not len(shifts) or (shifts == shifts[0]).all():  # The elements are contiguous, so they need no copy.
        start = int(shifts[0]) if len(shifts) else 0
        return offsets, values_of(lists).slice(start, int(offsets[-1]))
    are_inside = starts.min() >= 0 and sizes.min() >= 0 and (sizes <= len(lists.values) - starts).all()
    if are_inside and is_worth_copying(lists.values, int(offsets[-1]), len(lists)):
        return offsets, copy_numbers(lists.values, starts[sizes > 0], sizes[sizes > 0])
    positions = np.repeat(shifts, sizes[sizes > 0]) + np.arange(offsets[-1])
    return offsets, _take(values_of(lists), positions)


def is_worth_copying(values: pa.Array, count: int, ranges: int) -> bool:
    """Returns whether to use `copy_numbers` for some ranges of the values, which together have `count` of them."""
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return is_number and not values.null_count and count >= _MIN_NUMBERS_PER_RANGE * max(ranges, 1)


def copy_numbers(numbers: pa.Array, starts: Array, sizes: Array) -> pa.Array:
    """Returns ranges of numbers that have no nulls, one after the other. The ranges must be inside the array."""
    width = numbers.type.byte_width
    addresses = numbers.buffers()[1].address + (numbers.offset + starts) * width
    data = pa.py_buffer(_native.copy_records(addresses, sizes * width))
    return pa.Array.from_buffers(numbers.type, data.size // width, [None, data])


def starts_and_sizes(lists: pa.Array) -> tuple[Array, Array]:
    """Returns where each list starts in the values, and its length."""
    count = len(lists)
    type_ = lists.type
    if not count or isinstance(type_, pa.FixedSizeListType):
        size = getattr(type_, "list_size", 0)
        return (lists.offset + np.arange(count)) * size, np.full(count, size, np.int64)
    if isinstance(type_, pa.ListViewType | pa.LargeListViewType):
        starts, sizes = (view_buffer(lists, _offset_dtype(type_), count, index) for index in (1, 2))
        return starts.astype(np.int64), sizes.astype(np.int64)
    offsets = stored_offsets(lists).astype(np.int64)
    return offsets[:-1], np.diff(offsets)


def view_buffer(array: pa.Array, dtype: npt.DTypeLike, count: int, index: int = 1) -> Array:
    """Returns `count` items of the array's values or offsets, starting at its first entry, without copying."""
    if not len(array):  # An empty array may have no buffers.
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[index], dtype, count, array.offset * np.dtype(dtype).itemsize)


def stored_offsets(array: pa.Array) -> Array:
    """Returns the offsets of lists, maps or strings that are no views and have no fixed size, without copying."""
    return view_buffer(array, _offset_dtype(array.type), len(array) + 1)


def _offset_dtype(type_: pa.DataType) -> npt.DTypeLike:
    return np.int64 if arrow_types.is_large(type_) else np.int32


def take_validity(array: pa.Array, positions: Array) -> pa.Buffer | None:
    """Returns the validity bitmap of the entries at `positions`."""
    # The data buffer of a boolean array has the same format as a validity bitmap.
    return array.is_valid().take(positions).buffers()[1] if array.null_count else None


def _take(array: pa.Array, positions: Array) -> pa.Array:
    """Returns the entries at `positions`. Extensions become their storage, and lists become large list views."""
    if isinstance(array, pa.ExtensionArray):
        return _take(array.storage, positions)
    if not array.type.num_fields:
        return array.cast(arrow_types.without_view(array.type)).take(positions)
    validity = take_validity(array, positions)
    if isinstance(array, pa.StructArray):
        children = [_take(array.field(index), positions) for index in range(array.type.num_fields)]
        type_ = pa.struct([(field.name, child.type) for field, child in zip(array.type, children, strict=True)])
        return pa.Array.from_buffers(type_, len(positions), [validity], children=children)
    values = values_of(array)
    starts, sizes = starts_and_sizes(array)
    buffers = [validity, pa.py_buffer(starts[positions]), pa.py_buffer(sizes[positions])]
    return pa.Array.from_buffers(pa.large_list_view(values.type), len(positions), buffers, children=[values])
