"""Deletes files and folders."""

from collections.abc import Collection
from contextlib import suppress

from readers.storage.locations import Location
from readers.threads import parallel_map


def remove(output: Location, paths: Collection[str]) -> None:
    def remove_one(path: str) -> None:
        with (output / path).translate_errors("remove"), suppress(FileNotFoundError):
            output.filesystem.delete_file((output / path).path)

    parallel_map(remove_one, list(paths))


def remove_if_empty(place: Location) -> None:
    if not place.list(recursive=False):
        remove_folder(place)


def remove_folder(place: Location) -> None:
    if place.exists():
        with place.translate_errors("remove"):
            place.filesystem.delete_dir(place.path)
