"""Cuts decoded columns into NumPy batches of a form."""

from itertools import pairwise
from typing import Any

import numpy as np

from readers.batching.batch_spec import ROW_MASK, BatchField, BatchSpec
from readers.padding import pad
from readers.ragged import Ragged
from seqcodecs.columns import Array, Columns, cut_offsets
from seqcodecs.errors import RowError

Batch = dict[str, Any]


def cut(columns: Columns, edges: list[int], batch_spec: BatchSpec) -> list[Batch]:
    """One batch for the rows between each two edges. Their arrays are views of the columns."""
    bounds = {-1: edges}  # The edges among the elements of each list.
    splits: dict[int, list[Array]] = {}
    values = []
    for field in batch_spec.fields:
        lists, above = field.node.lists[: field.ragged_rank], -1
        for index in lists:
            if index not in bounds:
                splits[index], bounds[index] = cut_offsets(columns.nodes[index].offsets, bounds[above])
            above = index
        flat = _flat_values(columns, field)
        pieces = [flat[start:stop] for start, stop in pairwise(bounds[above])]
        values.append(list(map(Ragged, pieces, zip(*(splits[i] for i in lists), strict=True))) if lists else pieces)
    keys = [field.key for field in batch_spec.fields]
    batches = [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]
    if not batch_spec.pad and not batch_spec.rows:
        return batches
    return [
        _padded(batch, start, stop, batch_spec) for batch, (start, stop) in zip(batches, pairwise(edges), strict=True)
    ]


def flat_numbers(columns: Columns, field: BatchField) -> Array:
    column = columns.nodes[field.node.index]
    if not field.is_nulls:
        return column.values
    return np.zeros(columns.entries(field.node), np.bool_) if column.nulls is None else column.nulls


def _flat_values(columns: Columns, field: BatchField) -> Array:
    flat = columns.nodes[field.node.index].strings() if field.dtype.kind == "O" else flat_numbers(columns, field)
    if not flat.flags.writeable:
        flat = flat.copy()
    inner: Any = field.shape[field.ragged_rank :]
    return flat.reshape(-1, *inner) if inner else flat


def _padded(batch: Batch, start: int, stop: int, batch_spec: BatchSpec) -> Batch:
    padded: Batch = {}
    lacking = (batch_spec.rows or stop - start) - (stop - start)
    for field in batch_spec.fields:
        value = _with_empty_rows(batch[field.key], lacking, field) if lacking else batch[field.key]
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
        padded[ROW_MASK] = np.arange(batch_spec.rows) < stop - start
    return padded


def _with_empty_rows(value: Any, count: int, field: BatchField) -> Any:
    if isinstance(value, Ragged):
        outer, *inner = value.nested_row_splits
        return Ragged(value.flat_values, (np.pad(outer, (0, count), "edge"), *inner))
    return np.concatenate([value, np.full((count, *value.shape[1:]), np.array(field.fill, value.dtype))])
