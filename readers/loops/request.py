"""Holds the arguments of `Dataset.batches`, and makes a BatchConfig of them once the process's share is known."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from readers.batching import order, states
from readers.batching.batch_spec import BatchSpec
from readers.batching.chain import Chain
from readers.batching.iterator import BatchConfig
from readers.batching.schedule import SPLIT, make_schedule
from readers.batching.steps.budgets import Budget
from readers.batching.timeline import Timeline
from readers.loops.block_sizes import chain_of_state
from readers.ranks import Rank
from seqcodecs.errors import UsageError
from seqcodecs.preprocess.applying import Applier


@dataclass(frozen=True, eq=False)
class BatchRequest:
    chain: Chain
    size: int
    epochs: int | None
    start: int | Mapping[str, Any]
    remainder: str
    batch_spec: BatchSpec
    bucket_by: str | None
    applier: Applier | None
    budget: Budget | None = None

    @property
    def differs_by_epoch(self) -> bool:
        pad = self.batch_spec.pad
        return self.chain.differs_by_epoch or bool(pad and pad.truncate == "random")

    def for_rank(self, rank: Rank | None) -> "BatchRequest":
        return replace(self, chain=self.chain.for_rank(rank))

    @property
    def can_start_uncounted(self) -> bool:
        """Whether a plain loop can give its first batches before the rows have been counted."""
        is_plain = self.start == 0 and self.epochs != 0 and self.bucket_by is None
        return is_plain and self.chain.is_uncounted and not self.differs_by_epoch

    def fresh_config(self, source_rows: int | None = None) -> BatchConfig:
        """Returns the config of a run from the first step. `source_rows` stands in for the real number."""
        chain, size, remainder = self.chain, self.size, self.remainder
        if self.budget:
            chain, size, remainder = self.budget.order_like(chain), 1, SPLIT if remainder == "keep" else remainder
        counts = order.count_rows(chain.source.rows if source_rows is None else source_rows, chain.ordering)
        timeline = Timeline(make_schedule(*counts, size, remainder))
        if self.budget:
            self.budget.check_steps(self.chain, timeline, remainder)
        return BatchConfig(
            self.chain, timeline, self.batch_spec, self.bucket_by, remainder, self.epochs, 0, self.applier, self.budget
        )

    def config(self) -> BatchConfig:
        """Returns the config of a run from `start`."""
        if isinstance(self.start, int):
            config = replace(self.fresh_config(), start=self.start)
        else:
            config = replace(self, chain=chain_of_state(self.chain, self.start)).fresh_config()
            step, timeline = states.resume(config, self.start)
            if self.budget:
                self.budget.check_steps(self.chain, timeline, config.remainder)
            config = replace(config, start=step, timeline=timeline)
        if config.stop is not None and config.start > config.stop:
            message = f"start is step {config.start}, and {self.epochs} epoch(s) have only {config.stop} steps"
            if isinstance(self.start, Mapping) and "epoch" in self.start:
                message += "; pass a loader's state_dict to load_state_dict of a loader with the same epochs"
            raise UsageError(message)
        return config
