"""Makes a saved spec give the rows that it was saved from, or fail.

The spec of a converted dataset lists its shards, which may be current or kept. That of other files has their digest.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from posixpath import basename

from readers.discovery.datasets import StoredDataset
from readers.sources.base import Source
from readers.sources.records import RecordSource
from readers.sources.table_files import TableFilesSource
from readers.storage import committed, layout, log
from readers.storage.locations import Location
from readers.storage.snapshot import short_digest
from readers.threads import parallel_map
from seqcodecs import Error, Spec
from seqcodecs.merge import require_same_meaning
from seqcodecs.spec import Shard


def digest_request(sources: Sequence[Location], split: str | None, where: object) -> str:
    """Covers the arguments of `load` that choose the files."""
    paths = [(source.store.kind, source.resolved().path) for source in sources]
    is_in_memory = sources[0].store.kind == "memory"
    return "" if is_in_memory else short_digest(json.dumps([paths, split, str(where)]).encode())


def pin_files(spec: Spec, source: Source, request: str) -> Spec:
    """Adds the digests of the files. A sample of records says nothing about all rows, so its spec gets none."""
    if not request or spec.rows is None:
        return spec
    assert isinstance(source, RecordSource | TableFilesSource)
    return replace(spec, pin=(request, source.content_digest[:32]))


def require_pinned_files(spec: Spec, source: Source, request: str, sources: Sequence[Location]) -> None:
    """Raises if the spec was saved from these very paths, and their files have changed since.

    A spec of other paths gives only types and shapes, as that of the training data does for the evaluation.
    """
    if request in spec.pin and pin_files(spec, source, request).pin != spec.pin:
        raise Error(
            f"the files in {', '.join(map(str, sources[:3]))} have changed since the given spec was saved from them,"
            " and only a converted dataset keeps its earlier rows. To use the spec just for its types and shapes,"
            ' remove "pin" from its JSON'
        )


def find_pinned_shards(pinned: Spec, datasets: list[StoredDataset]) -> tuple[list[tuple[StoredDataset, Shard]], bool]:
    """Returns the pinned shards that the user asked for, and whether a later write has replaced any pinned shard.

    Shards are compared by name, which contains a digest of their records. Unlike the path, the name is the same in the
    spec of one split and in the spec of all splits.
    """
    folder = datasets[0].folder
    if not pinned.shards and pinned.rows != 0:
        raise Error(f"the given spec lists no shards, so it is not one that {folder} had; leave it out")
    positions = {basename(shard.path): position for position, shard in enumerate(pinned.shards)}
    current_names = {basename(shard.path) for dataset in datasets for shard in dataset.spec.shards}
    replaced = [_without_split(shard) for shard in pinned.shards if basename(shard.path) not in current_names]

    selected = []
    missing = replaced
    for dataset in datasets:
        kept = _find_kept(dataset.folder, missing)
        missing = _without(missing, kept)
        if kept and not dataset.prefixes:
            raise Error(f"a later write replaced shards of the given spec; to read them, load {dataset.folder} itself")
        shards = [shard for shard in dataset.shards if basename(shard.path) in positions]
        shards += [shard for shard in kept if shard.path.startswith(dataset.prefixes)]
        selected += [(dataset, shard) for shard in sorted(shards, key=lambda shard: positions[basename(shard.path)])]
    for former_folder in _find_former_folders(datasets) if missing else ():
        kept = _find_kept(former_folder, missing)
        missing = _without(missing, kept)
        selected += [(replace(datasets[0], folder=former_folder), shard) for shard in kept]
    if replaced:  # The order of the datasets may have changed too: a split that is now empty is found last.
        selected.sort(key=lambda dataset_and_shard: positions[basename(dataset_and_shard[1].path)])
    if missing:
        raise Error(
            f"the given spec lists the shard {basename(missing[0].path)}, which {folder} does not have: it is another"
            " dataset's spec, or the data was overwritten. Writes with --keep leave replaced shards readable for a"
            " while"
        )
    return selected, bool(replaced)


def require_types_as_written(pinned: Spec, current: Spec, folder: Location, has_kept_shards: bool) -> None:
    """Refuses a pin whose types were edited. If they differ from the current ones, an overwrite may be the cause."""
    try:
        require_same_meaning(pinned, current, str(folder))
        return
    except Error as error:
        refusal = None if has_kept_shards else error
    names = {basename(shard.path) for shard in pinned.shards}
    output, newest = committed.find_history(folder)
    for version in range(newest.version, 0, -1):
        snapshot = log.read_version(output, newest, version)
        if snapshot is None:  # It has expired, and so have all before it.
            break
        for spec in snapshot.parse_specs(output).values():
            if any(basename(shard.path) in names for shard in spec.shards):
                try:
                    return require_same_meaning(pinned.without_casts(), spec, str(folder))
                except Error as error:
                    refusal = error
    if refusal and names:
        raise refusal


def _without_split(shard: Shard) -> Shard:
    """Returns the shard with the path that it has in the spec of its own split."""
    *folders, name = shard.path.split("/")
    return replace(shard, path="/".join([*(folder for folder in folders if "=" in folder), name]))


def _without(shards: list[Shard], others: list[Shard]) -> list[Shard]:
    excluded = set(others)
    return [shard for shard in shards if shard not in excluded]


def _find_former_folders(datasets: list[StoredDataset]) -> list[Location]:
    """Returns the folders that may have held a dataset before an overwrite changed the splits.

    Those belong to no current split, so they count only if the user asked for all splits of the output folder.
    """
    if any(dataset.prefixes != ("",) for dataset in datasets):
        return []
    requested = {dataset.folder for dataset in datasets}
    outputs = (
        dataset.folder.parent if layout.is_split_folder(dataset.folder, dataset.spec) else dataset.folder
        for dataset in datasets
    )
    former_folders = []
    for output in dict.fromkeys(outputs):
        names = [name for name, info in output.list(recursive=False).items() if not info.is_file]
        folders = [output, *(output / name for name in names if "=" not in name and name[0] not in "._")]
        others = [folder for folder in folders if folder not in requested]
        if not any(committed.read_spec(folder) for folder in others):
            former_folders += others
    return former_folders


def _find_kept(folder: Location, replaced: list[Shard]) -> list[Shard]:
    """Returns the replaced shards that a dataset's folder still has."""

    def not_in_kept_folder(shards: list[Shard]) -> list[Shard]:
        if not shards:
            return []
        sizes = {f"{layout.KEPT}/{name}": info.size for name, info in (folder / layout.KEPT).list().items()}
        return [shard for shard in shards if sizes.get(layout.kept_path(shard.path)) != shard.bytes]

    # A write that is running, or was stopped, may not have moved them yet. It may also do so between these checks.
    elsewhere = not_in_kept_folder(replaced)
    in_place = parallel_map(lambda shard: (folder / shard.path).exists(), elsewhere, folder.max_requests)
    absent = [shard for shard, exists in zip(elsewhere, in_place, strict=True) if not exists]
    return _without(replaced, not_in_kept_folder(absent))
