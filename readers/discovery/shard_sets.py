"""Checks that the files of a folder that are named like `x-00001-of-00003` are one complete set."""

import re
from collections import defaultdict
from collections.abc import Callable
from itertools import count, islice
from typing import NamedTuple

from readers.discovery.commits import CHOOSE_FILES
from readers.storage.listing import File
from seqcodecs import Error

# The Hugging Face hub adds a digest, which differs for each file. Another compression does not make another set.
_NAME = re.compile(
    r"(?P<prefix>.*\D|)(?P<index>\d+)(?P<of>-of-|_of_)(?P<total>\d+)(-[0-9a-f]{16})?(?P<suffix>.*?)(\.gz|\.zlib)?",
    re.DOTALL,
)
_YEAR = re.compile(r"199\d|20[1-3]\d")
_MAX_SHOWN = 3


class _Shard(NamedTuple):
    file: File
    name: re.Match[str]
    folder: str
    number: int
    total: int


def require_complete(files: list[File]) -> None:
    shards = []
    for file in files:
        folder, _, name = file.location.path.rpartition("/")
        if file.path_in_folder and "of" in name and (match := _NAME.fullmatch(name)) and _counts_shards(match):
            shards.append(_Shard(file, match, folder, int(match["index"]), int(match["total"])))
    broken = _broken_sets(shards, lambda shard: (shard.name["prefix"], shard.name["suffix"], shard.folder))
    if not broken:
        return
    # A set may be spread over several folders, and each of its names may end with another id.
    spread = _broken_sets(shards, lambda shard: (shard.name["prefix"], shard.name["suffix"]))
    with_ids = _broken_sets(shards, lambda shard: (shard.name["prefix"], shard.folder))
    for (prefix, suffix, folder), problem in broken.items():
        if (prefix, suffix) in spread and (prefix, folder) in with_ids:
            raise Error(f"{problem}; {CHOOSE_FILES}")


def _counts_shards(name: re.Match[str]) -> bool:
    """Tools mostly give both numbers one width. Names such as top_10_of_500 and week-12-of-2025 are a person's."""
    return len(name["index"]) == len(name["total"]) or (name["of"] == "-of-" and not _YEAR.fullmatch(name["total"]))


def _broken_sets(shards: list[_Shard], key: Callable[[_Shard], tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Groups the shards by `key`, and returns the problem of each group that is not one complete set."""
    groups = defaultdict(list)
    for shard in shards:
        groups[key(shard)].append(shard)
    return {name: problem for name, group in groups.items() if (problem := _find_problem(group))}


def _find_problem(shards: list[_Shard]) -> str | None:
    first = shards[0]
    by_number: dict[int, _Shard] = {}
    for shard in shards:
        if (other := first if shard.total != first.total else by_number.get(shard.number)) is not None:
            return (
                f"{other.file.location} and {shard.file.location} are from two sets of shards, which may hold the same"
                " rows. Remove the older set"
            )
        by_number[shard.number] = shard
    start = int(0 not in by_number and first.total in by_number)  # Some tools count from 1.
    absent = (number for number in count(start) if number not in by_number)
    missing = [number for number in islice(absent, _MAX_SHOWN + 1) if number < start + first.total]
    if not missing:
        return None
    width, after = len(first.name["index"]), f"{first.name['of']}{first.name['total']}{first.name['suffix']}"
    names = [f"{first.name['prefix']}{number:0{width}}{after}" for number in missing[:_MAX_SHOWN]]
    more = " and more" if len(missing) > _MAX_SHOWN else ""
    return f"{first.file.location.parent} lacks {', '.join(names)}{more}. Get the missing shards"
