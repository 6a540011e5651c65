"""Brings an output folder in line with its committed specs. Every step is safe to interrupt and to repeat."""

from collections.abc import Collection, Mapping

from readers.storage import layout
from readers.storage.delete import remove, remove_folder, remove_if_empty
from readers.storage.locations import Location
from readers.storage.upload import discard_spools, make_folder, publish_bytes

from .contents import Contents, is_work, parse_specs, path_in_split


def clean_up(output: Location, contents: Contents, texts: Mapping[str, bytes], work: Location) -> None:
    """Publishes the specs, removes all of ours that they do not list, and marks the datasets as complete."""
    marks = {path_in_split(split, layout.SUCCESS) for split in ("", *texts)} if texts else set()
    kept = marks | {path_in_split(split, layout.SPEC) for split in texts}
    for split, spec in parse_specs(output, texts).items():
        kept.update(path_in_split(split, path) for s in spec.shards for path in (s.path, layout.index_path(s.path)))
    publish_specs(output, contents, texts, work)
    strays = contents.ours.keys() - kept
    # A spec goes before its shards, so that none ever lists a file that is gone.
    remove(output, [path for path in strays if path.endswith(layout.SPEC)])
    remove(output, [path for path in strays if not path.endswith(layout.SPEC)])
    # Removing an object from a store leaves a mark for its folder.
    for path in sorted((_folders_of(strays) | set(contents.folders)) - _folders_of(kept), reverse=True):
        remove_if_empty(output / path)
    for mark in sorted(marks, key=len, reverse=True):
        publish_bytes(b"", output / mark, work)
    _remove_work(output, work)


def publish_specs(output: Location, contents: Contents, texts: Mapping[str, bytes], work: Location) -> None:
    if texts:
        with output.translate_errors("write to"):
            make_folder(work)
    for split, text in texts.items():
        if contents.published.get(split) != text:
            publish_bytes(text, output / path_in_split(split, layout.SPEC), work, durable=True)


def _folders_of(paths: Collection[str]) -> set[str]:
    parents = {path.rpartition("/")[0] + "/" for path in paths}
    return {path[:at] for path in parents for at, letter in enumerate(path) if letter == "/"} - {""}


def _remove_work(output: Location, work: Location) -> None:
    """The mark of a commit goes last: until then, the command that made it may run again to finish."""
    discard_spools(work)
    for name, info in work.parent.list(recursive=False).items():
        if not info.is_file and is_work(f"{layout.WORK}/{name}/"):
            remove_folder(work.parent / name)
    left = [f"{layout.WORK}/{name}" for name in work.parent.list(recursive=False)]
    if all(map(is_work, left)):
        remove(output, [path for path in left if path == layout.JOURNAL])
        remove_folder(work.parent)
    else:
        remove(output, list(filter(is_work, left)))
