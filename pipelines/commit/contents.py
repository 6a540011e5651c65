"""What an output folder holds: datasets, other files of ours, and other people's."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from pyarrow import fs

from readers.storage import layout
from readers.storage.locations import Location
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard

CLAIM = ".split"
"""Ends the name of a file in a job's work folder that makes a split's folder ours, even while it has no spec."""

_WORK = re.compile(rf"{layout.WORK}/([0-9a-f]{{24}}(/.*|\.committed)|commit\.json)", re.S)
_PARTITIONS = r"([^/=]+=[^/]*/)"
_FILE = re.compile(
    rf"{re.escape(layout.SPEC)}|{layout.SUCCESS}|{layout.INDEXES}/\d+-[0-9a-f]{{20,}}(\.gz|\.zlib)?\.index"
    rf"|{_PARTITIONS}*{layout.SHARD.pattern}"
)
_FOLDER = re.compile(rf"|{layout.INDEXES}/|{_PARTITIONS}+")


@dataclass(frozen=True)
class Contents:
    specs: dict[str, bytes]  # The text of each committed spec, by its split, or "" for the folder's own.
    published: dict[str, bytes]  # The spec files, which may lag behind a journal.
    ours: dict[str, int]  # Sizes by relative path, outside the work folder.
    work: list[str]
    others: list[str]
    folders: list[str]  # Those that we may have made, outside the work folder.

    def first_absent(self, shards: Iterable[tuple[str, Shard]]) -> str | None:
        paths = ((path_in_split(split, shard.path), shard.bytes) for split, shard in shards)
        return next((path for path, size in paths if self.ours.get(path) != size), None)


def path_in_split(split: str, path: str) -> str:
    return f"{split}/{path}" if split else path


def is_work(path: str) -> bool:
    return bool(_WORK.fullmatch(path))


def parse_specs(output: Location, texts: Mapping[str, bytes]) -> dict[str, Spec]:
    return {split: layout.parse_spec(text, output / path_in_split(split, layout.SPEC)) for split, text in texts.items()}


def list_contents(output: Location, writing: Collection[str] = ()) -> Contents:
    """A file is ours only if it has one of our names in one of our places. `writing` has the splits being written."""
    if output.info().is_file:
        raise Error(f"the output {output} is a file, not a folder")
    listing = output.list()
    files = {path: info.size for path, info in listing.items() if info.type != fs.FileType.Directory}
    work = [path for path in files if is_work(path)]
    journal = layout.read_journal(output) if layout.JOURNAL in files else None
    published, strangers = _find_datasets(output, listing, journal or {})
    claimed = {path.rpartition("/")[2].removesuffix(CLAIM) for path in work if path.endswith(CLAIM)}
    splits = {*published, *(journal or {}), *claimed, *writing}

    def is_ours(path: str, names: re.Pattern[str]) -> bool:
        top, slash, rest = path.partition("/")
        return not path.startswith(strangers) and bool(names.fullmatch(rest if slash and top in splits else path))

    ours = {path: size for path, size in files.items() if is_ours(path, _FILE)}
    # Files such as .DS_Store neither stand in the way nor are removed.
    others = sorted(path for path in files.keys() - ours.keys() - set(work) if path.rpartition("/")[2][0] != ".")
    folders = [path for path in listing if path not in files and is_ours(f"{path}/", _FOLDER)]
    return Contents(published if journal is None else journal, published, ours, work, others, folders)


def _find_datasets(
    output: Location, paths: Collection[str], journal: Collection[str]
) -> tuple[dict[str, bytes], tuple[str, ...]]:
    """The specs of the output and its splits, and the folders of datasets that merely lie in here."""
    specs, strangers = {}, []
    for path in paths:
        above, _, name = path.rpartition("/")
        if name == layout.SPEC and "/" not in above:
            text = (output / path).read() or b""
            if not above or above in journal or _split_of(text) == above:
                specs[above] = text
                continue
        if above and name in (layout.SPEC, layout.WORK):
            strangers.append(f"{above}/")
    return specs, tuple(strangers)


def _split_of(text: bytes) -> str | None:
    with suppress(Error):
        return Spec.from_json(text).split
    return None
