"""Decides how the input and the output of a conversion may overlap."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from readers.discovery.discover import Discovered, as_locations, discover
from readers.storage import layout
from readers.storage.listing import File
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqrecords.commit.changes import OutdatedError
from seqrecords.commit.state import read_snapshot
from seqrecords.job.options import Options


def is_in_folder(folder: Location, location: Location) -> bool:
    """Returns whether the location is the folder or is inside it, also through links."""
    return _is_inside(folder, location) or _is_inside(folder.resolved(), location.resolved())


def _is_inside(folder: Location, location: Location) -> bool:
    return (location / "_").relative_to(folder) is not None  # With a child, it is also true for the folder itself.


def _is_in_place(sources: list[Location], output: Location, options: Options) -> bool:
    """Returns whether the input is exactly the dataset that the output has. Only an overwrite may do that."""
    if any(source.resolved() != output.resolved() for source in sources):
        return False
    splits = sorted(read_snapshot(output).specs)
    if not splits:
        return False
    if options.mode != "overwrite":
        raise Error(f"the output {output} is also the input; choose another folder, or --mode overwrite to replace it")
    if options.input_split not in (None, layout.ALL_SPLITS) or options.input_split in splits:
        raise Error(f"the output {output} holds the input, and its other splits would be lost; choose another folder")
    if splits != [""] and not options.split and options.input_split is None:
        raise Error(
            f"the output {output} is also the input, and its splits {', '.join(splits)} would be merged; give --split"
            " and --split-by, or --input-split all"
        )
    return True


@contextmanager
def outdated_by_compaction(source: Any, output: Location, options: Options) -> Iterator[None]:
    """Marks the failure of a conversion in place as outdated, if other shards now hold the same rows."""
    is_path = isinstance(source, str | os.PathLike)
    if options.mode != "overwrite" or not is_path or as_locations(source)[0].resolved() != output.resolved():
        yield
        return
    version = read_snapshot(output).version
    try:
        yield
    except Error as error:
        with suppress(TransientError):
            now = read_snapshot(output.with_brief_retries())
            if now.rows_version <= version < now.version:
                raise OutdatedError(f"{output} was compacted while it was converted; run this again") from error
        raise


def discover_input(sources: list[Location], output: Location, options: Options) -> Discovered:
    """Finds the files of the sources. The output may be inside a source, but no input may be inside the output."""
    if _is_in_place(sources, output, options):
        return discover(sources, split=layout.ALL_SPLITS)
    _require_outside(output, sources)
    own_shards: list[File] = []

    def is_own(entry: File) -> bool:
        is_shard = bool(layout.SHARD.fullmatch(entry.location.name))
        own = (is_shard or entry.hidden) and is_in_folder(output, entry.location)
        if own and is_shard:
            own_shards.append(entry)
        return own

    discovered = discover(sources, split=options.input_split, exclude=is_own)
    _require_outside(output, (file.location for file in discovered.files))
    folders = [dataset.folder for dataset in discovered.datasets]
    for folder in folders:
        inside = output.resolved().relative_to(folder.resolved())
        if inside and "=" in inside.partition("/")[0]:
            raise Error(f"the output {output} is a partition's folder in the input {folder}; choose another folder")
    # A dataset's folder gives only the shards that its spec lists. Any other folder would give the output's too.
    is_beside = own_shards and not any(is_in_folder(source, output) for source in sources if source in folders)
    if any(is_in_folder(output, folder) for folder in folders) or (
        folders and is_beside and read_snapshot(output).specs
    ):
        raise Error(
            f"the output {output} is one of the datasets in the input; choose another folder, or name the input's"
            " datasets one by one"
        )
    return discovered


def _require_outside(output: Location, locations: Iterable[Location]) -> None:
    resolved = output.resolved()
    for location in locations:
        if _is_inside(output, location) or _is_inside(resolved, location.resolved()):
            raise Error(f"the output {output} holds the input {location}; records need a folder of their own")
