"""Measures the rows of a chain, and groups them into the batches of `max_elements`."""

from dataclasses import replace

import numpy as np

from readers.batching.batch_spec import BatchSpec
from readers.batching.chain import Chain
from readers.batching.order import Shuffle, WorkerShare
from readers.batching.steps.buckets import RowLengths
from readers.batching.steps.budgets import Budget, Limits
from readers.batching.steps.grouping import group_batches
from readers.derived.groups import Groups
from readers.derived.scanning import first_row_of, scan_lengths, without_shuffles
from readers.derived.selection import prepare_for_shuffle
from seqcodecs import Error
from seqcodecs.errors import UsageError


def make_budget(
    chain: Chain, batch_spec: BatchSpec, bucket_by: str, max_rows: int, max_elements: int
) -> tuple[Chain, Budget]:
    """Returns the budget, and a chain of the same rows that has the numbers which the budget's batches use."""
    _require_shared_order(chain)
    fixed = without_shuffles(chain.up_to_last_slice)
    if chain.is_shuffled:
        fixed = prepare_for_shuffle(fixed)
    first_row = first_row_of(fixed)

    limits = _make_limits(batch_spec, bucket_by, max_rows, max_elements)
    node = limits.lengths.node
    padded_lengths = np.full(fixed.rows, -1, np.int32)  # A damaged record keeps this length, and is left out.
    for positions, lengths in scan_lengths(fixed, [node], "max_elements", limits.lengths):
        padded = limits.padded(lengths)
        if (is_too_long := padded > max_elements).any():
            row = int(is_too_long.argmax())
            raise Error(
                f"{fixed.source.locate_row(first_row + int(positions[row]))}, column {node.name}: it is {padded[row]}"
                f" long{' when padded' if padded[row] != lengths[row] else ''}, and max_elements is {max_elements};"
                " raise that, or use filter or windows"
            )
        padded_lengths[positions] = padded
    grouping = group_batches(padded_lengths, max_elements, max_rows)
    batches = Groups(Chain(fixed.source), first_row, grouping, "batches")
    budget = Budget(limits, batches, grouping.sizes())
    return replace(fixed, operations=(*fixed.operations, *chain.after_slices)), budget


def _require_shared_order(chain: Chain) -> None:
    """Checks that all workers have the same rows in each epoch before `shard`, and put them in the same order."""
    if "mix" in chain.origins:
        raise UsageError(
            "max_elements cannot follow mix, whose rows change with the epoch; pack its sources, as in"
            " seqrecords.mix([a.pack(...), ...]), or use bucket_by alone"
        )
    are_shares = [isinstance(operation, WorkerShare) for operation in chain.ordering]
    if "shard" in chain.origins or are_shares != sorted(are_shares):
        is_shuffle = "shard" not in chain.origins and any(isinstance(each, Shuffle) for each in chain.ordering[1:])
        example = "data.shuffle(...).shard()" if is_shuffle else "data[...].shard()"
        raise UsageError(f"max_elements divides whole batches among the workers, so shard must come last: {example}")


def _make_limits(batch_spec: BatchSpec, bucket_by: str, max_rows: int, max_elements: int) -> Limits:
    lengths = RowLengths(batch_spec.spec, bucket_by)
    lists = batch_spec.spec.plan.nodes_named(bucket_by)[-1].lists
    if not lists:  # Strings are not padded.
        return Limits(max_rows, max_elements, lengths, 1, None)
    field = next(field for field in batch_spec.fields if field.node.lists[:1] == lists[:1])
    return Limits(max_rows, max_elements, lengths, field.multiples[0], field.shape[0])
