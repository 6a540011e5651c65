"""Deals the batches of `max_elements` out to the workers, and reads them.

The batches of an epoch are put one after the other, in the order of the shares with which the epoch began, and each
worker gets an equal range of them. If they do not divide evenly, the last ones are halved until they do. When the
workers change, the same is done with the batches that are left. Saved states depend on this rule, so never change it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from readers.batching import order
from readers.batching.chain import Chain, Segment
from readers.batching.read_ahead import SizedRebatcher
from readers.batching.steps.buckets import RowLengths
from readers.batching.steps.grouping import GroupedRows
from readers.batching.steps.in_order import Run, Stage, Steps, prepare
from readers.batching.timeline import Phase, Timeline
from readers.sources.base import Rows, Source
from readers.threads import lazy_property
from seqcodecs import Error
from seqcodecs.columns import Array, concatenate_ranges
from seqcodecs.errors import RowError

# A step takes the rows `start:stop` of the batch at a position of the epoch. An array of steps has these three columns.
_POSITION = 0
_START = 1
_STOP = 2
_ALL_ROWS = 2**31  # A stop that is beyond the end of any batch.


@dataclass(frozen=True)
class Limits:
    """How large a batch may be."""

    max_rows: int
    max_elements: int
    lengths: RowLengths
    multiple: int  # Padding rounds the lengths up to a multiple of this.
    fixed_length: int | None  # If set, padding gives every row this length.

    def __str__(self) -> str:
        """Resume states have this text."""
        text = f"{self.max_rows} rows and {self.max_elements} elements"
        if self.fixed_length:
            return f"{text} in rows of {self.fixed_length}"
        return f"{text} in multiples of {self.multiple}" if self.multiple > 1 else text

    def padded(self, lengths: Array) -> Array:
        if self.fixed_length:
            return np.full_like(lengths, self.fixed_length)
        return lengths + -lengths % self.multiple


@dataclass(frozen=True, eq=False)
class Budget:
    """The batches of a chain that fit some limits. They are the same sets of rows in every epoch."""

    limits: Limits
    batches: Source  # It has a row for each batch, and gives GroupedRows.
    batch_sizes: Array

    @lazy_property
    def mean_rows(self) -> float:
        return float(self.batch_sizes.mean()) if len(self.batch_sizes) else 1

    def order_like(self, chain: Chain) -> Chain:
        """Returns a chain of the batches, with the shuffle and the share that the chain of their rows ends with."""
        shuffles, index, count = [], 0, 1
        for operation in chain.after_slices:
            if isinstance(operation, order.WorkerShare):
                index, count = index * operation.count + operation.index, count * operation.count
            else:
                shuffles.append(operation)
        return Chain(self.batches, (*shuffles, order.WorkerShare(index, count)))

    def check_steps(self, chain: Chain, timeline: Timeline, remainder: str) -> None:
        """Raises if the rows are too few to give each worker a batch in each step."""
        if timeline.schedule.steps * chain.worker_count > self.batch_sizes.sum():
            raise _too_few_rows(chain.worker_count)
        if timeline.phases:
            _Dealer(self, self.order_like(chain), timeline, remainder, timeline.first_epoch).deal()


def _too_few_rows(workers: int) -> Error:
    return Error(
        f"there are too few rows for {workers} workers to take equal steps, even if batches are divided; use"
        ' remainder="drop"'
    )


@dataclass(frozen=True)
class _Dealer:
    """Finds the steps of one epoch."""

    budget: Budget
    chain: Chain  # Of the batches.
    timeline: Timeline
    remainder: str
    epoch: int

    @property
    def _share(self) -> order.WorkerShare:
        share = self.chain.ordering[-1]
        assert isinstance(share, order.WorkerShare)
        return share

    @property
    def _phases(self) -> tuple[Phase, ...]:
        phases = self.timeline.phases if self.epoch == self.timeline.first_epoch else ()
        return phases or (Phase(self._share.count, 1, self.remainder, 0),)

    def deal(self) -> Array:
        """Returns the steps of this worker."""
        pool = np.zeros((self.chain.source.rows, 3), np.int64)
        pool[:, _POSITION], pool[:, _STOP] = np.arange(len(pool)), _ALL_ROWS
        for phase in self._phases:
            steps = phase.schedule(len(pool), 0).steps
            dealt_count = steps * phase.workers
            while len(pool) < dealt_count:
                pool = self._halve_last(pool, dealt_count - len(pool))
            dealt = pool[:dealt_count].reshape(phase.workers, steps, 3)
            pool = np.concatenate([*dealt[:, phase.steps :], pool[dealt_count:]])
        return dealt[self._share.index].copy()

    def _halve_last(self, pool: Array, count: int) -> Array:
        """Halves the last `count` batches that have several rows, or as many as there are."""
        searched = count
        while True:  # Looking a size up computes the order of a whole share, so this starts with the last few.
            tail = pool[-searched:]
            tail[:, _STOP] = np.minimum(tail[:, _STOP], self._sizes(tail[:, _POSITION]))
            halved = len(pool) - len(tail) + np.flatnonzero(tail[:, _STOP] - tail[:, _START] > 1)[-count:]
            if len(halved) == count or len(tail) == len(pool):
                break
            searched *= 8
        if not len(halved):
            raise _too_few_rows(self._share.count)
        first_halves = pool[halved]
        first_halves[:, _STOP] = pool[halved, _START] = (pool[halved, _START] + pool[halved, _STOP] + 1) // 2
        return np.insert(pool, halved, first_halves, axis=0)

    def _sizes(self, positions: Array) -> Array:
        numbers = [
            order.row_numbers(self.chain.source, self.chain.ordering_for(share), self.epoch, in_share)
            for share, in_share in self._by_share(positions)
        ]
        return self.budget.batch_sizes[np.concatenate(numbers)]

    def _by_share(self, positions: Array) -> Iterator[tuple[order.WorkerShare, Array]]:
        """Turns ascending positions of the epoch into positions in the shares with which it began."""
        workers = self._phases[0].workers
        for index in range(workers):
            share = order.WorkerShare(index, workers)
            rows = share.to_slice(self.chain.source.rows)
            start, stop = np.searchsorted(positions, [rows.start, rows.stop])
            if start < stop:
                yield share, positions[start:stop] - rows.start

    def segments(self, positions: Array) -> Iterator[Segment]:
        for share, in_share in self._by_share(positions):
            for adjacent in np.split(in_share, np.flatnonzero(np.diff(in_share) > 1) + 1):
                yield Segment(self.epoch, int(adjacent[0]), int(adjacent[-1]) + 1, share)


def steps_by_budget(run: Run, budget: Budget, remainder: str, max_steps: int, max_bytes: float) -> Stage:
    chain = budget.order_like(run.chain)
    dealer = partial(_Dealer, budget, chain, run.timeline, remainder)
    steps_of = lru_cache(4)(lambda epoch: dealer(epoch).deal())

    def segments() -> Iterator[Segment]:
        for epoch, step in run.epoch_starts():
            yield from dealer(epoch).segments(steps_of(epoch)[step:, _POSITION])

    rebatcher = SizedRebatcher(chain.read(segments, run.thread_group))

    def divide() -> Iterator[Steps]:
        for epoch, step in run.epoch_starts():
            steps = steps_of(epoch)
            batch_of_step = np.unique(steps[:, _POSITION], return_inverse=True)[1]  # Two halves are read only once.
            while step < len(steps):
                first = batch_of_step[step]
                count = min(max_steps, batch_of_step[-1] + 1 - first)
                batches = Rows.join(rebatcher.take(count, max_bytes) or rebatcher.take(1))
                taken = slice(step, int(np.searchsorted(batch_of_step, first + len(batches))))
                rows, sizes = _select_rows(batches, batch_of_step[taken] - first, steps[taken])
                yield Steps(epoch, step, [rows], sizes, run.is_wanted(epoch, step, len(sizes)))
                step = taken.stop
                del batches, rows  # Free these rows before the next ones are read.

    return zip(divide(), itertools.repeat(partial(_prepare, run.chain, budget.limits)))


def _select_rows(batches: Rows, batch_of_step: Array, steps: Array) -> tuple[Rows, Array]:
    """Returns the rows of the steps, and how many each step has."""
    assert isinstance(batches.data, GroupedRows)
    members, offsets = batches.data.members, batches.data.offsets
    sizes = np.minimum(steps[:, _STOP], np.diff(offsets)[batch_of_step]) - steps[:, _START]
    if sizes.sum() == len(members):
        return members, sizes
    return members[concatenate_ranges(offsets[batch_of_step] + steps[:, _START], sizes)], sizes


def _prepare(chain: Chain, limits: Limits, steps: Steps) -> tuple[Rows, Array]:
    rows, sizes = prepare(chain, steps)
    if chain.maps:
        with chain.locate_errors(rows):
            lengths = limits.lengths(chain.decoder, rows)
            is_over = limits.padded(lengths) * np.repeat(sizes, sizes) > limits.max_elements
            if is_over.any():
                cause = "a map made it longer than when it was measured, so it does not fit max_elements"
                raise RowError(int(is_over.argmax()), limits.lengths.node.name, f"{cause}; the map must keep lengths")
    return rows, sizes
