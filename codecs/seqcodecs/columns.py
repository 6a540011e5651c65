"""Columns: rows as flat NumPy arrays. This is the intermediate form between Arrow, records and training batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.plan import Node, NodeId, Plan
from seqcodecs.schema.folding import Shape, fixed_product, format_shape

Array = npt.NDArray[Any]

SPLITMIX_STEP = 0x9E3779B97F4A7C15  # What SplitMix64 adds to its state before each call of `mix_bits`.


class Column(NamedTuple):
    """All entries of one node. Each attribute is an Array, or None if the node does not use it.

    A null list is empty, a null leaf is zero or has no bytes, and the fields of a null struct are null.
    *Borrowed* strings are still in their records. They have no `text`, and `values` has their addresses.
    """

    values: Any = None  # The numbers. For decimals, these are the nearest doubles.
    offsets: Any = None  # int64, one more than there are entries. They start at 0, and index list elements or `text`.
    text: Any = None  # uint8: the bytes of strings, or the digits of decimals.
    nulls: Any = None  # bool, or None if no entry is null.

    @classmethod
    def from_native(cls, buffers: tuple[Any, Any, Any, Any], dtype: npt.DTypeLike) -> "Column":
        """Wraps the buffers that the native codec returned, without copying. `dtype` is the type of the values."""
        values, offsets, text, nulls = buffers
        return cls(
            None if values is None else np.frombuffer(values, dtype),
            None if offsets is None else np.frombuffer(offsets, np.int64),
            None if text is None else np.frombuffer(text, np.uint8),
            None if nulls is None else np.frombuffer(nulls, np.bool_),
        )

    def strings(self, positions: Array | None = None, fill: bytes = b"") -> Array:
        """Returns the entries as an array of bytes objects. Short strings that repeat often share one object.

        With `positions`, it returns only those entries, which must rise, and `fill` for a position beyond them.
        """
        addresses = self.values if self.text is None else None
        cells = _native.make_strings(self.offsets, self.text, addresses, positions, fill)
        # `cells` owns the references, also those that a user assigns later, and releases them when no view is left.
        # An array that owns them would be filled with None first, and freed more slowly.
        return np.ndarray(len(self.offsets) - 1 if positions is None else len(positions), object, cells)


@dataclass(frozen=True)
class Columns:
    """Some rows, stored as one Column for each node of a plan."""

    plan: Plan
    rows: int
    nodes: list[Column]  # In the same order as `plan.nodes`.
    categories: dict[NodeId, pa.Array] = field(default_factory=dict)  # The ordered dictionaries, with any repeats.

    def entries(self, node: Node) -> int:
        """Returns the number of entries that the node has in all rows together."""
        if not node.lists:
            return self.rows
        return int(self.nodes[node.lists[-1]].offsets[-1])

    def row_of(self, node: Node, entry: int) -> int:
        """Returns the row that contains an entry of the node."""
        for list_index in reversed(node.lists):
            entry = int(np.searchsorted(self.nodes[list_index].offsets, entry, "right")) - 1
        return int(entry)


def offsets_of(lengths: Array) -> Array:
    """Returns 0, followed by the cumulative sums of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def fold_lists(flat: Column, shape: Shape, error: Callable[[int, str], Exception]) -> list[Column]:
    """Folds each flat list into `shape`, and returns a Column for each of its lengths. A null list stays null.

    If a list has the wrong number of values, it raises what `error` returns for the list's index and the cause.
    """
    counts = np.diff(flat.offsets)
    product = fixed_product(shape)
    wrong = counts % product != 0 if None in shape else counts != product
    if flat.nulls is not None:
        wrong &= ~flat.nulls
    if wrong.any():
        entry = int(wrong.argmax())
        raise error(entry, f"its {counts[entry]} values do not fill the shape {format_shape(shape)}")
    if len(shape) == 1:
        return [flat]
    outermost = counts // product if shape[0] is None else np.full(len(counts), shape[0])
    return nested_offsets(flat.nulls, [outermost, *(length or counts // product for length in shape[1:])])


def view_as_numbers(
    strings: Column, dtype: np.dtype[Any], error: Callable[[int, str], Exception]
) -> tuple[Column, Array]:
    """Reads the bytes of each string as a flat list of little-endian numbers. Returns the lists and the numbers."""
    counts, extra_bytes = np.divmod(strings.offsets, dtype.itemsize)
    if extra_bytes.any():
        raise error(np.flatnonzero(extra_bytes)[0] - 1, f"its bytes are not a whole number of {dtype} values")
    data = strings.text[: strings.offsets[-1]]
    return Column(offsets=counts, nulls=strings.nulls), data != 0 if dtype == np.bool_ else data.view(dtype)


def nested_offsets(nulls: Array | None, lengths: Sequence[Any]) -> list[Column]:
    """Returns the Columns of the lists of tensors, outermost first.

    Each of `lengths` is an array with a length for each tensor. Except for the first, it may be one number for all.
    """
    elements = lengths[0] if nulls is None else lengths[0] * ~nulls  # For each tensor, at the current depth.
    columns = [Column(offsets=offsets_of(elements), nulls=nulls)]
    for length in lengths[1:]:
        if isinstance(length, int):
            columns.append(Column(offsets=np.arange(0, (elements.sum() + 1) * length, length)))
        else:
            columns.append(Column(offsets=offsets_of(np.repeat(length, elements))))
        elements = elements * length
    return columns


def mix_bits(values: Array) -> Array:
    """Applies the finalizer of SplitMix64, which spreads the bits of each value evenly over 64 bits."""
    values = values.astype(np.uint64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Returns the numbers of each range `start:start + length`, one range after the other."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def rebase_offsets(offsets: Array, edges: list[int]) -> tuple[Array, list[int]]:
    """Works like `cut_offsets`, but returns the offsets of all ranges in one array."""
    buffer, element_edges = _native.cut_offsets(offsets, edges)
    return np.frombuffer(buffer, np.int64), element_edges


def cut_offsets(offsets: Array, edges: list[int]) -> tuple[list[Array], list[int]]:
    """Cuts lists into ranges at the indexes in `edges`.

    Returns the offsets of each range, shifted to start at 0, and the position of each edge among the lists' elements.
    """
    rebased, element_edges = rebase_offsets(offsets, edges)
    # A range has one more offset than it has lists, so range i is shifted by i in the buffer.
    return [rebased[start + i : stop + i + 1] for i, (start, stop) in enumerate(pairwise(edges))], element_edges
