"""Prints the commits of a dataset."""

import json
from dataclasses import asdict
from datetime import timedelta

from readers.storage import committed, log
from readers.storage.locations import locate
from readers.storage.snapshot import Entry, digest_specs
from seqrecords.inspection.text import printable
from seqrecords.reporting import pluralize

_DIGEST_CHARACTERS = 12


def print_history(path: str, retry_seconds: float, *, as_json: bool) -> None:
    """Prints the commits, the oldest first. The splits of one folder have one history."""
    (folder,) = locate([path], retry_seconds=retry_seconds)
    folder, snapshot = committed.find_history(folder)
    entries = log.read_history(folder, snapshot)
    if as_json:
        print(json.dumps([asdict(entry) for entry in entries], indent=2))
        return
    print(f"{printable(str(folder))}: {pluralize(len(entries), 'commit')}")
    if snapshot.keep_seconds:
        duration = str(timedelta(seconds=round(snapshot.keep_seconds))).removesuffix(", 0:00:00")
        print(f"Replaced shards are kept for {duration}; now kept: {pluralize(len(snapshot.kept), 'shard')}.")
    for entry in entries:
        print("", *_format_entry(entry), sep="\n")
    if not entries or entries[-1].specs != digest_specs(snapshot.specs):
        print("\nThe current spec was written by hand, or by a version of seqrecords that kept no history.")


def _format_entry(entry: Entry) -> list[str]:
    digests = [f"{split} {digest[:_DIGEST_CHARACTERS]}".strip() for split, digest in entry.specs.items()]
    lines = [
        f"{entry.number}  {entry.time}  {printable(entry.command)}",
        f"  rows:     {entry.rows_added:,} added, {entry.rows_removed:,} removed, {entry.rows:,} in all",
        *([f"  bad rows: {entry.bad_rows:,} set aside"] if entry.bad_rows else []),
        *(f"  source:   {printable(source)}" for source in entry.sources),
        f"  spec:     {', '.join(digests)}",
        f"  release:  {entry.version}",
    ]
    return [*lines, f"  note:     {printable(entry.note)}"] if entry.note else lines
