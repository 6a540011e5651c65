"""The flat form of a run of rows, between Arrow, records and batches."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.plan import Node, NodeId, Plan

Array = npt.NDArray[Any]


class Column(NamedTuple):
    """All entries of one node. Each part is an Array, or None where the node has no use for it.

    A null list is empty, a null leaf is zero or has no bytes, and the fields of a null struct are null.
    """

    values: Any = None  # Numbers; for a decimal, the nearest doubles.
    offsets: Any = None  # int64, one more than there are entries: from 0 into a list's elements, or into `text`.
    text: Any = None  # uint8: the bytes of strings, or the digits of decimals.
    nulls: Any = None  # bool, or None where no entry is null.

    @classmethod
    def from_native(cls, parts: tuple[Any, Any, Any, Any], dtype: npt.DTypeLike) -> "Column":
        values, offsets, text, nulls = parts
        return cls(
            None if values is None else np.frombuffer(values, dtype),
            None if offsets is None else np.frombuffer(offsets, np.int64),
            None if text is None else np.frombuffer(text, np.uint8),
            None if nulls is None else np.frombuffer(nulls, np.bool_),
        )

    def strings(self) -> Array:
        """An array of bytes objects."""
        strings = np.empty(len(self.offsets) - 1, object)
        _native.fill_strings(strings, self.offsets, self.text)
        return strings


@dataclass(frozen=True)
class Columns:
    plan: Plan
    rows: int
    nodes: list[Column]  # One for each of the plan's.
    categories: dict[NodeId, pa.Array] = field(default_factory=dict)  # Of ordered dictionaries.

    def entries(self, node: Node) -> int:
        return int(self.nodes[node.lists[-1]].offsets[-1]) if node.lists else self.rows

    def row_of(self, node: Node, entry: int) -> int:
        for above in reversed(node.lists):
            entry = int(np.searchsorted(self.nodes[above].offsets, entry, "right")) - 1
        return int(entry)


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def cut_offsets(offsets: Array, edges: list[int]) -> tuple[list[Array], list[int]]:
    """The offsets of the lists between each two edges, from 0, and where the edges lie among the elements."""
    buffer, inner_edges = _native.cut_offsets(offsets, edges)
    rebased = np.frombuffer(buffer, np.int64)
    return [rebased[start + at : stop + at + 1] for at, (start, stop) in enumerate(pairwise(edges))], inner_edges
