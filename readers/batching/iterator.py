"""Produces batches in background threads, which decode the rows of several steps at a time."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from readers.batching import order
from readers.batching.assemble import Batch, cut_batches
from readers.batching.batch_spec import BatchSpec
from readers.batching.chain import Chain
from readers.batching.read_ahead import decoding_threads, read_rows
from readers.batching.schedule import Schedule
from readers.sources.base import Rebatcher, Rows
from readers.threads import ThreadGroup, require_same_process
from seqcodecs import Error, Spec
from seqcodecs.columns import Array, Columns, offsets_of

# A work item decodes the rows of several consecutive steps in one call. These constants determine its size.
_WORK_ITEM_BYTES = 8 << 20
_MAX_WORK_ITEM_BYTES = 16 << 20
_BYTES_PER_FIELD = 16 << 10
_MAX_STEPS = 64
_MAX_MAPPED_ROWS = 2048  # A work item cannot be interrupted, and a user's function may be slow.
_BUCKET_STEPS = 32

Cutter = Callable[[Columns, list[int], BatchSpec], list[Any]]
_WorkItem = Callable[[], tuple[int, list[Any]]]  # Returns the result of `_make_batches`.


@dataclass(frozen=True)
class BatchConfig:
    """Everything that determines the batches. `start` and `stop` count steps from the start of the first epoch."""

    chain: Chain
    schedule: Schedule
    batch_spec: BatchSpec
    bucket_by: str | None
    start: int
    stop: int | None  # None if the batches repeat forever.

    @property
    def may_skip_steps(self) -> bool:
        """Whether a step is left out when all its records are damaged."""
        return self.chain.source.damage.skip and not self.batch_spec.rows


def iterate_batches(config: BatchConfig, worker: int = 0, workers: int = 1) -> Generator[Batch, None, None]:
    """Yields the batches `[worker::workers]`, counted from `config.start`. Closing the generator stops its threads."""
    pid = os.getpid()
    for batches in iterate_batch_groups(config, worker, workers):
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
        for steps, batches in thread_group.run(
            _make_work_items(config, cut_batches, thread_group, worker, workers), threads=threads, ahead=threads + 1
        ):
            steps_without_batch = 0 if batches else steps_without_batch + steps
            if config.stop is None and steps_without_batch > 2 * workers * config.schedule.steps:
                raise Error("all records of an epoch are damaged, so endless batches would never give one")
            yield batches


def _make_work_items(
    config: BatchConfig, cut_batches: Cutter, thread_group: ThreadGroup, worker: int, workers: int
) -> Iterator[_WorkItem]:
    """Starts reading rows in the background, and returns the work items that make batches of these rows."""
    schedule = config.schedule
    steps_per_item = _steps_per_work_item(config)
    first_epoch, first_step = divmod(config.start, schedule.steps)
    if config.bucket_by is not None:
        # Rows are sorted within a work item, so a resumed run must have the same work items as a complete run.
        first_step -= first_step % steps_per_item

    def epoch_starts() -> Iterator[tuple[int, int]]:
        """Returns the number of each epoch, with the step at which reading starts in that epoch."""
        if config.stop is None:
            epochs: Iterable[int] = itertools.count(first_epoch)
        else:
            epochs = range(first_epoch, config.stop // schedule.steps)
        return ((epoch, first_step if epoch == first_epoch else 0) for epoch in epochs)

    def buffers_by_epoch() -> Iterator[list[order.ShuffleBuffer]]:
        if not schedule.rows:
            return
        for epoch, start_step in epoch_starts():
            buffers = order.epoch_buffers(config.chain.source, config.chain.ordering, epoch)
            yield order.slice_buffers(buffers, order.Slice(schedule.first_row(start_step), schedule.rows))

    rebatcher = Rebatcher(read_rows(config.chain.source, buffers_by_epoch, thread_group))
    bucket_view = None
    if config.bucket_by is not None:
        bucket_view = config.batch_spec.spec.view([config.bucket_by], narrow=True)

    def work_items() -> Iterator[_WorkItem]:
        for epoch, start_step in epoch_starts():
            for item_start in range(start_step, schedule.steps, steps_per_item):
                item_stop = min(item_start + steps_per_item, schedule.steps)
                step_edges = np.arange(item_start, item_stop + 1)
                row_edges = np.array([schedule.first_row(step) for step in step_edges.tolist()])
                steps_since_start = epoch * schedule.steps + step_edges[:-1] - config.start
                is_wanted = (steps_since_start >= 0) & (steps_since_start % workers == worker)
                chunks = rebatcher.take(int(row_edges[-1] - row_edges[0]))
                item_id = (epoch, item_start)
                yield partial(
                    _make_batches, config, cut_batches, chunks, np.diff(row_edges), is_wanted, bucket_view, item_id
                )

    return work_items()


def _steps_per_work_item(config: BatchConfig) -> int:
    if config.bucket_by is not None:
        return _BUCKET_STEPS
    source = config.chain.source
    maps = config.chain.maps
    source_row_bytes = source.block_bytes.sum() / max(source.rows, 1)
    row_bytes = max(source_row_bytes, maps[-1].row_bytes if maps else 1)
    # Each field adds Python overhead to each work item, so wide tables use larger work items.
    item_bytes = max(_WORK_ITEM_BYTES, len(config.batch_spec.fields) * _BYTES_PER_FIELD)
    rows = min(item_bytes, _MAX_WORK_ITEM_BYTES) / row_bytes
    if maps:
        rows = min(rows, _MAX_MAPPED_ROWS)
    return int(np.clip(rows // config.schedule.size, 1, _MAX_STEPS))


def _make_batches(
    config: BatchConfig,
    cut_batches: Cutter,
    chunks: list[Rows],
    batch_sizes: Array,
    is_wanted: Array,
    bucket_view: Spec | None,
    item_id: tuple[int, int],
) -> tuple[int, list[Any]]:
    """Runs one work item. Returns its number of steps, and the batches of the steps that are wanted.

    `batch_sizes` and `is_wanted` have one element for each step. `bucket_view` is the spec of only the `bucket_by`
    column. `item_id` is the epoch and the first step of the work item.
    """
    if not is_wanted.any():
        return len(batch_sizes), []
    chain = config.chain
    rows = Rows.join(chunks) if chunks else chain.source.empty_rows()
    valid = rows.valid_mask()
    if valid is not None:
        # A damaged record makes its own batch shorter. Every other row stays in the same step.
        rows = rows[valid.nonzero()[0]]
        batch_sizes = np.diff(offsets_of(valid)[offsets_of(batch_sizes)])
    with chain.locate_errors(rows):
        rows = chain.apply_maps(rows)
        if bucket_view is not None:
            rows = rows[_bucket_order(config, rows, batch_sizes, bucket_view, item_id)]
    if not is_wanted.all():
        rows = rows[np.repeat(is_wanted, batch_sizes).nonzero()[0]]
        batch_sizes = batch_sizes[is_wanted]
    if not config.batch_spec.rows:  # An empty batch is kept only if it will be padded with rows.
        batch_sizes = batch_sizes[batch_sizes > 0]
    edges = offsets_of(batch_sizes).tolist()
    with chain.locate_errors(rows):
        return len(is_wanted), cut_batches(
            chain.decoder.columns(rows, config.batch_spec.spec), edges, config.batch_spec
        )


def _bucket_order(config: BatchConfig, rows: Rows, batch_sizes: Array, view: Spec, item_id: tuple[int, int]) -> Array:
    """Returns an order of `rows` in which each batch has rows of similar length.

    The batches go from short rows to long rows. If the dataset is shuffled, they come in random order instead.
    """
    node = view.plan.nodes_named(config.bucket_by or "")[-1]
    # The length of a row is that of its outermost list or, without a list, that of its string.
    measured_node = node.lists[0] if node.lists else node.index
    lengths = np.diff(config.chain.decoder.columns(rows, view).nodes[measured_node].offsets)
    by_length = np.argsort(lengths, kind="stable")
    seeds = [operation.seed for operation in config.chain.ordering if isinstance(operation, order.Shuffle)]
    if not seeds:
        return by_length
    # The step with rank 0 gets the shortest rows. The seed does not depend on the worker, so all workers get their
    # long batches in the same steps.
    ranks = order.permutation((*seeds, *item_id), len(batch_sizes))
    starts = offsets_of(batch_sizes[np.argsort(ranks)])[ranks]
    return np.concatenate([by_length[start : start + size] for start, size in zip(starts, batch_sizes, strict=True)])
