"""Defines the rows of a source whose rows are groups of other rows: packs, or the batches of a budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from readers.sources.base import Rows
from seqcodecs.columns import Array, concatenate_ranges, offsets_of


@dataclass(frozen=True)
class GroupedRows:
    """Groups whose members are not decoded yet."""

    members: Rows  # One group after the other.
    offsets: Array  # Where each group starts among the members, and where the last one ends.

    def __getitem__(self, index: slice | Array) -> "GroupedRows":
        starts, stops = self.offsets[:-1][index], self.offsets[1:][index]
        if isinstance(index, slice) and len(starts):
            return GroupedRows(self.members[starts[0] : stops[-1]], np.append(starts, stops[-1]) - starts[0])
        return GroupedRows(self.members[concatenate_ranges(starts, stops - starts)], offsets_of(stops - starts))

    def size_in_bytes(self) -> int:
        return self.members.size_in_bytes()

    def valid_mask(self) -> None:
        return None

    @classmethod
    def join(cls, chunks: Sequence["GroupedRows"]) -> "GroupedRows":
        sizes = np.concatenate([np.diff(chunk.offsets) for chunk in chunks])
        return cls(Rows.join([chunk.members for chunk in chunks]), offsets_of(sizes))
