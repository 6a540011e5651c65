"""Sorts the rows of several steps by their length, for `bucket_by`, so that each batch has rows of similar length."""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from readers.batching import order
from readers.batching.chain import Chain, Segment
from readers.batching.steps.in_order import Run, Stage, Steps, prepare, read_steps
from readers.batching.timeline import BUCKET_STEPS, bridge_gaps
from readers.sources.base import Rebatcher, RowDecoder, Rows
from readers.threads import ThreadGroup
from seqcodecs import Spec
from seqcodecs.columns import Array, offsets_of

_MAX_WORK_ITEM_BYTES = 64 << 20


class RowLengths:
    """Measures rows in a column or field: the length of its outermost list or, without a list, of its string."""

    def __init__(self, spec: Spec, name: str) -> None:
        self._view = spec.view([name], narrow=True)
        leaf = self._view.plan.nodes_named(name)[-1]
        self.node = self._view.plan.nodes[leaf.lists[0]] if leaf.lists else leaf

    def __call__(self, decoder: RowDecoder, rows: Rows) -> Array:
        return np.diff(decoder.columns(rows, self._view).nodes[self.node.index].offsets)


def steps_by_bucket(run: Run, lengths: RowLengths) -> Stage:
    sorter = _Sorter(run, lengths)
    return itertools.chain.from_iterable(
        map(sorter.divide, read_steps(run, BUCKET_STEPS, math.inf, sorter.steps_of_rows))
    )


@dataclass(frozen=True)
class _Sorter:
    run: Run
    lengths: RowLengths

    @property
    def chain(self) -> Chain:
        return self.run.chain

    def divide(self, steps: Steps) -> Stage:
        """Divides steps whose rows are sorted together among work items.

        Several work items run or wait at the same time. So large rows are sorted here, and each step gets its own work
        item. That is not done with a map, which would then run in only one thread.
        """
        if self.chain.maps or sum(chunk.size_in_bytes() for chunk in steps.chunks) <= _MAX_WORK_ITEM_BYTES:
            yield steps, self._prepare
            return
        epoch, first_step, chunks, batch_sizes, is_wanted = steps.without_damaged()
        positions = self._order(epoch, first_step, np.concatenate(list(map(self._measure, chunks))), batch_sizes)
        for i, (start, stop) in enumerate(itertools.pairwise(offsets_of(batch_sizes))):
            selected = [_select_rows(chunks, positions[start:stop])] if is_wanted[i] and start < stop else []
            one_step = Steps(epoch, first_step + i, selected, batch_sizes[i : i + 1], is_wanted[i : i + 1])
            yield one_step, partial(prepare, self.chain)

    def _prepare(self, steps: Steps) -> tuple[Rows, Array]:
        steps = steps.without_damaged()
        rows = self._apply_maps(steps.joined(self.chain), steps.epoch)  # They may change the lengths of any step.
        positions = self._order(steps.epoch, steps.first_step, self._measure(rows), steps.batch_sizes)
        return steps.select_wanted(rows[positions])

    def steps_of_rows(self, segments: list[Segment], batch_sizes: Array, first_step: int) -> Array:
        """Reads rows of the first epoch that are sorted together, and returns which of their steps uses each row."""
        epoch = self.run.timeline.first_epoch
        bridged = bridge_gaps(segments, self.run.timeline.bucket_rows)
        with ThreadGroup() as thread_group:
            stream = bridged.without_gaps(self.chain.read(partial(iter, bridged.covering), thread_group))
            rows = Rows.join(Rebatcher(stream).take(int(batch_sizes.sum())))
        steps = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
        valid = rows.valid_mask()
        used = np.arange(len(rows)) if valid is None else valid.nonzero()[0]  # A damaged record stays in its step.
        lengths = self._measure(self._apply_maps(rows[used], epoch))
        by_step = self._order(epoch, first_step, lengths, np.bincount(steps[used], minlength=len(batch_sizes)))
        steps[used[by_step]] = steps[used]
        return steps

    def _apply_maps(self, rows: Rows, epoch: int) -> Rows:
        with self.chain.locate_errors(rows):
            return self.chain.apply_maps(rows, epoch)

    def _measure(self, rows: Rows) -> Array:
        with self.chain.locate_errors(rows):
            return self.lengths(self.chain.decoder, rows)

    def _order(self, epoch: int, first_step: int, lengths: Array, batch_sizes: Array) -> Array:
        """Returns an order of the rows in which each batch has rows of similar length.

        The batches go from short rows to long rows. If the dataset is shuffled, they come in random order instead.
        """
        by_length = np.argsort(lengths, kind="stable")
        seeds = self.chain.shuffle_seeds
        if not seeds:
            return by_length
        # The step with rank 0 gets the shortest rows. The seed does not depend on the worker, so all workers get their
        # long batches in the same steps.
        ranks = order.permutation((*seeds, epoch, first_step), len(batch_sizes))
        starts = offsets_of(batch_sizes[np.argsort(ranks)])[ranks]
        ranges = zip(starts, batch_sizes, strict=True)
        return np.concatenate([by_length[start : start + size] for start, size in ranges])


def _select_rows(chunks: list[Rows], positions: Array) -> Rows:
    """Returns `Rows.join(chunks)[positions]`, but neither copies nor keeps the chunks that have none of these rows."""
    ascending = np.sort(positions)
    chunk_starts = offsets_of(np.array([len(chunk) for chunk in chunks]))
    by_chunk = np.split(ascending, np.searchsorted(ascending, chunk_starts[1:-1]))
    selected = [
        chunk[wanted - start]
        for chunk, start, wanted in zip(chunks, chunk_starts[:-1], by_chunk, strict=True)
        if len(wanted)
    ]
    return Rows.join(selected)[np.searchsorted(ascending, positions)]
