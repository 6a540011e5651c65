"""Pads ragged values to make them dense."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from readers.ragged import Ragged
from seqcodecs.columns import Array
from seqcodecs.errors import RowError, UsageError


@dataclass(frozen=True, kw_only=True)
class Pad:
    """Options for padding lists, to pass as `pad` to `Dataset.batches`.

    The keys of `sizes` and `fill` are names of columns or struct fields. An entry applies to everything inside that
    column or field.

    Attributes:
        sizes: The padded size of each list dimension, outermost first. A dimension whose size is None or omitted is
            padded to the longest list in the batch. In a list of structs, all fields get the same size.
        fill: The value to pad with. The default is 0, or empty bytes for strings. It does not replace nulls.
        truncate: What to keep of a list that is longer than its size: "keep_first" or "keep_last". With None, such a
            list causes an error.

    Example:
        Pad(sizes={"frames": (64, 32)}, fill={"frames": -1}, truncate="keep_last")
    """

    sizes: Mapping[str, Sequence[int | None] | int] = field(default_factory=dict)
    fill: Mapping[str, Any] = field(default_factory=dict)
    truncate: Literal["keep_first", "keep_last"] | None = None

    def __post_init__(self) -> None:
        _check_column_mapping("sizes", self.sizes, example='{"frames": (64, 32)}')
        _check_column_mapping("fill", self.fill, example='{"ids": -1}')
        if self.truncate not in (None, "keep_first", "keep_last"):
            raise UsageError(f'truncate is "keep_first", "keep_last" or None, not {self.truncate!r}')


def pad(ragged: Ragged, sizes: Sequence[int | None], fill: Any, truncate: str | None, name: str) -> tuple[Array, Array]:
    """Returns the values as a dense array, and a mask that is True for real values and False for padding.

    `name` is the name of the column or field, for error messages.
    """
    # Each iteration adds one dimension to the mask.
    mask = np.ones(len(ragged), np.bool_)
    kept: Array | None = None  # Which items of the current level remain after truncation. None means all.
    for level, (splits, fixed_size) in enumerate(zip(ragged.nested_row_splits, sizes, strict=False)):
        all_lengths = np.diff(splits)
        lengths = all_lengths if kept is None else all_lengths[kept]
        longest = int(lengths.max(initial=0))
        size = longest if fixed_size is None else fixed_size
        if kept is not None:
            kept = np.repeat(kept, all_lengths)  # The items of a removed list are removed too.
        if longest > size:
            if truncate is None:
                raise _too_long_error(ragged, level, size, name)
            first_kept = splits[:-1] if truncate == "keep_first" else splits[1:] - size
            positions = np.arange(splits[-1]) - np.repeat(first_kept, all_lengths)
            fits = (positions >= 0) & (positions < size)
            kept = fits if kept is None else fits & kept
        dense_lengths = np.zeros(mask.shape, np.int64)
        dense_lengths[mask] = lengths
        mask = _sequence_mask(dense_lengths, size)
    values = ragged.flat_values
    dense = np.full(mask.shape + values.shape[1:], np.array(fill, values.dtype))
    _view_as_items(dense, mask.ndim)[mask] = _view_as_items(values if kept is None else values[kept], 1)
    return dense, mask


def _check_column_mapping(option: str, value: Any, example: str) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise UsageError(f"{option} goes by column, as in {example}, and is not {value!r}")


def _sequence_mask(lengths: Array, size: int) -> Array:
    """Returns `size` flags for each length, of which the first `length` are True."""
    if lengths.size <= size:
        return np.arange(size) < lengths[..., None]
    # For many lengths, copying rows from a table of all possible masks is faster than comparing.
    return np.tri(size + 1, size, -1, np.bool_).take(lengths, axis=0, mode="clip")


def _view_as_items(array: Array, ndim: int) -> Array:
    """Returns a view with `ndim` dimensions, in which all further dimensions form one opaque item.

    NumPy assigns such items through a mask much faster. An array of objects is returned unchanged.
    """
    if array.ndim == ndim or array.dtype.kind == "O":
        return array
    values_per_item = math.prod(array.shape[ndim:])
    return array.reshape(*array.shape[:ndim], values_per_item).view(f"V{values_per_item * array.itemsize}")[..., 0]


def _too_long_error(ragged: Ragged, level: int, size: int, name: str) -> RowError:
    """Returns the error for the first list at `level` that is longer than `size`."""
    lengths = np.diff(ragged.nested_row_splits[level])
    index = int((lengths > size).argmax())
    row = index
    for splits in reversed(ragged.nested_row_splits[:level]):
        row = int(np.searchsorted(splits, row, "right")) - 1
    cause = (
        f'a list has {lengths[index]} elements, and its padded size is {size}; raise that, or pass truncate="keep_last"'
    )
    return RowError(row, name, cause)
