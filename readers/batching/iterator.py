"""Produces batches in background threads, which decode the rows of several steps at a time."""

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from readers.batching import order
from readers.batching.assemble import Batch, cut_batches, fill_null_labels
from readers.batching.batch_spec import BatchSpec
from readers.batching.chain import Chain, Segment
from readers.batching.draws import Draws
from readers.batching.read_ahead import SizedRebatcher, decoding_threads, in_whole_batches
from readers.batching.schedule import Schedule
from readers.batching.timeline import BUCKET_STEPS, Timeline, bridge_gaps
from readers.sources.base import Rebatcher, Rows
from readers.sources.losses import LossChecker
from readers.threads import ThreadGroup, lazy_property, require_same_process
from seqcodecs import Error, Spec
from seqcodecs.columns import Array, Columns, offsets_of
from seqcodecs.preprocess.applying import Applier

# A work item decodes the rows of several consecutive steps in one call. These constants determine its size.
_WORK_ITEM_BYTES = 8 << 20
_PADDED_WORK_ITEM_BYTES = 4 << 20  # Padded batches are often several times as large as their rows.
_MAX_WORK_ITEM_BYTES = 16 << 20
_BYTES_PER_FIELD = 16 << 10
_MAX_STEPS = 64
_MAX_MAPPED_ROWS = 2048  # A work item cannot be interrupted, and a user's function may be slow.
_MAX_BUCKET_ITEM_BYTES = 64 << 20

Cutter = Callable[[Columns, list[int], BatchSpec, Array | None], list[Any]]
_WorkItem = Callable[[], tuple[int, list[Any]]]  # Returns the result of `_make_batches`.


@dataclass(frozen=True)
class BatchConfig:
    """Everything that determines the batches. `start` and `stop` count steps from the start of the first epoch."""

    chain: Chain
    timeline: Timeline
    batch_spec: BatchSpec
    bucket_by: str | None = None
    remainder: str = "keep"
    epochs: int | None = 1  # The number of the epoch before which the batches stop, or None if they repeat forever.
    start: int = 0
    applier: Applier | None = None  # Applies `batch_spec.transforms`.

    @property
    def schedule(self) -> Schedule:
        """The schedule of a complete epoch."""
        return self.timeline.schedule

    @property
    def stop(self) -> int | None:
        if self.epochs is not None:
            return self.timeline.start_of(self.epochs) if self.epochs >= self.timeline.first_epoch else 0
        # Repeating an empty epoch forever would hang.
        return None if self.schedule.steps else self.timeline.start_of(self.timeline.first_epoch + 1)

    @lazy_property
    def crop_draws(self) -> Draws | None:
        """The random numbers that decide where lists are cropped, if they are cropped at random."""
        pad = self.batch_spec.pad
        return self.chain.make_draws(int(pad.seed), use=0) if pad and pad.truncate == "random" else None

    @lazy_property
    def loss_checker(self) -> LossChecker:
        return LossChecker(self.chain.decoder, self.batch_spec.spec, ignored=self.batch_spec.transforms)

    @property
    def may_skip_steps(self) -> bool:
        """Whether a step is left out when all its records are damaged."""
        return self.chain.source.damage.skip and not self.batch_spec.rows


class _Steps(NamedTuple):
    """Consecutive steps, and their rows."""

    epoch: int
    chunks: list[Rows]
    batch_sizes: Array  # One for each step.
    is_wanted: Array  # One for each step. It is False for the steps of other workers, and for those before the start.


class _Bucket(NamedTuple):
    """Identifies steps whose rows are sorted together, for `bucket_by`."""

    view: Spec  # The spec of only the `bucket_by` column.
    epoch: int
    first_step: int


def iterate_batches(
    config: BatchConfig, worker: int = 0, workers: int = 1, *, cut_batches: Cutter = cut_batches
) -> Generator[Batch, None, None]:
    """Yields the batches `[worker::workers]`, counted from `config.start`. Closing the generator stops its threads."""
    return _one_by_one(iterate_batch_groups(config, worker, workers, cut_batches=cut_batches))


def iterate_uncounted(config: BatchConfig, counted: Callable[[int], BatchConfig]) -> Generator[Batch, None, None]:
    """Works like `iterate_batches` for a chain that `is_uncounted`. The first epoch counts the rows as it reads them.

    The schedule of `config` gives only the batch size. `counted` returns the real config of a run from a given step.
    """

    def work_items(stream: Iterator[Rows]) -> Iterator[_WorkItem]:
        size = config.schedule.size
        for chunks in in_whole_batches(stream, size, _max_steps(config), _max_bytes(config)):
            full_steps, rest = divmod(sum(map(len, chunks)), size)
            batch_sizes = np.array([size] * full_steps + [rest] * bool(rest))
            is_wanted = (batch_sizes == size) | (config.remainder != "drop")
            yield partial(_make_batches, config, cut_batches, _Steps(0, chunks, batch_sizes, is_wanted), None)

    def groups() -> Generator[list[Any], None, None]:
        step = 0
        with ThreadGroup() as thread_group:
            if stream := config.chain.read_uncounted(thread_group):
                threads = decoding_threads()
                for _, batches in thread_group.run(work_items(stream), threads=threads, ahead=threads + 1):
                    step += len(batches)
                    yield batches
        yield from iterate_batch_groups(counted(step))

    return _one_by_one(groups())


def _one_by_one(groups: Generator[list[Any], None, None]) -> Generator[Batch, None, None]:
    pid = os.getpid()
    with closing(groups):
        for batches in groups:
            # Each batch is removed from the list, so that it is freed as soon as the user drops it.
            batches.reverse()
            while batches:
                yield batches.pop()
                require_same_process(pid)


def iterate_batch_groups(
    config: BatchConfig, worker: int = 0, workers: int = 1, *, cut_batches: Cutter = cut_batches
) -> Generator[list[Any], None, None]:
    """Yields the same batches as `iterate_batches`, in one list for each work item.

    A framework's adapter can pass its own `cut_batches` to get the batches in another format.
    """
    if config.start == config.stop:
        return
    with ThreadGroup() as thread_group:
        threads = decoding_threads()
        steps_without_batch = 0
        first_epoch_steps = config.timeline.schedule_of(config.timeline.first_epoch).steps
        for steps, batches in thread_group.run(
            _make_work_items(config, cut_batches, thread_group, worker, workers), threads=threads, ahead=threads + 1
        ):
            steps_without_batch = 0 if batches else steps_without_batch + steps
            if (
                config.stop is None
                and steps_without_batch > 2 * workers * max(config.schedule.steps, 1) + first_epoch_steps
            ):
                raise Error("all records of an epoch are damaged, so endless batches would never give one")
            yield batches


def _make_work_items(
    config: BatchConfig, cut_batches: Cutter, thread_group: ThreadGroup, worker: int, workers: int
) -> Iterator[_WorkItem]:
    """Starts reading rows in the background, and returns the work items that make batches of these rows."""
    timeline = config.timeline
    max_steps, max_bytes = _max_steps(config), _max_bytes(config)
    first_epoch, first_step = timeline.locate(config.start)
    if config.bucket_by is not None:
        # A resumed run must sort the same rows together as a complete run.
        first_step -= first_step % BUCKET_STEPS

    def epoch_starts() -> Iterator[tuple[int, int]]:
        """Returns the number of each epoch, with the step at which reading starts in that epoch."""
        if config.stop is None:
            epochs: Iterable[int] = itertools.count(first_epoch)
        else:
            epochs = range(first_epoch, config.epochs or first_epoch + 1)
        return ((epoch, first_step if epoch == first_epoch else 0) for epoch in epochs)

    bucket_view = None
    if config.bucket_by is not None:
        bucket_view = config.batch_spec.spec.view([config.bucket_by], narrow=True)

    def segments_of(epoch: int, start_step: int) -> list[Segment]:
        schedule = timeline.schedule_of(epoch)
        steps_of_rows = partial(_steps_of_rows, config, bucket_view, epoch) if bucket_view else None
        return timeline.segments(epoch, schedule.first_row(start_step), schedule.rows, steps_of_rows)

    first_segments = bridge_gaps(segments_of(first_epoch, first_step), timeline.bucket_rows if bucket_view else 0)

    def segments() -> Iterator[Segment]:
        yield from first_segments.covering
        if config.schedule.rows:
            for epoch, start_step in itertools.islice(epoch_starts(), 1, None):
                yield from segments_of(epoch, start_step)

    rebatcher = SizedRebatcher(first_segments.without_gaps(config.chain.read(segments, thread_group)))

    def work_items() -> Iterator[_WorkItem]:
        for epoch, step in epoch_starts():
            schedule = timeline.schedule_of(epoch)
            while step < schedule.steps:
                last_step = min(step + max_steps, schedule.steps)
                chunks, batch_sizes = _take_steps(rebatcher, _batch_sizes(schedule, step, last_step), max_bytes)
                steps_since_start = timeline.start_of(epoch) + step - config.start + np.arange(len(batch_sizes))
                is_wanted = (steps_since_start >= 0) & (steps_since_start % workers == worker)
                steps = _Steps(epoch, chunks, batch_sizes, is_wanted)
                if bucket_view is None:
                    yield partial(_make_batches, config, cut_batches, steps, None)
                else:
                    yield from _bucket_work_items(config, cut_batches, steps, _Bucket(bucket_view, epoch, step))
                step += len(batch_sizes)
                del chunks, steps  # Free these rows before the next ones are read.

    return work_items()


def _max_steps(config: BatchConfig) -> int:
    """Returns how many steps a work item may have if its rows are small."""
    if config.bucket_by is not None:
        return BUCKET_STEPS
    # The size of a function's results is known only as an estimate.
    maps = config.chain.maps
    row_bytes = max(config.chain.source.decoder.expanded_row_bytes, maps[-1].row_bytes if maps else 0, 1)
    rows = _max_bytes(config) / row_bytes
    if maps:
        rows = min(rows, _MAX_MAPPED_ROWS)
    return int(np.clip(rows // config.schedule.size, 1, _MAX_STEPS))


def _max_bytes(config: BatchConfig) -> float:
    """Returns the size of the rows at which a work item takes no further step."""
    if config.bucket_by is not None:
        return math.inf
    # Each field adds Python overhead to each work item, so wide tables use larger work items.
    is_padded = config.batch_spec.pad and any(field.ragged_rank for field in config.batch_spec.fields)
    usual_bytes = _PADDED_WORK_ITEM_BYTES if is_padded else _WORK_ITEM_BYTES
    return min(max(usual_bytes, len(config.batch_spec.fields) * _BYTES_PER_FIELD), _MAX_WORK_ITEM_BYTES)


def _batch_sizes(schedule: Schedule, start: int, stop: int) -> Array:
    """Returns the number of rows in each of the steps `start:stop`. Nearly always, they are all full."""
    if schedule.first_row(stop) - schedule.first_row(start) == (stop - start) * schedule.size:
        return np.full(stop - start, schedule.size)
    return np.diff([schedule.first_row(step) for step in range(start, stop + 1)])


def _take_steps(rebatcher: SizedRebatcher, batch_sizes: Array, max_bytes: float) -> tuple[list[Rows], Array]:
    """Takes the rows of the first steps, until they have about `max_bytes`. Returns them, and those steps' sizes."""
    step_ends = np.cumsum(batch_sizes)
    chunks = rebatcher.take(int(step_ends[-1]), max_bytes)
    taken = sum(map(len, chunks))
    if taken == step_ends[-1]:
        return chunks, batch_sizes
    last_step = int(np.searchsorted(step_ends, taken))
    return chunks + rebatcher.take(int(step_ends[last_step]) - taken), batch_sizes[: last_step + 1]


def _make_batches(
    config: BatchConfig, cut_batches: Cutter, steps: _Steps, bucket: _Bucket | None
) -> tuple[int, list[Any]]:
    """Runs one work item. Returns its number of steps, and the batches of the steps that are wanted."""
    if not steps.is_wanted.any():
        return len(steps.batch_sizes), []
    chain = config.chain
    epoch, chunks, batch_sizes, is_wanted = _without_damaged(steps)
    rows = Rows.join(chunks) if chunks else chain.source.decoder.empty_rows()
    if bucket is not None:
        # The maps may change the lengths by which rows are sorted, so they must run on the rows of all steps.
        with chain.locate_errors(rows):
            rows = chain.apply_maps(rows, epoch)
            rows = rows[_bucket_order(config, bucket, _bucket_lengths(config, bucket, rows), batch_sizes)]
    if not is_wanted.all():
        rows = rows[np.repeat(is_wanted, batch_sizes).nonzero()[0]]
        batch_sizes = batch_sizes[is_wanted]
    if not config.batch_spec.rows:  # An empty batch is kept only if it will be padded with rows.
        batch_sizes = batch_sizes[batch_sizes > 0]
    edges = offsets_of(batch_sizes).tolist()
    with chain.locate_errors(rows):
        if bucket is None:
            rows = chain.apply_maps(rows, epoch)
        columns = chain.decoder.columns(rows, config.batch_spec.spec)
        columns = config.loss_checker.check(rows, columns)
        if config.applier:
            columns = config.applier.apply(columns)
        columns = fill_null_labels(columns, config.batch_spec)
        draws = config.crop_draws.of(rows.numbers, epoch) if config.crop_draws else None
        return len(is_wanted), cut_batches(columns, edges, config.batch_spec, draws)


def _steps_of_rows(
    config: BatchConfig, view: Spec, epoch: int, segments: list[Segment], batch_sizes: Array, first_step: int
) -> Array:
    """Reads the rows of a group of buckets, and returns which of its steps uses each row."""
    chain = config.chain
    bridged = bridge_gaps(segments, config.timeline.bucket_rows)
    with ThreadGroup() as thread_group:
        stream = bridged.without_gaps(chain.read(partial(iter, bridged.covering), thread_group))
        rows = Rows.join(Rebatcher(stream).take(int(batch_sizes.sum())))
    steps = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
    valid = rows.valid_mask()
    used = np.arange(len(rows)) if valid is None else valid.nonzero()[0]  # A damaged record stays in its step.
    rows = rows[used]
    with chain.locate_errors(rows):
        valid_sizes = np.bincount(steps[used], minlength=len(batch_sizes))
        bucket = _Bucket(view, epoch, first_step)
        lengths = _bucket_lengths(config, bucket, chain.apply_maps(rows, epoch))
    by_step = _bucket_order(config, bucket, lengths, valid_sizes)
    steps[used[by_step]] = steps[used]
    return steps


def _without_damaged(steps: _Steps) -> _Steps:
    """Removes damaged records. Each makes its own batch shorter. Every other row stays in the same step."""
    masks = [chunk.valid_mask() for chunk in steps.chunks]
    if all(mask is None for mask in masks):
        return steps
    chunks, valid = [], []
    for chunk, mask in zip(steps.chunks, masks, strict=True):
        chunks.append(chunk if mask is None else chunk[mask.nonzero()[0]])
        valid.append(np.ones(len(chunk), np.bool_) if mask is None else mask)
    batch_sizes = np.diff(offsets_of(np.concatenate(valid))[offsets_of(steps.batch_sizes)])
    return _Steps(steps.epoch, chunks, batch_sizes, steps.is_wanted)


def _bucket_work_items(config: BatchConfig, cut_batches: Cutter, steps: _Steps, bucket: _Bucket) -> Iterator[_WorkItem]:
    """Yields the work items for the steps whose rows are sorted together.

    Several work items run or wait at the same time. So large rows are sorted here, and each step gets its own work
    item. That is not done with a map, which would then run in only one thread.
    """
    if config.chain.maps or sum(chunk.size_in_bytes() for chunk in steps.chunks) <= _MAX_BUCKET_ITEM_BYTES:
        yield partial(_make_batches, config, cut_batches, steps, bucket)
        return
    epoch, chunks, batch_sizes, is_wanted = _without_damaged(steps)
    lengths = []
    for chunk in chunks:
        with config.chain.locate_errors(chunk):
            lengths.append(_bucket_lengths(config, bucket, chunk))
    positions = _bucket_order(config, bucket, np.concatenate(lengths), batch_sizes)
    for step, (start, stop) in enumerate(itertools.pairwise(offsets_of(batch_sizes))):
        selected = [_select_rows(chunks, positions[start:stop])] if is_wanted[step] and start < stop else []
        one_step = _Steps(epoch, selected, batch_sizes[step : step + 1], is_wanted[step : step + 1])
        yield partial(_make_batches, config, cut_batches, one_step, None)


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


def _bucket_lengths(config: BatchConfig, bucket: _Bucket, rows: Rows) -> Array:
    """Returns the length of each row: that of its outermost list or, without a list, that of its string."""
    node = bucket.view.plan.nodes_named(config.bucket_by or "")[-1]
    measured_node = node.lists[0] if node.lists else node.index
    return np.diff(config.chain.decoder.columns(rows, bucket.view).nodes[measured_node].offsets)


def _bucket_order(config: BatchConfig, bucket: _Bucket, lengths: Array, batch_sizes: Array) -> Array:
    """Returns an order of the rows in which each batch has rows of similar length.

    The batches go from short rows to long rows. If the dataset is shuffled, they come in random order instead.
    """
    by_length = np.argsort(lengths, kind="stable")
    seeds = config.chain.shuffle_seeds
    if not seeds:
        return by_length
    # The step with rank 0 gets the shortest rows. The seed does not depend on the worker, so all workers get their
    # long batches in the same steps.
    ranks = order.permutation((*seeds, bucket.epoch, bucket.first_step), len(batch_sizes))
    starts = offsets_of(batch_sizes[np.argsort(ranks)])[ranks]
    return np.concatenate([by_length[start : start + size] for start, size in zip(starts, batch_sizes, strict=True)])
