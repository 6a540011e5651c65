"""Divides rows into packs, or into batches that fit a budget, by their lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from readers.sources.base import Rows
from seqcodecs import _native
from seqcodecs.columns import Array, concatenate_ranges, offsets_of
from seqcodecs.errors import UsageError, require_int

MAX_CAPACITY = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Grouping:
    """Consecutive rows make a *run*, and the rows of a group are all from one run."""

    labels: Array  # uint16: the group of each row, counted from the start of its run, or 0xFFFF if it is left out.
    row_offsets: Array  # The first row of each run, followed by the number of rows.
    group_offsets: Array  # The first group of each run, followed by the number of groups.

    def members(self, run: int, groups: Array) -> tuple[Array, Array]:
        """Returns the rows of some groups, and how many each has. The groups and the rows count within the run."""
        labels = self.labels[self.row_offsets[run] : self.row_offsets[run + 1]]
        by_group = np.argsort(labels, kind="stable")
        starts, stops = np.searchsorted(labels[by_group], np.array([groups, groups + 1], np.uint16))
        return by_group[concatenate_ranges(starts, stops - starts)], stops - starts

    def sizes(self) -> Array:
        """Returns the number of rows in each group."""
        sizes = np.zeros(self.group_offsets[-1], np.int32)
        for (start, stop), (first, last) in zip(pairwise(self.row_offsets), pairwise(self.group_offsets), strict=True):
            sizes[first:last] = np.bincount(self.labels[start:stop])[: last - first]
        return sizes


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


def require_capacity(name: str, value: int) -> int:
    """Checks a user's limit on the elements of a group."""
    if (capacity := require_int(name, value, 1)) > MAX_CAPACITY:
        raise UsageError(f"{name} is at most 2**31 - 1, not {value}")
    return capacity


def group_packs(lengths: Array, length: int) -> Grouping:
    """Groups rows that together have at most `length` elements. `lengths` is int32, and 0 or less leaves a row out."""
    return _group(lengths, length, 0)


def group_batches(lengths: Array, max_elements: int, max_rows: int) -> Grouping:
    """Groups rows that have at most `max_elements` when padded to the longest. A negative length leaves a row out."""
    return _group(lengths, max_elements, min(max_rows, MAX_CAPACITY))


def _group(lengths: Array, capacity: int, max_rows: int) -> Grouping:
    if len(lengths) and lengths.max() > capacity:
        raise ValueError("a row is too long for a group")
    labels = np.empty(len(lengths), np.uint16)
    row_offsets, group_offsets = [0], [0]
    while (start := row_offsets[-1]) < len(lengths):
        rows, groups = _native.group_rows(lengths[start:], capacity, max_rows, labels[start:])
        row_offsets.append(start + rows)
        group_offsets.append(group_offsets[-1] + groups)
    return Grouping(labels, np.array(row_offsets, np.int64), np.array(group_offsets, np.int64))


def number_segments(segment_offsets: Array, pack_offsets: Array) -> tuple[Array, Array]:
    """Returns the segment id of each element, from 1 in each pack, and its position, from 0 in each segment.

    `segment_offsets` count elements, and `pack_offsets` count segments.
    """
    ids, positions = _native.number_segments(segment_offsets, pack_offsets)
    return np.frombuffer(ids, np.int32), np.frombuffer(positions, np.int32)
