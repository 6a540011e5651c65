"""Finds the converted datasets in a source, and the shards of them that the user asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from readers.storage import committed, layout, partitions
from readers.storage.listing import File, common_path_length
from readers.storage.locations import Location
from readers.tfrecord.shards import ShardFile
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard


@dataclass(frozen=True)
class StoredDataset:
    """A converted dataset, with the shards of it that the user asked for."""

    folder: Location
    spec: Spec
    shards: tuple[Shard, ...]
    partition: partitions.PartitionValues = ()  # The values of the key=value folders above `folder`.
    # The user asked for all shards whose paths start with one of these, including shards that an older spec lists.
    # There are none if a glob chose shards, because it cannot match those that have been replaced.
    prefixes: tuple[str, ...] = ("",)
    named_folders: frozenset[str] = frozenset({""})  # Like `prefixes`, but with the folders that a glob matched.
    is_below_source: bool = False  # Whether it was found in a folder that the user named.

    def file_of(self, shard: Shard) -> ShardFile:
        return ShardFile.in_dataset(self.folder, shard, self.partition)


def whole_datasets(folders: Sequence[Location], specs: Sequence[dict[str, Spec]]) -> list[StoredDataset]:
    """`specs` has, for each folder, the spec of each of its splits."""
    prefix_length = common_path_length(folders)
    datasets = [
        StoredDataset(folder / split, spec, spec.shards, partition, is_below_source=bool(split))
        for folder, by_split in zip(folders, specs, strict=True)
        for partition in [partitions.parse(f"{folder.path}/"[prefix_length:])]
        for split, spec in by_split.items()
    ]
    return _merge_aliases(datasets)


def group_by_dataset(
    entries: list[File], requested: Sequence[Location], allow_missing_spec: bool
) -> tuple[list[StoredDataset], list[File]]:
    """Returns the converted datasets in a listing, and the entries that belong to no dataset.

    A shard written by seqrecords belongs to the spec above it. That spec distinguishes committed shards from shards
    that are still being written.
    """
    specs: dict[Location, Spec | None] = {}
    shard_files: dict[Location, dict[str, File]] = {}  # For each dataset's folder, its files by relative path.
    # If the listing includes a spec, the user asked for that entire dataset.
    markers = [entry.location for entry in entries if entry.hidden]
    spec_files = {
        entry.location.parent: entry for entry in entries if entry.hidden and entry.location.name == layout.SPEC
    }
    entire_datasets = set(spec_files)
    other_files = []
    for file in entries:
        root = None
        if not file.hidden and layout.SHARD.fullmatch(file.location.name):
            root = _find_dataset_root(file.location.parent, specs, allow_missing_spec)
        if root is not None:
            shard_files.setdefault(root, {})[file.location.relative_to(root) or ""] = file
        elif file.hidden or not any(file.location.relative_to(folder) for folder in entire_datasets):
            other_files.append(file)

    # The markers show datasets that have no shard in the listing, and conversions that did not finish.
    split_parents = {folder.parent for folder in entire_datasets}
    for marker in markers:
        if marker.name == layout.WORK and marker.parent in split_parents:
            continue  # The folder above the splits needs no spec, because each split has its own.
        if marker.name in (layout.SPEC, layout.WORK):
            root = _find_dataset_root(marker.parent, specs, allow_missing_spec)
            if root is not None:
                shard_files.setdefault(root, {})

    datasets = []
    for root, files in shard_files.items():
        spec = specs[root]
        assert spec is not None
        dataset = _select_shards(root, spec, files, requested, entire=root in entire_datasets)
        datasets.append(replace(dataset, is_below_source=root in spec_files and "/" in spec_files[root].path_in_folder))
    return _merge_aliases(datasets), other_files


def _merge_aliases(datasets: list[StoredDataset]) -> list[StoredDataset]:
    """Merges the datasets that are one folder, reached through different links, so that no shard is read twice."""
    merged: dict[tuple[Location, partitions.PartitionValues], StoredDataset] = {}
    for dataset in datasets:
        key = (dataset.folder.resolved(), dataset.partition)
        if first := merged.get(key):
            selected = {*first.shards, *dataset.shards}
            shards = tuple(shard for shard in first.spec.shards if shard in selected)
            prefixes, named_folders = first.prefixes + dataset.prefixes, first.named_folders | dataset.named_folders
            dataset = replace(first, shards=shards, prefixes=prefixes, named_folders=named_folders)
        merged[key] = dataset
    return list(merged.values())


def _select_shards(
    root: Location, spec: Spec, files: dict[str, File], requested: Sequence[Location], *, entire: bool
) -> StoredDataset:
    """Returns the dataset at `root`, with the committed shards that the user asked for.

    `files` has the dataset's shard files that are in the listing, by their path relative to `root`.
    """
    listed = {shard.path for shard in spec.shards}
    listed_folders = layout.parent_folders(listed)

    def follow_links(path: str) -> str:
        """Returns the real path of an alias inside the dataset, such as day=latest for day=2."""
        if path in listed or path in listed_folders:
            return path
        return (root / path).resolved().relative_to(root.resolved()) or path

    files = {follow_links(path): file for path, file in files.items()}
    for path, file in files.items():
        if file.named and path not in listed:
            raise Error(f"{file.location} is not among the shards that {root / layout.SPEC} lists")

    # A partition's folder selects every shard that the spec lists in it, so that a missing file is noticed.
    requested_paths = [follow_links(inside) for location in requested if (inside := location.relative_to(root))]
    prefixes = ("",) if entire else tuple(f"{path}/" for path in requested_paths if path not in files)
    shards = tuple(shard for shard in spec.shards if shard.path in files or shard.path.startswith(prefixes))
    by_glob = {path: file for path, file in files.items() if not file.named and not path.startswith(prefixes)}
    named_folders = frozenset({*prefixes, *(path.removesuffix(file.path_in_folder) for path, file in by_glob.items())})

    outer_partition: partitions.PartitionValues = ()
    if files:
        # A file's last partition keys are those of the dataset. The keys before them come from folders above `root`.
        partition = next(iter(files.values())).partition
        outer_partition = partition[: max(len(partition) - len(spec.partition_by), 0)]
    return StoredDataset(root, spec, shards, outer_partition, () if by_glob else prefixes, named_folders)


def _find_dataset_root(
    folder: Location, specs: dict[Location, Spec | None], allow_missing_spec: bool
) -> Location | None:
    """Returns the nearest folder that has a spec, searching upward through key=value folders.

    `specs` caches the spec of each folder that has been visited.
    """
    if folder not in specs:
        specs[folder] = committed.read_spec(folder)
        if not specs[folder] and _is_unfinished(folder, allow_missing_spec):
            raise Error(f"{folder} has no {layout.SPEC}, so its conversion did not finish; run that again")
    if specs[folder]:
        return folder
    return _find_dataset_root(folder.parent, specs, allow_missing_spec) if "=" in folder.name else None


def _is_unfinished(folder: Location, allow_missing_spec: bool) -> bool:
    """Returns whether a folder that has no spec is the output of an unfinished conversion.

    A spec that the user passes (`allow_missing_spec`) can replace a lost spec, but not a spec that was never written.
    """
    if (folder / layout.WORK).exists():
        return True
    if not (folder / layout.INDEXES).exists():
        return False
    # The work folder of a conversion with splits is in the parent of the splits.
    return not allow_missing_spec or (not folder.is_bucket and (folder.parent / layout.WORK).exists())
