"""Makes nested lists dense: pads, truncates and masks them in the native core, for many batches in one call."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqcodecs import _native
from seqcodecs.columns import Array

_TRUNCATE = {None: 0, "keep_first": 1, "keep_last": 2, "random": 3}  # The same numbers as in padding.h.


class ListTooLongError(Exception):
    """A list is longer than its padded size, and must not be truncated."""


class Dimension(NamedTuple):
    """One level of lists."""

    offsets: Array
    size: int | None  # The padded size, or None for the longest list in each batch.
    multiple: int = 1  # Without a size, the length of the longest list is rounded up to a multiple of this.


class Items(NamedTuple):
    """The items of the innermost lists. They are copied as they are, so any change to them must come before padding."""

    values: Array | None  # Numbers, with one item in each row. None asks for a mask, which is True for each item.
    fill: Any = 0


class Group(NamedTuple):
    """Arrays that are inside the same lists, and so are padded in the same way."""

    dimensions: list[Dimension]  # Outermost first. Without dimensions, only rows are added.
    arrays: list[Items]


class PaddedGroup(NamedTuple):
    """The padded arrays of a Group, for some consecutive batches."""

    shapes: Array  # One row for each batch: its number of rows, and then the size of each dimension.
    arrays: list[Array]  # Each is flat, and has the dense arrays of all batches, one after another.


def pad_groups(
    groups: Sequence[Group],
    edges: Sequence[int],
    *,
    rows: int | None,
    truncate: str | None,
    max_bytes: int,
    draws: Array | None = None,
    in_front: bool = False,
) -> Iterator[list[PaddedGroup]]:
    """Pads the batches that lie between consecutive edges. There must be at least one group.

    Each result has as many batches as fit in `max_bytes`, or one larger batch, and has its own memory. If `rows` is
    given, empty rows are added to a batch that has fewer rows. For `truncate="random"`, `draws` has a uint64 for each
    row. With `in_front`, the padding of a list comes before its elements.
    """
    native_groups = [
        (
            [(offsets, size or 0, multiple) for offsets, size, multiple in group.dimensions],
            list(map(_native_items, group.arrays)),
        )
        for group in groups
    ]
    remaining_edges = np.array(edges, np.int64)
    while len(remaining_edges) > 1:
        try:
            results = _native.pad(
                native_groups, remaining_edges, rows or 0, _TRUNCATE[truncate], draws, in_front, max_bytes
            )
        except _native.Fault as fault:
            _, _, _, is_mismatch = fault.args
            if is_mismatch:
                raise ListTooLongError from None
            raise
        padded = [_wrap(group, *result) for group, result in zip(groups, results, strict=True)]
        remaining_edges = remaining_edges[len(padded[0].shapes) :]
        yield padded


def _native_items(items: Items) -> tuple[Array | None, int, bytes]:
    values = items.values
    if values is None:
        return None, 1, bytes(8)
    fill = np.array(items.fill, values.dtype).tobytes() * (8 // values.itemsize)
    return np.ascontiguousarray(values), values.itemsize * math.prod(values.shape[1:]), fill


def _wrap(group: Group, shapes: Any, buffers: list[Any]) -> PaddedGroup:
    arrays = [
        np.frombuffer(buffer, np.bool_ if items.values is None else items.values.dtype)
        for items, buffer in zip(group.arrays, buffers, strict=True)
    ]
    return PaddedGroup(np.frombuffer(shapes, np.int64).reshape(-1, 1 + len(group.dimensions)), arrays)
