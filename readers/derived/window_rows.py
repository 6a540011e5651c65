"""Counts the windows of lists, and cuts them out of Arrow data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from seqcodecs import Spec
from seqcodecs.arrow import rebuild
from seqcodecs.arrow.lists import starts_and_sizes, values_of
from seqcodecs.columns import Array
from seqcodecs.errors import RowError, UsageError
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.profile import Profile
from seqcodecs.schema import arrow_types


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
                    chunks[name].append(_extents(lists)[1])
        first_name, *other_names = self.lists
        lengths = np.concatenate(chunks[first_name])
        for name in other_names:
            other_lengths = np.concatenate(chunks[name])
            if (differs := other_lengths != lengths).any():
                row = int(differs.argmax())
                cause = f"its list has {other_lengths[row]} elements, and that of {first_name} has {lengths[row]}"
                raise RowError(row, name, f"{cause}; windows needs lists of equal length")
        return lengths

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

    def repeats_lists(self, plan: Plan) -> bool:
        """Returns whether each window gets a copy of other lists or of strings, which may be large."""
        outermost = (node for node in plan.nodes if not node.depth and node.name not in self.lists)
        return any(node.type in (Type.LIST, Type.BYTES) for node in outermost)


def find_lists(plan: Plan, names: Sequence[str]) -> list[Node]:
    """Returns the outermost list of each named column or field. For a struct, those are the lists in it."""
    lists: dict[int, Node] = {}
    for name in names:
        node = plan.nodes_named(name)[0]
        candidates = [plan.nodes[node.lists[0]]] if node.lists else plan.subtree(node)
        found = {other.index: other for other in candidates if other.type is Type.LIST and not other.depth}
        if not found:
            raise UsageError(f"windows cuts lists, and {name} is {arrow_types.format_type(node.arrow)}")
        lists |= found
    if not lists:
        raise UsageError("windows needs at least one column")
    return [lists[index] for index in sorted(lists)]


def windowed_spec(spec: Spec, windowing: Windowing) -> Spec:
    """Returns the spec of the windows of rows that have `spec`."""

    def windowed_field(field: pa.Field, name: str) -> pa.Field:
        type_ = arrow_types.plain(field.type)
        if name in windowing.lists:
            return field.with_type(pa.list_(type_.value_field) if pa.types.is_fixed_size_list(type_) else type_)
        if windowing.is_above_list(name, type_):
            return field.with_type(pa.struct([windowed_field(child, f"{name}.{child.name}") for child in type_]))
        return field

    list_ids = {(name, 0) for name in windowing.lists}
    lengths = spec.profile.lengths | dict.fromkeys(list_ids, None if windowing.keep_short else windowing.size)
    nulls = spec.profile.nulls if windowing.keep_short else spec.profile.nulls - list_ids
    schema = pa.schema([windowed_field(field, field.name) for field in spec.schema])
    return replace(spec, schema=schema, profile=Profile(lengths, nulls, spec.profile.categories), shards=())


@dataclass(frozen=True)
class WindowRows:
    """Windows that are not cut out of their rows yet."""

    batch: pa.RecordBatch
    rows: Array  # The row of `batch` for each window.
    starts: Array  # Where each window starts in the lists of its row.

    def __getitem__(self, index: slice | Array) -> "WindowRows":
        return WindowRows(self.batch, self.rows[index], self.starts[index])

    def size_in_bytes(self) -> int:
        """Leaves out the batch, which the windows share. `Source.expanded_row_bytes` has their size once cut."""
        return self.rows.nbytes + self.starts.nbytes

    def valid_mask(self) -> None:
        return None

    @classmethod
    def join(cls, chunks: Sequence["WindowRows"]) -> "WindowRows":
        starts = np.concatenate([chunk.starts for chunk in chunks])
        if all(chunk.batch is chunks[0].batch for chunk in chunks):
            return cls(chunks[0].batch, np.concatenate([chunk.rows for chunk in chunks]), starts)
        batches = []
        rows = []
        first_row = 0
        for chunk in chunks:  # Only the rows that have windows here are copied.
            is_used = np.zeros(len(chunk.batch), np.bool_)
            is_used[chunk.rows] = True
            used = np.flatnonzero(is_used)
            is_range = len(used) and used[-1] - used[0] == len(used) - 1
            batches.append(chunk.batch[used[0] : used[-1] + 1] if is_range else chunk.batch.take(used))
            rows.append(first_row + (np.cumsum(is_used) - 1)[chunk.rows])
            first_row += len(used)
        return cls(rebuild.join(batches), np.concatenate(rows), starts)

    def cut(self, windowing: Windowing, columns: Sequence[str]) -> pa.RecordBatch:
        """Returns a row for each window. The lists that are cut are list views, so their values are not copied."""
        return pa.record_batch([self._cut(windowing, name, self.batch[name]) for name in columns], names=list(columns))

    def _cut(self, windowing: Windowing, name: str, array: pa.Array) -> pa.Array:
        if name not in windowing.lists and not windowing.is_above_list(name, array.type):
            return array.take(self.rows)
        array = getattr(array, "storage", array)
        nulls = array.is_null().take(self.rows) if array.null_count else None
        if name in windowing.lists:
            list_starts, lengths = _extents(array)
            sizes = np.minimum(lengths[self.rows] - self.starts, windowing.size)
            return pa.LargeListViewArray.from_arrays(
                list_starts[self.rows] + self.starts, sizes, values_of(array), mask=nulls
            )
        names = [field.name for field in array.type]
        children = [
            self._cut(windowing, f"{name}.{child_name}", child)
            for child_name, child in zip(names, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names, mask=nulls)


def _extents(lists: pa.Array) -> tuple[Array, Array]:
    """Returns where each list starts in the values, and its length. A null list has the length 0."""
    starts, sizes = starts_and_sizes(lists)
    return starts, sizes * lists.is_valid().to_numpy(zero_copy_only=False) if lists.null_count else sizes
