"""Deletes files and folders."""

from collections.abc import Collection
from contextlib import suppress

from readers.storage.locations import Location
from readers.threads import parallel_map


def remove(output: Location, paths: Collection[str]) -> None:
    """Deletes the files at `paths`, which are relative to `output`. Missing files are ignored."""

    def remove_one(path: str) -> None:
        with (output / path).translate_errors("remove"), suppress(FileNotFoundError):
            output.filesystem.delete_file((output / path).path)

    parallel_map(remove_one, list(paths))


def remove_if_empty(folder: Location) -> None:
    if not folder.list(recursive=False):
        remove_folder(folder)


def remove_folder(folder: Location) -> None:
    if folder.exists():
        with folder.translate_errors("remove"):
            folder.filesystem.delete_dir(folder.path)
