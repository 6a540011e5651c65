"""Divides the input into parts and tasks, and runs one task. Every engine maps `run_task`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from pipelines.job.options import Options
from pipelines.tasks.inputs import Piece
from readers.parquet.row_groups import RowRange
from seqcodecs.columns import offsets_of
from seqcodecs.wire.records import group_by_size

_SMALLEST_PART, _LARGEST_PART, _PARTS = 8_000_000, 128_000_000, 64
_TASKS_PER_GROUP = 4


@dataclass(frozen=True, slots=True)
class Part:
    """The unit that is finished or not: it has its own shards and its own receipt."""

    number: int
    pieces: tuple[Piece, ...]

    @property
    def rows(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)


Task = tuple[Part, ...]


def plan_parts(groups: Sequence[tuple[Piece, int]], options: Options) -> list[Part]:
    """From whole row groups and their sizes. It does not depend on the workers, so neither do the shards."""
    if not options.shards:
        sizes = np.array([size for _, size in groups], np.int64)
        most = options.shard_size or int(np.clip(sizes.sum() // _PARTS, _SMALLEST_PART, _LARGEST_PART))
        return [Part(n, tuple(piece for piece, _ in groups[run])) for n, run in enumerate(group_by_size(sizes, most))]
    firsts = offsets_of(np.array([piece.stop for piece, _ in groups], np.int64))
    rows, parts = int(firsts[-1]), []
    count = min(options.shards, rows)
    for number, (start, stop) in enumerate(pairwise(-(-rows * i // count) for i in range(count + 1)) if rows else ()):
        touched = range(np.searchsorted(firsts, start, "right") - 1, np.searchsorted(firsts, stop))
        cuts = [(groups[i][0], int(firsts[i])) for i in touched]
        parts.append(
            Part(number, tuple(replace(g, start=max(start - at, 0), stop=min(stop - at, g.stop)) for g, at in cuts))
        )
    return parts


def group_into_tasks(parts: Sequence[Part]) -> list[Task]:
    """A row group can be read only from its start, so the parts that start in one share a few tasks."""

    def group_of(part: Part) -> object:
        first = part.pieces[0]
        return (first.file, first.groups) if isinstance(first, RowRange) else part.number

    tasks: list[Task] = []
    for _, group in groupby(parts, group_of):
        together = tuple(group)
        each = -(-len(together) // _TASKS_PER_GROUP)
        tasks += [together[at : at + each] for at in range(0, len(together), each)]
    return tasks
