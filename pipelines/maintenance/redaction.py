"""Removes the values of a delete's condition from the log, where paths and commands have them as key=value."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from urllib.parse import unquote

from readers.storage import log, partitions
from readers.storage.locations import Location
from readers.storage.snapshot import Entry, Snapshot, shards_by_path
from readers.threads import parallel_map

from .row_filters import RowFilter

_HIDDEN = "..."


def redact_log(output: Location, work: Location, newest: Snapshot, where: RowFilter) -> None:
    """Rewrites the files before `newest` that have such a value. They expire, since their rows are gone."""
    remaining = _folder_values(output, newest)

    @cache
    def is_secret(column: str, text: str | None) -> bool:
        if column not in where.columns or text is None or text == _HIDDEN:
            return False
        return (column, text) not in remaining and where.names_value(column, text)

    def redact_file(number: int) -> None:
        head, snapshot = log.read_file(output, number)
        redacted = tuple(_redact_entry(entry, where.columns, is_secret) for entry in head.entries)
        if redacted != head.entries or (
            snapshot and any(is_secret(*pair) for pair in _folder_values(output, snapshot))
        ):
            log.cut_down(output, replace(head, entries=redacted), work)

    parallel_map(redact_file, range(1, newest.number), output.max_requests)


def _folder_values(output: Location, snapshot: Snapshot) -> set[tuple[str, str | None]]:
    if not snapshot.kept and not any("=" in text for text in snapshot.specs.values()):
        return set()  # This saves parsing the specs.
    paths = [*shards_by_path(snapshot.parse_specs(output)), *snapshot.kept]
    return {pair for folder in {path.rpartition("/")[0] for path in paths} for pair in partitions.parse(f"{folder}/")}


def _redact_entry(entry: Entry, columns: Collection[str], is_secret: Callable[[str, str], bool]) -> Entry:
    names = "|".join(map(re.escape, columns))
    # A condition in a command may be in quotes. A folder's name ends at a slash.
    in_command = re.compile(rf"(?<=')({names})==?([^']*)|(?<![\w'])({names})==?([^\s/]*)")
    in_path = re.compile(rf"(?<![^/])({names})=([^/]*)")

    def redact(pattern: re.Pattern[str], text: str) -> str:
        def hide(match: re.Match[str]) -> str:
            column, value = (group for group in match.groups() if group is not None)
            return f"{column}={_HIDDEN}" if is_secret(column, value) or is_secret(column, unquote(value)) else match[0]

        return pattern.sub(hide, text)

    sources = [redact(in_path, source) for source in entry.sources]
    note = entry.note and redact(in_command, entry.note)
    return replace(entry, command=redact(in_command, entry.command), sources=sources, note=note)
