"""Drops the partitions of a dataset for which a condition is true."""

import shlex
import warnings
from datetime import timedelta
from typing import Any

import pyarrow as pa

from readers.storage import partitions
from readers.storage.locations import PathLike
from readers.storage.snapshot import Snapshot
from seqcodecs import Error, Spec
from seqrecords.commit import protocol
from seqrecords.commit.changes import Change, combine_splits, with_shards
from seqrecords.job.conditions import select_partitions
from seqrecords.job.options import Options, make_options
from seqrecords.maintenance.rewrite import open_write, parse_where
from seqrecords.modes import repeats
from seqrecords.reporting import pluralize


def drop_partitions(
    path: PathLike, *, where: Any, keep: timedelta | str | int | None = None, note: str | None = None
) -> Spec:
    """Removes partitions from a dataset, or from all splits in a folder, in one commit. Returns the new spec.

    Args:
        path: The dataset's folder or URL.
        where: A pyarrow expression on the partition keys, or conditions such as "day<2026-01-01" that must all hold.
        keep: From now on, replaced shards stay readable for this long, such as "7d". 0 removes those that are kept.
        note: A text for the dataset's history.
    """
    return drop(path, where, make_options({"keep": keep, "note": note, "quiet": True}))


def drop(path: PathLike, where: Any, options: Options) -> Spec:
    conditions = parse_where(where)
    description = shlex.join(conditions) if isinstance(conditions, tuple) else str(conditions)
    write, _ = open_write(path, f"drop {description}", options)
    output = write.output
    dropped: set[partitions.PartitionValues] = set()

    def plan(snapshot: Snapshot) -> Change:
        nonlocal dropped
        old = snapshot.parse_specs(output)
        whole = combine_splits(old)
        if not whole.partition_by:
            raise Error(f"{output} has no partitions to drop; it was written without --partition-by")
        keys = pa.schema([whole.schema.field(name) for name in whole.partition_by])
        dropped = select_partitions(conditions, keys, (partitions.parse(shard.path) for shard in whole.shards))
        new = {
            split: with_shards(spec, [shard for shard in spec.shards if partitions.parse(shard.path) not in dropped])
            for split, spec in old.items()
        }
        return Change(old, new, ledger=repeats.without_partitions(snapshot.ledger, dropped)) if dropped else Change()

    if plan(write.state.snapshot).new is None:
        result = protocol.keep_house(write)
    else:
        with protocol.under_lease(write, resumable=False) as write:
            result = protocol.commit(write, plan, {})
    after = combine_splits(result.specs)
    if not dropped:
        warnings.warn(f"no partition of {output} matches {description}; nothing was dropped", stacklevel=3)
    elif not options.quiet:
        rows = pluralize(result.change.rows_removed, "row")
        print(f"Dropped {pluralize(len(dropped), 'partition')} with {rows} from {output}; {after.rows:,} remain.")
    return after
