"""Turns the Arrow tables that a peer reads into NumPy batches like those of seqrecords: values, splits and masks."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks.contenders.formats.cases import BATCH_SIZE, TWO_COLUMNS, Reader, source_leaves

Take = Callable[[np.ndarray], pa.Table]  # Returns the rows at these positions, in this order.
Scan = Callable[[list[str] | None], pa.Table]  # Returns all rows of these columns, or of all columns.

# How many rows to fetch and convert at once. More rows need fewer calls, and fewer rows stay in the CPU's cache.
CHUNK_ROWS = (16 * BATCH_SIZE, BATCH_SIZE, 128 * BATCH_SIZE)


class Ragged(NamedTuple):
    flat_values: np.ndarray
    nested_row_splits: tuple[np.ndarray, ...]


class _Node(NamedTuple):
    arrays: dict[str, np.ndarray]  # A leaf's values, and the mask of nulls.
    offsets: np.ndarray | None  # Only for a list.
    children: list["_Node"]


def reader(
    source: str,
    folder: str,
    *,
    scans: Sequence[Scan],
    takes: Sequence[Take],
    rows: Sequence[Callable[[int], dict[str, Any]]],
) -> Reader:
    """Return every way to do each case with these functions of a peer."""
    keys, count = set(source_leaves(source).column_names), len(source_leaves(source))

    def shuffled(take: Take, chunk_rows: int) -> Iterator[dict[str, Any]]:
        order = np.random.default_rng(0).permutation(count)
        for start in range(0, count, chunk_rows):
            yield from _batches(take(order[start : start + chunk_rows]), keys)

    def buffered(scan: Scan, chunk_rows: int) -> Iterator[dict[str, Any]]:
        # The table is smaller than the shuffle buffer of seqrecords, so a peer may hold all of it too.
        return shuffled(scan(None).combine_chunks().take, chunk_rows)

    return Reader(
        folder,
        shuffled=[partial(buffered, scan, size) for scan in scans for size in CHUNK_ROWS]
        + [partial(shuffled, take, CHUNK_ROWS[0]) for take in takes],
        columns=[lambda scan=scan: _batches(scan(TWO_COLUMNS), keys) for scan in scans],
        row=rows,
        listed=[lambda positions, take=take: _batches(take(positions), keys) for take in takes],
    )


def sorted_take(take: Take) -> Take:
    """Adapt a function that needs ascending positions."""

    def in_any_order(positions: np.ndarray) -> pa.Table:
        ascending, ranks = np.unique(positions, return_inverse=True)
        return take(ascending).take(ranks)

    return in_any_order


def children(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the offsets of a list or a map, starting at 0, and its items."""
    offsets = array.offsets.to_numpy()
    return offsets - offsets[0], array.values[offsets[0] : offsets[-1]]


def _batches(table: pa.Table, keys: Container[str]) -> Iterable[dict[str, Any]]:
    """Convert the table once, and cut views out of it. `keys` says which nodes need a mask."""
    table = table.combine_chunks()
    root = _Node({}, None, [_convert(name, table[name].chunk(0), 0, keys) for name in table.column_names])
    for start in range(0, len(table), BATCH_SIZE):
        batch: dict[str, Any] = {}
        _cut(root, start, min(start + BATCH_SIZE, len(table)), (), batch)
        yield batch


def _convert(name: str, array: pa.Array, depth: int, keys: Container[str]) -> _Node:
    mask = f"{name}.null{depth}"
    arrays = {mask: array.is_null().to_numpy(zero_copy_only=False)} if mask in keys else {}
    if pa.types.is_struct(array.type):
        fields = zip(array.type, array.flatten(), strict=True)
        return _Node(arrays, None, [_convert(f"{name}.{field.name}", child, depth, keys) for field, child in fields])
    if pa.types.is_nested(array.type):
        offsets, items = children(array)
        return _Node(arrays, offsets, [_convert(name, items, depth + 1, keys)])
    if pa.types.is_string(array.type):
        array = array.view(pa.binary())
    elif pa.types.is_timestamp(array.type):
        array = array.view(pa.int64())
    if array.null_count:
        array = array.fill_null(b"" if pa.types.is_binary(array.type) else 0)
    return _Node(arrays | {name: array.to_numpy(zero_copy_only=False)}, None, [])


def _cut(node: _Node, start: int, stop: int, splits: tuple[np.ndarray, ...], batch: dict[str, Any]) -> None:
    for name, array in node.arrays.items():
        batch[name] = Ragged(array[start:stop], splits) if splits else array[start:stop]
    if node.offsets is not None:
        offsets = node.offsets[start : stop + 1]
        start, stop = offsets[0], offsets[-1]
        splits = (*splits, offsets - start)
    for child in node.children:
        _cut(child, start, stop, splits, batch)
