"""Serialized records in memory, and the TFRecord frames around them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqcodecs import _native
from seqcodecs.columns import Array, offsets_of

HEADER_BYTES = 12
FRAME_BYTES = 16

DAMAGE = {
    -1: "the record does not match its checksum",
    -2: "the record's length does not match its checksum",
    -3: "the file is cut short inside a record",
    -4: "the record claims more than protobuf's limit of 2 GB",
    -5: "the compressed data is damaged or cut short",
}
"""What a negative length means. All but the last are in framing.h too."""
TRUNCATED, BAD_COMPRESSION = -3, -5

masked_crc = _native.masked_crc


def allocate(size: int) -> Array:
    """Memory that records may be decoded from."""
    return np.frombuffer(_native.allocate(size), np.uint8)


def address_of(data: Array) -> int:
    return data.__array_interface__["data"][0]


@dataclass(frozen=True)
class Records:
    """Points at records, so that shuffling them moves no bytes."""

    memory: tuple[Any, ...]  # Keeps them alive.
    addresses: Array  # int64
    lengths: Array  # int64

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, which: slice | Array) -> "Records":
        return Records(self.memory, self.addresses[which], self.lengths[which])

    @classmethod
    def copy_of(cls, records: Sequence[bytes]) -> "Records":
        lengths = np.fromiter(map(len, records), np.int64, len(records))
        offsets = offsets_of(lengths)
        memory = allocate(int(offsets[-1]))
        memory[:] = np.frombuffer(b"".join(records), np.uint8)
        return cls((memory,), offsets[:-1] + address_of(memory), lengths)

    @classmethod
    def join(cls, parts: Iterable["Records"]) -> "Records":
        parts = list(parts)
        memory = {id(owner): owner for part in parts for owner in part.memory}
        addresses = np.concatenate([part.addresses for part in parts])
        return cls(tuple(memory.values()), addresses, np.concatenate([part.lengths for part in parts]))


@dataclass(frozen=True)
class Frames:
    offsets: Array  # Where each frame starts.
    lengths: Array  # Of its record, or a key of DAMAGE.
    consumed: int
    wanted: int  # The size of the unfinished frame after those, where it is known.


def split_frames(data: Array, *, last: bool) -> Frames:
    """Finds and checks the frames in `data`. Unless `last`, an unfinished one at the end is not consumed."""
    offsets, lengths, consumed, wanted = _native.split(data, last)
    return Frames(np.frombuffer(offsets, np.int64), np.frombuffer(lengths, np.int64), consumed, wanted)


def starts_with_frame(data: bytes) -> bool:
    return len(data) >= HEADER_BYTES and masked_crc(data[:8]) == int.from_bytes(data[8:12], "little")


def group_by_size(sizes: Array, most: int) -> list[slice]:
    """Cuts items into runs whose sizes add up to at most `most`, or of one item."""
    ends, runs, start = offsets_of(sizes), [], 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + most, "right")) - 1)
        runs.append(slice(start, stop))
        start = stop
    return runs
