"""Keeps runs on this machine's disk, and reads any range of their keys back in order, with bounded memory."""

import math
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from readers.storage.locations import Location
from readers.storage.upload import temporary_spool
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import TransientError
from seqcodecs.wire.records import allocate
from seqrecords.shuffle import runs
from seqrecords.shuffle.groups import divide_keys
from seqrecords.shuffle.runs import Run, rows_between
from seqrecords.tasks.shard_set import Destination

CHUNK_BYTES = 2 << 20  # Records are copied in pieces that stay in the processor's cache.
_MIN_READ_BYTES = 64 << 10
_FENCE_ROWS = 1024
_ENTRY_BYTES = 16


class _StoredRun(NamedTuple):
    """In its file, it has an entry for each row, and then the frames. An entry is a key and the end of its frame."""

    file: BinaryIO
    start: int
    rows: int
    fences: Array  # The key of every `_FENCE_ROWS`-th row.


class Spill:
    """Any threads may add runs, and after that any may read. Use it in a `with` block.

    Its files have no names, so the system frees their space even if the process is killed.
    """

    def __init__(self, work: Location) -> None:
        self._work = work
        self._files: dict[int, BinaryIO] = {}  # Each thread writes to its own.
        self._runs: dict[Destination, list[_StoredRun]] = {}

    def __enter__(self) -> "Spill":
        return self

    def __exit__(self, *_: object) -> None:
        for file in list(self._files.values()):
            with suppress(OSError):  # On a full disk, it fails again to write what it has buffered.
                file.close()

    def add(self, new_runs: Iterable[Run]) -> None:
        for run in new_runs:
            with self._translate_errors("write to"):
                file = self._own_file()
                start = file.tell()
                ends = np.cumsum(run.frames.lengths) + start + _ENTRY_BYTES * len(run)
                file.write(np.column_stack([run.keys, ends.astype(np.uint64)]).data)
                for chunk in run.split(CHUNK_BYTES):
                    file.write(chunk.gather().data)
                file.flush()
            stored = _StoredRun(file, start, len(run), run.keys[::_FENCE_ROWS].copy())
            self._runs.setdefault(run.destination, []).append(stored)

    def read(self, destination: Destination, first_key: int, last_key: int, memory: int) -> Iterator[Run]:
        """Yields the rows with those keys in order. `memory` is about what it would take to sort them all at once."""
        stored = self._runs.get(destination, [])
        steps = math.ceil(memory / max(runs.RUN_BYTES, len(stored) * _MIN_READ_BYTES)) or 1
        loads = math.ceil(memory / steps / runs.RUN_BYTES)
        for first, last in divide_keys(first_key, last_key, steps):
            if loads <= 1:
                yield from self._load(destination, stored, first, last)
                continue
            # With this many runs, what fits in memory has only a few bytes of each. So they are merged in two passes.
            with Spill(self._work) as merged:
                for load in range(loads):
                    merged.add(self._load(destination, stored[load::loads], first, last))
                yield from merged.read(destination, first, last, memory // steps)

    def _load(self, destination: Destination, stored: Sequence[_StoredRun], first: int, last: int) -> list[Run]:
        """Returns one run with those keys, or none if no row has one."""
        with self._translate_errors("read from"):
            found = [(run.file, *_find_rows(run, first, last)) for run in stored]
            found = [(file, keys, edges) for file, keys, edges in found if len(keys)]
            if not found:
                return []
            offsets = offsets_of(np.concatenate([np.diff(edges) for _, _, edges in found]))
            data, filled = allocate(int(offsets[-1])), 0
            for file, _, edges in found:
                size = int(edges[-1] - edges[0])
                _read_into(data[filled : filled + size], file, int(edges[0]))
                filled += size
        return [Run.sort([Run.unsorted(destination, np.concatenate([keys for _, keys, _ in found]), data, offsets)])]

    def _own_file(self) -> BinaryIO:
        thread = threading.get_ident()
        if thread not in self._files:
            with temporary_spool(self._work) as path:
                self._files[thread] = open(path, "r+b")  # noqa: SIM115
        return self._files[thread]

    def _translate_errors(self, action: str) -> AbstractContextManager[None]:
        return self._work.translate_errors(action if self._work.is_local else f"{action} {tempfile.gettempdir()} for")


def _find_rows(run: _StoredRun, first_key: int, last_key: int) -> tuple[Array, Array]:
    """Returns the keys in a range, and where in the file each of their frames starts and the last one ends."""
    fences = rows_between(run.fences, first_key, last_key)
    # Unless this is the first row, its key is below the range. So its entry says where the first frame starts.
    start, stop = max(fences.start - 1, 0) * _FENCE_ROWS, min(fences.stop * _FENCE_ROWS, run.rows)
    entries = np.empty((1 + stop - start, 2), np.uint64)
    entries[0, 1] = run.start + _ENTRY_BYTES * run.rows
    _read_into(entries[1:].reshape(-1).view(np.uint8), run.file, run.start + _ENTRY_BYTES * start)
    keys = entries[1:, 0].copy()
    rows = rows_between(keys, first_key, last_key)
    return keys[rows].copy(), entries[rows.start : rows.stop + 1, 1].astype(np.int64)


def _read_into(memory: Array, file: BinaryIO, start: int) -> None:
    while len(memory):
        count = os.preadv(file.fileno(), [memory.data], start)
        if not count:
            raise TransientError("a temporary file of the shuffle was cut short")
        memory, start = memory[count:], start + count
