"""Reads the state of a folder that has no log: a release before the log wrote it, or its log was not copied."""

import json
import re
from contextlib import suppress
from datetime import datetime, timedelta
from posixpath import basename
from typing import Any

from readers.storage import layout
from readers.storage.locations import Location
from readers.storage.snapshot import Entry, Ledger, Snapshot, digest_specs, number_after, shards_by_path, short_digest
from readers.threads import parallel_map
from seqcodecs import Error, Spec

HISTORY = "_history.json"
_JOURNAL = f"{layout.WORK}/commit.json"  # Has the spec of each split while their files are being replaced.
_PENDING_HISTORY = f"{layout.WORK}/history.json"  # It counts as soon as it names the current specs.
_CLAIM_SUFFIX = ".split"  # A work file with this suffix names a split that may have no spec yet.

FILES = re.compile(rf"{HISTORY}|{_JOURNAL}|{_PENDING_HISTORY}|{layout.WORK}/[0-9a-f]{{24}}(/.*|\.committed)?", re.S)
"""Matches the paths that are no longer needed once the folder has a log."""


def read_journal(output: Location) -> dict[str, str] | None:
    """Returns the committed spec of each split, if a write was stopped before it had replaced their files."""
    text = (output / _JOURNAL).read()
    try:
        return {split: str(spec) for split, spec in json.loads(text).items()} if text else None
    except (ValueError, AttributeError):
        raise Error(f"{output / _JOURNAL} is damaged; remove it, and convert again with --mode overwrite") from None


def read_snapshot(output: Location) -> Snapshot:
    """Returns what the first file of the folder's log must hold. For a folder with no dataset, that is `Snapshot()`."""
    names = output.list(recursive=False)
    work_paths = (output / layout.WORK).list() if layout.WORK in names else {}
    journal = read_journal(output) if work_paths else None
    folders = ["", *(name for name, info in names.items() if not info.is_file and "=" not in name)] if names else []
    texts = parallel_map(lambda folder: (output / folder / layout.SPEC).read(), folders, output.threads_for_reads)
    published = {
        folder: text
        for folder, text in zip(folders, texts, strict=True)
        if text is not None and (not folder or folder in (journal or ()) or _split_name(text) == folder)
    }
    specs = journal or {split: text.decode(errors="replace") for split, text in published.items()}
    entries, keep_seconds, kept = _read_history(output, specs) if specs else ((), 0.0, {})

    splits = {*published, *specs, *(path.partition("/")[0] for path in kept if "/" in path)}
    splits |= {basename(path).removesuffix(_CLAIM_SUFFIX) for path in work_paths if path.endswith(_CLAIM_SUFFIX)}
    paths = set(kept)
    with suppress(Error):  # An overwrite may replace a damaged spec.
        paths.update(shards_by_path(Snapshot(specs=specs).parse_specs(output)))
    return Snapshot(
        version=len(entries),
        entries=entries,
        specs=specs,
        ledger=Ledger(sources=_find_sources(entries)),
        keep_seconds=keep_seconds,
        kept=kept,
        next_shard=number_after(paths),
        splits=sorted(split for split in splits if split and "=" not in split),
        spec_digests=sorted(map(short_digest, {*published.values(), *map(str.encode, specs.values())})),
    )


def _split_name(spec_text: bytes) -> str | None:
    with suppress(Error):
        return Spec.from_json(spec_text).split
    return None


def _read_history(output: Location, specs: dict[str, str]) -> tuple[tuple[Entry, ...], float, dict[str, float]]:
    """Returns the commits, the setting of --keep, and the kept shards."""
    pending_text, text = output.run_together((output / _PENDING_HISTORY).read, (output / HISTORY).read)
    with suppress(ValueError, KeyError, TypeError):
        if json.loads(pending_text)["specs"] == digest_specs(specs):
            text = pending_text
    if text is None:
        return (), 0.0, {}
    try:
        document: dict[str, Any] = json.loads(text)
        names = [name for name in Entry.__annotations__ if name not in ("number", "bad_rows")]
        entries = tuple(Entry(i, *map(entry.get, names)) for i, entry in enumerate(document["commits"], 1))
        _find_sources(entries)  # This checks the times.
        kept = {path: float(replaced) for path, replaced in document["kept"].items()}
        return entries, timedelta(seconds=document["keep_seconds"]).total_seconds(), kept
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Error(
            f"{output / HISTORY} is damaged; restore it, or remove it to start a new history without --keep"
        ) from None


def _find_sources(entries: tuple[Entry, ...]) -> dict[str, float]:
    """Returns the last time at which each source was read, since the last overwrite."""
    sources: dict[str, float] = {}
    for entry in entries:
        if entry.command.split()[:3] == ["convert", "--mode", "overwrite"]:
            sources = {}
        sources |= dict.fromkeys(entry.sources, datetime.fromisoformat(entry.time).timestamp())
    return sources
