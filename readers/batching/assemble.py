"""Cuts decoded columns into NumPy batches of a form."""

from itertools import pairwise
from typing import Any

import numpy as np

from readers.batching.batch_spec import ROW_MASK, Entry, Form
from readers.padding import pad
from readers.ragged import Ragged
from seqcodecs.columns import Array, Columns, cut_offsets
from seqcodecs.errors import RowError

Batch = dict[str, Any]


def cut(columns: Columns, edges: list[int], form: Form) -> list[Batch]:
    """One batch for the rows between each two edges. Their arrays are views of the columns."""
    bounds = {-1: edges}  # The edges among the elements of each list.
    splits: dict[int, list[Array]] = {}
    values = []
    for entry in form.entries:
        lists, above = entry.node.lists[: entry.ragged_rank], -1
        for index in lists:
            if index not in bounds:
                splits[index], bounds[index] = cut_offsets(columns.nodes[index].offsets, bounds[above])
            above = index
        flat = _flat_values(columns, entry)
        pieces = [flat[start:stop] for start, stop in pairwise(bounds[above])]
        values.append(list(map(Ragged, pieces, zip(*(splits[i] for i in lists), strict=True))) if lists else pieces)
    keys = [entry.key for entry in form.entries]
    batches = [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]
    if not form.pad and not form.rows:
        return batches
    return [_padded(batch, start, stop, form) for batch, (start, stop) in zip(batches, pairwise(edges), strict=True)]


def flat_numbers(columns: Columns, entry: Entry) -> Array:
    column = columns.nodes[entry.node.index]
    if not entry.is_nulls:
        return column.values
    return np.zeros(columns.entries(entry.node), np.bool_) if column.nulls is None else column.nulls


def _flat_values(columns: Columns, entry: Entry) -> Array:
    flat = columns.nodes[entry.node.index].strings() if entry.dtype.kind == "O" else flat_numbers(columns, entry)
    if not flat.flags.writeable:
        flat = flat.copy()
    inner: Any = entry.shape[entry.ragged_rank :]
    return flat.reshape(-1, *inner) if inner else flat


def _padded(batch: Batch, start: int, stop: int, form: Form) -> Batch:
    padded: Batch = {}
    lacking = (form.rows or stop - start) - (stop - start)
    for entry in form.entries:
        value = _with_empty_rows(batch[entry.key], lacking, entry) if lacking else batch[entry.key]
        if not form.pad or not entry.ragged_rank:
            padded[entry.key] = value
            continue
        try:
            padded[entry.key], mask = pad(value, entry.shape, entry.fill, form.pad.truncate, entry.node.name)
        except RowError as error:
            raise RowError(start + error.row, error.column, error.cause) from None
        if entry.mask:
            padded[entry.mask] = mask
    if form.rows:
        padded[ROW_MASK] = np.arange(form.rows) < stop - start
    return padded


def _with_empty_rows(value: Any, count: int, entry: Entry) -> Any:
    if isinstance(value, Ragged):
        outer, *inner = value.nested_row_splits
        return Ragged(value.flat_values, (np.pad(outer, (0, count), "edge"), *inner))
    return np.concatenate([value, np.full((count, *value.shape[1:]), np.array(entry.fill, value.dtype))])
