"""Tells converted datasets, other tools' TFRecords and Parquet apart, by their content."""

import os
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from readers.storage import layout, partitions
from readers.storage.listing import File, Listing, list_files, shared_length
from readers.storage.locations import Location, MemoryFileSystem, locate
from readers.tfrecord.decompress import sniff
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError
from seqcodecs.spec import Shard
from seqcodecs.wire.records import HEADER_BYTES


@dataclass(frozen=True)
class StoredDataset:
    """A converted dataset, and those of its shards that were asked for."""

    folder: Location
    spec: Spec
    shards: tuple[Shard, ...]
    partition: partitions.PartitionValues = ()  # From the key=value folders above it.


@dataclass(frozen=True)
class Discovered:
    """Either datasets or files."""

    datasets: list[StoredDataset] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    is_parquet: bool = False


def as_locations(source: Any, filesystem: Any = None) -> list[Location]:
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(
            f"a source is a path, URL or glob, a list of them, or a pyarrow Table, not {type(source).__name__}"
        )
    if not paths:
        raise Error("there are no input files: the list of paths is empty")
    return locate(paths, filesystem)


def discover(source: Any, filesystem: Any = None, *, unfinished_ok: bool = False) -> Discovered:
    if isinstance(source, bytes | bytearray | memoryview | pa.Buffer):
        data = pa.py_buffer(source)
        return _of_files([File(Location(MemoryFileSystem(data), "bytes", "the given bytes"), data.size, named=True)])
    locations = list(dict.fromkeys(as_locations(source, filesystem)))
    # A dataset's spec says all, so its folder is not listed.
    specs = [None if location.info().is_file else layout.read_spec(location) for location in locations]
    if all(specs):
        shared = shared_length(locations)
        pairs = zip(locations, filter(None, specs), strict=True)
        return Discovered(
            [StoredDataset(at, spec, spec.shards, partitions.parse(f"{at.path}/"[shared:])) for at, spec in pairs]
        )
    listing = list_files(locations)
    datasets, others = _group_by_dataset(listing, locations, unfinished_ok)
    if datasets and (stranger := next((file for file in others if file.size), None)):
        raise Error(f"{stranger.location} cannot be loaded together with the converted dataset {datasets[0].folder}")
    if not datasets and not others:
        raise Error(f"there are no data files in {', '.join(map(str, locations))}")
    return Discovered(datasets) if datasets else _of_files(others)


def _of_files(files: list[File]) -> Discovered:
    for file in files:
        head = file.location.read(HEADER_BYTES) if file.size else None
        if head and head.startswith((b"PAR1", b"PARE")) and sniff(head) is None:
            return Discovered(files=files, is_parquet=True)
        if head and sniff(head) is not None:
            return Discovered(files=files)
    if stranger := next((file for file in files if file.size), None):
        raise Error(f"{stranger.location} is neither Parquet nor TFRecord, or is damaged at byte 0")
    return Discovered(files=files)


def _group_by_dataset(
    listing: Listing, named: list[Location], unfinished_ok: bool
) -> tuple[list[StoredDataset], list[File]]:
    """Shards of ours belong to the spec above them, which tells the committed from those being written."""
    owners: dict[Location, Spec | None] = {}
    members: dict[Location, dict[str, File]] = {}
    whole = {marker.parent for marker in listing.markers if marker.name == layout.SPEC}
    others = []
    for file in listing.files:
        top = (
            _owner(file.location.parent, owners, unfinished_ok) if layout.SHARD.fullmatch(file.location.name) else None
        )
        if top is not None:
            members.setdefault(top, {})[file.location.relative_to(top) or ""] = file
        elif not any(file.location.relative_to(dataset) for dataset in whole):
            others.append(file)
    above_splits = {dataset.parent for dataset in whole}
    for marker in listing.markers:
        if marker.name == layout.WORK and marker.parent in above_splits:
            continue  # Each split has its own spec.
        if marker.name in (layout.SPEC, layout.WORK) and (top := _owner(marker.parent, owners, unfinished_ok)):
            members.setdefault(top, {})
    datasets = []
    for top, files in members.items():
        spec = owners[top]
        assert spec is not None
        committed = {shard.path for shard in spec.shards}
        if stray := next((file for path, file in files.items() if file.named and path not in committed), None):
            raise Error(f"{stray.location} is not among the shards that {top / layout.SPEC} lists")
        # A partition's folder stands for all the shards that belong in it, so that a missing one is noticed.
        folders = tuple(f"{path}/" for place in named if (path := place.relative_to(top)) and path not in files)
        shards = tuple(s for s in spec.shards if top in whole or s.path in files or s.path.startswith(folders))
        above = next((f.partition[: max(len(f.partition) - len(spec.partition_by), 0)] for f in files.values()), ())
        datasets.append(StoredDataset(top, spec, shards, above))
    return datasets, others


def _owner(place: Location, owners: dict[Location, Spec | None], unfinished_ok: bool) -> Location | None:
    if place not in owners:
        owners[place] = layout.read_spec(place)
        if not owners[place] and _is_unfinished(place, unfinished_ok):
            raise Error(f"{place} has no {layout.SPEC}, so its conversion did not finish; run that again")
    if owners[place]:
        return place
    return _owner(place.parent, owners, unfinished_ok) if "=" in place.name else None


def _is_unfinished(place: Location, unfinished_ok: bool) -> bool:
    """For a folder with no spec. A given spec may stand in for one that was lost, but not for one never written."""
    if (place / layout.WORK).exists():
        return True
    return (place / layout.INDEXES).exists() and (not unfinished_ok or (place.parent / layout.WORK).exists())
