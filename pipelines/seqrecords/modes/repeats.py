"""Keeps the ledger of what was read, and finds the input of an append that an earlier write has read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import accumulate

from readers.storage import partitions
from readers.storage.snapshot import FileGroup, FileId, Ledger
from readers.threads import parallel_map
from seqcodecs import Error
from seqrecords.commit.changes import owner_of
from seqrecords.modes.fingerprints import InputFile, checksum, source_path

# A write reads at most this much of its input a second time, to recognize it even after a `touch` or a new upload.
_MAX_LOCAL_BYTES = 1_000_000_000
_MAX_REMOTE_BYTES = 64_000_000

_REMEDY = "give a new --append-id"
# In place of the partitions of a file whose rows were all set aside or deleted. An append leaves such a file out.
_NOWHERE = "-"


def add_checksums(files: Mapping[InputFile, FileId]) -> dict[InputFile, FileId]:
    """Returns the ids with a checksum of as many files as the limits allow."""
    by_size = sorted((file for file in files if file.stamp.version), key=lambda file: file.stamp.size)
    costs = (file.stamp.size / (_MAX_LOCAL_BYTES if file.location.is_local else _MAX_REMOTE_BYTES) for file in by_size)
    small = [file for file, cost in zip(by_size, accumulate(costs), strict=True) if cost <= 1]
    checksums = dict(zip(small, parallel_map(checksum, small), strict=True))
    return {file: file_id._replace(content=checksums.get(file, "")) for file, file_id in files.items()}


def find_known(ledger: Ledger, files: Mapping[InputFile, FileId], recipe: str) -> list[InputFile]:
    """Returns the files that an earlier write has read. Raises an error if leaving them out may not be what is meant.

    `recipe` is a digest of the transform and the columns.
    """
    by_outline = defaultdict(list)
    for group in ledger.groups:
        for earlier in group.files:
            by_outline[earlier.outline].append((earlier, group))

    def find_groups(file: InputFile) -> list[FileGroup]:
        now = files[file]
        similar = by_outline.get(now.outline, [])
        if not now.content and any(earlier.content and not now.is_unchanged(earlier) for earlier, _ in similar):
            now = now._replace(content=checksum(file))
        equal = [(old, group) for old, group in similar if now.is_unchanged(old) or old.content == now.content != ""]
        groups = [group for earlier, group in equal if earlier.path == now.path]
        if equal and not groups:
            raise Error(
                f"an earlier write has read a file of another name with the content of {file.location}. Leave it out,"
                f" or to add its rows again, {_REMEDY}"
            )
        if not groups and any(earlier.path == now.path and not earlier.content for earlier, _ in similar):
            raise Error(
                f"{file.location} has the size and the footer of a file that an earlier write has read, but was written"
                f" again, and is too large to have been compared. Leave it out, or to add its rows, {_REMEDY}"
            )
        if groups and all(group.recipe != recipe for group in groups):
            raise Error(
                f"an earlier write has read {file.location} with another transform or other columns. Leave it out, or"
                f" to add its rows again, {_REMEDY}"
            )
        return groups

    found = dict(zip(files, parallel_map(find_groups, list(files)), strict=True))
    known = [file for file in files if found[file]]
    paths = {file_id.path for file_id in files.values()}
    vacated = {old.place for group in ledger.groups for old in group.files if old.place and old.path not in paths}
    for file, file_id in files.items():
        if not found[file] and file_id.place in vacated and owner_of(file.location.name):
            raise Error(
                f"{file.location} seems to be a compaction of shards that an earlier write has read. Name only the new"
                f" shards, or to add all rows, {_REMEDY}"
            )
    if files and len(known) == len(files) and not any(group.partitions for file in files for group in found[file]):
        raise Error(
            f"an earlier write has read {known[0].location} and any other input file, but their rows were dropped or"
            f" replaced since. To add them again, {_REMEDY}"
        )
    return known


def has_all(ledger: Ledger, files: Iterable[FileId]) -> bool:
    outlines = {(old.path, old.outline) for group in ledger.groups for old in group.files}
    return all((file_id.path, file_id.outline) in outlines for file_id in files)


def refuse_known_rows() -> Error:
    return Error(f"an earlier write had the same rows, so this may be a repeat of it. To add them anyway, {_REMEDY}")


def require_new_to_sources(ledger: Ledger, files: Iterable[InputFile]) -> None:
    """Refuses a file that a write from before the log may have read: it is in that write's source, and is older."""
    for file in files if ledger.sources else ():
        name = source_path(file.location)
        for source, read in ledger.sources.items():
            is_inside = f"{name}/".startswith(f"{source}/") or fnmatchcase(f"{name}/", f"{source}/*")
            if is_inside and (file.location.info().mtime_ns or 0) / 1e9 < read + 1:  # That time is in whole seconds.
                raise Error(
                    f"an earlier release of seqrecords has read {source}, probably with {file.location}, but kept no"
                    f" list of files. Name only the new files, or to add all, {_REMEDY}"
                )


def record(
    ledger: Ledger, append_id: str | None, rows: str, recipe: str, files: Iterable[tuple[FileId, Collection[str]]]
) -> Ledger:
    """Adds a write. `files` has each input file that had rows, with the folders of the partitions that got them."""
    by_partitions = defaultdict(list)
    for file_id, folders in files:
        names = {_name(partitions.parse(folder)) for folder in folders} or {_NOWHERE}
        by_partitions[tuple(sorted(names))].append(file_id)
    groups = [FileGroup(recipe, list(names), ids) for names, ids in by_partitions.items()]
    return replace(
        ledger,
        append_ids=ledger.append_ids if append_id is None else [*ledger.append_ids, append_id],
        rows=ledger.rows if rows in ledger.rows else [*ledger.rows, rows],
        groups=[*ledger.groups, *(group for group in groups if group not in ledger.groups)],
    )


def without_partitions(
    ledger: Ledger, removed: Iterable[partitions.PartitionValues], *, by_delete: bool = False
) -> Ledger:
    """Forgets partitions. After a delete, unlike after a drop, appending their files again is no error."""
    names = set(map(_name, removed))

    def remaining(group: FileGroup) -> list[str]:
        left = [name for name in group.partitions if name not in names]
        return [_NOWHERE] if by_delete and group.partitions and not left else left

    return replace(ledger, groups=[replace(group, partitions=remaining(group)) for group in ledger.groups])


def with_partitions(ledger: Ledger, new: Iterable[partitions.PartitionValues]) -> Ledger:
    """Returns the ledger after the rows were divided by other keys, so that any partition may have those of a file."""
    names = sorted(set(map(_name, new)))
    return replace(ledger, groups=[replace(group, partitions=group.partitions and names) for group in ledger.groups])


def _name(values: partitions.PartitionValues) -> str:
    return "/".join(partitions.folder_name(key, text) for key, text in values)
