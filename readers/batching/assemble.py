"""Cuts decoded columns into NumPy batches, as a BatchSpec describes them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from readers.batching.batch_spec import NULL_LABEL, ROW_MASK, BatchField, BatchSpec
from readers.batching.padded import Lists, Padded, flat_numbers, pad_fields
from readers.ragged import Ragged
from seqcodecs.columns import Array, Columns, cut_offsets, offsets_of
from seqcodecs.errors import RowError

Batch = dict[str, Any]

_ROWS = -1  # Used in place of a list node's index, for the outermost dimension.


def cut_batches(columns: Columns, edges: list[int], batch_spec: BatchSpec, draws: Array | None = None) -> list[Batch]:
    """Returns one batch for the rows between each pair of consecutive edges.

    Arrays that need no padding are views of the columns. No two arrays overlap, except the row splits of one list.
    """
    if len(edges) < 2:
        return []
    values_by_key: dict[str, list[Any]] = {}
    for padded in pad_fields(columns, edges, batch_spec, draws, share_masks=False):
        for key, arrays in _cut_padded(columns, padded, batch_spec).items():
            values_by_key.setdefault(key, []).extend(arrays)
    unpadded = [field for field in batch_spec.fields if field.key not in values_by_key]
    values_by_key |= _cut_views(columns, edges, unpadded, batch_spec.rows)
    keys = batch_spec.keys
    return list(map(dict, map(zip, repeat(keys), zip(*map(values_by_key.__getitem__, keys), strict=True))))


def fill_null_labels(columns: Columns, batch_spec: BatchSpec) -> Columns:
    """Puts `null_label` in place of the nulls of labels. Without that option, a null is an error."""
    for index, fill in batch_spec.label_fills.items():
        leaf, column = columns.plan.nodes[index], columns.nodes[index]
        if fill is None:
            for node in (*(columns.plan.nodes[i] for i in leaf.lists), leaf):
                if (nulls := columns.nodes[node.index].nulls) is not None and nulls.any():
                    raise RowError(columns.row_of(node, int(nulls.argmax())), leaf.name, NULL_LABEL)
        elif column.nulls is not None and column.nulls.any():
            if isinstance(fill, bytes):
                starts = column.offsets[:-1][column.nulls]
                text = np.insert(column.text, starts.repeat(len(fill)), np.frombuffer(fill * len(starts), np.uint8))
                column = column._replace(text=text, offsets=column.offsets + len(fill) * offsets_of(column.nulls))
            else:
                column = column._replace(values=np.where(column.nulls, column.values.dtype.type(fill), column.values))
            columns = replace(columns, nodes=[*columns.nodes[:index], column, *columns.nodes[index + 1 :]])
    return columns


def _cut_views(columns: Columns, edges: list[int], fields: list[BatchField], rows: int | None) -> dict[str, list[Any]]:
    """Returns the value of each field in each batch. If `rows` is given, a Ragged that has fewer gets empty rows."""
    # The first three dicts are keyed by list node, so that all fields of one list share the same row splits.
    element_edges = {_ROWS: edges}  # Where each batch starts and ends among the elements of the list.
    row_splits: dict[int, list[Array]] = {}  # The row splits of the list in each batch.
    slices: dict[int, list[slice]] = {}  # The ranges between the edges.
    values_by_key: dict[str, list[Any]] = {}
    equal_batches = edges == [edges[1] * batch for batch in range(len(edges))]
    for field in fields:
        parent = _ROWS
        for index in field.ragged_lists:
            if index not in element_edges:
                offsets = columns.nodes[index].offsets
                row_splits[index], element_edges[index] = cut_offsets(offsets, element_edges[parent])
                if rows and parent == _ROWS:
                    row_splits[index] = [_append_empty_rows(splits, rows) for splits in row_splits[index]]
            parent = index
        if parent not in slices:
            slices[parent] = list(map(slice, element_edges[parent], element_edges[parent][1:]))
        flat = _flat_values(columns, field)
        if parent == _ROWS and equal_batches and not field.item_shape:
            # Iterating over an array is faster than slicing it.
            flat_by_batch = list(flat.reshape(len(edges) - 1, edges[1]))
        else:
            flat_by_batch = [flat[batch] for batch in slices[parent]]
        if field.ragged_rank:
            splits_by_batch = zip(*(row_splits[index] for index in field.ragged_lists), strict=True)
            values_by_key[field.key] = list(map(Ragged, flat_by_batch, splits_by_batch))
        else:
            values_by_key[field.key] = flat_by_batch
    return values_by_key


def _flat_values(columns: Columns, field: BatchField) -> Array:
    """Returns the values of a field as a writable array that has the field's dense inner dimensions."""
    flat = columns.nodes[field.node.index].strings() if field.dtype.kind == "O" else flat_numbers(columns, field)
    if not flat.flags.writeable:
        flat = flat.copy()
    return flat.reshape(-1, *field.item_shape) if field.item_shape else flat


def _append_empty_rows(splits: Array, rows: int) -> Array:
    missing_rows = rows + 1 - len(splits)
    return np.pad(splits, (0, missing_rows), "edge") if missing_rows else splits


def _cut_padded(columns: Columns, padded: Padded, batch_spec: BatchSpec) -> dict[str, Iterable[Array]]:
    """Returns the array in each of these batches for each key that needs padding, and for each mask."""
    shapes = {lists: list(map(tuple, array.tolist())) for lists, array in padded.shapes.items()}
    starts = {lists: offsets_of(array.prod(axis=1))[:-1] for lists, array in padded.shapes.items()}

    def cut(flat: Array, lists: Lists, item_shape: tuple[int, ...] = ()) -> Iterable[Array]:
        """There is a view for each key of each batch, so each takes one call, and no Python code runs for it."""
        batch_shapes = [shape + item_shape for shape in shapes[lists]] if item_shape else shapes[lists]
        if batch_shapes.count(batch_shapes[0]) == len(batch_shapes):
            return flat.reshape(len(batch_shapes), *batch_shapes[0])
        byte_starts = starts[lists] * (math.prod(item_shape) * flat.itemsize)
        return map(np.ndarray, batch_shapes, repeat(flat.dtype), repeat(flat.data), byte_starts.tolist())

    arrays = {ROW_MASK: cut(padded.arrays[ROW_MASK], ())} if batch_spec.rows else {}
    for field in batch_spec.fields:
        if (flat := padded.arrays.get(field.key)) is None:
            continue
        if field.dtype.kind == "O":
            flat = columns.nodes[field.node.index].strings(flat, field.fill)
        arrays[field.key] = cut(flat, field.ragged_lists, field.item_shape)
        if field.mask:
            arrays[field.mask] = cut(padded.arrays[field.mask], field.ragged_lists)
    return arrays
