"""The steps from one snapshot to the next, and the rule for deleting files. Nothing here touches a store."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from importlib import metadata

from readers.storage.snapshot import Entry, Ledger, Snapshot, digest_specs, number_after, shards_by_path, short_digest
from seqcodecs import Error, Spec
from seqcodecs.spec import Shard

ID_DIGITS = 12
_WHOLE_FILES = 100  # This many files of the log stay whole. Older ones expire when the time of --keep is over.
_OWNER = re.compile(rf"-[0-9a-f]{{20,}}([0-9a-f]{{{ID_DIGITS}}})\.[^/]*$")
_installed_version = cache(metadata.version)  # It parses the whole README of the package.


class OutdatedError(Error):
    """Another write has changed what this one was planned on, so it can be planned again."""


class End(StrEnum):
    """How a write ended. The log stores these texts."""

    COMMITTED = "committed"
    GAVE_UP = "gave up"
    EXPIRED = "expired"
    RUN_AGAIN = "run again"
    REPLACED = "replaced"
    CLEANED = "cleaned"


@dataclass(frozen=True)
class Lease:
    """Tells other writers that a write is under way. The field names are stored as JSON keys, and hold no secrets."""

    id: str  # Random. It also names the write's work folder.
    command: str = ""
    fingerprint: str = ""  # A later run of the same command on the same files has the same one.
    contract: str = ""  # A digest of the parse spec and the files to convert. Finished shards fit only the same one.
    splits: Sequence[str] = ()
    host: str = ""
    expires: float = 0


@dataclass(frozen=True)
class Origin:
    """What the history records about a write beside its command, and its --keep."""

    sources: tuple[str, ...] = ()
    note: str | None = None
    keep_seconds: float | None = None  # None leaves the stored setting as it is.


@dataclass(frozen=True)
class Change:
    """What a commit does to a snapshot. The default changes no dataset."""

    old: Mapping[str, Spec] = field(default_factory=dict)  # The specs of that snapshot, by split.
    new: Mapping[str, Spec] | None = None  # A split that is not among them is removed.
    rows_added: int = 0
    ledger: Ledger | None = None
    shuts_out: End | None = None  # If set, it ends the writes that had begun before this one.
    bad_rows: int = 0  # The input rows that were set aside.
    erased: frozenset[str] | None = None  # Only for a delete: the current and kept shards that had its rows.

    @property
    def rows_removed(self) -> int:
        return 0 if self.new is None else count_rows(self.old) + self.rows_added - count_rows(self.new)


def apply(snapshot: Snapshot, change: Change, lease: Lease, origin: Origin, now: float) -> Snapshot:
    """Returns the snapshot after a write has committed. It is a new version only if a spec has changed."""
    removed: list[str] = []
    texts = {split: spec.to_json() for split, spec in (change.new or {}).items()}
    if change.new is not None and texts != snapshot.specs:
        old_paths, new_paths = (set(shards_by_path(specs)) for specs in (change.old, change.new))
        removed = sorted(old_paths - new_paths)
        version = snapshot.version + 1
        entry = Entry(
            number=version,
            time=format_time(now),
            command=lease.command,
            sources=list(origin.sources),
            rows_added=change.rows_added,
            rows_removed=change.rows_removed,
            rows=count_rows(change.new),
            specs=digest_specs(texts),
            version=_installed_version("seqrecords"),
            note=origin.note,
            bad_rows=change.bad_rows,
        )
        snapshot = replace(
            seal(snapshot, new_paths - old_paths),
            version=version,
            entries=(entry,),
            specs=texts,
            fingerprint=lease.fingerprint if change.erased is None else lease.id,
            rows_version=version if change.rows_added or change.rows_removed else snapshot.rows_version,
            spec_digests=[*snapshot.spec_digests, *(short_digest(text.encode()) for text in texts.values())],
        )
    snapshot = replace(with_kept(snapshot, origin, removed, now), ledger=change.ledger or snapshot.ledger)
    if change.erased:
        snapshot = replace(snapshot, kept={path: at for path, at in snapshot.kept.items() if path not in change.erased})
    times = snapshot.times  # A file was replaced when the next one was written. This commit adds one more.
    while len(times) >= _WHOLE_FILES and times[1] + snapshot.keep_seconds <= now:
        times = times[1:]
    return end(replace(snapshot, times=times), [lease], End.COMMITTED)


def with_kept(snapshot: Snapshot, origin: Origin, removed: Iterable[str], now: float) -> Snapshot:
    """Keeps the removed shards if --keep says so, and forgets those whose time is over."""
    seconds = float(snapshot.keep_seconds if origin.keep_seconds is None else origin.keep_seconds)
    candidates = snapshot.kept | dict.fromkeys(removed, now) if seconds else {}
    kept = {path: replaced for path, replaced in candidates.items() if now < replaced + seconds}
    return replace(snapshot, keep_seconds=seconds, kept=kept)


def end(snapshot: Snapshot, leases: Iterable[Lease], outcome: End) -> Snapshot:
    """Ends the writes that have not ended yet. Their files, and those that they took over, may then be deleted."""
    ending = [lease for lease in leases if lease.id not in snapshot.ended]
    ended = snapshot.ended | {lease.id: outcome for lease in ending}
    return replace(
        snapshot,
        ended=ended,
        owners={former: owner for former, owner in snapshot.owners.items() if owner not in ended},
        splits=sorted({*snapshot.splits, *(split for lease in ending for split in lease.splits if split)}),
    )


def take_over(snapshot: Snapshot, earlier: Lease, lease: Lease) -> Snapshot:
    """Shuts out an earlier run of the same command, and gives its shards to the new run if they fit."""
    if earlier.id not in snapshot.ended and earlier.contract == lease.contract:
        formers = [earlier.id, *(former for former, owner in snapshot.owners.items() if owner == earlier.id)]
        snapshot = replace(snapshot, owners=snapshot.owners | dict.fromkeys(formers, lease.id))
    return end(snapshot, [earlier], End.RUN_AGAIN)


def owner_of(path: str) -> str | None:
    """Returns the id of the write in the name of a shard or index. A write that began alone leaves its id out."""
    match = _OWNER.search(path)
    return match[1] if match else None


def is_sealed(snapshot: Snapshot, path: str) -> bool:
    """Returns whether no later commit can add this shard or index. Only then may it be deleted, however late."""
    if owner := owner_of(path):
        return owner in snapshot.ended and owner not in snapshot.owners
    return number_after([path]) <= snapshot.next_shard


def seal(snapshot: Snapshot, paths: Iterable[str]) -> Snapshot:
    """Seals the names that have no write's id. The others are sealed when their write ends."""
    return replace(
        snapshot, next_shard=max(snapshot.next_shard, number_after(path for path in paths if not owner_of(path)))
    )


def format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def count_rows(specs: Mapping[str, Spec]) -> int:
    return sum(spec.rows or 0 for spec in specs.values())


def with_shards(spec: Spec, shards: Sequence[Shard]) -> Spec:
    return replace(spec, rows=sum(shard.rows for shard in shards), shards=tuple(shards))


def combine_splits(specs: Mapping[str, Spec]) -> Spec:
    """Returns one spec for all splits, which share their parse spec."""
    shards = [replace(shard, path=path) for path, shard in shards_by_path(specs).items()]
    return replace(with_shards(specs[min(specs)], shards), split=None, split_rule=None)
