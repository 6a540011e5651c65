"""Prints the commits of a dataset."""

import json
from dataclasses import asdict
from datetime import timedelta

from readers.storage import layout
from readers.storage.locations import locate
from seqcodecs import Error

from ..commit.contents import find_split_parent, list_contents, parse_specs
from ..commit.history import Entry, digest_specs
from ..reporting import pluralize
from .text import printable

_DIGEST_CHARACTERS = 12


def print_history(path: str, retry_seconds: float, *, as_json: bool) -> None:
    """Prints the commits, the oldest first. The splits of one folder have one history."""
    (folder,) = locate([path], retry_seconds=retry_seconds)
    contents = None if folder.info().is_file else list_contents(folder)
    if not contents or not contents.specs:
        raise Error(f"{folder} is not the folder of a converted dataset: it has no {layout.SPEC}, and no splits")
    if "" in contents.specs and (parent := find_split_parent(folder, parse_specs(folder, contents.specs)[""])):
        folder = parent
        contents = list_contents(folder)
    history = contents.history
    if as_json:
        print(json.dumps([asdict(entry) for entry in history.commits], indent=2))
        return
    print(f"{printable(str(folder))}: {pluralize(len(history.commits), 'commit')}")
    if history.keep_seconds:
        duration = str(timedelta(seconds=round(history.keep_seconds))).removesuffix(", 0:00:00")
        print(f"Replaced shards are kept for {duration}; now kept: {pluralize(len(history.kept), 'shard')}.")
    for entry in history.commits:
        print("", *_format_entry(entry), sep="\n")
    if not history.commits or history.commits[-1].specs != digest_specs(contents.specs):
        print("\nThe current spec was written by hand, or by a version of seqrecords that kept no history.")


def _format_entry(entry: Entry) -> list[str]:
    digests = [f"{split} {digest[:_DIGEST_CHARACTERS]}".strip() for split, digest in entry.specs.items()]
    lines = [
        f"{entry.time}  {printable(entry.command)}",
        f"  rows:     {entry.rows_added:,} added, {entry.rows_removed:,} removed, {entry.rows:,} in all",
        *(f"  source:   {printable(source)}" for source in entry.sources),
        f"  spec:     {', '.join(digests)}",
        f"  version:  {entry.version}",
    ]
    return [*lines, f"  note:     {printable(entry.note)}"] if entry.note else lines
