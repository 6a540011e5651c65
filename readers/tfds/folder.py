"""Recognizes a TFDS folder, and finds the shards of one split from its `dataset_info.json`."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from readers.storage.layout import choose_splits
from readers.storage.listing import File
from readers.storage.locations import Location
from readers.tfrecord.shards import ShardFile
from seqcodecs.errors import Error

INFO = "dataset_info.json"

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MAX_FOLDERS_SHOWN = 3


@dataclass(frozen=True)
class TfdsSplit:
    """The shards of one split, or of all."""

    folder: Location
    shards: list[ShardFile]

    @property
    def rows(self) -> int | None:
        """The number of records. The first versions of TFDS did not store it for each shard."""
        counts = [shard.listed_rows for shard in self.shards if shard.listed_rows is not None]
        return sum(counts) if len(counts) == len(self.shards) else None


def find_split(files: Sequence[File], split: str | None) -> TfdsSplit | None:
    """Returns a split of the TFDS folder that `files` contain, or None if they contain no such folder."""
    candidates = [file.location for file in files if file.location.name == INFO]
    infos = {location: info for location in candidates if (info := _read_info(location))}
    if not infos:
        return None
    (location, info), *others = infos.items()
    if others:
        shown = ", ".join(str(other.parent) for other in list(infos)[:_MAX_FOLDERS_SHOWN])
        raise Error(f"the source has {len(infos)} TFDS folders, such as {shown}; name one of them")
    folder = location.parent
    by_path = {}
    for file in files:
        if path := file.location.relative_to(folder):
            by_path[path] = file
        elif file.size:
            raise Error(f"{file.location} cannot be loaded together with the TFDS folder {folder}")
    with translate_json_errors(location):
        return _read_split(location, info, split, by_path)


@contextmanager
def translate_json_errors(location: Location, problem: str = "is not valid", advice: str = "") -> Iterator[None]:
    """Turns the errors that come from an unexpected structure of a JSON file into errors that name the file."""
    try:
        yield
    except Error:  # A UsageError is also a ValueError.
        raise
    except KeyError as error:
        raise Error(f"{location} {problem}: it lacks or misnames {error}{advice}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Error(f"{location} {problem}: {error}{advice}") from None


def read_json(location: Location) -> Any:
    """Returns the parsed content of a file, or None if the file does not exist."""
    text = location.read()
    with translate_json_errors(location):
        return None if text is None else json.loads(text)


def _read_info(location: Location) -> dict[str, Any] | None:
    """Returns None for a file of another tool. Hugging Face uses the same name, but its splits are not a list."""
    info = read_json(location)
    return info if isinstance(info, dict) and "name" in info and isinstance(info.get("splits"), list) else None


def _read_split(location: Location, info: dict[str, Any], name: str | None, files: dict[str, File]) -> TfdsSplit:
    folder = location.parent
    file_format = info.get("fileFormat") or "tfrecord"
    if "tfrecord" not in (file_format, *info.get("alternativeFileFormats", ())):
        raise Error(
            f"{folder} is a TFDS folder in the file format {file_format}, and only tfrecord can be read;"
            ' prepare it again with file_format="tfrecord"'
        )
    splits = {split["name"]: split for split in info["splits"]}
    if not splits:
        raise Error(f"{location} lists no splits")
    chosen = [splits[name] for name in choose_splits(folder, list(splits), name)]
    return TfdsSplit(folder, [shard for split in chosen for shard in _list_shards(folder, info, split, files)])


def _list_shards(
    folder: Location, info: dict[str, Any], split: dict[str, Any], files: dict[str, File]
) -> list[ShardFile]:
    name = split["name"]
    counts = [int(count) for count in split.get("shardLengths", ())]
    if any(not 0 <= count < 2**48 for count in counts):
        raise ValueError(f"the shardLengths of {name} are out of range")
    shard_count = len(counts) or int(split.get("numShards", 0))
    shards = {}
    for index in range(shard_count):
        path = _shard_path(split.get("filepathTemplate") or _DEFAULT_TEMPLATE, info["name"], name, index, shard_count)
        if path in shards:
            raise ValueError(f"two shards of {name} have the path {path}")
        if path not in files:
            raise Error(f"{folder}/{path} is missing from the source, though {INFO} lists it")
        shards[path] = ShardFile(files[path].location, files[path].size, listed_rows=counts[index] if counts else None)
    return list(shards.values())


def _shard_path(template: str, dataset: str, split: str, index: int, count: int) -> str:
    digits = max(len(str(count)), 5)
    values = {
        "DATASET": dataset,
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": f"{index:0{digits}}",
        "NUM_SHARDS": f"{count:0{digits}}",
        "SHARD_X_OF_Y": f"{index:0{digits}}-of-{count:0{digits}}",
    }
    # str.format would let the template read attributes.
    return re.sub(r"\{(.*?)\}", lambda match: values[match[1]], template)
