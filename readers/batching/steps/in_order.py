"""Reads the rows of a run in their order, several steps at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from readers.batching.chain import Chain, Segment
from readers.batching.read_ahead import SizedRebatcher
from readers.batching.timeline import StepsOfRows, Timeline, bridge_gaps
from readers.sources.base import Rows
from readers.threads import ThreadGroup
from seqcodecs.columns import Array, offsets_of


@dataclass(frozen=True)
class Run:
    """The steps that one loop takes: `[worker::workers]`, counted from the step `start`."""

    chain: Chain
    timeline: Timeline
    start: int
    end_epoch: int | None  # The epoch before which the loop stops, or None if it is endless.
    worker: int
    workers: int
    thread_group: ThreadGroup

    def epoch_starts(self, alignment: int = 1) -> Iterator[tuple[int, int]]:
        """Returns each epoch, with the step at which reading starts in it. That is a multiple of `alignment`."""
        first_epoch, first_step = self.timeline.locate(self.start)
        later = itertools.count(first_epoch + 1) if self.end_epoch is None else range(first_epoch + 1, self.end_epoch)
        return itertools.chain([(first_epoch, first_step - first_step % alignment)], zip(later, itertools.repeat(0)))

    def is_wanted(self, epoch: int, first_step: int, count: int) -> Array:
        """Returns which of some consecutive steps of an epoch this loop takes."""
        since_start = self.timeline.start_of(epoch) + first_step - self.start + np.arange(count)
        return (since_start >= 0) & (since_start % self.workers == self.worker)


class Steps(NamedTuple):
    """Consecutive steps, and their rows as they were read."""

    epoch: int
    first_step: int  # Counted from the start of the epoch.
    chunks: list[Rows]
    batch_sizes: Array  # One for each step.
    is_wanted: Array  # One for each step.

    def without_damaged(self) -> "Steps":
        """Removes damaged records. Each makes its own batch shorter. Every other row stays in the same step."""
        masks = [chunk.valid_mask() for chunk in self.chunks]
        if all(mask is None for mask in masks):
            return self
        chunks, valid = [], []
        for chunk, mask in zip(self.chunks, masks, strict=True):
            chunks.append(chunk if mask is None else chunk[mask.nonzero()[0]])
            valid.append(np.ones(len(chunk), np.bool_) if mask is None else mask)
        batch_sizes = np.diff(offsets_of(np.concatenate(valid))[offsets_of(self.batch_sizes)])
        return self._replace(chunks=chunks, batch_sizes=batch_sizes)

    def joined(self, chain: Chain) -> Rows:
        return Rows.join(self.chunks) if self.chunks else chain.source.decoder.empty_rows()

    def select_wanted(self, rows: Rows) -> tuple[Rows, Array]:
        """Returns the rows and the sizes of the wanted batches, given the rows of all steps."""
        if self.is_wanted.all():
            return rows, self.batch_sizes
        return rows[np.repeat(self.is_wanted, self.batch_sizes).nonzero()[0]], self.batch_sizes[self.is_wanted]


Prepare = Callable[[Steps], tuple[Rows, Array]]
"""Returns the rows of the wanted batches, after the maps, and the size of each batch. It runs in a work item."""

Stage = Iterable[tuple[Steps, Prepare]]
"""The steps of each work item of a run, and how to prepare them."""


def steps_in_order(run: Run, max_steps: int, max_bytes: float) -> Stage:
    return zip(read_steps(run, max_steps, max_bytes), itertools.repeat(partial(prepare, run.chain)))


def prepare(chain: Chain, steps: Steps) -> tuple[Rows, Array]:
    steps = steps.without_damaged() if chain.source.damage.skip else steps
    rows, batch_sizes = steps.select_wanted(steps.joined(chain))
    with chain.locate_errors(rows):
        return chain.apply_maps(rows, steps.epoch), batch_sizes


def read_steps(run: Run, max_steps: int, max_bytes: float, steps_of_rows: StepsOfRows | None = None) -> Iterator[Steps]:
    """Starts reading in the background. Returns up to `max_steps` at a time, but no more after about `max_bytes`.

    `steps_of_rows` is for a caller that reorders the rows of each `max_steps`. Then reading starts at a multiple of
    that number, so that a resumed run has the same rows together as a complete run.
    """
    timeline = run.timeline
    epoch_starts = partial(run.epoch_starts, max_steps if steps_of_rows else 1)

    def segments_of(epoch: int, start_step: int) -> list[Segment]:
        schedule = timeline.schedule_of(epoch)
        return timeline.segments(epoch, schedule.first_row(start_step), schedule.rows, steps_of_rows)

    first_segments = bridge_gaps(segments_of(*next(epoch_starts())), timeline.bucket_rows if steps_of_rows else 0)

    def segments() -> Iterator[Segment]:
        yield from first_segments.covering
        if timeline.schedule.rows:
            for epoch, start_step in itertools.islice(epoch_starts(), 1, None):
                yield from segments_of(epoch, start_step)

    rebatcher = SizedRebatcher(first_segments.without_gaps(run.chain.read(segments, run.thread_group)))

    def divide() -> Iterator[Steps]:
        for epoch, step in epoch_starts():
            schedule = timeline.schedule_of(epoch)
            while step < schedule.steps:
                last_step = min(step + max_steps, schedule.steps)
                chunks, batch_sizes = _take_steps(rebatcher, schedule.batch_sizes(step, last_step), max_bytes)
                yield Steps(epoch, step, chunks, batch_sizes, run.is_wanted(epoch, step, len(batch_sizes)))
                step += len(batch_sizes)
                del chunks  # Free these rows before the next ones are read.

    return divide()


def _take_steps(rebatcher: SizedRebatcher, batch_sizes: Array, max_bytes: float) -> tuple[list[Rows], Array]:
    """Takes the rows of the first steps, until they have about `max_bytes`. Returns them, and those steps' sizes."""
    step_ends = batch_sizes.cumsum()
    chunks = rebatcher.take(int(step_ends[-1]), max_bytes)
    taken = sum(map(len, chunks))
    if taken == step_ends[-1]:
        return chunks, batch_sizes
    last_step = int(step_ends.searchsorted(taken))
    return chunks + rebatcher.take(int(step_ends[last_step]) - taken), batch_sizes[: last_step + 1]
