"""Recognizes splits that are key=value folders, such as split=train beside split=test, and chooses among them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from posixpath import dirname

from readers.discovery.datasets import StoredDataset
from readers.discovery.splits import PURPOSES, MixedSplits
from readers.storage import layout, partitions
from readers.storage.listing import File
from readers.storage.locations import Location
from readers.storage.partitions import PartitionValues


def select_files(files: list[File], split: str | None) -> tuple[list[File], MixedSplits | None] | None:
    """Works like `splits.select_files`. Returns None if no key gives splits."""
    paths = {file.partition: file.path_in_folder for file in files if file.size}
    found = _find_splits(files[0].location.parent, paths if split else map(partitions.parse, paths.values()))
    if found is None:
        return None
    if split is None:
        return files, found
    chosen = layout.choose_splits(found.folder, found.names, split)
    return [file for file in files if split == layout.ALL_SPLITS or dict(file.partition).get(found.key) in chosen], None


def select_datasets(
    datasets: list[StoredDataset], split: str | None
) -> tuple[list[StoredDataset], MixedSplits | None] | None:
    """Works like `splits.select_datasets`. Returns None if no key gives splits."""
    values = (each for dataset in datasets for each in _partitions_of(dataset, with_named=split is not None))
    found = _find_splits(datasets[0].folder, values)
    if found is None or split == layout.ALL_SPLITS:
        return None
    if split is None:
        return datasets, found
    layout.choose_splits(found.folder, found.names, split)
    return [own for dataset in datasets if (own := _select_shards(dataset, found.key, split)).shards], None


def _find_splits(folder: Location, values: Iterable[PartitionValues]) -> MixedSplits | None:
    """Finds a key that has train and a usual name of held-out rows. So env=dev and env=test are no splits."""
    names_by_key = defaultdict(list)
    for key, text in dict.fromkeys(pair for each in values for pair in each):
        if text is not None:
            names_by_key[key].append(text)
    while "=" in folder.name:
        folder = folder.parent
    for key, names in names_by_key.items():
        if {PURPOSES[name.lower()] for name in names if name.lower() in PURPOSES} > {"train"}:
            return MixedSplits(folder, names, key)
    return None


def _partitions_of(dataset: StoredDataset, *, with_named: bool) -> Iterable[PartitionValues]:
    """Yields the values of each folder that has shards. Without `with_named`, only those below what the user named."""
    outer = dataset.partition if with_named or dataset.is_below_source else ()
    for folder in dict.fromkeys(f"{dirname(shard.path)}/" for shard in dataset.shards):
        beginnings = (folder[:length] for length in range(len(folder)))
        named = "" if with_named else next((text for text in beginnings if text in dataset.named_folders), folder)
        yield outer + partitions.parse(folder.removeprefix(named))


def _select_shards(dataset: StoredDataset, key: str, split: str) -> StoredDataset:
    if (key, split) in dataset.partition:
        return dataset
    shards = tuple(shard for shard in dataset.shards if (key, split) in partitions.parse(shard.path))
    # The replaced shards of a pin are found by a prefix. If the split has none, such a pin is refused.
    has_prefix = "" in dataset.prefixes and dataset.spec.partition_by[:1] == (key,)
    return replace(dataset, shards=shards, prefixes=(f"{partitions.folder_name(key, split)}/",) if has_prefix else ())
