"""Produces batches in background threads, which decode the rows of several steps at a time."""

import math
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from readers.batching.assemble import Batch, cut_batches, fill_null_labels
from readers.batching.batch_spec import BatchSpec
from readers.batching.chain import Chain
from readers.batching.draws import Draws
from readers.batching.read_ahead import decoding_threads, in_whole_batches
from readers.batching.schedule import Schedule
from readers.batching.steps.buckets import RowLengths, steps_by_bucket
from readers.batching.steps.budgets import Budget, steps_by_budget
from readers.batching.steps.in_order import Prepare, Run, Stage, Steps, prepare, steps_in_order
from readers.batching.timeline import Timeline
from readers.sources.base import Rows
from readers.sources.decoders import RecordDecoder
from readers.sources.losses import LossChecker
from readers.threads import ThreadGroup, lazy_property, require_same_process
from seqcodecs import Error, Spec
from seqcodecs.columns import Array, Columns
from seqcodecs.preprocess.applying import Applier

# A work item decodes the rows of several consecutive steps in one call. These constants determine its size.
_WORK_ITEM_BYTES = 12 << 20
_PADDED_WORK_ITEM_BYTES = 4 << 20  # Padded batches are often several times as large as their rows.
_BYTES_PER_FIELD = 256 << 10
_MAX_STEPS = 256
_MAX_GROWING_STEPS = 64  # After a user's function or padding to chosen sizes, small rows may make large batches.
_MAX_PADDED_ROWS = 16384  # A few long rows make all rows of their batches long.
_MAX_MAPPED_ROWS = 2048  # A work item cannot be interrupted, and a user's function may be slow.

Cutter = Callable[[Columns, list[int], BatchSpec, Array | None], list[Any]]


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
    budget: Budget | None = None

    @lazy_property
    def scheduled(self) -> Chain:
        """The chain whose rows the timeline counts. With a budget, each of them is a batch."""
        return self.budget.order_like(self.chain) if self.budget else self.chain

    @property
    def usual_rows(self) -> int:
        """About how many rows a batch has."""
        return math.ceil(self.budget.mean_rows) if self.budget else self.schedule.size

    @property
    def fixed_rows(self) -> int | None:
        """The number of rows in every batch, if that is always the same."""
        are_full = self.schedule.drop_remainder and not self.may_skip_steps and not self.budget
        return self.schedule.size if self.batch_spec.rows or are_full else None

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

    @property
    def decode(self) -> Callable[[Rows, Spec], Columns]:
        """Decodes rows. Large strings stay in their records, unless their text is needed to look them up or fill nulls.

        So the caller must keep the rows for as long as it uses the columns.
        """
        decoder = self.chain.decoder
        changes_text = self.applier or any(isinstance(fill, bytes) for fill in self.batch_spec.label_fills.values())
        if isinstance(decoder, RecordDecoder) and not changes_text:
            return partial(decoder.columns, borrow_strings=True)
        return decoder.columns

    @lazy_property
    def loss_checker(self) -> LossChecker:
        return LossChecker(self.chain.decoder, self.batch_spec.spec, ignored=self.batch_spec.transforms)

    @property
    def may_skip_steps(self) -> bool:
        """Whether a step is left out when all its records are damaged."""
        return self.chain.source.damage.skip and not self.batch_spec.rows


def cut_and_map(columns: Columns, edges: list[int], batch_spec: BatchSpec, draws: Array | None) -> list[Batch]:
    """Works like `cut_batches`, and applies the functions of `Batches.map`."""
    batches = cut_batches(columns, edges, batch_spec, draws)
    for function in batch_spec.functions:
        batches = [function(batch) for batch in batches]
    return batches


def iterate_batches(
    config: BatchConfig, worker: int = 0, workers: int = 1, *, cut_batches: Cutter = cut_and_map
) -> Generator[Batch, None, None]:
    """Yields the batches `[worker::workers]`, counted from `config.start`. Closing the generator stops its threads."""
    return _one_by_one(iterate_batch_groups(config, worker, workers, cut_batches=cut_batches))


def iterate_uncounted(config: BatchConfig, counted: Callable[[int], BatchConfig]) -> Generator[Batch, None, None]:
    """Works like `iterate_batches` for a chain that `is_uncounted`. The first epoch counts the rows as it reads them.

    The schedule of `config` gives only the batch size. `counted` returns the real config of a run from a given step.
    """

    def work_items(stream: Iterator[Rows]) -> Iterator[Callable[[], tuple[int, list[Any]]]]:
        size, first_step = config.schedule.size, 0
        for chunks in in_whole_batches(stream, size, _max_steps(config), _max_bytes(config)):
            full_steps, rest = divmod(sum(map(len, chunks)), size)
            batch_sizes = np.array([size] * full_steps + [rest] * bool(rest))
            is_wanted = (batch_sizes == size) | (config.remainder != "drop")
            steps = Steps(0, first_step, chunks, batch_sizes, is_wanted)
            yield partial(_make_batches, config, cut_and_map, steps, partial(prepare, config.chain))
            first_step += len(batch_sizes)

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
    config: BatchConfig, worker: int = 0, workers: int = 1, *, cut_batches: Cutter = cut_and_map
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
        end_epoch = None if config.stop is None else config.epochs or 0
        run = Run(config.chain, config.timeline, config.start, end_epoch, worker, workers, thread_group)
        work_items = (partial(_make_batches, config, cut_batches, *item) for item in _choose_stage(config, run))
        for steps, batches in thread_group.run(work_items, threads=threads, ahead=threads + 1):
            steps_without_batch = 0 if batches else steps_without_batch + steps
            if (
                config.stop is None
                and steps_without_batch > 2 * workers * max(config.schedule.steps, 1) + first_epoch_steps
            ):
                raise Error("all records of an epoch are damaged, so endless batches would never give one")
            yield batches


def _choose_stage(config: BatchConfig, run: Run) -> Stage:
    if config.budget:
        return steps_by_budget(run, config.budget, config.remainder, _max_steps(config), _max_bytes(config))
    if config.bucket_by is not None:
        return steps_by_bucket(run, RowLengths(config.batch_spec.spec, config.bucket_by))
    return steps_in_order(run, _max_steps(config), _max_bytes(config))


def _max_steps(config: BatchConfig) -> int:
    """Returns how many steps a work item may have if its rows are small."""
    maps, pad = config.chain.maps, config.batch_spec.pad
    row_bytes = max(
        # A record omits its nulls, but once decoded, each takes as much memory as a value or a row split.
        sum(8 if field.ragged_rank else field.dtype.itemsize for field in config.batch_spec.fields),
        config.chain.source.decoder.expanded_row_bytes,
        maps[-1].row_bytes if maps else 1,  # The size of a function's results is known only as an estimate.
    )
    rows = _max_bytes(config) / row_bytes
    if maps:
        rows = min(rows, _MAX_MAPPED_ROWS)
    if pad:
        rows = min(rows, _MAX_PADDED_ROWS)
    may_grow = config.batch_spec.functions or (pad and (pad.sizes or pad.multiple_of))
    return int(np.clip(rows // config.usual_rows, 1, _MAX_GROWING_STEPS if may_grow else _MAX_STEPS))


def _max_bytes(config: BatchConfig) -> float:
    """Returns the size of the rows at which a work item takes no further step."""
    fields = config.batch_spec.fields
    if not config.batch_spec.pad or not any(field.ragged_rank for field in fields):
        return _WORK_ITEM_BYTES
    # Each field adds Python overhead to each work item, so wide tables use larger work items.
    return min(max(_PADDED_WORK_ITEM_BYTES, len(fields) * _BYTES_PER_FIELD), _WORK_ITEM_BYTES)


def _make_batches(config: BatchConfig, cut_batches: Cutter, steps: Steps, take_rows: Prepare) -> tuple[int, list[Any]]:
    """Runs one work item. Returns its number of steps, and the batches of the steps that are wanted."""
    if not steps.is_wanted.any():
        return len(steps.is_wanted), []
    rows, batch_sizes = take_rows(steps)
    # An empty batch is kept only if it will be padded with rows.
    edges = [0, *accumulate(size for size in batch_sizes.tolist() if size or config.batch_spec.rows)]
    with config.chain.locate_errors(rows):
        columns = config.loss_checker.check(rows, config.decode(rows, config.batch_spec.spec))
        if config.applier:
            columns = config.applier.apply(columns)
        columns = fill_null_labels(columns, config.batch_spec)
        draws = config.crop_draws.of(rows.numbers, steps.epoch) if config.crop_draws else None
        return len(steps.is_wanted), cut_batches(columns, edges, config.batch_spec, draws)
