"""Deletes files one by one, and folders only when they are empty. Nothing is deleted through a symbolic link."""

import os
from collections.abc import Collection

from readers.storage.layout import parent_folders
from readers.storage.locations import Location
from readers.threads import parallel_map


def is_behind_link(output: Location, path: str) -> bool:
    """Returns whether one of the folders between `output` and `output / path` is a symbolic link."""
    return output.is_local and any(os.path.islink((output / folder).path) for folder in parent_folders([path]))


def remove(output: Location, paths: Collection[str]) -> None:
    """Deletes the files at `paths`, which are relative to `output`. Missing files are ignored."""

    def remove_one(path: str) -> None:
        file = output / path
        if not is_behind_link(output, path):
            file.request(lambda client: client.delete(file.path), "remove")

    is_quick = output.is_local and len(paths) < output.max_requests  # Starting threads would take longer.
    parallel_map(remove_one, list(paths), 1 if is_quick else output.max_requests)


def remove_if_empty(output: Location, path: str = "") -> None:
    """Removes the folder `output / path` with its subfolders, unless they contain a file."""
    folder = output / path
    if not is_behind_link(output, path):
        folder.request(lambda client: client.remove_if_empty(folder.path), "remove")


def remove_scratch_folder(folder: Location) -> None:
    """Removes a temporary folder that seqrecords made for itself, and the files in it."""
    remove(folder.parent, [f"{folder.name}/{path}" for path, info in folder.list().items() if info.is_file])
    remove_if_empty(folder)
