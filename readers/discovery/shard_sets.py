"""Checks that the files of a folder that are named like `x-00001-of-00003` are one complete set."""

import re
from collections import defaultdict
from itertools import count, islice
from typing import NamedTuple

from readers.discovery.commits import CHOOSE_FILES
from readers.storage.listing import File
from seqcodecs import Error

# The Hugging Face hub adds a digest, which differs for each file. Another compression does not make another set.
_NAME = re.compile(
    r"(?P<prefix>.*\D|)(?P<index>\d+)-of-(?P<total>\d+)(-[0-9a-f]{16})?(?P<suffix>.*?)(\.gz|\.zlib)?", re.DOTALL
)
_MAX_SHOWN = 3


class _Shard(NamedTuple):
    file: File
    name: re.Match[str]

    @property
    def number(self) -> int:
        return int(self.name["index"])

    @property
    def total(self) -> int:
        return int(self.name["total"])


def require_complete(files: list[File]) -> None:
    by_name: dict[tuple[str, str], list[_Shard]] = defaultdict(list)
    for file in files:
        if file.path_in_folder and (match := _NAME.fullmatch(file.location.name)):
            by_name[match["prefix"], match["suffix"]].append(_Shard(file, match))
    for shards in by_name.values():
        if _find_problem(shards):  # Otherwise they are one set, which may be spread over several folders.
            by_folder: dict[str, list[_Shard]] = defaultdict(list)
            for shard in shards:
                by_folder[shard.file.location.parent.path].append(shard)
            if problem := next(filter(None, map(_find_problem, by_folder.values())), None):
                raise Error(f"{problem}; {CHOOSE_FILES}")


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
    width, after = len(first.name["index"]), f"-of-{first.name['total']}{first.name['suffix']}"
    names = [f"{first.name['prefix']}{number:0{width}}{after}" for number in missing[:_MAX_SHOWN]]
    more = " and more" if len(missing) > _MAX_SHOWN else ""
    return f"{first.file.location.parent} lacks {', '.join(names)}{more}. Get the missing shards"
