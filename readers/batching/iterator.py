"""Produces batches in the background: rows in order, grouped into jobs of some steps, decoded and cut."""

import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from readers.batching import order
from readers.batching.assemble import Batch, cut
from readers.batching.batch_spec import BatchSpec
from readers.batching.chain import Chain
from readers.batching.read_ahead import decoding_threads, read_rows
from readers.batching.schedule import Schedule
from readers.sources.base import Rebatcher, Rows
from readers.threads import ThreadGroup
from seqcodecs import Error, Spec
from seqcodecs.columns import Array, Columns, offsets_of

_JOB_BYTES = 8 << 20
_MAX_STEPS = 64
_MAX_MAPPED_ROWS = 2048  # A job cannot be interrupted, and a user's function may be slow.
_BUCKET_STEPS = 32

Cutter = Callable[[Columns, list[int], BatchSpec], list[Any]]


@dataclass(frozen=True)
class BatchConfig:
    """All that decides which batches come. Steps count from the start of the first epoch."""

    chain: Chain
    schedule: Schedule
    batch_spec: BatchSpec
    bucket_by: str | None
    start: int
    stop: int | None

    @property
    def may_skip_steps(self) -> bool:
        """Whether a step is left out when all its records are damaged."""
        return self.chain.source.damage.skip and not self.batch_spec.rows


def iterate_batches(config: BatchConfig, worker: int = 0, workers: int = 1) -> Generator[Batch, None, None]:
    """Every `workers`th batch, from the `worker`th. Closing the generator ends its threads."""
    for batches in iterate_batch_groups(config, worker, workers):
        batches.reverse()
        while batches:  # So that a batch is freed when the user drops it.
            yield batches.pop()


def iterate_batch_groups(
    config: BatchConfig, worker: int = 0, workers: int = 1, *, cut: Cutter = cut
) -> Generator[list[Any], None, None]:
    """The same batches, some at a time. An adapter may give them another form with its own `cut`."""
    if config.start == config.stop:
        return
    with ThreadGroup() as thread_group:
        threads, idle = decoding_threads(), 0
        for steps, batches in thread_group.run(
            _jobs(config, cut, thread_group, worker, workers), threads=threads, ahead=threads + 1
        ):
            idle = 0 if batches else idle + steps
            if config.stop is None and idle > 2 * workers * config.schedule.steps:
                raise Error("all records of an epoch are damaged, so endless batches would never give one")
            yield batches


def _steps_per_job(config: BatchConfig) -> int:
    if config.bucket_by is not None:
        return _BUCKET_STEPS
    source, maps = config.chain.source, config.chain.maps
    row_bytes = max(source.block_bytes.sum() / max(source.rows, 1), maps[-1].row_bytes if maps else 1)
    # Each column costs some Python for each job, so wide tables take larger ones.
    rows = min(max(_JOB_BYTES, len(config.batch_spec.fields) << 14), 2 * _JOB_BYTES) / row_bytes
    return int(np.clip((min(rows, _MAX_MAPPED_ROWS) if maps else rows) // config.schedule.size, 1, _MAX_STEPS))


def _jobs(
    config: BatchConfig, cut: Cutter, thread_group: ThreadGroup, worker: int, workers: int
) -> Iterator[Callable[[], tuple[int, list[Any]]]]:
    schedule, each = config.schedule, _steps_per_job(config)
    first_epoch, first_step = divmod(config.start, schedule.steps)
    if config.bucket_by is not None:  # Rows are sorted within a job, which so must not depend on the start.
        first_step -= first_step % each

    def epochs() -> Iterator[tuple[int, int]]:
        numbers = (
            itertools.count(first_epoch) if config.stop is None else range(first_epoch, config.stop // schedule.steps)
        )
        return ((epoch, first_step if epoch == first_epoch else 0) for epoch in numbers)

    def orders() -> Iterator[list[order.ShuffleBuffer]]:
        for epoch, step in epochs() if schedule.rows else ():
            buffers = order.epoch_buffers(config.chain.source, config.chain.ordering, epoch)
            yield order.slice_buffers(buffers, order.Slice(schedule.first_row(step), schedule.rows))

    stream = Rebatcher(read_rows(config.chain.source, orders, thread_group))
    lengths = config.batch_spec.spec.view([config.bucket_by], narrow=True) if config.bucket_by is not None else None

    def jobs() -> Iterator[Callable[[], tuple[int, list[Any]]]]:
        for epoch, resumed in epochs():
            for first in range(resumed, schedule.steps, each):
                steps = np.arange(first, min(first + each, schedule.steps) + 1)
                edges = np.array([schedule.first_row(step) for step in steps.tolist()])
                since = epoch * schedule.steps + steps[:-1] - config.start
                wanted = (since >= 0) & (since % workers == worker)
                parts = stream.take(int(edges[-1] - edges[0]))
                yield partial(_make, config, cut, parts, np.diff(edges), wanted, lengths, (epoch, first))

    return jobs()


def _make(
    config: BatchConfig,
    cut: Cutter,
    parts: list[Rows],
    sizes: Array,
    wanted: Array,
    lengths: Spec | None,
    when: tuple[int, int],
) -> tuple[int, list[Any]]:
    """How many steps the job stands for, and the wanted batches among them."""
    if not wanted.any():
        return len(sizes), []
    chain = config.chain
    rows = Rows.join(parts) if parts else chain.source.no_rows()
    if (valid := rows.valid()) is not None:
        rows, sizes = rows[valid.nonzero()[0]], np.diff(offsets_of(valid)[offsets_of(sizes)])
    with chain.locate_errors(rows):
        rows = chain.apply_maps(rows)
        if lengths is not None:
            rows = rows[_bucketed(config, rows, sizes, lengths, when)]
    if not wanted.all():
        rows, sizes = rows[np.repeat(wanted, sizes).nonzero()[0]], sizes[wanted]
    edges = offsets_of(sizes if config.batch_spec.rows else sizes[sizes > 0]).tolist()
    with chain.locate_errors(rows):
        return len(wanted), cut(chain.decoder.columns(rows, config.batch_spec.spec), edges, config.batch_spec)


def _bucketed(config: BatchConfig, rows: Rows, sizes: Array, view: Spec, when: tuple[int, int]) -> Array:
    """Sorts by length, and if the data is shuffled, lets the batches of short and long rows come in any order."""
    node = view.plan.named(config.bucket_by or "")[-1]
    lengths = np.diff(
        config.chain.decoder.columns(rows, view).nodes[node.lists[0] if node.lists else node.index].offsets
    )
    by_length = np.argsort(lengths, kind="stable")
    seeds = [step.seed for step in config.chain.ordering if isinstance(step, order.Shuffle)]
    if not seeds:
        return by_length
    ranks = order.permutation((*seeds, *when), len(sizes))  # All workers take long batches in the same steps.
    firsts = offsets_of(sizes[np.argsort(ranks)])[ranks]
    return np.concatenate([by_length[first : first + size] for first, size in zip(firsts, sizes, strict=True)])
