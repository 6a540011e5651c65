"""Defines `Snapshot`, the whole state of an output folder. The field names here are stored as JSON keys."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from posixpath import basename
from typing import NamedTuple

from readers.storage import layout
from readers.storage.locations import Location
from seqcodecs import Spec
from seqcodecs.spec import Shard


@dataclass(frozen=True)
class Entry:
    """One commit in the history. `describe --history` prints these fields."""

    number: int  # Counts from 1. `load(version=)` takes it.
    time: str
    command: str
    sources: list[str]
    rows_added: int
    rows_removed: int
    rows: int  # The number of rows after the commit.
    specs: dict[str, str]  # The SHA-256 of each spec file after the commit, by split.
    version: str  # That of seqrecords.
    note: str | None
    bad_rows: int = 0  # The input rows that --bad-rows set aside.

    def __post_init__(self) -> None:
        texts = [self.time, self.command, self.version, self.note or "", *self.sources, *self.specs.values()]
        counts = [self.number, self.rows_added, self.rows_removed, self.rows, self.bad_rows]
        if not all(isinstance(text, str) for text in texts) or not all(isinstance(count, int) for count in counts):
            raise TypeError("a field of a commit has the wrong type")


class FileId(NamedTuple):
    """Identifies an input file. Each field is a digest."""

    path: str
    outline: str  # Covers the size, the key=value folders, and what was read to open it, such as a Parquet footer.
    stamp: str  # If this is unchanged too, then so is the content.
    place: str  # For a shard of another dataset: its folder and its number, which a compaction keeps.
    content: str = ""  # It is empty if the file was too large to be read for this.

    def is_unchanged(self, other: "FileId") -> bool:
        return (self.path, self.outline, self.stamp) == (other.path, other.outline, other.stamp)


@dataclass(frozen=True)
class FileGroup:
    """Files that one write has read, and whose rows went to the same partitions."""

    recipe: str  # A digest of the transform and the columns.
    partitions: list[str]  # Those that still have the rows. Without partitions, the only name is "".
    files: list[FileId]


@dataclass(frozen=True)
class Ledger:
    """What the writes since the last overwrite have read, so that an append can leave it out."""

    append_ids: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)  # For each write, a digest of its records in any order.
    groups: list[FileGroup] = field(default_factory=list)
    # Writes from before the log named only their sources. This has the last time at which each one was read.
    sources: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The content of one file of the log. Paths are relative to the output folder."""

    number: int = 0  # The position in the log. It is 0 for a folder that has no log yet.
    version: int = 0  # The number of commits in the history. Not every file of the log adds one.
    entries: tuple[Entry, ...] = ()  # Those that this file adds to the history.
    specs: dict[str, str] = field(default_factory=dict)  # The text of each spec, by split.
    fingerprint: str = ""  # That of the command that made this version.
    rows_version: int = 0  # The last version that changed the rows. A compaction does not.
    ledger: Ledger = field(default_factory=Ledger)
    keep_seconds: float = 0.0
    kept: dict[str, float] = field(default_factory=dict)  # When each kept shard was replaced, by its former path.

    # These say which files may be deleted.
    ended: dict[str, str] = field(default_factory=dict)  # By the id of a write: whether it committed, or why not.
    owners: dict[str, str] = field(default_factory=dict)  # By write: the unfinished write that took over its shards.
    next_shard: int = 0  # A shard whose name has no write's id cannot be committed with a lower number.
    splits: list[str] = field(default_factory=list)  # Every split that a write has used.
    spec_digests: list[str] = field(default_factory=list)  # Of every spec that was ever committed.
    times: list[float] = field(default_factory=list)  # When the newest files of the log were written, if still whole.

    @property
    def is_expired(self) -> bool:
        """Whether its file was cut down to the version and the entries. A whole file has at least its own time."""
        return bool(self.number) and not self.times

    @property
    def expired_files(self) -> int:
        return self.number - len(self.times)

    def has_committed(self, spec_text: bytes) -> bool:
        """Returns whether a spec file is a copy of a commit. Otherwise something that knows no log has written it."""
        return short_digest(spec_text) in self.spec_digests

    def parse_specs(self, output: Location) -> dict[str, Spec]:
        return {split: layout.parse_spec(text, output / split / layout.SPEC) for split, text in self.specs.items()}


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def digest_specs(specs: Mapping[str, str]) -> dict[str, str]:
    return {split: hashlib.sha256(text.encode()).hexdigest() for split, text in sorted(specs.items())}


def sort_splits(splits: Iterable[str]) -> list[str]:
    """Returns the splits in the order that `load` uses, which is that of a listing of their files."""
    return sorted(splits, key=lambda split: f"{split}/")


def shards_by_path(specs: Mapping[str, Spec]) -> dict[str, Shard]:
    """Returns the shards of all splits in row order, by their paths in the output folder."""
    splits = sort_splits(specs)
    return {layout.path_in_split(split, shard.path): shard for split in splits for shard in specs[split].shards}


def number_after(paths: Iterable[str]) -> int:
    """Returns the number after the highest one in the names of some shards or indexes, or 0 if there are none."""
    matches = (re.match(r"(?:part-)?(\d+)-[0-9a-f]{20}", basename(path)) for path in paths)
    return max((int(match[1]) + 1 for match in matches if match), default=0)
