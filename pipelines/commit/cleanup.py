"""Makes an output folder match its committed specs. It is safe to interrupt this at any point, and to repeat it."""

import warnings
from functools import partial
from posixpath import basename, dirname

from readers.storage import layout
from readers.storage.delete import is_behind_link, remove, remove_if_empty
from readers.storage.locations import Location
from readers.storage.upload import copy, discard_spools, make_folder, publish_bytes, sync
from readers.threads import parallel_map
from seqcodecs.errors import TransientError

from .contents import Contents, is_work_path, parse_specs, path_in_split, shard_paths, split_of
from .history import History


def clean_up(output: Location, contents: Contents, work: Location) -> None:
    """Publishes the specs and the history, removes our files that they do not list, and writes the _SUCCESS files."""
    publish_specs(output, contents, work)
    history = contents.history if contents.specs else History()
    success_paths = {path_in_split(split, layout.SUCCESS) for split in ("", *contents.specs) if contents.specs}
    spec_paths = {path_in_split(split, layout.SPEC) for split in contents.specs}
    shards = shard_paths(parse_specs(output, contents.specs))
    needed = {*success_paths, *spec_paths, *shards, *map(_kept_path, history.kept)}
    needed |= {index_path(path) for path in (*shards, *history.kept)}
    if contents.specs:
        needed.add(layout.HISTORY)

    # If a folder was renamed, by hand or by the store, it has the only copy of a shard that seems to be missing.
    missing_names = {basename(path) for path in shards - contents.own_files.keys()}
    needed |= {path for path in contents.own_files if basename(path) in missing_names}

    if unneeded := _find_removable(output, contents.own_files.keys() - needed, shards):
        replaced = sorted(unneeded & history.kept.keys())
        parallel_map(partial(_keep, output, contents, work), replaced)
        sync(output, [*spec_paths, *map(_kept_path, replaced)])  # A run that was killed may have written them.
        # Specs are removed before their shards, so that no spec ever lists a missing file.
        remove(output, [path for path in unneeded if path.endswith(layout.SPEC)])
        remove(output, [path for path in unneeded if not path.endswith(layout.SPEC)])
    # Removing an object from a store leaves a marker for its folder, which the earlier listing may not have shown.
    unused_folders = (layout.parent_folders(unneeded) | set(contents.own_folders)) - layout.parent_folders(needed)
    outermost = sorted(path for path in unused_folders if dirname(path) not in unused_folders)
    parallel_map(partial(remove_if_empty, output), outermost)

    for path in sorted(success_paths - {layout.SUCCESS}):
        publish_bytes(b"", output / path, work)
    if contents.specs:
        output.run_together(
            partial(publish_history, output, contents, work), partial(publish_bytes, b"", output / layout.SUCCESS, work)
        )
    _remove_work_files(output, work)


def publish_specs(output: Location, contents: Contents, work: Location) -> None:
    """Writes each spec file that does not have its committed text yet."""
    if contents.specs:
        make_folder(work, output)
    for split, text in contents.specs.items():
        if contents.published_specs.get(split) != text:
            publish_bytes(text, output / path_in_split(split, layout.SPEC), work, durable=True)


def publish_history(output: Location, contents: Contents, work: Location) -> None:
    if contents.history != contents.published_history:
        publish_bytes(contents.history.to_json(), output / layout.HISTORY, work, durable=True)


def index_path(shard_path: str) -> str:
    """Returns the path of a shard's index. Both paths are relative to the output folder."""
    return path_in_split(split_of(shard_path), layout.index_path(shard_path))


def _kept_path(shard_path: str) -> str:
    return path_in_split(split_of(shard_path), layout.kept_path(shard_path))


def _keep(output: Location, contents: Contents, work: Location, path: str) -> None:
    """Copies a shard to the folder of kept shards. A stopped upload of the same shard never replaces a whole copy."""
    size = contents.own_files[path]
    if contents.own_files.get(_kept_path(path), -1) < size:
        copy(output / path, output / _kept_path(path), size, work)


def _find_removable(output: Location, unlisted: set[str], shards: set[str]) -> set[str]:
    """Returns the unlisted files, except those behind a link and those that a listed shard reaches through a link."""
    if not output.is_local or not unlisted:
        return unlisted
    linked = {path for path in unlisted if is_behind_link(output, path)}
    for path in sorted(linked):
        is_alias = (output / path).resolved().relative_to(output.resolved()) is not None
        if not is_alias and layout.SHARD.fullmatch(basename(path)):
            warnings.warn(
                f"{output / path} is not in the dataset, but is behind a link, so seqrecords does not remove it. A glob"
                " for shards finds it until you do",
                stacklevel=2,
            )
            break
    needed = {(output / path).resolved() for path in shards}
    root = output.resolved()
    return {path for path in unlisted - linked if root / path not in needed}


def _remove_work_files(output: Location, work: Location) -> None:
    """Removes the work files of all jobs. Nothing depends on them any more, so a failure is only a warning."""
    discard_spools(work)
    try:
        paths = [f"{layout.WORK}/{name}" for name, info in work.parent.list().items() if info.is_file]
        remove(output, [path for path in paths if is_work_path(path)])
        remove_if_empty(output, layout.WORK)
    except TransientError as error:
        warnings.warn(f"{error}. The dataset does not need {work.parent}, and the next write removes it", stacklevel=2)
