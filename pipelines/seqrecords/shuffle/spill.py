"""Keeps runs on this machine's disk, and reads any range of their keys back in order, with bounded memory."""

import math
import os
import tempfile
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from readers.storage.locations import Location
from readers.storage.upload import temporary_spool
from readers.threads import check_cancelled, parallel_map
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import TransientError
from seqcodecs.wire.records import allocate
from seqrecords.shuffle import runs
from seqrecords.shuffle.groups import divide_keys
from seqrecords.shuffle.order import KEY_BITS
from seqrecords.shuffle.runs import Run, memory_of, rows_between
from seqrecords.tasks.shard_set import Destination

CHUNK_BYTES = 2 << 20  # Records are copied in pieces that stay in the processor's cache.
_MIN_READ_BYTES = 64 << 10
_FENCE_ROWS = 1024
_ENTRY_BYTES = 16


class _Piece(NamedTuple):
    """Sorted rows in a file: an entry for each row, and then the frames. An entry is a key and the end of its frame."""

    file: BinaryIO
    start: int
    rows: int
    fences: Array  # The key of every `_FENCE_ROWS`-th row.
    last_key: int
    memory: int  # What it takes to sort these rows.


_StoredRun = list[_Piece]  # In the order of their keys. Only a merged run has several.


class Spill:
    """Any threads may add runs. After `merge_runs`, any may read. Use it in a `with` block.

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
            self._runs.setdefault(run.destination, []).append([self._store(run)])

    def merge_runs(self, threads: int = 1) -> None:
        """Replaces the n runs of each folder with about sqrt(n), if they are so many that reads would be tiny.

        Each step of `read` takes a little from every run, and both the steps and the runs grow with the data.
        """
        max_runs = runs.RUN_BYTES // _MIN_READ_BYTES
        if not any(len(stored) > max_runs and _memory(stored) > 2 * runs.RUN_BYTES for stored in self._runs.values()):
            return
        merges = []
        for destination, stored in self._runs.items():
            count = math.isqrt(len(stored))
            merges += [(destination, stored[first::count]) for first in range(count)]

        def merge(destination: Destination, stored: list[_StoredRun]) -> None:
            pieces = self._read(destination, stored, 0, 2**KEY_BITS - 1, _memory(stored))
            self._runs.setdefault(destination, []).append(list(map(self._store, pieces)))

        with Spill(self._work) as old:  # This frees the space of the old runs.
            old._files, self._files, self._runs = self._files, {}, {}
            parallel_map(lambda pair: merge(*pair), merges, threads)

    def read(self, destination: Destination, first_key: int, last_key: int, memory: int) -> Iterator[Run]:
        """Yields the rows with those keys in order. `memory` is about what it would take to sort them all at once."""
        return self._read(destination, self._runs.get(destination, []), first_key, last_key, memory)

    def _read(
        self, destination: Destination, stored: Sequence[_StoredRun], first_key: int, last_key: int, memory: int
    ) -> Iterator[Run]:
        for first, last in divide_keys(first_key, last_key, math.ceil(memory / runs.RUN_BYTES) or 1):
            check_cancelled()
            pieces = [piece for run in stored for piece in _find_pieces(run, first, last)]
            yield from self._load(destination, pieces, first, last)

    def _store(self, run: Run) -> _Piece:
        with self._translate_errors("write to"):
            file = self._own_file()
            start = file.tell()
            ends = np.cumsum(run.frames.lengths) + (start + _ENTRY_BYTES * len(run))
            file.write(np.column_stack([run.keys, ends.view(np.uint64)]).data)
            for chunk in run.split(CHUNK_BYTES):
                file.write(chunk.gather().data)
            file.flush()
        memory = memory_of(int(run.frames.lengths.sum()), len(run))
        return _Piece(file, start, len(run), run.keys[::_FENCE_ROWS].copy(), int(run.keys[-1]), memory)

    def _load(self, destination: Destination, pieces: Sequence[_Piece], first: int, last: int) -> list[Run]:
        """Returns one run with those keys, or none if no row has one."""
        with self._translate_errors("read from"):
            found = [(piece.file, *_find_rows(piece, first, last)) for piece in pieces]
            found = [(file, keys, edges) for file, keys, edges in found if len(keys)]
            if not found:
                return []
            offsets = offsets_of(np.concatenate([np.diff(edges) for _, _, edges in found]))
            data, filled = allocate(int(offsets[-1])), 0
            for file, _, edges in found:
                size = int(edges[-1] - edges[0])
                _read_into(data[filled : filled + size], file, int(edges[0]))
                filled += size
        keys = np.concatenate([keys for _, keys, _ in found])
        return [Run.unsorted(destination, keys, data, offsets)[np.argsort(keys)]]

    def _own_file(self) -> BinaryIO:
        thread = threading.get_ident()
        if thread not in self._files:
            with temporary_spool(self._work) as path:
                self._files[thread] = open(path, "r+b")  # noqa: SIM115
        return self._files[thread]

    def _translate_errors(self, action: str) -> AbstractContextManager[None]:
        return self._work.translate_errors(action if self._work.is_local else f"{action} {tempfile.gettempdir()} for")


def _memory(stored: Iterable[_StoredRun]) -> int:
    return sum(piece.memory for run in stored for piece in run)


def _find_pieces(run: _StoredRun, first_key: int, last_key: int) -> list[_Piece]:
    start = bisect_left(run, first_key, key=lambda piece: piece.last_key)
    return run[start : bisect_right(run, last_key, key=lambda piece: int(piece.fences[0]))]


def _find_rows(piece: _Piece, first_key: int, last_key: int) -> tuple[Array, Array]:
    """Returns the keys in a range, and where in the file each of their frames starts and the last one ends."""
    fences = rows_between(piece.fences, first_key, last_key)
    # Unless this is the first row, its key is below the range. So its entry says where the first frame starts.
    start, stop = max(fences.start - 1, 0) * _FENCE_ROWS, min(fences.stop * _FENCE_ROWS, piece.rows)
    entries = np.empty((1 + stop - start, 2), np.uint64)
    entries[0, 1] = piece.start + _ENTRY_BYTES * piece.rows
    _read_into(entries[1:].reshape(-1).view(np.uint8), piece.file, piece.start + _ENTRY_BYTES * start)
    keys = entries[1:, 0].copy()
    rows = rows_between(keys, first_key, last_key)
    return keys[rows].copy(), entries[rows.start : rows.stop + 1, 1].astype(np.int64)


def _read_into(memory: Array, file: BinaryIO, start: int) -> None:
    while len(memory):
        count = os.preadv(file.fileno(), [memory.data], start)
        if not count:
            raise TransientError("a temporary file of the shuffle was cut short")
        memory, start = memory[count:], start + count
