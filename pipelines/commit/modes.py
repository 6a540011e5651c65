"""Decides what each --mode allows in an output folder, and what it keeps of the existing datasets."""

import shlex
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from posixpath import basename

from readers.storage import layout, partitions
from readers.storage.delete import is_behind_link
from readers.storage.locations import Location, MissingFileError
from readers.tfrecord.shards import DamagePolicy, ShardFile, read_shard
from seqcodecs import Error, Spec
from seqcodecs.errors import TransientError
from seqcodecs.spec import Shard

from ..job.job import Job, Receipt
from ..job.options import Options
from .contents import Contents
from .protocol import Change, with_shards

APPENDING_MODES = ("append", "overwrite-partitions")


def kept_specs(specs: Mapping[str, bytes], options: Options) -> Mapping[str, bytes]:
    """Returns the specs that the conversion adds to."""
    return specs if options.mode in APPENDING_MODES else {}


def check_writable(output: Location, contents: Contents, options: Options, *, already_committed: bool) -> None:
    """Raises an error if the mode does not allow writing to the folder.

    `already_committed` says that an earlier run of the same command made the last commit in the folder.
    """
    if contents.specs and options.mode == "error" and not already_committed:
        raise dataset_exists_error(output)
    if contents.unknown_files and (not contents.specs or options.mode in ("error", "overwrite")):
        raise Error(
            f"{output} holds files that seqrecords did not write, such as {contents.unknown_files[0]}; choose another"
            " folder"
        )
    for split in sorted(contents.specs.keys() - set(options.splits)) if options.mode == "overwrite" else ():
        if split and is_behind_link(output, f"{split}/{layout.SPEC}"):  # Its old rows would load with the new ones.
            raise Error(
                f"the split {output / split} is a link, so an overwrite cannot remove it; remove the link first"
            )
    shards = [path for path in contents.own_files if layout.SHARD.fullmatch(basename(path))]
    if shards and not contents.specs and not contents.work_files and options.mode != "overwrite":
        raise Error(
            f"{output} holds shards, such as {shards[0]}, but no {layout.SPEC}; choose another folder, or --mode"
            " overwrite to remove them"
        )


def dataset_exists_error(output: Location) -> Error:
    return Error(f"{output} already holds a dataset; choose another folder, or --mode overwrite, append or ignore")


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


def is_repeated_append(stored: Mapping[str, Spec], records: str) -> bool:
    """Returns whether there are stored specs, and each of them has an append with this digest."""
    return bool(stored) and all(records in spec.appends for spec in stored.values())


def plan_change(job: Job, stored: Mapping[str, Spec], total: Receipt, new_appends: tuple[str, ...]) -> Change:
    """Returns what the job's mode does with the new shards. `stored` has only the specs that the mode keeps."""
    added = total.shards
    replaced: Collection[partitions.PartitionValues] = ()
    if job.options.mode == "overwrite-partitions":
        # A partition that gets new rows in any split is replaced in all splits.
        old = _by_partition((split, shard) for split, spec in stored.items() for shard in spec.shards)
        new = _by_partition(added)
        replaced = {values for values in new if not _has_same_shards(job, old.get(values, []), new[values])}
        added = [(split, shard) for split, shard in added if partitions.parse(shard.path) in replaced]

    final_spec = replace(job.contract.final_spec(total.profile), split_rule=job.options.split_rule)
    specs = {}
    for split in job.options.splits:
        old_spec = stored.get(split, final_spec)  # `final_spec` has no shards and no appends, like a new dataset.
        shards = [shard for shard in old_spec.shards if partitions.parse(shard.path) not in replaced]
        shards += [shard for shard_split, shard in added if shard_split == split]
        spec = replace(final_spec, appends=old_spec.appends + new_appends, split=split or None)
        specs[split] = with_shards(spec, shards)
    return Change(specs, added, rows_added=sum(shard.rows for _, shard in added))


def _by_partition(shards: Iterable[tuple[str, Shard]]) -> dict[partitions.PartitionValues, list[tuple[str, Shard]]]:
    """Groups by values instead of folders, because a dataset from Azure spells the final dot of a value as %2E."""
    grouped = defaultdict(list)
    for split, shard in sorted(shards, key=lambda split_and_shard: split_and_shard[0]):
        grouped[partitions.parse(shard.path)].append((split, shard))
    return grouped


def _has_same_shards(job: Job, old: list[tuple[str, Shard]], new: list[tuple[str, Shard]]) -> bool:
    """Returns whether a partition already has the new shards under other numbers, and they are intact.

    It then keeps them, so that running a daily job twice does not disturb pins and open readers.
    """

    def content(split: str, shard: Shard) -> tuple[object, ...]:
        _, _, digest = shard.path.rpartition("-")
        return split, digest, shard.rows, shard.bytes

    return [content(*pair) for pair in old] == [content(*pair) for pair in new] and are_intact(job, old)


def are_intact(job: Job, shards: Iterable[tuple[str, Shard]]) -> bool:
    """Reads the shards, which are given with their splits. Returns False if one is missing or damaged."""
    try:
        for split, shard in shards:
            for _ in read_shard(ShardFile(job.folder_of(split) / shard.path, shard.bytes, shard.rows), DamagePolicy()):
                pass
    except Error as error:
        if isinstance(error, TransientError) and not isinstance(error, MissingFileError):
            raise
        return False
    return True


def warn_of_empty_partitions(
    job: Job, stored: Mapping[str, Spec], total: Receipt, input_partitions: Collection[partitions.PartitionValues]
) -> None:
    """Warns if overwrite-partitions leaves old rows because the input has no rows for their partition."""
    spec = job.contract.spec
    old = {partitions.parse(shard.path) for stored_spec in stored.values() for shard in stored_spec.shards}
    new = {partitions.parse(shard.path) for _, shard in total.shards}
    keys = [spec.schema.field(name) for name in spec.partition_by]
    old_values, new_values = (partitions.typed_values(folders, keys) for folders in (old, new))

    empty = set()
    for folders in input_partitions:
        (values,) = partitions.typed_values([folders], keys)
        if values and not _any_includes(new_values, values) and _any_includes(old_values, values):
            empty.add(shlex.join(_format_condition(key, text) for key, text in folders if key in values))
    command = f"seqrecords drop {shlex.quote(str(job.output))}"
    for conditions_text in sorted(empty):
        warnings.warn(
            f"the input has no rows for {conditions_text}, so the old rows of that partition stay; to remove them, run"
            f" {command} {conditions_text}",
            stacklevel=2,
        )
    if old and not new and not any(partitions.typed_values(input_partitions, keys)):
        remedy = f"to remove a partition, run {command} KEY=VALUE" if keys else "to remove them, use --mode overwrite"
        warnings.warn(f"the input has no rows, so all old rows of {job.output} stay; {remedy}", stacklevel=2)


def _format_condition(key: str, text: str | None) -> str:
    """Returns the condition with which `drop` selects one value. After ==, it takes any text as it is."""
    if text is None:
        return f"{key}={partitions.NULL}"
    return f"{key}={text}" if text[:1].isalnum() else f"{key}=={text}"


def _any_includes(partition_values: list[dict[str, object]], wanted: dict[str, object]) -> bool:
    return any(wanted.items() <= values.items() for values in partition_values)
