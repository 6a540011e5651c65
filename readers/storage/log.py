"""Reads and writes the log: one numbered file for each snapshot. Creating the next file is what commits."""

import json
from bisect import bisect_left
from dataclasses import replace
from typing import Any

from readers.storage import layout
from readers.storage.locations import Location
from readers.storage.snapshot import Entry, FileGroup, FileId, Ledger, Snapshot
from readers.storage.upload import publish_bytes, publish_bytes_if
from readers.threads import parallel_map
from seqcodecs import Error

FORMAT_VERSION = 1

_LAST_NAME = 999_999_999_999  # The names count down from this, so that a listing starts with the newest file.
_LISTED_FILES = 8


def read_newest(output: Location, known: Snapshot | None = None, *, at_least: int = 0) -> Snapshot | None:
    """Returns the newest snapshot, or None if there is no log. A snapshot that is `known` is not read again."""
    folder = output / layout.LOG
    names = folder.first_files(_LISTED_FILES)
    numbers = _parse_names(names)
    if len(names) == _LISTED_FILES and (not numbers or numbers != list(range(numbers[0], 0, -1))[:_LISTED_FILES]):
        numbers = _parse_names(list(folder.list()))  # Some stores do not list in order, as S3's directory buckets.
    number = max([at_least, *numbers])
    if not number:
        return None
    if known and known.number == number:
        return known
    snapshot = read_file(output, number, with_groups=True)
    # If it has expired since the listing, there are newer ones.
    return read_newest(output, at_least=number + 1) if snapshot.is_expired else snapshot


def read_version(output: Location, newest: Snapshot, version: int) -> Snapshot | None:
    """Returns a snapshot of a version that is in the history, or None if they have all expired."""
    if version == newest.version:
        return newest
    # The last file of that version expires last. Each file adds at most one version, except the first.
    numbers = range(1, newest.number - (newest.version - version) + 1)
    count = bisect_left(numbers, version + 1, key=lambda number: read_file(output, number).version)
    found = read_file(output, count) if count else None
    return found if found and found.version == version and not found.is_expired else None


def read_history(output: Location, newest: Snapshot) -> list[Entry]:
    if not newest.number:
        return list(newest.entries)
    numbers = range(1, newest.number + 1)
    by_file = parallel_map(lambda number: read_file(output, number).entries, numbers, output.threads_for_reads)
    return [entry for entries in by_file for entry in entries]


def read_file(output: Location, number: int, *, with_groups: bool = False) -> Snapshot:
    """Returns the snapshot in a file. If that has expired, it has only its number, its version and its entries.

    The groups of the ledger are most of the cost, and only those of the newest snapshot are ever needed.
    """
    file = _file(output, number)
    text = file.read()
    try:
        document = json.loads(text or b"")
        if document["format_version"] > FORMAT_VERSION:
            raise Error(f"{file} has a newer format than this seqrecords reads; upgrade seqrecords")
        return _parse(document, number, with_groups)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Error(
            f"{file} is {'missing' if text is None else 'damaged'}; restore it, or {describe_removal(output)}"
        ) from None


def create(output: Location, snapshot: Snapshot, work: Location) -> bool:
    """Adds a snapshot to the log. Returns False if its number is taken, which a repeated request may have done too."""
    state = {name: value for name, value in vars(snapshot).items() if name not in ("number", "version", "entries")}
    text = _encode(snapshot, state=state)
    return publish_bytes_if(text, _file(output, snapshot.number), work, None, durable=True)


def expire(output: Location, number: int, work: Location) -> None:
    """Cuts a file down to its part of the history. It is never deleted, so that its number stays taken."""
    snapshot = read_file(output, number)
    if not snapshot.is_expired:
        cut_down(output, snapshot, work)


def cut_down(output: Location, snapshot: Snapshot, work: Location) -> None:
    """Replaces a file that is not the newest with one that has only the version and the entries of `snapshot`."""
    publish_bytes(_encode(snapshot), _file(output, snapshot.number), work)


def describe_removal(output: Location) -> str:
    return (
        f"remove {output / layout.LOG} to go on from {layout.SPEC}. The dataset then forgets its history, its --keep"
        " and kept shards, and the files and ids that were appended"
    )


def _file(output: Location, number: int) -> Location:
    return output / layout.LOG / f"{_LAST_NAME - number:012d}.json"


def _parse_names(names: list[str]) -> list[int]:
    stems = (name.removesuffix(".json") for name in names if name.endswith(".json"))
    return [_LAST_NAME - int(stem) for stem in stems if len(stem) == 12 and stem.isdecimal()]


def _encode(snapshot: Snapshot, **more: Any) -> bytes:
    document = {"format_version": FORMAT_VERSION, "version": snapshot.version, "entries": snapshot.entries, **more}
    return json.dumps(document, default=vars, separators=(",", ":")).encode() + b"\n"


def _parse(document: dict[str, Any], number: int, with_groups: bool) -> Snapshot:
    start = Snapshot(number, int(document["version"]), tuple(Entry(**entry) for entry in document["entries"]))
    if "state" not in document:
        return start
    ledger = document["state"]["ledger"]
    groups = ledger["groups"] if with_groups else []
    groups = [FileGroup(**group | {"files": list(map(FileId._make, group["files"]))}) for group in groups]
    state = document["state"] | {"ledger": Ledger(**ledger | {"groups": groups})}
    if not all(isinstance(state[name], type(getattr(start, name))) for name in state):
        raise TypeError("a field has the wrong type")
    if "specs" not in state or not state["times"]:
        raise ValueError("a field is missing")
    return replace(start, **state)
