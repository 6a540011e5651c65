"""Normalize any contender's output, and compare it with the source. This module does not use seqrecords.

A normalized table has one column per leaf, under the leaf's name: nested lists of int64, float64 or bytes, in which
a null list is empty and a null value is zero. Each node that holds nulls adds a column `name.null<depth>` of flags.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

PART_BYTES = 16 << 20


class Mismatch(Exception):
    """A contender's values are not those of the source."""


def expected(source: str, *, float32: bool, nulls: bool = False) -> pa.Table:
    """Return the leaves of a Parquet folder, optionally rounded to float32, and with the null flags."""
    return leaves(pq.read_table(source), float32=float32, nulls=nulls)


def compare(actual: pa.Table, wanted: pa.Table, *, ordered: bool = True) -> None:
    """Raise unless `actual` has every column of `wanted`, with equal values."""
    if len(actual) != len(wanted):
        raise Mismatch(f"{len(actual)} rows instead of {len(wanted)}")
    if missing := [name for name in wanted.column_names if name not in actual.column_names]:
        raise Mismatch(f"no column {missing[0]}")
    if not ordered:
        actual = actual.take(pc.sort_indices(actual["id"]))
    for name in wanted.column_names:
        if not actual[name].equals(wanted[name]):
            raise Mismatch(f"column {name} differs from the source")


def compare_shuffled(actual: pa.Table, wanted: pa.Table) -> None:
    """Raise unless `actual` has the rows of `wanted`, in a random order."""
    compare(actual, wanted, ordered=False)
    # In a random order, about half of the ids are lower than the one before them.
    if len(actual) > 100 and not 0.3 < np.mean(np.diff(actual["id"].to_numpy()) < 0) < 0.7:
        raise Mismatch("the rows are not shuffled")


def compare_in_parts(rows: Callable[[int, int], pa.Table], count: int, source: str, *, float32: bool) -> None:
    """Raise unless `rows(start, stop)` gives the leaves and null flags of the source, which has `count` rows.

    It compares a few files at a time, which takes much less memory and time than comparing a large table whole.
    """
    start = 0
    for files in _parts(source):
        wanted = leaves(pq.read_table(files), float32=float32, nulls=True)
        compare(rows(start, start + len(wanted)), wanted)
        start += len(wanted)
    if count != start:
        raise Mismatch(f"{count} rows instead of {start}")


def _parts(source: str) -> Iterator[list[Path]]:
    files, size = [], 0
    for path in sorted(Path(source).glob("*.parquet")):
        if size >= PART_BYTES:
            yield files
            files, size = [], 0
        files.append(path)
        size += path.stat().st_size
    yield files


def compare_padded(batches: Iterable[Mapping[str, Any]], wanted: pa.Table, batch_size: int, *, masks: bool) -> None:
    """Raise unless the batches are the rows of `wanted`, with each list padded to the longest in its batch."""
    for start, batch in zip_longest(range(0, len(wanted), batch_size), batches):
        if start is None or batch is None:
            raise Mismatch("the number of batches is wrong")
        for name in wanted.column_names:
            dense, mask = _pad(wanted[name].slice(start, batch_size).combine_chunks())
            arrays = {name: dense}
            if masks and mask.ndim > 1 and ".null" not in name:
                arrays[f"{name}.mask"] = mask
            for key, array in arrays.items():
                if key not in batch:
                    raise Mismatch(f"no column {key}")
                actual = np.asarray(batch[key])
                if array.ndim == 1 and actual.shape[1:] == (1,):  # Stock gives a nullable scalar as a list.
                    actual = actual[:, 0]
                if not np.array_equal(actual, array):
                    raise Mismatch(f"column {key} differs from the source")


def _pad(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return nested lists as a dense array, and its mask."""
    splits, flat = _unnest(array)
    mask = np.ones(len(array), bool)
    for level in splits:
        lengths = np.zeros(mask.shape, np.int64)
        lengths[mask] = np.diff(level)
        mask = np.arange(lengths.max(initial=0)) < lengths[..., None]
    items = flat.to_numpy(zero_copy_only=False)
    dense = np.full(mask.shape, b"" if items.dtype == object else 0, items.dtype)
    dense[mask] = items
    return dense, mask


def leaves(table: pa.Table, *, float32: bool = False, nulls: bool = False) -> pa.Table:
    """Normalize an Arrow table."""

    def walk(name: str, array: pa.Array, splits: list[np.ndarray]) -> Iterator[tuple[str, pa.Array]]:
        if nulls and array.null_count:
            yield f"{name}.null{len(splits)}", _nest(_plain(array.is_null()), splits)
        if pa.types.is_map(array.type):
            array = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
        if pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from walk(f"{name}.{field.name}", child, splits)
        elif pa.types.is_nested(array.type):
            yield from walk(name, array.flatten(), [*splits, _splits(array.value_lengths().fill_null(0))])
        else:
            narrow = float32 and pa.types.is_floating(array.type)
            yield name, _nest(_plain(array.cast(pa.float32()) if narrow else array), splits)

    columns: dict[str, pa.Array] = {}
    # Whether a node has flags must not depend on the chunk, so each column is walked whole.
    for column in table.column_names:
        columns |= walk(column, table[column].combine_chunks(), [])
    return pa.table(columns)


def from_batches(batches: Iterable[Mapping[str, Any]]) -> pa.Table:
    """Normalize batches of dense and ragged arrays, from NumPy or TensorFlow."""

    def column(tensor: Any) -> pa.Array:
        splits = [np.asarray(level) for level in getattr(tensor, "nested_row_splits", ())]
        dense = np.asarray(getattr(tensor, "flat_values", tensor))
        for axis in range(1, dense.ndim):
            splits.append(np.arange(np.prod(dense.shape[:axis]) + 1) * dense.shape[axis])
        # Copied, since a reader may reuse its buffers for the next batch.
        return _nest(_plain(pa.array(dense.flatten(), pa.binary() if dense.dtype == object else None)), splits)

    return pa.concat_tables(pa.table({name: column(each) for name, each in batch.items()}) for batch in batches)


def from_keys(keys: pa.Table, like: pa.Table) -> pa.Table:
    """Normalize the raw keys of records: a list for a context key, and a list of lists for a feature list."""
    columns = {}
    for name in set(like.column_names) & set(keys.column_names):
        levels = depth(like[name].type)
        splits, flat = _unnest(keys[name].combine_chunks())
        for level in range(2, levels):
            outer, lengths = _unnest(keys[f"{name}#len{level}"].combine_chunks())
            splits = [*(outer if level == 2 else splits), _splits(lengths)]
        columns[name] = _nest(flat, splits)
    return with_scalars(pa.table(columns), like)


def with_scalars(table: pa.Table, like: pa.Table) -> pa.Table:
    """Where `like` has a scalar, unwrap a list of one value. An empty list is a null, whose key was absent."""
    for index, name in enumerate(table.column_names):
        if name in like.column_names and depth(like[name].type) == 0 and depth(table[name].type) == 1:
            (splits,), flat = _unnest(table[name].combine_chunks())
            if (counts := np.diff(splits)).max() > 1:
                raise Mismatch(f"column {name} has several values in a row")
            table = table.set_column(index, name, _plain(flat.take(pa.array(splits[:-1], mask=counts == 0))))
    return table


def flat_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    while pa.types.is_nested(column.type):
        column = pc.list_flatten(column)
    return column


def depth(kind: pa.DataType) -> int:
    return 1 + depth(kind.value_type) if pa.types.is_nested(kind) else 0


def _plain(array: pa.Array) -> pa.Array:
    if pa.types.is_floating(array.type):
        return array.cast(pa.float64()).fill_null(0)
    if array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return array.cast(pa.large_binary()).fill_null(b"")
    return array.cast(pa.int64()).fill_null(0)


def _splits(lengths: pa.Array) -> np.ndarray:
    return np.r_[0, np.cumsum(np.asarray(lengths), dtype=np.int64)]


def _nest(flat: pa.Array, splits: Sequence[np.ndarray]) -> pa.Array:
    for level in reversed(splits):
        flat = pa.LargeListArray.from_arrays(pa.array(level, pa.int64()), flat)
    return flat


def _unnest(array: pa.Array) -> tuple[list[np.ndarray], pa.Array]:
    splits = []
    while pa.types.is_nested(array.type):
        splits.append(_splits(array.value_lengths()))
        array = array.flatten()
    return splits, array
