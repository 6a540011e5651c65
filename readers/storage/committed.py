"""Finds the committed spec of a dataset, for a reader.

The log decides, because a spec file may lag behind it. But a spec file that no commit wrote is taken as it is.
"""

from dataclasses import replace
from functools import partial

from readers.storage import layout, legacy, log
from readers.storage.locations import Location
from readers.storage.snapshot import Snapshot, shards_by_path, sort_splits
from seqcodecs import Error, Spec


def read_spec(folder: Location) -> Spec | None:
    """Returns the spec of the dataset in `folder`, which may be one split. Returns None if there is none."""
    return _read(folder)[0]


def read_specs(folder: Location) -> dict[str, Spec]:
    """Returns the spec of the folder under the name "", or else those of its splits, all from one commit.

    The result is empty if the folder must be listed to know what it holds.
    """
    spec, snapshot = _read(folder)
    if spec or not snapshot or not snapshot.specs:
        return {"": spec} if spec else {}
    splits = list(snapshot.specs)
    entries, *texts = folder.run_together(
        partial(folder.list, recursive=False), *((folder / split / layout.SPEC).read for split in splits)
    )
    others = [name for name in entries if name not in splits and name[0] not in "._"]
    if others and layout.WORK in entries:  # A write that changes the splits has other files and folders for a while.
        others = [name for name in others if not entries[name].is_file and "=" not in name and read_spec(folder / name)]
    if others or not all(snapshot.has_committed(text) for text in texts if text):
        return {} if log.read_newest(folder, snapshot) == snapshot else read_specs(folder)
    return _parse_in_order(snapshot, folder)


def read_version(folder: Location, version: int) -> dict[str, Spec]:
    """Works like `read_specs` for an earlier commit, and checks that its shards are current or kept."""
    output, newest = find_history(folder)
    if version > newest.version:
        raise Error(f"{output} has no version {version}; `seqrecords describe --history` lists {newest.version}")
    snapshot = log.read_version(output, newest, version)
    if snapshot is None:
        raise Error(f"version {version} of {output} has expired; to load it anyway, pass its saved spec as spec=")
    specs = _parse_in_order(snapshot, output)
    if output != folder:
        split = folder.resolved().name
        if split not in specs:
            raise Error(f"version {version} of {output} has no split {split!r}; its splits are {', '.join(specs)}")
        specs = {split: specs[split]}
    if gone := shards_by_path(specs).keys() - shards_by_path(newest.parse_specs(output)) - newest.kept.keys():
        raise Error(
            f"version {version} of {output} has the shard {min(gone)}, which a later write removed. Writes with --keep"
            " leave replaced shards readable for a while"
        )
    return specs if output == folder else {"": specs[split]}


def find_history(folder: Location) -> tuple[Location, Snapshot]:
    """Returns the output folder that `folder` is, or is a split of, and its newest snapshot."""
    if not folder.info().is_file:
        spec = read_spec(folder)
        output = (spec and find_split_parent(folder, spec)) or folder
        snapshot = log.read_newest(output) or legacy.read_snapshot(output)
        if snapshot.specs:
            return output, snapshot
    raise not_a_dataset(folder)


def not_a_dataset(folder: Location) -> Error:
    return Error(f"{folder} is not the folder of a converted dataset: it has no {layout.SPEC}, and no splits")


def find_split_parent(folder: Location, spec: Spec) -> Location | None:
    """Returns the output folder that has `folder` as one of its splits, if there is one. `folder` may be a link."""
    if layout.is_split_folder(folder, spec):
        return folder.parent
    resolved = folder.resolved()
    return replace(resolved, display_path=resolved.path).parent if layout.is_split_folder(resolved, spec) else None


def find_spec(source: "Spec | Location") -> Spec:
    """Returns the spec that `source` refers to: a Spec, a spec file or a dataset's folder."""
    if isinstance(source, Spec):
        return source
    spec = layout.parse_spec(source.read() or b"", source) if source.info().is_file else read_spec(source)
    if spec is None:
        raise Error(
            f"{source} is neither a spec nor a dataset with a {layout.SPEC}; if it has splits, name one of them"
        )
    return spec


def _parse_in_order(snapshot: Snapshot, output: Location) -> dict[str, Spec]:
    specs = snapshot.parse_specs(output)
    return {split: specs[split] for split in sort_splits(specs)}


def _read(folder: Location) -> tuple[Spec | None, Snapshot | None]:
    """Returns the spec of the folder itself, and the newest snapshot of its own log."""
    file = folder / layout.SPEC
    text, snapshot = folder.run_together(file.read, partial(log.read_newest, folder))
    if snapshot:
        return _choose(file, text, snapshot, ""), snapshot
    if text:
        spec = layout.parse_spec(text, file)
        return (_read_split(folder, text) if layout.is_split_folder(folder, spec) else spec), None
    # The parent of any other folder is not read, because the user may have no access to it.
    journal, has_indexes = folder.run_together(partial(legacy.read_journal, folder), (folder / layout.INDEXES).exists)
    if journal and "" in journal:
        return layout.parse_spec(journal[""], file), None
    if (has_indexes or text == b"") and not folder.is_bucket and (split_spec := _read_split(folder, None)):
        return split_spec, None
    return (None if text is None else layout.parse_spec(text, file)), None


def _read_split(folder: Location, text: bytes | None) -> Spec | None:
    file = folder / layout.SPEC
    if snapshot := log.read_newest(folder.parent):
        return _choose(file, text, snapshot, folder.name)
    journal = legacy.read_journal(folder.parent)
    committed = text if journal is None else journal.get(folder.name)
    return layout.parse_spec(committed, file) if committed else None


def _choose(file: Location, text: bytes | None, snapshot: Snapshot, split: str) -> Spec | None:
    committed = text if text and not snapshot.has_committed(text) else snapshot.specs.get(split)
    return layout.parse_spec(committed, file) if committed else None
