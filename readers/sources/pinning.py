"""Finds the shards that a saved spec lists, among the current and the kept shards of datasets."""

from dataclasses import replace
from posixpath import basename

from readers.sources.discovery import StoredDataset
from readers.storage import layout
from readers.threads import parallel_map
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard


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
    missing = {basename(shard.path) for shard in replaced}
    for dataset in datasets:
        kept = _find_kept(dataset, replaced) if replaced else []
        missing -= {basename(shard.path) for shard in kept}
        if kept and not dataset.prefixes:
            raise Error(f"a later write replaced shards of the given spec; to read them, load {dataset.folder} itself")
        shards = [shard for shard in dataset.shards if basename(shard.path) in positions]
        shards += [shard for shard in kept if shard.path.startswith(dataset.prefixes)]
        selected += [(dataset, shard) for shard in sorted(shards, key=lambda shard: positions[basename(shard.path)])]
    if missing:
        raise Error(
            f"the given spec lists the shard {min(missing)}, which {folder} does not have: it is another dataset's"
            " spec, or the data was overwritten. Writes with --keep leave replaced shards readable for a while"
        )
    return selected, bool(replaced)


def _without_split(shard: Shard) -> Shard:
    """Returns the shard with the path that it has in the spec of its own split."""
    *folders, name = shard.path.split("/")
    return replace(shard, path="/".join([*(folder for folder in folders if "=" in folder), name]))


def _find_kept(dataset: StoredDataset, replaced: list[Shard]) -> list[Shard]:
    """Returns the replaced shards that the dataset's folder still has."""

    def not_in_kept_folder(shards: list[Shard]) -> list[Shard]:
        sizes = {f"{layout.KEPT}/{name}": info.size for name, info in (dataset.folder / layout.KEPT).list().items()}
        return [shard for shard in shards if sizes.get(layout.kept_path(shard.path)) != shard.bytes]

    # A write that is running, or was stopped, may not have moved them yet. It may also do so between these checks.
    elsewhere = not_in_kept_folder(replaced)
    in_place = parallel_map(
        lambda shard: (dataset.folder / shard.path).exists(), elsewhere, dataset.folder.max_requests
    )
    absent = [shard for shard, exists in zip(elsewhere, in_place, strict=True) if not exists]
    missing = set(not_in_kept_folder(absent)) if absent else set()
    return [shard for shard in replaced if shard not in missing]
