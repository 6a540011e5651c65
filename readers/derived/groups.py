"""A source whose rows are groups of another source's rows, for `pack` and `max_elements`.

Consecutive rows make a *run*, whose rows are divided into groups among themselves. A run is always read as a whole.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from readers.batching import order
from readers.batching.chain import Chain
from readers.batching.read_ahead import read_rows
from readers.batching.steps.grouped_rows import GroupedRows
from readers.sources.base import Rebatcher, RowDecoder, Rows
from readers.tfrecord.shards import DamagePolicy
from readers.threads import ThreadGroup, lazy_property
from seqcodecs.columns import Array, concatenate_ranges, offsets_of
from seqcodecs.grouping import Grouping


@dataclass(frozen=True, eq=False)
class Groups:
    """The groups of a range of rows. A block has the runs that start in one block of the base."""

    base: Chain  # It has no ordering.
    first_row: int  # The number of the first row of the range in the base.
    grouping: Grouping
    description: str  # Of the settings that made the groups. It is hashed for resume states, so it must never change.
    group_offsets = None
    sends_requests = False  # The base is read in threads of its own.

    @property
    def decoder(self) -> RowDecoder:
        """The decoder of the members."""
        return self.base.decoder

    @property
    def rows(self) -> int:
        return int(self.grouping.group_offsets[-1])

    @property
    def damage(self) -> DamagePolicy:
        return self.base.source.damage

    @lazy_property
    def identity(self) -> str:
        digest = hashlib.sha256(f"{self.description} {self.base.source.identity} {self.first_row}".encode())
        digest.update(np.ascontiguousarray(self.grouping.row_offsets, "<i8").data)
        digest.update(np.ascontiguousarray(self.grouping.labels, "<u2").data)
        return digest.hexdigest()

    @lazy_property
    def _base_offsets(self) -> Array:
        return offsets_of(self.base.source.block_rows)

    @lazy_property
    def _block_sizes(self) -> tuple[Array, Array]:
        """The rows and the bytes of each block."""
        if not self.rows:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        base_rows, base_bytes = self.base.source.block_rows, self.base.source.block_bytes
        run_edges = self.first_row + self.grouping.row_offsets
        base_blocks = np.searchsorted(self._base_offsets[:-1], run_edges, "right") - 1
        fractions = (run_edges - self._base_offsets[base_blocks]) / base_rows[base_blocks]
        byte_edges = offsets_of(base_bytes)[base_blocks] + (base_bytes[base_blocks] * fractions).astype(np.int64)
        edges = np.append(np.unique(base_blocks[:-1], return_index=True)[1], len(run_edges) - 1)
        rows = np.diff(self.grouping.group_offsets[edges])
        return rows[rows > 0], np.diff(byte_edges[edges])[rows > 0] + 1

    @property
    def block_rows(self) -> Array:
        return self._block_sizes[0]

    @property
    def block_bytes(self) -> Array:
        return self._block_sizes[1]

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        blocks, starts, stops = spans.T
        block_starts = offsets_of(self.block_rows)[blocks]
        group_offsets, row_offsets = self.grouping.group_offsets, self.grouping.row_offsets
        ranges = _cut_ranges(block_starts + starts, block_starts + stops, group_offsets)
        if not len(ranges):
            return
        # Consecutive ranges of one run share one read of that run.
        edges = np.flatnonzero(np.diff(ranges[:, 0], prepend=-1, append=-1))
        runs = ranges[edges[:-1], 0]
        run_starts, run_stops = self.first_row + row_offsets[runs], self.first_row + row_offsets[runs + 1]
        rows = int((run_stops - run_starts).sum())
        buffer = order.ShuffleBuffer(_cut_ranges(run_starts, run_stops, self._base_offsets), rows)
        with ThreadGroup() as thread_group:
            rebatcher = Rebatcher(read_rows(self.base.source, lambda: iter([[buffer]]), thread_group))
            for run, (first, stop) in zip(runs.tolist(), itertools.pairwise(edges), strict=True):
                wanted = concatenate_ranges(ranges[first:stop, 1], ranges[first:stop, 2] - ranges[first:stop, 1])
                yield partial(self._group, run, wanted, rebatcher.take(int(row_offsets[run + 1] - row_offsets[run])))

    def _group(self, run: int, wanted: Array, chunks: list[Rows]) -> Rows:
        """Returns some groups of a run, given their numbers in the run, and all of its rows."""
        positions, offsets = self.grouping.members(run, wanted)
        members = self._finish_members(Rows.join(chunks)[positions])
        return Rows(GroupedRows(members, offsets), self.grouping.group_offsets[run] + wanted)

    def _finish_members(self, members: Rows) -> Rows:
        return members

    def locate_row(self, number: int) -> str:
        run = int(np.searchsorted(self.grouping.group_offsets, number, "right")) - 1
        positions, _ = self.grouping.members(run, np.array([number - self.grouping.group_offsets[run]]))
        location = self.base.source.locate_row(int(self.first_row + self.grouping.row_offsets[run] + positions[0]))
        return f"pack {number}, which starts with {location}"


def _cut_ranges(starts: Array, stops: Array, offsets: Array) -> Array:
    """Cuts ranges at the edges of some parts. Returns the part of each piece, and its start and stop in that part."""
    first_parts = np.searchsorted(offsets, starts, "right") - 1
    counts = np.searchsorted(offsets, stops) - first_parts
    parts = concatenate_ranges(first_parts, counts)
    part_starts, part_stops = offsets[parts], offsets[parts + 1]
    piece_starts = np.maximum(np.repeat(starts, counts), part_starts) - part_starts
    piece_stops = np.minimum(np.repeat(stops, counts), part_stops) - part_starts
    return np.column_stack([parts, piece_starts, piece_stops])[piece_starts < piece_stops]
