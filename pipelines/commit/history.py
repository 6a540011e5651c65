"""The history of an output folder: an entry for each commit, and the replaced shards that are kept for a while."""

import hashlib
import json
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from importlib import metadata


@dataclass(frozen=True)
class Origin:
    """What the history records about the command that writes. It holds no secrets."""

    command: str
    sources: tuple[str, ...] = ()
    note: str | None = None
    keep_seconds: float | None = None  # None leaves the stored setting as it is.
    fingerprint: str = ""  # A later run of the same command on the same input has the same one.


@dataclass(frozen=True)
class Entry:
    """One commit. The field names are stored as JSON keys, and `describe --history` prints them."""

    time: str
    command: str
    sources: list[str]
    rows_added: int
    rows_removed: int
    rows: int  # The number of rows after the commit.
    specs: dict[str, str]  # The SHA-256 of each spec file after the commit, by split.
    version: str
    note: str | None

    @property
    def is_valid(self) -> bool:
        texts = [self.time, self.command, self.version, self.note or "", *self.sources, *self.specs.values()]
        counts = [self.rows_added, self.rows_removed, self.rows]
        return all(isinstance(text, str) for text in texts) and all(isinstance(count, int) for count in counts)


@dataclass(frozen=True)
class History:
    """The content of `_history.json`. The field names are stored as JSON keys."""

    commits: tuple[Entry, ...] = ()
    keep_seconds: float = 0
    kept: Mapping[str, float] = field(default_factory=dict)  # When each kept shard was replaced, by its former path.
    former_specs: tuple[str, ...] = ()  # The JSON text of earlier specs, without shards. See widening.py.
    # These describe the write that stored this history, so that a later run can finish it.
    specs: Mapping[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    work: str = ""  # The name of its work folder.
    write_id: str = ""
    records: str = ""  # A digest of the records that it wrote.

    @property
    def starts_with_first_commit(self) -> bool:
        """False if the dataset had rows before it had this history."""
        return bool(self.commits) and self.commits[0].rows == self.commits[0].rows_added

    def to_json(self) -> bytes:
        return (json.dumps(asdict(self), indent=1) + "\n").encode()

    @classmethod
    def from_json(cls, text: bytes) -> "History | None":
        """Returns None if the text is not a history. Keys that a later version may have added are ignored."""
        try:
            document = json.loads(text)
            commits = tuple(Entry(*(entry[name] for name in Entry.__annotations__)) for entry in document["commits"])
            history = cls(*(document[name] for name in cls.__annotations__))
            kept = {path: float(replaced) for path, replaced in history.kept.items()}
            keep_seconds = timedelta(seconds=history.keep_seconds).total_seconds()
            if not all(entry.is_valid for entry in commits):
                return None
            former_specs = tuple(history.former_specs)
            return replace(history, commits=commits, keep_seconds=keep_seconds, kept=kept, former_specs=former_specs)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            return None

    def with_entry(self, origin: Origin, specs: Mapping[str, bytes], added: int, removed: int, rows: int) -> "History":
        now = datetime.fromtimestamp(time.time(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        version = metadata.version("seqrecords")
        entry = Entry(
            now, origin.command, list(origin.sources), added, removed, rows, digest_specs(specs), version, origin.note
        )
        return replace(self, commits=(*self.commits, entry))

    def with_kept(self, origin: Origin, old_paths: Collection[str], new_paths: Collection[str]) -> "History":
        """Returns the history after the shards have changed: it keeps those that are replaced and have not expired."""
        now = time.time()
        keep_seconds = float(self.keep_seconds if origin.keep_seconds is None else origin.keep_seconds)
        candidates = {**self.kept, **dict.fromkeys(sorted(old_paths), now)} if keep_seconds else {}
        kept = {path: when for path, when in candidates.items() if path not in new_paths and now < when + keep_seconds}
        return replace(self, keep_seconds=keep_seconds, kept=kept)


def digest_specs(specs: Mapping[str, bytes]) -> dict[str, str]:
    return {split: hashlib.sha256(text).hexdigest() for split, text in sorted(specs.items())}
