"""Chooses the epoch and the first step of each loop over a framework's batches, and counts the batches of a loop.

Here an *epoch* is the number of a loop, as `set_epoch` gives it. With `batches(epochs=3)`, loop 1 goes through the
dataset's epochs 3, 4 and 5. An endless loop begins at the dataset's epoch of the same number.
"""

import ctypes
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from readers.batching import states
from readers.batching.iterator import BatchConfig
from readers.loops.request import BatchRequest
from seqcodecs.errors import UsageError, require_int

T = TypeVar("T")

MAX_WORKERS = 1024
_MAX_PEEKED_BATCHES = 2  # A loop that is left after so few batches was only a look at the data.


class Counter(ctypes.Structure):
    """What the next loop is. It is a C struct, so that it can be shared with the workers of a DataLoader."""

    _fields_ = (
        ("epoch", ctypes.c_int64),
        ("start_id", ctypes.c_int64),  # The `_Start` at which the next loop begins, or 0 if it has all its steps.
        ("used_workers", ctypes.c_bool),  # Whether the latest loop ran in workers.
        ("workers_done", ctypes.c_bool * MAX_WORKERS),  # Which workers have given their last batch of that loop.
    )


class Worker(NamedTuple):
    """A worker process of a DataLoader."""

    number: int
    total: int


@dataclass(frozen=True)
class _Start:
    """A position at which one loop begins."""

    id: int
    position: int | Mapping[str, Any]
    epoch: int | None = None  # That of a loaded state. The `start` of `batches` is in the epoch of the first loop.
    is_finished: bool = False  # The loop had ended when its state was saved, so the next one follows.


@dataclass(eq=False)
class Loop:
    """One pass over the batches. This process gives the steps `[offset::stride]`, counted from `config.start`."""

    epoch: int
    config: BatchConfig
    counted: tuple[int, int]  # The counter's `epoch` and `start_id` when the loop began.
    offset: int = 0
    stride: int = 1
    taken: int = 0
    held: int = 0  # How many of the batches that were taken the caller keeps for later steps.
    is_open: bool = True
    has_ended: bool = False

    @property
    def step(self) -> int:
        """The step of the next batch that the model gets from this process."""
        step = self.config.start + self.offset + max(self.taken - self.held, 0) * self.stride
        if self.config.stop is None:
            return step
        return self.config.stop if self.has_ended else min(step, self.config.stop)

    @property
    def is_at_end(self) -> bool:
        return self.step == self.config.stop

    def state(self) -> dict[str, Any]:
        state = states.make_state(self.config, self.step, all_keys=True)
        return state | {"epoch": self.epoch, "finished": self.has_ended}


class Loops:
    """Decides what each loop gives. Its methods take the request with the share that this process has at that time."""

    def __init__(self, request: BatchRequest, reshuffle: bool | None) -> None:
        if not isinstance(reshuffle, bool | None):
            raise UsageError(f"reshuffle is True, False or None, not {reshuffle!r}")
        if reshuffle and request.epochs != 1:
            raise UsageError("reshuffle=True chooses the epoch of each loop, so it needs batches(..., epochs=1)")
        loops_differ = request.differs_by_epoch or request.start != 0  # `start` is for the first loop only.
        self.reshuffles_by_default = reshuffle is None and request.epochs == 1 and loops_differ
        self.reshuffle = reshuffle or self.reshuffles_by_default
        self.counter = Counter(start_id=int(request.start != 0))
        self.was_epoch_set = False
        self._start = _Start(1, request.start)
        self._worker_start: _Start | None = None  # A state that was loaded in a worker, and has only its steps.

    @property
    def is_resuming(self) -> bool:
        return bool(self.counter.start_id or self._worker_start)

    def next_loop(self, request: BatchRequest, worker: Worker | None = None) -> Loop:
        """Returns the loop that would start now. It changes nothing."""
        return self.loop_at(request, self.counter.epoch, self.counter.start_id, worker)

    def loop_at(self, request: BatchRequest, epoch: int, start_id: int, worker: Worker | None = None) -> Loop:
        """Returns the loop for these values of the counter."""
        counted = (epoch, start_id)
        offset, stride = worker or (0, 1)
        start = self._start if start_id else None
        if self._worker_start:
            start, offset = self._worker_start, 0
        elif start and start.id != start_id:
            raise UsageError("the DataLoader's workers were started before load_state_dict; make a new DataLoader")
        elif start and start.is_finished:
            start, epoch = None, epoch + self.reshuffle
        if start and start.epoch is not None:
            epoch = start.epoch
        return Loop(epoch, _config_of(request, epoch, start), counted, offset, stride)

    def set_epoch(self, request: BatchRequest, epoch: int) -> None:
        counter, start = self.counter, self._start
        if counter.start_id and epoch != counter.epoch:
            if request.epochs != 1 and not self.was_epoch_set and epoch == self._dataset_epoch_of_start(request):
                epoch = counter.epoch
            elif request.epochs != 1 or self.was_epoch_set or start.epoch is not None:
                counter.start_id = 0
        self._start = replace(start, is_finished=False)
        self.was_epoch_set = True
        counter.epoch = epoch
        self._forget_workers()

    def _dataset_epoch_of_start(self, request: BatchRequest) -> int:
        config = _config_of(request, self.counter.epoch, self._start)
        return config.timeline.locate(config.start)[0]

    def _forget_workers(self) -> None:
        self.counter.used_workers = False
        self.counter.workers_done[:] = [False] * MAX_WORKERS

    def load(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on where a state was saved."""
        self._start = _parse_start(self._start.id + 1, state)
        self.counter.epoch, self.counter.start_id = self._start.epoch, self._start.id
        self.was_epoch_set = False
        self._forget_workers()

    def load_in_worker(self, request: BatchRequest, state: Mapping[str, Any], worker: Worker) -> None:
        """Loads the state that this worker saved. torchdata's StatefulDataLoader does so in each of its workers."""
        self._worker_start = _parse_start(0, state)
        self.counter.epoch, self.counter.start_id = self._worker_start.epoch, 0
        loop = self.next_loop(request, worker)
        if not states.has_same_division(loop.config, state):
            raise UsageError(
                "the states of a StatefulDataLoader's workers load only with the same ranks and batch size; to change"
                " those, train with num_workers=0"
            )
        self.counter.workers_done[worker.number] = False
        if loop.is_at_end:  # A DataLoader that had ended may replace these workers before they run their loop.
            self.finish(loop, worker)

    def run(self, loop: Loop, batches: Generator[T, None, None], worker: Worker | None) -> Generator[T, None, None]:
        """Yields the batches of a loop, and counts them. The loop is finished as soon as its last batch is taken."""
        self._worker_start = None
        self.counter.used_workers = worker is not None
        if worker:
            self.counter.workers_done[worker.number] = False
        # Ranks that leave at different times would disagree about the epoch, and workers take batches early.
        chain = loop.config.chain
        ends_when_left = self.reshuffle and not worker and chain.worker_count == 1 and "shard" not in chain.origins
        is_finished = False
        try:
            with closing(batches):
                for batch in batches:
                    loop.taken += 1
                    if not is_finished and (loop.is_at_end or (ends_when_left and loop.taken > _MAX_PEEKED_BATCHES)):
                        self.finish(loop, worker)
                        is_finished = True
                    yield batch
            loop.has_ended = True
            if not is_finished:  # The loop was empty, or steps with only damaged records were left out.
                self.finish(loop, worker)
        finally:
            loop.is_open = False
            loop.has_ended |= loop.is_at_end

    def finish(self, loop: Loop, worker: Worker | None = None) -> None:
        """Moves on to the next loop, once all workers have finished this one."""
        counter = self.counter
        if worker:
            counter.workers_done[worker.number] = True
            if not all(counter.workers_done[: worker.total]):
                return
            counter.workers_done[: worker.total] = [False] * worker.total
        if (counter.epoch, counter.start_id) != loop.counted:  # Meanwhile, something else has chosen the next loop.
            return
        counter.epoch = loop.epoch + self.reshuffle
        if self.reshuffle or self._start.epoch is not None:
            counter.start_id = 0


def _config_of(request: BatchRequest, epoch: int, start: _Start | None) -> BatchConfig:
    """Returns the config of a loop. Its steps count from the dataset's first epoch, as those of a state do."""
    first_epoch = epoch if request.epochs is None else epoch * request.epochs
    end = None if request.epochs is None else first_epoch + request.epochs
    if start and start.epoch is not None:
        return replace(request, start=start.position, epochs=end).config()
    config = request.config() if start else request.fresh_config()
    if config.timeline.first_step:  # The run has changed its workers or its batch size.
        timeline = replace(config.timeline, first_epoch=config.timeline.first_epoch + first_epoch)
        return replace(config, timeline=timeline, epochs=end)
    return replace(config, start=config.start + first_epoch * config.schedule.steps, epochs=end)


def config_of_state(request: BatchRequest, state: Mapping[str, Any]) -> BatchConfig:
    """Returns the rest of the loop that saved a state. Raises if the state is of other batches."""
    start = _parse_start(0, state)
    return _config_of(request, state["epoch"], start)


def _parse_start(start_id: int, state: Mapping[str, Any]) -> _Start:
    if not isinstance(state, Mapping) or "epoch" not in state:
        raise UsageError("load_state_dict takes what state_dict returned; pass a Batches.state as start to batches")
    return _Start(start_id, dict(state), require_int("the epoch", state["epoch"], 0), bool(state.get("finished")))
