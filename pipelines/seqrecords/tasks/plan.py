"""Divides the input into parts, and groups the parts into tasks."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from seqcodecs.wire.records import group_by_size
from seqrecords.job.options import Options
from seqrecords.tasks.inputs import Fragment, Input

_MIN_PART_BYTES = 8_000_000
_MAX_PART_BYTES = 128_000_000
_TARGET_PART_COUNT = 64
_MAX_TASKS_PER_ROW_GROUP = 4


@dataclass(frozen=True, slots=True)
class Part:
    """Input rows that are either finished as a whole or not at all. A part has its own shards and its own receipt."""

    number: int
    fragments: tuple[Fragment, ...]

    @property
    def rows(self) -> int:
        return sum(map(len, self.fragments))


Task = tuple[Part, ...]
"""One or more parts that one worker converts in one call."""


def plan_parts(input_: Input, options: Options) -> list[Part]:
    """Divides the input into parts. They do not depend on the engine or the number of workers, so neither do shards."""
    if options.shuffle is not None:  # Its parts write no shards.
        return _divide_by_bytes(input_, None)
    if options.shards:
        return _divide_by_rows(input_.fragments, options.shards)
    return _divide_by_bytes(input_, options.shard_size)


def group_into_tasks(parts: Sequence[Part]) -> list[Task]:
    """Groups the parts that start in the same row group into a few tasks.

    A row group can be read only from its start, so each of those tasks has to decode the rows before its own.
    """
    tasks: list[Task] = []
    for _, group in groupby(parts, lambda part: part.fragments[0].read_start):
        group_parts = tuple(group)
        parts_per_task = _ceil_div(len(group_parts), _MAX_TASKS_PER_ROW_GROUP)
        tasks += [group_parts[i : i + parts_per_task] for i in range(0, len(group_parts), parts_per_task)]
    return tasks


def count_input_bytes(tasks: Sequence[Task]) -> int:
    files = {fragment.file for task in tasks for part in task for fragment in part.fragments if fragment.file}
    return sum(file.stamp.size for file in files)


def _divide_by_bytes(input_: Input, shard_size: int | None) -> list[Part]:
    """Returns parts that consist of complete fragments."""
    max_bytes = shard_size or int(np.clip(sum(input_.sizes) // _TARGET_PART_COUNT, _MIN_PART_BYTES, _MAX_PART_BYTES))
    groups = group_by_size(np.array(input_.sizes, np.int64), max_bytes)
    return [Part(number, tuple(input_.fragments[group])) for number, group in enumerate(groups)]


def _divide_by_rows(fragments: Sequence[Fragment], max_parts: int) -> list[Part]:
    """Returns parts whose row counts differ by at most 1. No part is empty."""
    offsets = list(accumulate(map(len, fragments), initial=0))
    parts = []
    for number, (start, stop) in enumerate(divide_evenly(offsets[-1], max_parts)):
        overlapping = range(bisect_right(offsets, start) - 1, bisect_left(offsets, stop))
        slices = (fragments[i].slice(max(start - offsets[i], 0), stop - offsets[i]) for i in overlapping)
        parts.append(Part(number, tuple(slices)))
    return parts


def divide_evenly(rows: int, max_ranges: int) -> list[tuple[int, int]]:
    count = min(max_ranges, rows)
    return [(_ceil_div(rows * i, count), _ceil_div(rows * (i + 1), count)) for i in range(count)]


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
