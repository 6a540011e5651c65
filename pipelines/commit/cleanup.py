"""Makes an output folder match its committed specs. It is safe to interrupt this at any point, and to repeat it."""

from collections.abc import Collection, Mapping

from readers.storage import layout
from readers.storage.delete import remove, remove_folder, remove_if_empty
from readers.storage.locations import Location
from readers.storage.upload import discard_spools, make_folder, publish_bytes

from .contents import Contents, is_work_path, parse_specs, path_in_split


def clean_up(output: Location, contents: Contents, spec_texts: Mapping[str, bytes], work: Location) -> None:
    """Publishes the specs, removes the files of seqrecords that they do not list, and writes the _SUCCESS files."""
    success_paths = {path_in_split(split, layout.SUCCESS) for split in ("", *spec_texts)} if spec_texts else set()
    kept = success_paths | {path_in_split(split, layout.SPEC) for split in spec_texts}
    for split, spec in parse_specs(output, spec_texts).items():
        for shard in spec.shards:
            kept.add(path_in_split(split, shard.path))
            kept.add(path_in_split(split, layout.index_path(shard.path)))
    publish_specs(output, contents, spec_texts, work)

    unlisted = contents.own_files.keys() - kept
    # Specs are removed before their shards, so that no spec ever lists a missing file.
    remove(output, [path for path in unlisted if path.endswith(layout.SPEC)])
    remove(output, [path for path in unlisted if not path.endswith(layout.SPEC)])
    # Removing an object from a store leaves a marker for its folder, which the earlier listing may not have shown.
    unused_folders = (_parent_folders(unlisted) | set(contents.own_folders)) - _parent_folders(kept)
    for path in sorted(unused_folders, reverse=True):  # Subfolders come before their parents.
        remove_if_empty(output / path)

    for path in sorted(success_paths, key=len, reverse=True):  # The _SUCCESS of the output itself comes last.
        publish_bytes(b"", output / path, work)
    _remove_work_files(output, work)


def publish_specs(output: Location, contents: Contents, spec_texts: Mapping[str, bytes], work: Location) -> None:
    """Writes each spec file that does not already have the given text."""
    if spec_texts:
        with output.translate_errors("write to"):
            make_folder(work)
    for split, text in spec_texts.items():
        if contents.published_specs.get(split) != text:
            publish_bytes(text, output / path_in_split(split, layout.SPEC), work, durable=True)


def _parent_folders(paths: Collection[str]) -> set[str]:
    """Returns every folder above the paths: "a" and "a/b" for "a/b/c"."""
    parents = {path.rpartition("/")[0] + "/" for path in paths}
    return {parent[:i] for parent in parents for i, character in enumerate(parent) if character == "/"} - {""}


def _remove_work_files(output: Location, work: Location) -> None:
    """Removes the work folders of all jobs, the journal and the commit markers.

    The work folders go first. While the commit marker exists, the same command can run again to finish the clean-up.
    """
    discard_spools(work)
    work_root = work.parent
    for name, info in work_root.list(recursive=False).items():
        if not info.is_file and is_work_path(f"{layout.WORK}/{name}/"):
            remove_folder(work_root / name)
    remaining = [f"{layout.WORK}/{name}" for name in work_root.list(recursive=False)]
    if all(map(is_work_path, remaining)):
        remove(output, [path for path in remaining if path == layout.JOURNAL])
        remove_folder(work_root)
    else:  # The folder also has files that seqrecords did not write, so it must stay.
        remove(output, [path for path in remaining if is_work_path(path)])
