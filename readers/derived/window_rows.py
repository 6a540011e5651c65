"""Counts the windows of lists, and cuts them out of Arrow data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from readers.sources.base import RowDecoder, Rows
from seqcodecs.arrow import rebuild
from seqcodecs.arrow.lists import starts_and_sizes, values_of
from seqcodecs.arrow.take import take_rows
from seqcodecs.columns import Array
from seqcodecs.errors import RowError, UsageError
from seqcodecs.plan import Node, Plan, Type, make_plan
from seqcodecs.schema import arrow_types

_STRING_OFFSETS = {
    pa.string(): np.int32,
    pa.binary(): np.int32,
    pa.large_string(): np.int64,
    pa.large_binary(): np.int64,
}


@dataclass(frozen=True)
class Windowing:
    """Which lists are cut, and how. Its repr is hashed for resume states, so it must never change."""

    lists: tuple[str, ...]  # The names of list nodes that are inside no other list.
    size: int
    stride: int
    keep_short: bool

    def count(self, lengths: Array) -> Array:
        """Returns the number of windows in lists of these lengths."""
        if not self.keep_short:
            return np.maximum((lengths - self.size) // self.stride + 1, 0)
        until_the_end = np.maximum(-(-(lengths - self.size) // self.stride), 0) + 1  # The divisions round up.
        starts_inside = -(-lengths // self.stride)
        return np.maximum(np.minimum(until_the_end, starts_inside), 1)

    def measure(self, table: pa.Table) -> Array:
        """Returns the length of the lists in each row. Raises a RowError if they differ within a row."""
        chunks: dict[str, list[Array]] = {name: [np.zeros(0, np.int64)] for name in self.lists}
        for batch in table.to_batches():
            for column, array in zip(batch.schema.names, batch.columns, strict=True):
                for name, lists in self._find(column, array):
                    chunks[name].append(_lengths(lists))
        first_name, *other_names = self.lists
        lengths = np.concatenate(chunks[first_name])
        for name in other_names:
            other_lengths = np.concatenate(chunks[name])
            if (differs := other_lengths != lengths).any():
                row = int(differs.argmax())
                cause = f"its list has {other_lengths[row]} elements, and that of {first_name} has {lengths[row]}"
                raise RowError(row, name, f"{cause}; they must have the same length")
        return lengths

    def measure_rows(self, decoder: RowDecoder, rows: Rows) -> Array:
        return self.measure(decoder.table(rows))

    def _find(self, name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
        array = getattr(array, "storage", array)
        if name in self.lists:
            yield name, array
        elif self.is_above_list(name, array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from self._find(f"{name}.{field.name}", child)

    def is_above_list(self, name: str, type_: pa.DataType) -> bool:
        """Returns whether a column or field is a struct that contains one of the lists."""
        is_struct = pa.types.is_struct(arrow_types.plain(type_))
        return is_struct and any(list_name.startswith(f"{name}.") for list_name in self.lists)

    def columns_in(self, plan: Plan) -> list[str]:
        """Returns the top-level columns that have the lists."""
        return [plan.nodes_named(name)[0].column for name in self.lists]

    def change_fields(
        self, fields: Iterable[pa.Field], change_other: Callable[[pa.Field], pa.Field], prefix: str = ""
    ) -> Iterator[pa.Field]:
        """Yields the fields, in which the lists may have any length. Those without a list go through `change_other`."""
        for field in fields:
            name, type_ = prefix + field.name, arrow_types.plain(field.type)
            if name in self.lists:
                yield field.with_type(pa.list_(type_.value_field) if pa.types.is_fixed_size_list(type_) else type_)
            elif self.is_above_list(name, type_):
                yield field.with_type(pa.struct(self.change_fields(type_, change_other, f"{name}.")))
            else:
                yield change_other(field)

    def window_bytes(self, batch: pa.RecordBatch, lengths: Array) -> Array:
        """Returns about the size of one window of each row, given the length of the row's lists."""
        edges = np.arange(len(batch) + 1)
        sizes = np.ones(len(batch), np.int64)
        outside = 1 - np.minimum(self.size / np.maximum(lengths, 1), 1)  # The part of a list that a window lacks.
        for column, array in zip(batch.schema.names, batch.columns, strict=True):
            sizes += _bytes_between(array, edges)
            for _, lists in self._find(column, array):
                sizes -= (_bytes_between(lists, edges) * outside).astype(np.int64)
        return sizes


def find_lists(plan: Plan, names: Sequence[str], operation: str) -> list[Node]:
    """Returns the outermost list of each named column or field. For a struct, those are the lists in it."""
    lists: dict[int, Node] = {}
    for name in names:
        node = plan.nodes_named(name)[0]
        candidates = [plan.nodes[node.lists[0]]] if node.lists else plan.subtree(node)
        found = {other.index: other for other in candidates if other.type is Type.LIST and not other.depth}
        if not found:
            raise UsageError(f"{operation} takes lists, and {name} is {arrow_types.format_type(node.arrow)}")
        lists |= found
    if not lists:
        raise UsageError(f"{operation} needs at least one column")
    return [lists[index] for index in sorted(lists)]


def decode_batch(decoder: RowDecoder, rows: Rows, plan: Plan) -> pa.RecordBatch:
    """Returns some rows as one batch with the types of `plan`, which must be concat-safe."""
    decoded = [rows.data] if isinstance(rows.data, pa.RecordBatch) else decoder.table(rows).to_batches()
    batches = [rebuild.cast_batch(batch, plan) for batch in decoded]
    return rebuild.join(batches) if len(batches) > 1 else batches[0]


@dataclass(frozen=True)
class WindowRows:
    """Windows that are not cut out of their rows yet."""

    windowing: Windowing
    batch: pa.RecordBatch  # It has the concat-safe schema of the windows.
    window_bytes: Array  # For each row of `batch`, about the size of one of its windows.
    rows: Array  # The row of `batch` for each window.
    starts: Array  # Where each window starts in the lists of its row.

    def __getitem__(self, index: slice | Array) -> "WindowRows":
        return replace(self, rows=self.rows[index], starts=self.starts[index])

    def size_in_bytes(self) -> int:
        """Returns the size of the windows once they are cut out, which may be far more than that of the batch."""
        return int(self.window_bytes[self.rows].sum())

    def valid_mask(self) -> None:
        return None

    @classmethod
    def join(cls, chunks: Sequence["WindowRows"]) -> "WindowRows":
        first = chunks[0]
        starts = np.concatenate([chunk.starts for chunk in chunks])
        if all(chunk.batch is first.batch for chunk in chunks):
            return replace(first, rows=np.concatenate([chunk.rows for chunk in chunks]), starts=starts)
        batches, window_bytes, rows = [], [], []
        first_row = 0
        for chunk in chunks:  # Only the rows that have windows here are copied.
            is_used = np.zeros(len(chunk.batch), np.bool_)
            is_used[chunk.rows] = True
            used = np.flatnonzero(is_used)
            is_range = len(used) and used[-1] - used[0] == len(used) - 1
            batches.append(chunk.batch[used[0] : used[-1] + 1] if is_range else take_rows(chunk.batch, used))
            window_bytes.append(chunk.window_bytes[used])
            rows.append(first_row + (np.cumsum(is_used) - 1)[chunk.rows])
            first_row += len(used)
        return cls(first.windowing, rebuild.join(batches), np.concatenate(window_bytes), np.concatenate(rows), starts)

    def copy(self) -> "WindowRows":
        """Returns the same windows, each cut out as its own row, so that the batch can be freed."""
        schema = self.batch.schema
        batch = rebuild.join([rebuild.cast_batch(self.cut(schema.names), make_plan(schema))])
        rows = np.arange(len(batch))
        return WindowRows(self.windowing, batch, self.window_bytes[self.rows], rows, np.zeros_like(rows))

    def cut(self, columns: Sequence[str]) -> pa.RecordBatch:
        """Returns a row for each window. The lists that are cut are list views, so their values are not copied."""
        return pa.record_batch([self._cut(name, self.batch[name]) for name in columns], names=list(columns))

    def _cut(self, name: str, array: pa.Array) -> pa.Array:
        if name not in self.windowing.lists and not self.windowing.is_above_list(name, array.type):
            return array.take(self.rows)
        nulls = array.is_null().take(self.rows) if array.null_count else None
        if name in self.windowing.lists:
            offsets = array.offsets.to_numpy()
            starts = offsets[self.rows] + self.starts
            sizes = np.minimum(offsets[self.rows + 1] - starts, self.windowing.size)
            return pa.LargeListViewArray.from_arrays(starts, sizes, values_of(array), mask=nulls)
        names = [field.name for field in array.type]
        children = [
            self._cut(f"{name}.{child_name}", child) for child_name, child in zip(names, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names, mask=nulls)


def _bytes_between(array: pa.Array, edges: Array) -> Array:
    """Returns about the size of the entries between each pair of consecutive edges. The type must be concat-safe."""
    type_ = array.type
    counts = np.diff(edges)
    if not counts.any():
        return counts
    if isinstance(type_, pa.StructType):
        return sum((_bytes_between(array.field(i), edges) for i in range(type_.num_fields)), counts)
    if isinstance(type_, pa.FixedSizeListType):
        return _bytes_between(array.values, (edges + array.offset) * type_.list_size)
    if arrow_types.is_list(type_):
        return 8 * counts + _bytes_between(array.values, array.offsets.to_numpy()[edges].astype(np.int64))
    if isinstance(type_, pa.DictionaryType):
        return counts * (8 + array.dictionary.nbytes // max(len(array.dictionary), 1))
    if offset_type := _STRING_OFFSETS.get(type_):
        offsets = np.frombuffer(array.buffers()[1], offset_type, array.offset + len(array) + 1)
        return 8 * counts + np.diff(offsets[edges + array.offset])
    return counts * (8 if type_ == pa.null() else -(-type_.bit_width // 8))


def _lengths(lists: pa.Array) -> Array:
    """Returns the length of each list. That of a null list is 0."""
    _, sizes = starts_and_sizes(lists)
    return sizes * lists.is_valid().to_numpy(zero_copy_only=False) if lists.null_count else sizes
