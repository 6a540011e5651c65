"""Measures dictionary-encoded values as they will be when decoded, in time that depends only on the rows."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from seqcodecs.arrow.lists import starts_and_sizes, stored_offsets
from seqcodecs.columns import Array, offsets_of
from seqcodecs.schema.arrow_types import BYTES_WITH_OFFSETS

LARGE_DICTIONARY_BYTES = 1_000_000
"""A larger dictionary must not be counted, copied or hashed for each small batch."""

MAX_ROW_BYTES = 2**31
ROW_TOO_LARGE = "it is over the limit of 2 GB"

_SHORT_VALUE_BYTES = 128  # If no value is longer, each counts with the mean size, which is faster.
_MAX_VALUES_PER_INDEX = 32  # Finding the longest value of a dictionary with more is slower than looking them up.


def has_dictionary(type_: pa.DataType) -> bool:
    if isinstance(type_, pa.BaseExtensionType):
        return has_dictionary(type_.storage_type)
    fields = map(type_.field, range(type_.num_fields))
    return isinstance(type_, pa.DictionaryType) or any(has_dictionary(field.type) for field in fields)


def dictionaries_of(array: pa.Array) -> Iterator[pa.Array]:
    """Yields the dictionaries of an array, at any depth."""
    if isinstance(array, pa.ExtensionArray):
        yield from dictionaries_of(array.storage)
    elif isinstance(array, pa.DictionaryArray):
        yield array.dictionary
    elif isinstance(array, pa.StructArray):
        for index in range(array.type.num_fields):
            yield from dictionaries_of(array.field(index))
    elif array.type.num_fields and hasattr(array, "values"):
        yield from dictionaries_of(array.values)


def share_memory(first: pa.Array, second: pa.Array) -> bool:
    """Returns whether two dictionaries are the same one, without looking at their values."""

    def identity(array: pa.Array) -> tuple[object, ...]:
        return array.offset, len(array), *(buffer and (buffer.address, buffer.size) for buffer in array.buffers())

    return not first.type.num_fields and identity(first) == identity(second)


def decoded_bytes(array: pa.Array) -> Array:
    """Returns, for each entry of an array, the size of the dictionary values that it refers to at any depth."""
    if not len(array) or not has_dictionary(array.type):
        return np.zeros(len(array), np.int64)
    if isinstance(array, pa.ExtensionArray):
        return decoded_bytes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _value_bytes(array)
    if isinstance(array, pa.StructArray):
        fields = map(array.field, range(array.type.num_fields))
        return sum(map(decoded_bytes, fields), np.zeros(len(array), np.int64))
    starts, sizes = starts_and_sizes(array)
    first, stop = int(starts.min()), int((starts + sizes).max())
    totals = offsets_of(decoded_bytes(array.values[first:stop]))
    return totals[starts + sizes - first] - totals[starts - first]


def has_long_values(dictionary: pa.Array) -> bool:
    is_text = dictionary.type in BYTES_WITH_OFFSETS and len(dictionary) > 0
    return is_text and np.diff(stored_offsets(dictionary)).max() > _SHORT_VALUE_BYTES


def _value_bytes(array: pa.DictionaryArray) -> Array:
    dictionary, indices = array.dictionary, array.indices
    if dictionary.type not in BYTES_WITH_OFFSETS or not len(dictionary):
        return np.broadcast_to(dictionary.get_total_buffer_size() // max(len(dictionary), 1), len(array))
    offsets = stored_offsets(dictionary)
    if len(dictionary) <= _MAX_VALUES_PER_INDEX * len(array) and not has_long_values(dictionary):
        return np.broadcast_to(int(offsets[-1] - offsets[0]) // len(dictionary), len(array))
    positions = (indices.fill_null(0) if indices.null_count else indices).to_numpy().astype(np.intp)
    sizes: Array = offsets[1:].take(positions, mode="clip") - offsets[:-1].take(positions, mode="clip")
    return sizes * indices.is_valid().to_numpy(zero_copy_only=False) if indices.null_count else sizes
