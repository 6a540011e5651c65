"""Cuts decoded columns into NumPy batches, as a BatchSpec describes them."""

from itertools import pairwise
from typing import Any

import numpy as np

from readers.batching.batch_spec import ROW_MASK, BatchField, BatchSpec
from readers.padding import pad
from readers.ragged import Ragged
from seqcodecs.columns import Array, Columns, cut_offsets
from seqcodecs.errors import RowError

Batch = dict[str, Any]

_ROWS = -1  # Used in place of a list node's index, for the outermost dimension.


def cut_batches(columns: Columns, edges: list[int], batch_spec: BatchSpec) -> list[Batch]:
    """Returns one batch for the rows between each pair of consecutive edges.

    Arrays that need no padding are views of the columns.
    """
    # Both dicts are keyed by list node, so that all fields of one list share the same row splits.
    element_edges = {_ROWS: edges}  # Where each batch starts and ends among the elements of the list.
    row_splits: dict[int, list[Array]] = {}  # The row splits of the list in each batch.
    values_by_field: list[list[Any]] = []
    for field in batch_spec.fields:
        ragged_lists = field.node.lists[: field.ragged_rank]
        parent = _ROWS
        for index in ragged_lists:
            if index not in element_edges:
                offsets = columns.nodes[index].offsets
                row_splits[index], element_edges[index] = cut_offsets(offsets, element_edges[parent])
            parent = index
        flat = _flat_values(columns, field)
        flat_by_batch = [flat[start:stop] for start, stop in pairwise(element_edges[parent])]
        if ragged_lists:
            splits_by_batch = zip(*(row_splits[index] for index in ragged_lists), strict=True)
            values_by_field.append(list(map(Ragged, flat_by_batch, splits_by_batch)))
        else:
            values_by_field.append(flat_by_batch)
    keys = [field.key for field in batch_spec.fields]
    batches = [dict(zip(keys, values, strict=True)) for values in zip(*values_by_field, strict=True)]
    if not batch_spec.pad and not batch_spec.rows:
        return batches
    return [
        _pad_batch(batch, start, stop, batch_spec)
        for batch, (start, stop) in zip(batches, pairwise(edges), strict=True)
    ]


def flat_numbers(columns: Columns, field: BatchField) -> Array:
    """Returns the values of a field that is not a string field, as one flat array."""
    column = columns.nodes[field.node.index]
    if not field.is_nulls:
        return column.values
    return np.zeros(columns.entries(field.node), np.bool_) if column.nulls is None else column.nulls


def _flat_values(columns: Columns, field: BatchField) -> Array:
    """Returns the values of a field as a writable array that has the field's dense inner dimensions."""
    flat = columns.nodes[field.node.index].strings() if field.dtype.kind == "O" else flat_numbers(columns, field)
    if not flat.flags.writeable:
        flat = flat.copy()
    inner_shape: Any = field.shape[field.ragged_rank :]
    return flat.reshape(-1, *inner_shape) if inner_shape else flat


def _pad_batch(batch: Batch, start: int, stop: int, batch_spec: BatchSpec) -> Batch:
    """Pads the rows and the lists of a batch as `batch_spec` requires, and adds the masks.

    The batch has the rows `start:stop` of the decoded columns.
    """
    padded: Batch = {}
    real_rows = stop - start
    missing_rows = batch_spec.rows - real_rows if batch_spec.rows else 0
    for field in batch_spec.fields:
        value = batch[field.key]
        if missing_rows:
            value = _append_empty_rows(value, missing_rows, field)
        if not batch_spec.pad or not field.ragged_rank:
            padded[field.key] = value
            continue
        try:
            padded[field.key], mask = pad(value, field.shape, field.fill, batch_spec.pad.truncate, field.node.name)
        except RowError as error:
            raise RowError(start + error.row, error.column, error.cause) from None
        if field.mask:
            padded[field.mask] = mask
    if batch_spec.rows:
        padded[ROW_MASK] = np.arange(batch_spec.rows) < real_rows
    return padded


def _append_empty_rows(value: Any, count: int, field: BatchField) -> Any:
    if isinstance(value, Ragged):
        outer_splits, *inner_splits = value.nested_row_splits
        return Ragged(value.flat_values, (np.pad(outer_splits, (0, count), "edge"), *inner_splits))
    return np.concatenate([value, np.full((count, *value.shape[1:]), np.array(field.fill, value.dtype))])
