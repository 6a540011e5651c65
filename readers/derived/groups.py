"""A source whose rows are groups of another source's rows, for `pack` and `max_elements`.

Consecutive rows make a *run*, whose rows are divided into groups among themselves. A run is always read as a whole.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from readers.batching import order
from readers.batching.read_ahead import read_rows
from readers.batching.steps.grouping import GroupedRows, Grouping
from readers.derived.base import Measured, identity_of
from readers.sources.base import Rebatcher, RowDecoder, Rows
from readers.threads import ThreadGroup, lazy_property
from seqcodecs.columns import Array, concatenate_ranges, offsets_of
from seqcodecs.wire.records import group_by_size

_MAX_WORK_ITEM_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class Groups(Measured):
    """The groups of a range of rows. A block has the runs that start in one block of the base."""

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

    @lazy_property
    def identity(self) -> str:
        text = f"{self.description} {self.base.source.identity} {self.first_row}"
        return identity_of(text, self.grouping.row_offsets, self.grouping.labels)

    def _base_blocks_of_runs(self) -> Array:
        """Returns the block in which each run starts, followed by the one in which the last run ends."""
        return np.searchsorted(self._base_offsets[:-1], self.first_row + self.grouping.row_offsets, "right") - 1

    @lazy_property
    def _run_byte_offsets(self) -> Array:
        """About where each run starts among the bytes of the base, and where the last one ends."""
        base_rows, base_bytes = self.base.source.block_rows, self.base.source.block_bytes
        blocks = self._base_blocks_of_runs()
        fractions = (self.first_row + self.grouping.row_offsets - self._base_offsets[blocks]) / base_rows[blocks]
        return offsets_of(base_bytes)[blocks] + (base_bytes[blocks] * fractions).astype(np.int64)

    @lazy_property
    def _block_sizes(self) -> tuple[Array, Array]:
        if not self.rows:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        base_blocks = self._base_blocks_of_runs()[:-1]
        edges = np.append(np.unique(base_blocks, return_index=True)[1], len(base_blocks))
        rows = np.diff(self.grouping.group_offsets[edges])
        return rows[rows > 0], np.diff(self._run_byte_offsets[edges])[rows > 0] + 1

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        group_offsets, row_offsets = self.grouping.group_offsets, self.grouping.row_offsets
        ranges = _cut_ranges(*self._row_ranges(spans), group_offsets)
        if not len(ranges):
            return
        # Consecutive ranges of one run share one read of that run.
        edges = np.flatnonzero(np.diff(ranges[:, 0], prepend=-1, append=-1))
        runs = ranges[edges[:-1], 0]
        run_starts, run_stops = self.first_row + row_offsets[runs], self.first_row + row_offsets[runs + 1]
        rows = int((run_stops - run_starts).sum())
        buffer = order.ShuffleBuffer(_cut_ranges(run_starts, run_stops, self._base_offsets), rows)
        ranges_by_run = np.split(ranges, edges[1:-1])
        with ThreadGroup() as thread_group:
            rebatcher = Rebatcher(read_rows(self.base.source, lambda: iter([[buffer]]), thread_group))
            for part in group_by_size(np.diff(self._run_byte_offsets)[runs], _MAX_WORK_ITEM_BYTES):
                chunks = rebatcher.take(int((run_stops[part] - run_starts[part]).sum()))
                yield partial(self._group, ranges_by_run[part], chunks)
                del chunks  # Free these rows before the next ones are read.

    def _group(self, ranges_by_run: list[Array], chunks: list[Rows]) -> Rows:
        """Returns the groups that are wanted of some runs, given all rows of those runs."""
        positions, sizes, numbers = [], [], []
        first_row = 0
        for ranges in ranges_by_run:
            run, groups = int(ranges[0, 0]), concatenate_ranges(ranges[:, 1], ranges[:, 2] - ranges[:, 1])
            in_run, group_sizes = self.grouping.members(run, groups)
            positions.append(first_row + in_run)
            sizes.append(group_sizes)
            numbers.append(self.grouping.group_offsets[run] + groups)
            first_row += self.grouping.row_offsets[run + 1] - self.grouping.row_offsets[run]
        members = self._finish_members(Rows.join(chunks)[np.concatenate(positions)])
        return Rows(GroupedRows(members, offsets_of(np.concatenate(sizes))), np.concatenate(numbers))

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
