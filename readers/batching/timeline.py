"""Maps steps to epochs and rows, also after a run has changed its number of workers or its batch size.

At such a change, the rows that the workers had not used yet are put one after the other, in the order of the workers,
and are divided among the new workers. Saved states depend on this rule, so never change it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from readers.batching.chain import Segment
from readers.batching.order import WorkerShare
from readers.batching.schedule import SPLIT, Schedule, make_schedule
from readers.sources.base import Rows
from readers.threads import lazy_property
from seqcodecs.columns import Array

BUCKET_STEPS = 32
"""With `bucket_by`, the rows of this many steps are sorted together."""

StepsOfRows = Callable[[list[Segment], Array, int], Array]
"""Given the rows, the batch sizes and the first step of a group of buckets, returns the step that uses each row."""


class Phase(NamedTuple):
    """A part of an epoch that was run with other settings. States store these fields as a list."""

    workers: int
    size: int
    remainder: str
    steps: int  # How many steps it took.

    def schedule(self, total_rows: int, worker: int) -> Schedule:
        share = WorkerShare(worker, self.workers).to_slice(total_rows)
        min_rows, max_rows = total_rows // self.workers, -(-total_rows // self.workers)
        return make_schedule(share.stop - share.start, min_rows, max_rows, self.size, self.remainder)

    def unused_rows(self, total_rows: int, worker: int) -> int:
        share = WorkerShare(worker, self.workers).to_slice(total_rows)
        schedule = self.schedule(total_rows, worker)
        return (schedule.rows if self.remainder == SPLIT else share.stop - share.start) - schedule.first_row(self.steps)


@dataclass(frozen=True)
class Timeline:
    """From the step `first_step`, a worker runs the rest of `first_epoch`, and then later epochs with `schedule`."""

    schedule: Schedule
    first_step: int = 0
    first_epoch: int = 0
    # The rest is used only if `first_epoch` began with other settings. The last phase is the current one.
    phases: tuple[Phase, ...] = ()
    total_rows: int = 0  # The rows of all workers in an epoch.
    worker: int = 0

    @lazy_property
    def _pools(self) -> list[int]:
        """How many rows were left for all workers at the start of each phase."""
        pools = [self.total_rows]
        for phase in self.phases[:-1]:
            pools.append(sum(phase.unused_rows(pools[-1], worker) for worker in range(phase.workers)))
        return pools

    @lazy_property
    def _first_schedule(self) -> Schedule:
        return self.phases[-1].schedule(self._pools[-1], self.worker) if self.phases else self.schedule

    @property
    def bucket_rows(self) -> int:
        """The most rows that an earlier phase has sorted together, if it had `bucket_by`."""
        return BUCKET_STEPS * max((phase.size for phase in self.phases[:-1]), default=0)

    def schedule_of(self, epoch: int) -> Schedule:
        return self._first_schedule if epoch == self.first_epoch else self.schedule

    def start_of(self, epoch: int) -> int:
        """Returns the first step of an epoch, which must not be before `first_epoch`."""
        if epoch == self.first_epoch:
            return self.first_step
        return self.first_step + self._first_schedule.steps + (epoch - self.first_epoch - 1) * self.schedule.steps

    def locate(self, step: int) -> tuple[int, int]:
        """Returns the epoch of a step, and its position among the steps of that epoch."""
        steps_after = step - self.start_of(self.first_epoch + 1)
        if steps_after < 0 or not self.schedule.steps:
            return self.first_epoch, step - self.first_step
        epochs, position = divmod(steps_after, self.schedule.steps)
        return self.first_epoch + 1 + epochs, position

    def changed_at(self, step: int, old: Phase, new: Phase, schedule: Schedule, worker: int) -> "Timeline":
        """Returns the timeline of a worker that goes on from `step` with the settings `new` instead of `old`."""
        epoch, steps_taken = self.locate(step)
        phases = self.phases[:-1] if epoch == self.first_epoch else ()
        if steps_taken:
            phases += (old._replace(steps=steps_taken),)
        return Timeline(schedule, step, epoch, (*phases, new) if phases else (), self.total_rows, worker)

    def segments(self, epoch: int, start: int, stop: int, steps_of_rows: StepsOfRows | None) -> list[Segment]:
        """Returns where the rows `start:stop` of this worker are. `steps_of_rows` is for batches with `bucket_by`."""
        if epoch != self.first_epoch or not self.phases:
            return [Segment(epoch, start, stop)] if start < stop else []
        return list(_Tracer(self, self._pools, steps_of_rows, {}).trace(len(self.phases) - 1, self.worker, start, stop))


@dataclass(frozen=True)
class _Tracer:
    """Follows rows back through the phases, to their positions in the shares of the first phase."""

    timeline: Timeline
    pools: list[int]
    steps_of_rows: StepsOfRows | None
    leftovers: dict[tuple[int, int], Array]  # Caches the results of `_leftovers`.

    def trace(self, level: int, worker: int, start: int, stop: int) -> Iterator[Segment]:
        """Yields the segments for the rows `start:stop` that a worker has in the phase with the number `level`."""
        phases = self.timeline.phases
        share = WorkerShare(worker, phases[level].workers)
        if start >= stop:
            return
        if level == 0:
            yield Segment(self.timeline.first_epoch, start, stop, share)
            return
        earlier, earlier_pool = phases[level - 1], self.pools[level - 1]
        offset = share.to_slice(self.pools[level]).start  # The position among the unused rows of the next old worker.
        for old_worker in range(earlier.workers):
            unused = earlier.unused_rows(earlier_pool, old_worker)
            low, high = max(offset + start, 0), min(offset + stop, unused)
            offset -= unused
            if low < high:
                yield from self._trace_unused(level - 1, old_worker, low, high)

    def _trace_unused(self, level: int, worker: int, start: int, stop: int) -> Iterator[Segment]:
        """Works like `trace`, but counts only the rows that the worker did not use."""
        phase = self.timeline.phases[level]
        schedule = phase.schedule(self.pools[level], worker)
        used = schedule.first_row(phase.steps)
        scattered = 0  # With buckets, the first unused rows lie between used ones.
        if self.steps_of_rows and phase.steps % BUCKET_STEPS:
            group_start = phase.steps - phase.steps % BUCKET_STEPS
            group_steps = range(group_start, min(group_start + BUCKET_STEPS, schedule.steps) + 1)
            edges = np.array([schedule.first_row(step) for step in group_steps])
            scattered = int(edges[-1]) - used
            if start < scattered:
                for position in self._leftovers(level, worker, group_start, edges)[start:stop].tolist():
                    yield from self.trace(level, worker, position, position + 1)
        yield from self.trace(level, worker, used + max(start, scattered), used + stop)

    def _leftovers(self, level: int, worker: int, group_start: int, edges: Array) -> Array:
        """Returns the positions of the unused rows in a group of buckets. `edges` are the first rows of its steps."""
        assert self.steps_of_rows
        if (level, worker) not in self.leftovers:
            segments = list(self.trace(level, worker, int(edges[0]), int(edges[-1])))
            steps = group_start + self.steps_of_rows(segments, np.diff(edges), group_start)
            self.leftovers[level, worker] = edges[0] + np.flatnonzero(steps >= self.timeline.phases[level].steps)
        return self.leftovers[level, worker]


class BridgedSegments(NamedTuple):
    """Long segments that cover many short ones, and the gaps between those."""

    covering: list[Segment]
    gap_edges: Array  # The start and the stop of each gap, as positions among the rows of `covering`.

    def without_gaps(self, stream: Iterator[Rows]) -> Iterator[Rows]:
        """Leaves the gaps out of a stream that begins with the rows of `covering`."""
        position = 0
        while len(self.gap_edges) and position < self.gap_edges[-1]:
            rows = next(stream)
            edges_passed = np.searchsorted(self.gap_edges, position + np.arange(len(rows)), "right")
            position += len(rows)
            yield rows[np.flatnonzero(edges_passed % 2 == 0)]
        yield from stream


def bridge_gaps(segments: list[Segment], max_gap: int) -> BridgedSegments:
    """Merges the segments of a share that are at most `max_gap` rows apart. They must be of one epoch.

    With `bucket_by`, unused rows lie between used ones. To read each by itself would read its block again each time.
    """
    covering: list[Segment] = []
    gap_edges = []
    position = 0
    for segment in segments:
        if covering and covering[-1].share == segment.share and (gap := segment.start - covering[-1].stop) <= max_gap:
            covering[-1] = covering[-1]._replace(stop=segment.stop)
            gap_edges += [position, position + gap]
            position += gap
        else:
            covering.append(segment)
        position += segment.stop - segment.start
    return BridgedSegments(covering, np.array(gap_edges, np.int64))
