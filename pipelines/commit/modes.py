"""Decides what each --mode allows in an output folder, and what it keeps of the existing datasets."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from posixpath import basename, dirname
from typing import NamedTuple

from readers.storage import layout
from readers.storage.locations import Location
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard

from ..job.job import Job, Receipt
from ..job.options import Options
from .contents import Contents

APPENDING_MODES = ("append", "overwrite-partitions")


class Change(NamedTuple):
    """What a commit does to the datasets in a folder. A dataset that is not in `specs` is removed completely."""

    specs: Mapping[str, Spec]  # The spec of each split. It still lists the shards from before the change.
    added: Sequence[tuple[str, Shard]] = ()  # Pairs of split and shard.
    removed: Collection[Shard] = ()
    changes_nothing: bool = False  # If True, the spec files stay as they are, and the commit only cleans up.

    def new_spec(self, split: str) -> Spec:
        """Returns the spec of a split with the shards that it has after the change."""
        shards = [shard for shard in self.specs[split].shards if shard not in self.removed]
        shards += [shard for shard_split, shard in self.added if shard_split == split]
        return replace(self.specs[split], rows=sum(shard.rows for shard in shards), shards=tuple(shards))


def kept_specs(specs: Mapping[str, bytes], options: Options) -> Mapping[str, bytes]:
    """Returns the specs that the conversion adds to."""
    return specs if options.mode in APPENDING_MODES else {}


def check_writable(output: Location, contents: Contents, options: Options, *, already_committed: bool) -> None:
    """Raises an error if the mode does not allow writing to the folder.

    `already_committed` says that an earlier run of the same command made the last commit in the folder.
    """
    if contents.specs and options.mode == "error" and not already_committed:
        raise Error(f"{output} already holds a dataset; choose another folder, or --mode overwrite, append or ignore")
    if contents.unknown_files and (not contents.specs or options.mode in ("error", "overwrite")):
        raise Error(
            f"{output} holds files that seqrecords did not write, such as {contents.unknown_files[0]}; choose another"
            " folder"
        )
    shards = [path for path in contents.own_files if layout.SHARD.fullmatch(basename(path))]
    if shards and not contents.specs and not contents.work_files and options.mode != "overwrite":
        raise Error(
            f"{output} holds shards, such as {shards[0]}, but no {layout.SPEC}; choose another folder, or --mode"
            " overwrite to remove them"
        )


def require_same_splits(output: Location, stored: Mapping[str, Spec], options: Options) -> None:
    """Checks that an append has the splits of the dataset. With another split rule, a key could be in two splits."""
    if stored and set(stored) != set(options.splits):
        if "" in stored:
            raise Error(f"{output} has no splits; leave out --split to add to it")
        raise Error(f"{output} has the splits {', '.join(stored)}; give the same --split to add to it")
    for spec in stored.values():
        if spec.split_rule not in (None, options.split_rule):
            raise Error(f"{output} was written with {spec.split_rule}; give the same to add to it")


def next_shard_number(stored: Mapping[str, Spec]) -> int:
    """Returns the number after the highest one in the names of the stored shards, or 0 if there are none."""
    matches = (layout.SHARD.fullmatch(basename(shard.path)) for spec in stored.values() for shard in spec.shards)
    return max((int(match["number"]) + 1 for match in matches if match), default=0)


def is_repeated_append(stored: Mapping[str, Spec], append_digests: Collection[str | None]) -> bool:
    """Returns whether there are stored specs, and each of them has one of the digests."""
    return bool(stored) and all(set(append_digests) & set(spec.appends) for spec in stored.values())


def plan_change(job: Job, stored: Mapping[str, Spec], total: Receipt, append_digests: tuple[str, ...]) -> Change:
    """Returns the shards that the job's mode adds and removes. `stored` has only the specs that the mode keeps."""
    final_spec = replace(job.contract.final_spec(total.profile), split_rule=job.options.split_rule)
    specs = {}
    for split in job.options.splits:
        old_spec = stored.get(split, final_spec)  # `final_spec` has no shards and no appends, like a new dataset.
        appends = old_spec.appends + append_digests
        specs[split] = replace(final_spec, shards=old_spec.shards, appends=appends, split=split or None)

    removed = set()
    if job.options.mode == "overwrite-partitions":
        # A partition that gets new rows in any split is replaced in all splits.
        partitions = {dirname(shard.path) for _, shard in total.shards}
        removed = {shard for spec in specs.values() for shard in spec.shards if dirname(shard.path) in partitions}
    return Change(specs, total.shards, removed)
