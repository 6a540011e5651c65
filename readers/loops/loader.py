"""Defines `Loader`: what the results of `to_torch` and `to_jax` have in common."""

import copy
import itertools
import multiprocessing.sharedctypes
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from readers.batching.assemble import Batch
from readers.batching.batch_spec import SupervisedKeys
from readers.batching.schedule import steps_between
from readers.loops import accelerate, lightning
from readers.loops.call_stack import is_called_by
from readers.loops.caller import Caller, find_caller
from readers.loops.epochs import Counter, Loop, Loops, Worker, config_of_state
from readers.loops.request import BatchRequest
from seqcodecs.errors import UsageError, require_int


class Loader:
    """An iterable of batches that has epochs and a state. A subclass converts the batches for its framework."""

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`.
    _has_workers: bool = False  # Whether worker processes may run the loops.

    def __init__(self, request: BatchRequest, supervised_keys: SupervisedKeys, reshuffle: bool | None) -> None:
        self._request, self._supervised_keys = request, supervised_keys
        self._loops = Loops(request, reshuffle)
        self._latest: Loop | None = None  # The loop that gave the latest batch.
        self._was_prepared = False  # Whether accelerate ran that loop.
        self._sampler_offset = 0  # How far Lightning's count of epochs is ahead.
        self._loops_in_worker = 0
        self._parents_caller: Caller | None = None  # For a spawned worker, which has no stack or group to look at.
        self._own_counter()

    def _batches(self, loop: Loop) -> Generator[Batch, None, None]:
        raise NotImplementedError

    def _worker(self) -> Worker | None:
        return None

    def _own_counter(self) -> None:
        """Gives this process a copy of the counter, which only its workers share."""
        counter = multiprocessing.sharedctypes.RawValue(Counter) if self._has_workers else Counter()
        memoryview(counter).cast("B")[:] = bytes(self._loops.counter)
        self._loops.counter, self._pid = counter, os.getpid()

    def _find_caller(self) -> Caller:
        if self._pid != os.getpid() and not self._worker():  # This is a forked rank.
            self._own_counter()
        return self._parents_caller or find_caller(self, self._request)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_latest": None}
        if is_called_by(r"torch\.utils\.data\.dataloader|torchdata\..*", "__init__"):
            return state | {"_parents_caller": self._find_caller()}
        state["_loops"] = loops = copy.copy(self._loops)
        loops.counter = bytes(loops.counter)  # type: ignore[assignment]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._loops.counter, bytes):
            self._own_counter()

    def __len__(self) -> int:
        """Returns the number of steps in a whole loop, even if the next loop resumes in the middle."""
        lightning.repeat_early_setup()
        caller = self._find_caller()
        return steps_between(0, caller.share_of(self._request).fresh_config().stop) * caller.repeats

    def __bool__(self) -> bool:
        return self._find_caller().share_of(self._request).fresh_config().stop != 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next loop. Naming the epoch of `start` or of a loaded state keeps its position."""
        epoch, caller = require_int("the epoch", epoch, 0), self._find_caller()
        self._loops.set_epoch(caller.share_of(self._request), epoch)
        if self._latest and not (self._latest.is_open and self._latest.epoch == epoch):
            self._latest = None
        if caller.prepared:
            accelerate.check_trainers_checkpoint(self._request)
            accelerate.trim_last_round(caller.prepared, self._request)

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, which Lightning looks for in this place."""
        return _Sampler(self)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the batches that the loop has received. It is the same on all ranks."""
        caller, worker = self._find_caller(), self._worker()
        if self._loops.counter.used_workers and not worker:
            raise UsageError(
                "the workers of a DataLoader take batches ahead, so the loader cannot know how many were used; loop"
                " over the loader itself, or use torchdata's StatefulDataLoader and its state_dict"
            )
        if self._latest and self._was_prepared and not caller.prepared:
            raise UsageError(
                "accelerate takes batches ahead, so the loader cannot know how many were used; resume with"
                " accelerator.skip_first_batches, or with Trainer's resume_from_checkpoint"
            )
        return (self._latest or self._next_loop(caller, worker)).state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a `state_dict`. The number of ranks and the batch size may have changed."""
        caller, worker = self._find_caller(), self._worker()
        request = caller.share_of(self._request)
        if worker:
            self._loops.load_in_worker(request, state, worker)
        elif caller.fit and lightning.is_restoring():
            config = config_of_state(request, state)
            # After `max_steps`, Lightning counts the epoch as finished, and yet runs the rest of its steps.
            self._sampler_offset = caller.fit.epoch - state["epoch"]
            if config.stop is not None:
                lightning.set_remaining_steps(config.stop - config.start, len(self))
            self._loops.load({**state, "finished": state["finished"] or caller.fit.is_at_last_batch})
        else:
            # The share of `shard()` may still change while there is no group. Then the first loop checks the state.
            if caller.rank or not self._request.chain.has_process_share:
                config_of_state(request, state)
            self._loops.load(state)
        self._latest = None

    def _next_loop(self, caller: Caller, worker: Worker | None) -> Loop:
        request, loops, fit = caller.share_of(self._request), self._loops, caller.fit
        if fit is None or loops.is_resuming:
            return loops.next_loop(request, worker)
        epoch = counted = loops.counter.epoch
        earlier_loops = max(self._loops_in_worker - 1, 0)  # A persistent worker sees `fit` as it was at its start.
        if loops.reshuffle and not loops.was_epoch_set:  # Lightning cannot reach `set_epoch` through a DataLoader.
            epoch = max(counted, fit.epoch + earlier_loops)  # One of its epochs may have several loops.
        loop = loops.loop_at(request, epoch, 0, worker)
        loop.counted = (counted, 0)
        if fit.resumed_steps and not earlier_loops:  # The checkpoint has no state, as with a plain DataLoader.
            start, stop = loop.config.start + fit.resumed_steps, loop.config.stop
            loop.config = replace(loop.config, start=start if stop is None else min(start, stop))
        return loop

    def __iter__(self) -> Generator[Any, None, None]:
        if self._worker():
            self._loops_in_worker += 1
            self._latest = None
        elif self._latest and not self._latest.is_open:
            self._latest = None
        return self._iterate()

    def _iterate(self) -> Generator[Any, None, None]:
        """Chooses the loop only when its first batch is needed. Lightning calls `iter` before it sets the epoch."""
        caller, worker = self._find_caller(), self._worker()
        caller.check(self._request, is_resuming=self._loops.is_resuming)
        loop = self._next_loop(caller, worker)
        loop.held = int(lightning.is_fetching_ahead() and not worker)
        outer, self._latest = self._latest, loop
        self._was_prepared = caller.prepared is not None
        try:
            with closing(self._loops.run(loop, self._batches(loop), worker)) as batches:
                for batch in batches:
                    self._latest = loop
                    yield from itertools.repeat(self._supervised_keys.split(batch), caller.repeats)
        finally:
            if self._latest is loop and outer and outer.is_open and not loop.has_ended:  # A peek inside another loop.
                self._latest = outer

    def _peek(self) -> Generator[Any, None, None]:
        """Yields the batches of the next loop, without counting them."""
        with closing(self._batches(self._next_loop(self._find_caller(), None))) as batches:
            yield from map(self._supervised_keys.split, batches)


@dataclass(frozen=True)
class _Sampler:
    loader: Loader

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(max(epoch - self.loader._sampler_offset, 0))
