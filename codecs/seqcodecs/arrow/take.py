"""Selects rows of a batch. Arrow copies the elements of a list one by one, which is slow for long lists of numbers."""

import numpy as np
import pyarrow as pa

from seqcodecs.arrow.lists import copy_numbers, is_worth_copying, stored_offsets, take_validity
from seqcodecs.columns import Array, concatenate_ranges, offsets_of


def take_rows(batch: pa.RecordBatch, positions: Array) -> pa.RecordBatch:
    """Returns the same as `batch.take(positions)`."""
    arrays = batch.columns
    taken = [_take_lists_of_numbers(array, positions) for array in arrays]
    if all(array is None for array in taken):
        return batch.take(positions)
    indices = pa.array(positions)
    taken = [array.take(indices) if result is None else result for array, result in zip(arrays, taken, strict=True)]
    return pa.RecordBatch.from_arrays(taken, schema=batch.schema)


def _take_lists_of_numbers(array: pa.Array, positions: Array) -> pa.Array | None:
    """Copies all numbers of a row at once. Returns None for other types, short lists, and nulls inside of a row."""
    levels = []
    numbers = array
    while len(numbers) and (pa.types.is_list(numbers.type) or pa.types.is_large_list(numbers.type)):
        levels.append(numbers)
        numbers = numbers.values
        if numbers.null_count:
            return None
    if not is_worth_copying(numbers, len(numbers), len(array)) or not len(positions):
        return None

    # The entries of a row are consecutive at each level.
    starts, stops = positions.astype(np.int64), positions.astype(np.int64) + 1
    new_offsets = []
    for lists in levels:
        offsets = stored_offsets(lists)
        entries = concatenate_ranges(starts, stops - starts)
        taken_offsets = offsets_of(offsets[1:][entries] - offsets[entries])
        if taken_offsets[-1] > np.iinfo(offsets.dtype.name).max:
            return None
        new_offsets.append(taken_offsets.astype(offsets.dtype))
        starts, stops = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)

    taken = copy_numbers(numbers, starts, stops - starts)
    for lists, offsets in zip(reversed(levels), reversed(new_offsets), strict=True):
        validity = take_validity(lists, positions)
        taken = pa.Array.from_buffers(lists.type, len(offsets) - 1, [validity, pa.py_buffer(offsets)], children=[taken])
    return taken
