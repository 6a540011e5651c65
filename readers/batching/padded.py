"""Pads the fields of many batches at a time, as a BatchSpec requires."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from readers.batching.batch_spec import ROW_MASK, BatchField, BatchSpec
from readers.padding import Pad
from seqcodecs.columns import Array, Columns
from seqcodecs.dense import Dimension, Group, Items, ListTooLongError, pad_groups
from seqcodecs.errors import RowError

# Batches that are padded together share their memory. This limit keeps a batch from holding much more than its own.
_MAX_PADDED_BYTES = 16 << 20

Lists = tuple[int, ...]
"""The indices of the list nodes that have row splits in a field, outermost first."""


class Padded(NamedTuple):
    """The padded arrays of some consecutive batches."""

    edges: list[int]  # The rows of the decoded columns at which these batches start and end.
    # By key, the dense arrays of all batches, flattened and concatenated. In place of a string there is its position
    # among the field's entries, and in place of padding there is the number of entries.
    arrays: dict[str, Array]
    shapes: dict[Lists, Array]  # One row for each batch: its number of rows, and then the size of each list.


def pad_fields(
    columns: Columns, edges: list[int], batch_spec: BatchSpec, draws: Array | None, *, share_masks: bool
) -> Iterator[Padded]:
    """Pads the batches that lie between consecutive edges. The results have no arrays for fields that need no padding.

    `draws` has a number for each row, if lists are cropped at random.
    With `share_masks`, all fields of the same lists get the same array as their mask.
    """
    groups, positions = _make_groups(columns, edges, batch_spec, share_masks)
    if not groups:
        yield Padded(edges, {}, {})
        return
    pad = batch_spec.pad or Pad()
    results = pad_groups(
        list(groups.values()),
        edges,
        rows=batch_spec.rows,
        truncate=pad.truncate,
        max_bytes=_MAX_PADDED_BYTES,
        draws=draws,
        in_front=pad.side == "left",
    )
    start = 0
    try:
        for result in results:
            padded = dict(zip(groups, result, strict=True))
            stop = start + len(result[0].shapes)
            arrays = {key: padded[lists].arrays[index] for key, (lists, index) in positions.items()}
            yield Padded(edges[start : stop + 1], arrays, {lists: group.shapes for lists, group in padded.items()})
            start = stop
    except ListTooLongError:
        raise next(_too_long_errors(columns, edges[start:], batch_spec)) from None


def flat_numbers(columns: Columns, field: BatchField) -> Array:
    """Returns the values of a field that is not a string field, as one flat array."""
    column = columns.nodes[field.node.index]
    if not field.is_nulls:
        return column.values
    return np.zeros(columns.entries(field.node), np.bool_) if column.nulls is None else column.nulls


def _make_groups(
    columns: Columns, edges: list[int], batch_spec: BatchSpec, share_masks: bool
) -> tuple[dict[Lists, Group], dict[str, tuple[Lists, int]]]:
    """Returns the groups to pad. Also returns, for each key, its group and its index among the arrays of that group."""
    groups: dict[Lists, Group] = {}
    positions: dict[str, tuple[Lists, int]] = {}
    first_masks: dict[Lists, str] = {}

    def add(key: str, field: BatchField | None, items: Items) -> None:
        lists = field.ragged_lists if field else ()
        if lists not in groups:
            offsets = [columns.nodes[index].offsets for index in lists]
            groups[lists] = Group(list(map(Dimension, offsets, field.shape, field.multiples)) if field else [], [])
        positions[key] = lists, len(groups[lists].arrays)
        groups[lists].arrays.append(items)

    has_short_batch = any(stop - start < (batch_spec.rows or 0) for start, stop in pairwise(edges))
    for field in batch_spec.fields:
        lists = field.ragged_lists
        if batch_spec.pad if lists else has_short_batch:
            add(field.key, field, _items(columns, field))
        if field.mask and share_masks and lists in first_masks:
            positions[field.mask] = positions[first_masks[lists]]
        elif field.mask:
            first_masks[lists] = field.mask
            add(field.mask, field, Items(None))
    if batch_spec.rows:
        add(ROW_MASK, None, Items(None))
    return groups, positions


def _items(columns: Columns, field: BatchField) -> Items:
    if field.dtype.kind == "O":
        count = columns.entries(field.node)
        return Items(np.arange(count).reshape(-1, *field.item_shape), fill=count)
    return Items(flat_numbers(columns, field).reshape(-1, *field.item_shape), field.fill)


def _too_long_errors(columns: Columns, edges: list[int], batch_spec: BatchSpec) -> Iterator[RowError]:
    """Yields errors for lists that are longer than their size: by batch, then by field, and outer lists first."""
    for batch_edges in pairwise(edges):
        for field in batch_spec.fields:
            start, stop = batch_edges
            for index, size in zip(field.ragged_lists, field.shape, strict=False):
                offsets = columns.nodes[index].offsets[start : stop + 1]
                lengths = np.diff(offsets)
                if size is not None and (lengths > size).any():
                    first = int((lengths > size).argmax())
                    cause = (
                        f"a list has {lengths[first]} elements, and its padded size is {size}; raise that, or pass"
                        ' truncate="keep_last"'
                    )
                    yield RowError(columns.row_of(columns.plan.nodes[index], start + first), field.node.name, cause)
                start, stop = offsets[0], offsets[-1]
