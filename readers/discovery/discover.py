"""Finds what a source holds: converted datasets, or the data files of another tool."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import fs

from readers.discovery import commits, formats, huggingface, shard_sets, split_keys, splits
from readers.discovery.datasets import StoredDataset, group_by_dataset, whole_datasets
from readers.storage import committed, partitions
from readers.storage.listing import File, list_files
from readers.storage.locations import Location, locate
from readers.storage.stores import retry
from readers.storage.stores.store import open_bytes
from readers.tfds.folder import TfdsSplit, find_split
from readers.tfrecord.shards import ShardFile
from readers.threads import parallel_map
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError


@dataclass(frozen=True)
class Discovered:
    """What a source contains: either converted datasets or plain files, but never both."""

    datasets: list[StoredDataset] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    table_format: str | None = None  # PARQUET or IPC, if the files are not TFRecords.
    tfds: TfdsSplit | None = None  # Set if `files` are the shards of a TFDS folder.
    mixed_splits: splits.MixedSplits | None = None

    @property
    def shards(self) -> list[ShardFile]:
        """The files, if they are TFRecords."""
        if self.tfds:
            return self.tfds.shards
        return [ShardFile(file.location, file.size, partition=file.partition) for file in self.files] + [
            dataset.file_of(shard) for dataset in self.datasets for shard in dataset.shards
        ]

    @property
    def split_rules(self) -> frozenset[tuple[str, str]]:
        """The rule and the name of each converted dataset that is a split."""
        specs = (dataset.spec for dataset in self.datasets)
        return frozenset((spec.split_rule, spec.split) for spec in specs if spec.split_rule and spec.split)

    def with_outer_keys(self, keys: Collection[str]) -> "Discovered":
        """Lets the key=value folders of these keys count, even if they are above all sources."""

        def extend(partition: partitions.PartitionValues, path: str) -> partitions.PartitionValues:
            return tuple(({key: text for key, text in partitions.parse(path) if key in keys} | dict(partition)).items())

        if not keys:
            return self
        return replace(
            self,
            datasets=[replace(old, partition=extend(old.partition, f"{old.folder.path}/")) for old in self.datasets],
            files=[replace(old, partition=extend(old.partition, old.location.path)) for old in self.files],
        )


def as_locations(source: Any, filesystem: Any = None, retry_seconds: float = retry.DEFAULT_SECONDS) -> list[Location]:
    """Checks that `source` is a path, a list of paths or the bytes of a file, and returns their locations."""
    if isinstance(source, bytes | bytearray | memoryview | pa.Buffer):
        return [Location(open_bytes(pa.py_buffer(source)), "bytes", "the given bytes")]
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(
            f"a source is a path, URL or glob, a list of them, a Table or a DataFrame, not {type(source).__name__}"
        )
    if not paths:
        raise Error("there are no input files: the list of paths is empty")
    return locate(paths, filesystem, retry_seconds)


def discover(
    sources: Sequence[Location],
    *,
    split: str | None = None,
    version: int | None = None,
    allow_missing_spec: bool = False,
    exclude: Callable[[File], bool] | None = None,
) -> Discovered:
    """Finds the converted datasets or the data files that `sources` name.

    `version` chooses a commit of one converted dataset.
    With `allow_missing_spec`, the shards of a dataset that has lost its spec are returned as plain files.
    `exclude` tells which entries of a folder or glob to leave out.
    """
    if split is not None and not isinstance(split, str):
        raise UsageError(f"split is the name of one split, not {split!r}")
    if version is not None:
        if len(sources) > 1:
            raise UsageError("version is a commit of one dataset, so it goes with one folder")
        return _of_datasets(whole_datasets(sources, [committed.read_version(sources[0], version)]), split)

    distinct: dict[Location, Location] = {}
    for location in sources:
        distinct.setdefault(_resolve_folders(location), location)
    sources = list(distinct.values())
    inspect = partial(_inspect, is_alone=len(sources) == 1)
    infos, specs = zip(*parallel_map(inspect, sources, sources[0].max_requests), strict=True)
    if all(specs):  # A spec lists all shards of its dataset, so there is no need to list the folders.
        return _of_datasets(whole_datasets(sources, specs), split)

    entries = [entry for entry in list_files(sources, infos) if not (exclude and exclude(entry))]
    datasets, other_entries = group_by_dataset(entries, sources, allow_missing_spec)
    if datasets:
        if unknown := next((entry for entry in other_entries if entry.size and not entry.hidden), None):
            raise Error(f"{unknown.location} cannot be loaded together with the converted dataset {datasets[0].folder}")
        return _of_datasets(datasets, split)
    discovered = _of_files(other_entries, split)
    if not discovered.files and not discovered.tfds:
        raise Error(f"there are no data files in {', '.join(map(str, sources))}")
    return discovered


def _of_datasets(datasets: list[StoredDataset], split: str | None) -> Discovered:
    # The splits of a conversion go before a column that is named like splits.
    by_key = None if any(dataset.spec.split for dataset in datasets) else split_keys.select_datasets(datasets, split)
    datasets, mixed_splits = by_key or splits.select_datasets(datasets, split)
    return Discovered(datasets, mixed_splits=mixed_splits)


def _of_files(entries: list[File], split: str | None) -> Discovered:
    """Chooses the data among the files of other tools. A record that the writer left goes before the names."""
    entries = commits.select_committed(entries)
    files, has_splits = huggingface.select_data_files([entry for entry in entries if not entry.hidden], split)
    formats.refuse_other_content(files)
    if tfds := find_split(files, split):
        return Discovered(files=[File(shard.location, shard.size) for shard in tfds.shards], tfds=tfds)
    table_format = formats.detect_table_format(files)
    if table_format is None:
        files = formats.with_hidden_records(entries)
    mixed_splits = None
    if files and not has_splits:
        files, mixed_splits = split_keys.select_files(files, split) or splits.select_files(files, split)
    shard_sets.require_complete(files)
    if table_format:
        files = formats.without_empty_files(files)
    return Discovered(files=files, table_format=table_format, mixed_splits=mixed_splits)


def _resolve_folders(location: Location) -> Location:
    """Resolves the links to folders in a path. A link to a file counts as a file of its own, as in `list_files`."""
    if location.is_local and os.path.isfile(location.path):
        return location.parent.resolved() / location.name
    return location.resolved()


def _inspect(location: Location, is_alone: bool) -> tuple[fs.FileInfo, dict[str, Spec]]:
    """Returns what a path is, and its specs if it is the folder of a converted dataset."""

    def try_specs() -> dict[str, Spec] | Error:
        try:
            return committed.read_specs(location)
        except Error as error:  # It counts only if the path is a folder.
            return error

    # A path of an object store that is probably a folder is read as one meanwhile, to save two round trips.
    if is_alone and location.store.is_object_store and not re.search(r"[.*?[]", location.name):
        info, specs = location.run_together(location.info, try_specs)
    else:
        info, specs = location.info(), None
    if info.type != fs.FileType.Directory:
        return info, {}
    if isinstance(specs, Error):
        raise specs
    return info, committed.read_specs(location) if specs is None else specs
