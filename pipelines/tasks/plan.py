"""Divides the input into parts, and groups the parts into tasks."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from seqcodecs.wire.records import group_by_size

from ..job.options import Options
from .inputs import Fragment, Input

_SMALLEST_PART, _LARGEST_PART, _PARTS = 8_000_000, 128_000_000, 64
_TASKS_PER_GROUP = 4


@dataclass(frozen=True, slots=True)
class Part:
    """The unit that is finished or not: it has its own shards and its own receipt."""

    number: int
    fragments: tuple[Fragment, ...]

    @property
    def rows(self) -> int:
        return sum(map(len, self.fragments))


Task = tuple[Part, ...]


def plan_parts(input_: Input, options: Options) -> list[Part]:
    """The parts do not depend on the engine or the number of workers, so the shards do not either."""
    fragments = input_.fragments
    if not options.shards:
        max_bytes = options.shard_size or int(np.clip(sum(input_.sizes) // _PARTS, _SMALLEST_PART, _LARGEST_PART))
        groups = group_by_size(np.array(input_.sizes, np.int64), max_bytes)
        return [Part(number, tuple(fragments[group])) for number, group in enumerate(groups)]
    firsts = list(accumulate(map(len, fragments), initial=0))
    rows, parts = firsts[-1], []
    count = min(options.shards, rows)
    for number in range(count):
        start, stop = -(-rows * number // count), -(-rows * (number + 1) // count)
        touched = range(bisect_right(firsts, start) - 1, bisect_left(firsts, stop))
        slices = (fragments[i].slice(max(start - firsts[i], 0), stop - firsts[i]) for i in touched)
        parts.append(Part(number, tuple(slices)))
    return parts


def group_into_tasks(parts: Sequence[Part]) -> list[Task]:
    """A row group can be read only from its start, so the parts that start in one share a few tasks."""

    tasks: list[Task] = []
    for _, group in groupby(parts, lambda part: part.fragments[0].read_start):
        together = tuple(group)
        each = -(-len(together) // _TASKS_PER_GROUP)
        tasks += [together[at : at + each] for at in range(0, len(together), each)]
    return tasks
