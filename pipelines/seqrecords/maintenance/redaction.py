"""Removes the values of a delete's condition from the log, where paths and commands have them as key=value."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from urllib.parse import unquote

from readers.storage import log, partitions
from readers.storage.locations import Location
from readers.storage.snapshot import Entry, Ledger, Snapshot
from readers.threads import parallel_map
from seqrecords.maintenance.row_filters import RowFilter

_HIDDEN = "..."
_QUOTE_IN_QUOTES = "'\"'\"'"  # As shlex writes it.
# In the text of a pyarrow expression: a line of a list of strings, a string with escapes, or a number or date.
_LITERAL = re.compile(r'^ *"(.*)",?$|"((?:\\.|[^"\\])*)"|(-?\d[\d.:-]*)', re.MULTILINE)
_SHARD_FOLDER = re.compile(r'"path":\s*"([^"]*/)')  # In the text of a spec.


class Redactor:
    """Hides the values that `where` asks for, except those that `remaining` paths have as partitions."""

    def __init__(self, where: RowFilter, remaining: Collection[str]) -> None:
        self._where = where
        self.partitions = {pair for path in remaining if "=" in path for pair in partitions.parse(path)}
        self._is_secret = cache(self._find_out)
        names = "|".join(map(re.escape, where.columns))
        self._in_path = re.compile(rf"(?<![^/])({names})=([^/]*)")
        # A value ends with its quotes, at a space, or, as a folder's name, at a slash.
        self._in_command = [
            re.compile(rf"(?<=')({names})==?((?:{_QUOTE_IN_QUOTES}|[^'])*)"),
            re.compile(rf"(?<![\w'])({names})==?(\S*)"),
            re.compile(rf"(?<![\w'])({names})==?([^\s/]*)"),
        ]

    def text(self, text: str) -> str:
        for pattern in self._in_command:
            text = self._hide(pattern, _HIDDEN, text)
        return text

    def entry(self, entry: Entry) -> Entry:
        command = "drop ..." if self._drops_by_secret(entry.command) else self.text(entry.command)
        sources = [self._hide(self._in_path, _HIDDEN, source) for source in entry.sources]
        return replace(entry, command=command, sources=sources, note=entry.note and self.text(entry.note))

    def ledger(self, ledger: Ledger) -> Ledger:
        """Its sources become globs, so that an append still refuses the files that were read from them."""
        by_time = sorted(ledger.sources.items(), key=lambda source_and_time: source_and_time[1])
        return replace(ledger, sources={self._hide(self._in_path, "*", source): time for source, time in by_time})

    def _hide(self, pattern: re.Pattern[str], placeholder: str, text: str) -> str:
        def hide(match: re.Match[str]) -> str:
            column, value = match.groups()
            spellings = (value.replace(_QUOTE_IN_QUOTES, "'"), unquote(value))
            return f"{column}={placeholder}" if any(map(partial(self._is_secret, column), spellings)) else match[0]

        return pattern.sub(hide, text)

    def _drops_by_secret(self, command: str) -> bool:
        """Returns whether a drop has a secret value in a pyarrow expression."""
        if not re.match(r"drop \w*\(", command):
            return False
        values = [line or re.sub(r"\\(.)", r"\1", text) or number for line, text, number in _LITERAL.findall(command)]
        columns = [column for column in self._where.columns if column in command]
        return any(self._is_secret(column, value) for column in columns for value in values)

    def _find_out(self, column: str, text: str) -> bool:
        return text != _HIDDEN and (column, text) not in self.partitions and self._where.names_value(column, text)


def redact_log(output: Location, work: Location, newest: Snapshot, where: RowFilter) -> None:
    """Rewrites the files before `newest` that have such a value, or a partition that is gone. They expire.

    Any key of a partition is a value of its rows, whichever columns the condition has. And a version that lacks a
    partition cannot be loaded.
    """
    redactor = Redactor(where, _folders(newest))

    @cache
    def is_lost(folder: str) -> bool:
        return not redactor.partitions.issuperset(partitions.parse(folder))

    def is_revealing(snapshot: Snapshot) -> bool:
        has_lost_partitions = any(map(is_lost, _folders(snapshot)))
        return has_lost_partitions or redactor.ledger(snapshot.ledger) != snapshot.ledger

    def redact_file(number: int) -> None:
        snapshot = log.read_file(output, number)
        redacted = tuple(map(redactor.entry, snapshot.entries))
        if redacted != snapshot.entries or is_revealing(snapshot):
            log.cut_down(output, replace(snapshot, entries=redacted), work)

    parallel_map(redact_file, range(1, newest.number), output.threads_for_reads)


def _folders(snapshot: Snapshot) -> set[str]:
    """Returns the folders of the current and kept shards. Parsing each spec of a long log would be too slow."""
    current = (folder for text in snapshot.specs.values() for folder in _SHARD_FOLDER.findall(text))
    return {*current, *(path.rpartition("/")[0] + "/" for path in snapshot.kept)}
