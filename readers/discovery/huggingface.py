"""Finds the data files in the folders that Hugging Face's `save_to_disk` writes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from readers.storage.layout import choose_splits
from readers.storage.listing import File
from readers.storage.locations import Location
from seqcodecs.errors import Error

_STATE = "state.json"
_SPLITS = "dataset_dict.json"


def select_data_files(files: Sequence[File], split: str | None) -> tuple[list[File], bool]:
    """Returns the listed files, but of a saved dataset only those that its state names, in that order.

    Such a folder may also have the files of an earlier save, and the caches of `map`. The second result says
    whether there was a folder of splits, of which only `split` is returned.
    """
    files = list(files)
    has_splits = False
    for marker in [file for file in files if file.location.name == _SPLITS and not file.named]:
        if splits := _read_list(marker, "splits"):
            has_splits = True
            folder = marker.location.parent
            chosen = [folder / name for name in choose_splits(folder, [str(name) for name in splits], split)]
            files = [file for file in files if not _is_in(file, folder) or any(_is_in(file, own) for own in chosen)]
            for state in (own / _STATE for own in chosen):
                if not any(file.location == state for file in files):
                    raise Error(f"{state} is missing, though {marker.location} lists that split")
    for marker in [file for file in files if file.location.name == _STATE and not file.named]:
        entries = _read_list(marker, "_data_files")
        if entries is not None:
            folder = marker.location.parent
            inside = {file.location.relative_to(folder): file for file in files if _is_in(file, folder)}
            names = [str(entry.get("filename") if isinstance(entry, dict) else entry) for entry in entries]
            for name in names:
                if name not in inside or not inside[name].size:
                    raise Error(f"{folder / name} is missing or empty, though {marker.location} lists it")
            first = next((index for index, file in enumerate(files) if _is_in(file, folder)), 0)
            later = [file for file in files[first:] if not _is_in(file, folder)]
            files = [*files[:first], *(inside[name] for name in names), *later]
    return files, has_splits


def _is_in(file: File, folder: Location) -> bool:
    return file.location.relative_to(folder) is not None


def _read_list(file: File, key: str) -> list[Any] | None:
    """Returns a list from a JSON file, or None if the file is not one that Hugging Face wrote."""
    text = file.location.read() or b""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        value = json.loads(text)[key]
        return value if isinstance(value, list) else None
    return None
