"""What each --mode allows in an output folder, and what it keeps of the datasets there."""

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

ADDING = ("append", "overwrite-partitions")


class Change(NamedTuple):
    """What a commit does to the datasets in a folder. A dataset that is not in `specs` is removed as a whole."""

    specs: Mapping[str, Spec]  # By split. They still list the shards from before the change.
    added: Sequence[tuple[str, Shard]] = ()  # Each with its split.
    removed: Collection[Shard] = ()
    is_empty: bool = False  # The spec files stay as they are, and the commit only cleans up.

    def new_spec(self, split: str) -> Spec:
        shards = [shard for shard in self.specs[split].shards if shard not in self.removed]
        shards += [shard for name, shard in self.added if name == split]
        return replace(self.specs[split], rows=sum(shard.rows for shard in shards), shards=tuple(shards))


def kept(specs: Mapping[str, bytes], options: Options) -> Mapping[str, bytes]:
    """The specs that the conversion adds to."""
    return specs if options.mode in ADDING else {}


def check_writable(output: Location, contents: Contents, options: Options, *, own: bool) -> None:
    """Refuses a folder that the mode may not write to. `own` says that this very command made its last commit."""
    if contents.specs and options.mode == "error" and not own:
        raise Error(f"{output} already holds a dataset; choose another folder, or --mode overwrite, append or ignore")
    if contents.others and (not contents.specs or options.mode in ("error", "overwrite")):
        raise Error(
            f"{output} holds files that seqrecords did not write, such as {contents.others[0]}; choose another folder"
        )
    shards = [path for path in contents.ours if layout.SHARD.fullmatch(basename(path))]
    if shards and not contents.specs and not contents.work and options.mode != "overwrite":
        raise Error(
            f"{output} holds shards, such as {shards[0]}, but no {layout.SPEC}; choose another folder, or --mode"
            " overwrite to remove them"
        )


def require_same_splits(output: Location, stored: Mapping[str, Spec], options: Options) -> None:
    """With other shares or other columns, one key could land in two splits."""
    if stored and set(stored) != set(options.splits):
        has = (
            "no splits; leave out --split" if "" in stored else f"the splits {', '.join(stored)}; give the same --split"
        )
        raise Error(f"{output} has {has} to add to it")
    for spec in stored.values():
        if spec.split_rule not in (None, options.split_rule):
            raise Error(f"{output} was written with {spec.split_rule}; give the same to add to it")


def first_number(stored: Mapping[str, Spec]) -> int:
    names = (basename(shard.path) for spec in stored.values() for shard in spec.shards)
    return 1 + max((int(match["number"]) for match in map(layout.SHARD.fullmatch, names) if match), default=-1)


def is_repeated(stored: Mapping[str, Spec], marks: Collection[str | None]) -> bool:
    return bool(stored) and all(set(marks) & set(spec.appends) for spec in stored.values())


def plan_change(job: Job, stored: Mapping[str, Spec], done: Receipt, marks: tuple[str, ...]) -> Change:
    """Turns a mode into shards to add and to remove. `stored` has only the specs that the mode keeps."""
    final = replace(job.contract.final(done.profile), split_rule=job.options.split_rule)
    old = {split: stored.get(split, final) for split in job.options.splits}
    specs = {
        name: replace(final, shards=s.shards, appends=s.appends + marks, split=name or None) for name, s in old.items()
    }
    replaced = {dirname(shard.path) for _, shard in done.shards if job.options.mode == "overwrite-partitions"}
    return Change(specs, done.shards, {s for spec in old.values() for s in spec.shards if dirname(s.path) in replaced})
