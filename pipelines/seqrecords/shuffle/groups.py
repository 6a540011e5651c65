"""Divides the shuffled rows of each folder into groups, once it is known how many each folder has."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from seqcodecs.columns import Array, offsets_of
from seqrecords.job.job import Receipt
from seqrecords.job.options import Options
from seqrecords.shuffle.order import KEY_BITS
from seqrecords.shuffle.runs import Run, memory_of, rows_between
from seqrecords.tasks.plan import divide_evenly
from seqrecords.tasks.shard_set import Destination

_MIN_GROUP_BYTES = 16_000_000
_MAX_GROUP_BYTES = 128_000_000
_TARGET_GROUP_COUNT = 64
_SHARD_FILL = 0.97  # The sizes of groups vary a little, and one that is over --shard-size leaves a tiny second shard.
_CELLS_PER_SHARD = 8
_MAX_CELL_BITS = 18


@dataclass(frozen=True)
class Size:
    """What one folder gets. A *cell* has the rows whose keys start with the same bits."""

    bytes: int
    cell_rows: Array


@dataclass
class Summary:
    """What some parts have encoded. With many shards, its counts are large, so summaries are merged as they come."""

    receipts: list[Receipt] = field(default_factory=list)  # They have no shards.
    sizes: dict[Destination, Size] = field(default_factory=dict)

    def count(self, run: Run, options: Options) -> None:
        bits = min((_CELLS_PER_SHARD * (options.shards or 0)).bit_length(), _MAX_CELL_BITS)
        cell_rows = np.array([len(run)])
        if bits:
            cell_rows = np.bincount((run.keys >> np.uint64(KEY_BITS - bits)).astype(np.int64), minlength=1 << bits)
        self._add_size(run.destination, Size(int(run.frames.lengths.sum()), cell_rows))

    def _add_size(self, destination: Destination, size: Size) -> None:
        if old := self.sizes.get(destination):
            size = Size(old.bytes + size.bytes, old.cell_rows + size.cell_rows)
        self.sizes[destination] = size

    def add(self, other: "Summary") -> None:
        self.receipts += other.receipts
        for destination, size in other.sizes.items():
            self._add_size(destination, size)

    @classmethod
    def merge(cls, summaries: Iterable["Summary"]) -> "Summary":
        total = cls()
        for summary in summaries:
            total.add(summary)
        return total


@dataclass(frozen=True)
class Group:
    """Consecutive rows of one folder, which one task sorts and writes."""

    number: int
    destination: Destination
    first_key: int
    last_key: int
    memory: int  # About how many bytes it takes to sort all rows with those keys.
    rows: slice  # Which of those rows, once sorted, are its own.


class Groups:
    """All groups of a conversion, in the order of their shards. They depend only on the rows and the options."""

    def __init__(self, summary: Summary, options: Options) -> None:
        total_bytes = sum(size.bytes for size in summary.sizes.values())
        wanted = min(total_bytes / _TARGET_GROUP_COUNT, _MAX_GROUP_BYTES)
        group_bytes = max(options.shard_size * _SHARD_FILL if options.shard_size else wanted, _MIN_GROUP_BYTES)
        self.all: list[Group] = []
        self._by_destination: dict[Destination, list[Group]] = defaultdict(list)
        for destination, size in sorted(summary.sizes.items()):
            ranges = _divide_by_rows(size, options.shards) if options.shards else _divide_by_bytes(size, group_bytes)
            for first_key, last_key, rows in ranges:
                memory = memory_of(size.bytes, int(size.cell_rows.sum())) * (last_key - first_key + 1) >> KEY_BITS
                self.all.append(Group(len(self.all), destination, first_key, last_key, memory, rows))
                self._by_destination[destination].append(self.all[-1])

    def cut(self, run: Run) -> Iterator[tuple[int, Run]]:
        """Yields the records that each group needs, with its number."""
        groups = self._by_destination[run.destination]
        start = bisect_left(groups, int(run.keys[0]), key=lambda group: group.last_key)
        stop = bisect_left(groups, int(run.keys[-1]) + 1, key=lambda group: group.first_key)
        for group in groups[start:stop]:
            if len(piece := run[rows_between(run.keys, group.first_key, group.last_key)]):
                yield group.number, piece


def divide_keys(first_key: int, last_key: int, count: int) -> list[tuple[int, int]]:
    """Returns the first and the last key of `count` equal ranges. Keys are random, so those have about equal rows."""
    edges = [first_key + (last_key - first_key + 1) * i // count for i in range(count + 1)]
    return [(start, stop - 1) for start, stop in pairwise(edges)]


def _divide_by_bytes(size: Size, group_bytes: float) -> Iterator[tuple[int, int, slice]]:
    for first_key, last_key in divide_keys(0, 2**KEY_BITS - 1, math.ceil(size.bytes / group_bytes)):
        yield first_key, last_key, slice(0, int(size.cell_rows.sum()))


def _divide_by_rows(size: Size, shards: int) -> Iterator[tuple[int, int, slice]]:
    """Gives each group an exact share of the rows. Two neighbours both get the cell in which they meet."""
    offsets = offsets_of(size.cell_rows)
    cell_keys = 2**KEY_BITS // len(size.cell_rows)
    for start, stop in divide_evenly(int(offsets[-1]), shards):
        first_cell, end_cell = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
        before = int(offsets[first_cell])
        yield first_cell * cell_keys, end_cell * cell_keys - 1, slice(start - before, stop - before)
