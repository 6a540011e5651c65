"""Decides what each --mode makes of the newest snapshot and the new shards, or why it refuses them."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from posixpath import basename

import pyarrow as pa

from readers.storage import partitions
from readers.storage.locations import Location
from readers.storage.partitions import PartitionValues
from readers.storage.snapshot import FileId, Ledger, Snapshot
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard
from seqrecords.commit.changes import Change, End, OutdatedError, count_rows, owner_of, with_shards
from seqrecords.job.conditions import format_partition, select_partitions
from seqrecords.job.job import Job, Receipt
from seqrecords.modes import repeats
from seqrecords.modes.fingerprints import InputFile, append_digest, identify, rows_digest, source_path

APPENDING_MODES = ("append", "overwrite-partitions")

Shards = list[tuple[str, Shard]]
"""Shards with their splits."""


@dataclass(frozen=True)
class Intent:
    """What a conversion means to do, beyond its options."""

    files: Mapping[InputFile, FileId]  # Those that it converts.
    left_out: Collection[InputFile]  # Those that an earlier write has read.
    sources: Sequence[str]
    recipe: str  # A digest of the transform and the columns.
    read_version: int | None = None  # For a conversion in place, the version that is its input.
    follows_commit: bool = False  # A run of this command made the last commit, and was stopped in its clean-up.
    always_appends: bool = False  # An append adds its rows even if they were added before.
    may_be_dynamic: bool = False  # An overwrite may be meant to replace only the partitions that get rows.


def plan_change(
    snapshot: Snapshot, job: Job, intent: Intent, total: Receipt, spec: Spec, are_intact: Callable[[Shards], bool]
) -> Change:
    """`spec` is the parse spec of the result. `are_intact` reads stored shards."""
    mode, ledger = job.options.mode, snapshot.ledger
    try:
        old = snapshot.parse_specs(job.output)
    except Error:
        if mode != "overwrite":  # That may replace a damaged spec.
            raise
        old = {}
    if old and mode in ("error", "ignore"):
        if mode == "ignore" or (intent.follows_commit and ledger.rows == [rows_digest(total)]):
            return Change()
        raise dataset_exists_error(job.output)
    if intent.left_out and not repeats.has_all(ledger, map(identify, intent.left_out)):
        raise OutdatedError(f"another write has replaced {job.output} meanwhile; run this again")
    if mode == "append" and total.shards and _is_repeat(snapshot, old, job, intent, total):
        return Change()

    stored = [(split, shard) for split in sorted(old) for shard in old[split].shards]
    added = total.shards
    if mode == "append":
        shards = stored + added
    elif mode == "overwrite-partitions":
        # A partition that gets new rows in any split is replaced in all splits.
        before, after = _by_partition(stored), _by_partition(added)
        replaced = _choose_replaced(job, intent, total, before, after)
        replaced -= {values for values in after if _are_same(before.get(values, []), after[values], are_intact)}
        added = [(split, shard) for split, shard in added if partitions.parse(shard.path) in replaced]
        shards = [(split, shard) for split, shard in stored if partitions.parse(shard.path) not in replaced] + added
        ledger = repeats.without_partitions(ledger, replaced)
    else:
        ledger = _check_overwrite(snapshot, old, job, intent, _by_partition(stored), _by_partition(added))
        shards, added = (stored, []) if _are_same(stored, added, are_intact) else (added, added)

    appends = next(iter(old.values())).appends if old and mode in APPENDING_MODES else ()
    had_rows = bool(total.shards or total.bad_rows)
    if had_rows and mode == "append" and not intent.always_appends:
        appends += (append_digest(list(intent.files), job.options, total),)
    spec = replace(spec, split_rule=job.options.split_rule, appends=appends)
    new = {
        split: with_shards(replace(spec, split=split or None), [shard for name, shard in shards if name == split])
        for split in job.options.splits
    }
    if had_rows:
        files = intent.files.items() if intent.read_version is None else ()
        routes = [
            (file_id, total.partitions[name])
            for file, file_id in files
            if (name := str(file.location)) in total.partitions
        ]
        ledger = repeats.record(ledger, job.options.append_id, rows_digest(total), intent.recipe, routes)
    shuts_out = End.REPLACED if mode in ("error", "overwrite") else None
    return Change(old, new, sum(shard.rows for _, shard in added), ledger, shuts_out)


def dataset_exists_error(output: Location) -> Error:
    return Error(f"{output} already holds a dataset; choose another folder, or --mode overwrite, append or ignore")


def _is_repeat(snapshot: Snapshot, old: Mapping[str, Spec], job: Job, intent: Intent, total: Receipt) -> bool:
    """Returns whether an append has been done. Raises an error if it may have been."""
    ledger = snapshot.ledger
    if job.options.append_id is not None or intent.always_appends:
        return job.options.append_id in ledger.append_ids
    if known := repeats.find_known(ledger, intent.files, intent.recipe):
        if len(known) < len(intent.files):
            raise OutdatedError(f"another write has appended {known[0].location} meanwhile; run this again")
        return True
    if rows_digest(total) in ledger.rows:
        raise repeats.refuse_known_rows()
    # The ledger lacks the appends from before the log.
    if any(append_digest(list(intent.files), job.options, total) in spec.appends for spec in old.values()):
        if not intent.files:
            raise repeats.refuse_known_rows()
        return True
    repeats.require_new_to_sources(ledger, intent.files)
    return False


def _check_overwrite(
    snapshot: Snapshot,
    old: Mapping[str, Spec],
    job: Job,
    intent: Intent,
    before: Collection[PartitionValues],
    after: Collection[PartitionValues],
) -> Ledger:
    """Checks that the old rows are meant to go. Returns what the folder still knows of earlier writes."""
    if before and not after:
        raise Error(
            f"the input has no rows, so it does not replace the {count_rows(old):,} of {job.output}. If that is meant,"
            " remove the folder first"
        )
    keys = next((spec.partition_by for spec in old.values()), ())
    has_keys = keys and set(keys) <= set(job.written_schema.names) and job.options.partition_by in (None, keys)
    if intent.may_be_dynamic and has_keys and (others := [values for values in before if values not in after]):
        raise Error(
            f"this overwrite would remove {shlex.join(format_partition(others[0]))} of {job.output}, which gets no"
            " rows, and a data source cannot see the settings of the session. Give the option"
            ' partitionOverwriteMode: "dynamic" keeps such partitions, and "static" removes them'
        )
    if intent.read_version is None:
        return Ledger()
    if snapshot.rows_version > intent.read_version:
        raise Error(f"another write changed the rows of {job.output} while they were converted; run this again")
    if keys == job.contract.spec.partition_by:
        return snapshot.ledger
    return repeats.with_partitions(snapshot.ledger, after)


def _choose_replaced(
    job: Job,
    intent: Intent,
    total: Receipt,
    before: dict[PartitionValues, Shards],
    after: dict[PartitionValues, Shards],
) -> set[PartitionValues]:
    """Returns the partitions that overwrite-partitions replaces, if it is certain that they are meant."""
    spec = job.contract.spec
    keys = pa.schema([spec.schema.field(name) for name in spec.partition_by])
    if job.options.replace is not None:
        chosen = select_partitions(job.options.replace, keys, [*before, *after])
        for origin, folders in total.partitions.items():
            if outside := sorted(folder for folder in folders if partitions.parse(folder) not in chosen):
                raise Error(f"{origin} has a row of the partition {outside[0][:-1]}, which --replace does not name")
        return chosen

    typed = dict(zip([*before, *after], partitions.typed_values([*before, *after], keys), strict=True))
    named: dict[PartitionValues, bool] = {}  # The folders of the input, and whether the input has all of each.
    names = {job.options.name_in_input(key): key for key in keys.names}
    for file in intent.files:
        folder = tuple((names[key], text) for key, text in partitions.parse(file.location.path) if key in names)
        (wanted,) = partitions.typed_values([folder], keys)
        for values in map(partitions.parse, total.partitions.get(str(file.location), ())):
            if not wanted.items() <= typed[values].items():
                raise Error(
                    f"{file.location} has a row of {shlex.join(format_partition(values))}, though its folder says"
                    " otherwise. Filter it out, or append it. With --replace, it would replace that whole partition"
                )
        if wanted:
            named[folder] = named.get(folder) or _is_whole_folder(file, names, intent.sources)

    for folder, wanted in zip(named, partitions.typed_values(named, keys), strict=True):
        inside = {values for values in typed if wanted.items() <= typed[values].items()}
        if inside and inside.isdisjoint(after):
            conditions = shlex.join(format_partition(folder))
            raise Error(f"the input has no rows for {conditions}. To remove its old rows, give --replace {conditions}")
        if named[folder]:
            before = {values: shards for values, shards in before.items() if values not in inside}
    for values in before.keys() & after.keys():
        rows_before, rows = (sum(shard.rows for _, shard in shards[values]) for shards in (before, after))
        if 10 * rows < rows_before:
            conditions = shlex.join(format_partition(values))
            raise Error(
                f"the partition {conditions} of {job.output} would go from {rows_before:,} rows to {rows:,}. If that is"
                f" meant, name all partitions to replace, as in --replace {conditions}"
            )
    return set(after)


def _is_whole_folder(file: InputFile, keys: Collection[str], sources: Iterable[str]) -> bool:
    """Returns whether a source is the folder of the file's partition or is above it, and not only a part of it."""
    folder = source_path(file.location)
    while folder and not any(key in keys for key, _ in partitions.parse(f"{basename(folder)}/")):
        folder = folder.rpartition("/")[0]
    return any(f"{folder}/".startswith(f"{source.rstrip('/')}/") for source in sources)


def _by_partition(shards: Iterable[tuple[str, Shard]]) -> dict[PartitionValues, Shards]:
    """Groups by values instead of folders, because a dataset from Azure spells the final dot of a value as %2E."""
    grouped = defaultdict(list)
    for split, shard in shards:
        grouped[partitions.parse(shard.path)].append((split, shard))
    return dict(grouped)


def _are_same(old: Shards, new: Shards, are_intact: Callable[[Shards], bool]) -> bool:
    """Returns whether the new shards are already there under other names, and intact.

    The old ones then stay, so that running a job twice does not disturb pins and open readers.
    """

    def contents(shards: Shards) -> list[tuple[object, ...]]:
        return [
            (split, partitions.parse(shard.path), shard.path.rpartition("-")[2].replace(owner_of(shard.path) or "", ""))
            for split, shard in sorted(shards, key=lambda split_and_shard: split_and_shard[0])
        ]

    return contents(old) == contents(new) and are_intact(old)
