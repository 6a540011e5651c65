"""Chooses the epoch of each loop over a framework's batches, for `reshuffle` and `set_epoch`."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from readers.batching.iterator import BatchConfig
from readers.batching.schedule import steps_between
from seqcodecs.errors import UsageError, require_int

T = TypeVar("T")

MAX_WORKERS = 1024

# The positions in `Loops.counters`. Each worker has its own counter after these: 1 + the last epoch that it finished.
_EPOCH = 0
_FIRST_EPOCH_DONE = 1  # 1 + the epoch of the first loop that was finished, or 0.
_WAS_CHOSEN = 2  # Whether `set_epoch` has been called.
_CHOSEN_HAS_BEGUN = 3  # Whether a loop has begun since then.
_WORKERS = 4


@dataclass(eq=False)
class Loops:
    config: BatchConfig
    reshuffle: bool
    # It may be replaced by an array in shared memory, for the workers of a DataLoader.
    counters: Any = field(default_factory=lambda: np.zeros(_WORKERS + MAX_WORKERS, np.int64))

    def __post_init__(self) -> None:
        if not isinstance(self.reshuffle, bool):
            raise UsageError(f"reshuffle is True or False, not {self.reshuffle!r}")
        if self.reshuffle:
            self._require_one_epoch("reshuffle=True")

    def _require_one_epoch(self, name: str) -> None:
        if self.config.epochs != 1:
            raise UsageError(f"{name} chooses the epoch of each loop, so it needs batches(..., epochs=1)")

    def set_epoch(self, epoch: int) -> None:
        self._require_one_epoch("set_epoch")
        epoch, last_epoch = require_int("the epoch", epoch, 0), int(self.counters[_EPOCH])
        if self.counters[_CHOSEN_HAS_BEGUN] and epoch != last_epoch:  # `start` was for that loop, even if it broke off.
            self.counters[_FIRST_EPOCH_DONE] = self.counters[_FIRST_EPOCH_DONE] or last_epoch + 1
        self.counters[_EPOCH] = epoch
        self.counters[_WAS_CHOSEN] = True
        self.counters[_WORKERS:] = 0

    def next_loop(self) -> tuple[int, bool]:
        """Returns the epoch of a loop that starts now, and whether it begins at `start`."""
        epoch, first_done = int(self.counters[_EPOCH]), int(self.counters[_FIRST_EPOCH_DONE])
        # Without `reshuffle`, another loop over the same epoch gives the same batches again.
        return epoch, not first_done or (not self.reshuffle and first_done == epoch + 1)

    def config_for(self, epoch: int, is_first: bool) -> BatchConfig:
        return self.config.for_epoch(epoch, from_start=not is_first) if epoch or not is_first else self.config

    def steps(self) -> int:
        config = self.config_for(*self.next_loop())
        return steps_between(config.start, config.stop)

    def has_steps(self) -> bool:
        config = self.config_for(*self.next_loop())
        return config.start != config.stop

    def finish(self, epoch: int, worker: int = 0, workers: int = 1) -> None:
        """Records that a worker has given its last batch. When all have, the next loop gets the next epoch."""
        self.counters[_WORKERS + worker] = epoch + 1
        have_all_finished = (self.counters[_WORKERS : _WORKERS + workers] == epoch + 1).all()
        if have_all_finished and int(self.counters[_EPOCH]) == epoch:
            self.counters[_FIRST_EPOCH_DONE] = self.counters[_FIRST_EPOCH_DONE] or epoch + 1
            if self.reshuffle:
                self.counters[_EPOCH] = epoch + 1

    def run(
        self, open_loop: Callable[[BatchConfig], Generator[T, None, None]], worker: int = 0, workers: int = 1
    ) -> Generator[T, None, None]:
        """Yields the batches of one loop. It counts as finished as soon as its last batch is taken."""
        epoch, is_first = self.next_loop()
        config = self.config_for(epoch, is_first)
        self.counters[_WORKERS + worker] = 0
        self.counters[_CHOSEN_HAS_BEGUN] = self.counters[_WAS_CHOSEN]
        steps = None if config.stop is None else len(range(config.start + worker, config.stop, workers))
        taken = 0
        with closing(open_loop(config)) as batches:
            for taken, batch in enumerate(batches, 1):
                if taken == steps:
                    self.finish(epoch, worker, workers)
                yield batch
        if not taken or taken != steps:  # Steps with only damaged records are left out.
            self.finish(epoch, worker, workers)
