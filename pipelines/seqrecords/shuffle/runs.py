"""Runs: encoded records of one folder, sorted by their keys."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqcodecs.columns import Array, offsets_of
from seqcodecs.wire.encoder import Encoded
from seqcodecs.wire.records import Records, address_of, group_by_size
from seqrecords.tasks.shard_set import Destination

RUN_BYTES = 32 << 20  # How much a task sorts in memory.
_ROW_BYTES = 64  # What sorting needs for each row, beside its record.
_OBJECT_BYTES = 1000  # What the objects of a Run take. With many partitions, a batch gives many tiny ones.


@dataclass(frozen=True)
class Run:
    """Sorting or slicing it moves pointers, and no bytes of records."""

    destination: Destination
    keys: Array  # uint64
    frames: Records  # They include the TFRecord framing.

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | Array) -> "Run":
        return Run(self.destination, self.keys[rows], self.frames[rows])

    @classmethod
    def unsorted(cls, destination: Destination, keys: Array, data: Array, offsets: Array) -> "Run":
        return cls(destination, keys, Records((data,), offsets[:-1] + address_of(data), np.diff(offsets)))

    @classmethod
    def sort(cls, runs: Sequence["Run"]) -> "Run":
        keys = np.concatenate([run.keys for run in runs])
        return cls(runs[0].destination, keys, Records.join(run.frames for run in runs))[np.argsort(keys)]

    def split(self, max_bytes: int) -> Iterator["Run"]:
        return (self[rows] for rows in group_by_size(self.frames.lengths, max_bytes))

    def gather(self) -> Array:
        """Returns a copy of the frames, one after the other."""
        return self.frames.copy().memory[0]

    def encoded(self) -> Encoded:
        data, offsets = self.gather(), offsets_of(self.frames.lengths)
        words: Array = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))  # One starts at each byte.
        return Encoded(data, offsets, words[offsets[1:] - 4])  # A frame ends with the checksum of its record.

    def __reduce__(self) -> tuple[Any, ...]:
        return Run.unsorted, (self.destination, self.keys, self.gather(), offsets_of(self.frames.lengths))


def rows_between(keys: Array, first_key: int, last_key: int) -> slice:
    """Returns where sorted keys are in a range that includes both of its ends."""
    return slice(int(keys.searchsorted(np.uint64(first_key))), int(keys.searchsorted(np.uint64(last_key), "right")))


def memory_of(record_bytes: int, rows: int) -> int:
    return record_bytes + _ROW_BYTES * rows


class RunBuffer:
    """Holds records until there are enough to be sorted."""

    def __init__(self) -> None:
        self._held: dict[Destination, list[Run]] = defaultdict(list)
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= RUN_BYTES

    def add(self, run: Run) -> None:
        self._held[run.destination].append(run)
        self._bytes += _OBJECT_BYTES + memory_of(int(run.frames.lengths.sum()), len(run))

    def take(self) -> Iterator[Run]:
        """Empties the buffer, and returns one run for each folder. They are sorted by the thread that iterates."""
        held, self._held, self._bytes = self._held, defaultdict(list), 0
        return map(Run.sort, held.values())
