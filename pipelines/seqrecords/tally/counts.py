"""Counts values exactly, in memory that grows only with the distinct values.

Integers are counted in bins if their range is small, and otherwise by sorting. Bytes are counted by hashing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs import Error
from seqcodecs.columns import Array, Column, offsets_of

MAX_DISTINCT_VALUES = 50_000_000
MAX_DISTINCT_BYTES = 1_500_000_000

# Values wait to be counted until they have this many bytes, for one leaf or for all leaves of a task together.
_MIN_PENDING_BYTES, _MIN_PENDING_BYTES_IN_ALL = 16 << 20, 128 << 20


class Counts(NamedTuple):
    values: pa.Array  # They are distinct. Bytes are large_binary, and integers are int64 or uint64.
    counts: Array  # int64


def valid_values(column: Column, type_: pa.DataType) -> pa.Array:
    """Returns the entries of a leaf that are not null, as large_binary, int64 or uint64."""
    if column.text is None:
        values = column.values if column.nulls is None else column.values[~column.nulls]
        return pa.array(values.astype(str(type_), copy=False))
    offsets = column.offsets
    if column.nulls is not None:  # A null has no bytes.
        offsets = offsets[np.append(~column.nulls, True)]
    text = column.text[: offsets[-1]]
    return pa.Array.from_buffers(type_, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(text)])


def count_values(chunks: Sequence[pa.Array]) -> Counts:
    if pa.types.is_integer(chunks[0].type):
        return _count_integers(np.concatenate([chunk.to_numpy() for chunk in chunks]))
    distinct, counts = pc.value_counts(pa.chunked_array(chunks)).flatten()
    return Counts(distinct, counts.to_numpy())


def _count_integers(values: Array) -> Counts:
    """Takes at least one value, and overwrites them all."""
    lowest = values.min()
    if int(values.max()) - int(lowest) < 2 * len(values):
        values -= lowest
        counts = np.bincount(values.view(np.int64))
        present = np.flatnonzero(counts)
        return Counts(pa.array(present.view(values.dtype) + lowest), counts[present])
    values.sort()
    starts = np.flatnonzero(_differs_from_previous(values))
    return Counts(pa.array(values[starts]), np.diff(starts, append=len(values)))


def _differs_from_previous(values: Array) -> Array:
    differs = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return differs


def add_counts(tables: Sequence[Counts]) -> tuple[Counts, list[Array]]:
    """Returns the sum of the tables, and for each table the positions of its values in that sum."""
    chunks = [table.values for table in tables]
    if sum(len(chunk) > 0 for chunk in chunks) <= 1:
        return max(tables, key=lambda table: len(table.values)), [np.arange(len(chunk)) for chunk in chunks]
    if pa.types.is_integer(chunks[0].type):
        values = np.concatenate([chunk.to_numpy() for chunk in chunks])
        order = values.argsort(kind="stable")  # This sort only merges the runs that are already sorted.
        values = values[order]
        is_first = _differs_from_previous(values)
        distinct = pa.array(values[is_first])
        positions = np.empty(len(values), np.int64)
        positions[order] = is_first.cumsum() - 1
    else:
        encoded = pc.dictionary_encode(pa.chunked_array(chunks)).chunks
        distinct = encoded[-1].dictionary
        positions = np.concatenate([chunk.indices.to_numpy() for chunk in encoded])
    total = np.zeros(len(distinct), np.int64)
    np.add.at(total, positions, np.concatenate([table.counts for table in tables]))
    return Counts(distinct, total), np.split(positions, offsets_of(np.array(list(map(len, chunks))))[1:-1])


def check_limits(values: pa.Array, name: str) -> None:
    remedy = "hash it into buckets with map, or fit on fewer rows"
    if len(values) > MAX_DISTINCT_VALUES:
        raise Error(f"column {name} has more distinct values than the limit of {MAX_DISTINCT_VALUES:,}; {remedy}")
    if values.nbytes - 8 * len(values) > MAX_DISTINCT_BYTES:  # Each value also has an offset of 8 bytes.
        raise Error(
            f"the distinct values of column {name} are over the limit of {MAX_DISTINCT_BYTES:,} bytes; {remedy}"
        )


class ValueCounter:
    """Counts the values of one leaf.

    What is added waits until it is as large as the table so far, so the time stays proportional to the input.
    """

    def __init__(self, name: str, type_: pa.DataType, leaves: int) -> None:
        """`leaves` is the number of leaves that the task counts."""
        self._name = name
        self._min_pending_bytes = min(_MIN_PENDING_BYTES, _MIN_PENDING_BYTES_IN_ALL // leaves)
        self._table = Counts(pa.array([], type_), np.zeros(0, np.int64))
        self._pending_values: list[pa.Array] = []
        self._pending_tables: list[Counts] = []
        self._pending_bytes = 0

    def add_values(self, values: pa.Array) -> None:
        if len(values):
            self._pending_values.append(values)
            self._grow(values.nbytes)

    def add_table(self, table: Counts) -> None:
        self._pending_tables.append(table)
        self._grow(table.values.nbytes)

    def _grow(self, size: int) -> None:
        self._pending_bytes += size
        if self._pending_bytes >= max(self._table.values.nbytes, self._min_pending_bytes):
            self.table()

    def table(self) -> Counts:
        """Returns the counts of everything that was added."""
        if self._pending_values:
            self._pending_tables.append(count_values(self._pending_values))
            self._pending_values = []
        if self._pending_tables:
            self._table, _ = add_counts([self._table, *self._pending_tables])
            self._pending_tables, self._pending_bytes = [], 0
            check_limits(self._table.values, self._name)
        return self._table


def most_frequent(table: Counts, candidates: Array, limit: int | None) -> Array:
    """Returns up to `limit` of the positions `candidates`, by falling count, with ties by bytes or by number."""
    counts = table.counts[candidates]
    if limit is not None and 0 < limit < len(candidates):  # Only the chosen values need sorting.
        last_count = np.partition(counts, -limit)[-limit]
        above, tied = candidates[counts > last_count], candidates[counts == last_count]
        first_tied = pc.partition_nth_indices(table.values.take(tied), limit - len(above))[: limit - len(above)]
        candidates = np.concatenate([above, tied[first_tied.to_numpy()]])
    values = table.values.take(candidates)
    if pa.types.is_integer(values.type):
        candidates = candidates[values.to_numpy().argsort(kind="stable")]
    else:
        candidates = candidates[pc.sort_indices(values).to_numpy()]
    return candidates[np.argsort(-table.counts[candidates], kind="stable")[:limit]]
