"""Gives the right rows to a DataLoader that accelerate has prepared, as Hugging Face's Trainer does with every loader.

Such a DataLoader divides elements among the ranks by itself, in one of two ways. With `dispatch_batches`, rank 0 reads
them all and sends them. Without, each rank reads them all and keeps its part of each round. There a loader repeats each
of its own batches for a whole round. So a rank reads only its share, and accelerate has no incomplete round to fill up.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from readers.batching.order import WorkerShare
from readers.derived.selection import take_rows
from readers.loops.call_stack import find_callers, is_called_by
from readers.loops.request import BatchRequest
from readers.ranks import Rank
from seqcodecs.errors import UsageError

_DATA_LOADER = r"accelerate\.data_loader"
_TRAINER = r"transformers\.trainer"


@dataclass(frozen=True)
class Prepared:
    """How a prepared DataLoader uses a loader."""

    rank: Rank
    divides: bool  # Whether accelerate divides the batches. Otherwise the loader takes the share of `rank`.
    repeats: int  # How many times the loader gives each batch.
    gathers: bool  # Whether the results of all ranks will be put together, in the order of the rows.
    skips: bool  # Whether the caller resumes by skipping batches.

    def share_of(self, request: BatchRequest) -> BatchRequest:
        """Returns the request for the batches that this process must give."""
        whole = request.for_rank(Rank(0, 1))
        is_single = self.rank.world_size == 1
        if (self.divides or self.gathers) and not is_single and whole.chain.worker_count > 1:
            raise UsageError(
                "accelerate divides this loader among the ranks, so shard(index, count) would divide it twice; use"
                " shard() without arguments, or leave it out"
            )
        if self.gathers:
            whole = replace(whole, bucket_by=None)
            return whole if is_single else _in_rounds(whole, self.rank)
        if self.divides or is_single:
            return whole
        if request.chain.is_share:
            return request.for_rank(self.rank)
        return replace(request, chain=request.chain.then(WorkerShare(*self.rank)))


def _used_rows(request: BatchRequest) -> int:
    rows = request.chain.for_rank(Rank(0, 1)).rows
    return rows - rows % request.size if request.remainder == "drop" else rows


def _in_rounds(request: BatchRequest, rank: Rank) -> BatchRequest:
    """Deals the batches out to the ranks in turn. Gathering needs equal sizes, so the last round repeats some rows."""
    rows, size = _used_rows(request), request.size
    round_starts = np.arange(0, rows, size * rank.world_size)
    starts = round_starts[:, None] + rank.number * size
    starts[starts >= rows] = 0
    positions = starts + np.arange(size) % (rows - starts)
    return replace(request, chain=take_rows(request.chain, positions.ravel()))


def _is_a(value: object, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(value).__mro__)


def _find_data_loader() -> Any:
    callers = (frame.f_locals.get("self") for frame in find_callers(_DATA_LOADER))
    return next((caller for caller in callers if _is_a(caller, "DataLoaderShard", "DataLoaderDispatcher")), None)


def is_divided_unseen() -> bool:
    """Returns whether accelerate is dividing the batches, but in a way that `find_prepared` does not know."""
    callers = (frame.f_locals.get("self") for frame in find_callers(_DATA_LOADER, "__iter__"))
    return any(not _is_a(caller, "SkipDataLoader") for caller in callers) and _find_data_loader() is None


def find_prepared(loader: object, request: BatchRequest) -> Prepared | None:
    """Returns how accelerate uses the loader, if this call comes from a prepared DataLoader."""
    data_loader = _find_data_loader()
    if data_loader is None:
        return None
    dataset = data_loader.dataset
    dispatches = _is_a(data_loader, "DataLoaderDispatcher")
    rank = Rank(0, data_loader.state.num_processes if dispatches else 1)
    if _is_a(dataset, "IterableDatasetShard"):
        rank, dataset = Rank(dataset.process_index, dataset.num_processes), dataset.dataset
    skips = bool(data_loader.skip_batches) or is_called_by(_TRAINER, "train")
    size, collated = request.size, data_loader.batch_size or 1
    # Another dataset may be in between, or the DataLoader may make batches of single rows.
    if dataset is not loader or (size == 1 and collated > 1):
        return Prepared(rank, divides=True, repeats=1, gathers=False, skips=skips)
    if is_called_by(_TRAINER):
        gathers = is_called_by(_TRAINER, "evaluation_loop")
        if gathers and collated != size:  # With the real size, its collator gets that many copies of a batch.
            raise UsageError(
                f"Trainer would weight the loss of each batch as that of {collated} row(s); set"
                f" per_device_eval_batch_size to {size}"
            )
    else:
        gathers = not (request.differs_by_epoch or request.chain.is_share or request.bucket_by)
    if request.budget and gathers:
        raise UsageError(
            "Trainer evaluates as if all batches had the same number of rows; leave out max_elements there"
        )
    if request.budget and dispatches and rank.world_size > 1:
        raise UsageError("accelerate cannot split the batches of max_elements evenly; set dispatch_batches=False")
    gathers = gathers and request.epochs == 1
    if collated not in (1, size):
        raise UsageError(
            f"the DataLoader would put {collated} batches of {size} rows together; set Trainer's"
            f" per_device_train_batch_size to {size}, or the DataLoader's batch_size to 1"
        )
    if dispatches:
        if data_loader.split_batches and size % rank.world_size:
            raise UsageError(f"split_batches would lose rows; use a batch size that is a multiple of {rank.world_size}")
        if not gathers and not _splits_evenly(request, rank.world_size):
            raise UsageError(
                f"accelerate cannot split an epoch's last batches evenly among {rank.world_size} ranks, and would lose"
                " or repeat rows; set dispatch_batches=False"
            )
        return Prepared(rank, divides=True, repeats=collated, gathers=False, skips=skips)
    return Prepared(rank, divides=False, repeats=collated * rank.world_size, gathers=gathers, skips=skips)


def _splits_evenly(request: BatchRequest, ranks: int) -> bool:
    """Returns whether the ranks divide the rows of every round. A round has one batch for each rank."""
    rows = _used_rows(request)
    missing = -rows % request.size  # From the last batch of an epoch.
    if request.remainder == "pad":
        rows, missing = rows + missing, 0
    if request.epochs != 1 and missing % ranks:
        return False
    return rows * (request.epochs or 0) % ranks == 0


def check_trainers_checkpoint(request: BatchRequest) -> None:
    """Raises if Trainer is about to skip as many batches as it has counted, although those were other batches."""
    for frame in find_callers(_TRAINER, "_run_epoch"):
        names = frame.f_locals
        folder, trainer = names["resume_from_checkpoint"], names["self"]
        # In a later epoch, or by the time of an evaluation, the checkpoint may have been deleted.
        is_starting = names["epoch"] == names["epochs_trained"] and _find_data_loader() is names["train_dataloader"]
        if not (folder and is_starting) or trainer.args.ignore_data_skip:
            continue
        # Only the files with each rank's random state tell how many ranks there were.
        saved = {name for name in os.listdir(folder) if name.startswith("rng_state")}
        ranks = trainer.args.world_size
        own = "rng_state.pth" if ranks == 1 else f"rng_state_{trainer.args.process_index}.pth"
        has_other_ranks = bool(saved) and (own not in saved or (ranks > 1 and f"rng_state_{ranks}.pth" in saved))
        has_other_size = trainer.state.train_batch_size not in (None, trainer.args.train_batch_size)
        position = names["epoch"] + names["steps_trained_in_current_epoch"] / names["steps_in_epoch"]
        has_other_length = request.epochs is not None and not math.isclose(position, trainer.state.epoch)
        if has_other_ranks or has_other_size or has_other_length:
            raise UsageError(
                f"the ranks, the batch size, the gradient accumulation or the number of rows has changed since {folder}"
                " was saved, so Trainer would skip the wrong rows; keep them, or start the epoch again with"
                " ignore_data_skip=True"
            )


def trim_last_round(prepared: Prepared, request: BatchRequest) -> None:
    """Tells `gather_for_metrics` how many rows of the last round are real. accelerate would count batches as rows."""
    if prepared.gathers:
        _find_data_loader().remainder = _used_rows(request) % (request.size * prepared.rank.world_size)
