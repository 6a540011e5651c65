"""Serialized records in memory, and the TFRecord frames around them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqcodecs import _native
from seqcodecs.columns import Array, offsets_of

HEADER_BYTES = 12  # The record's length (8 bytes), and the checksum of that length.
FRAME_BYTES = 16  # The header, and the checksum that follows the record.

TRUNCATED = -3
BAD_COMPRESSION = -5
DAMAGE = {
    -1: "the record does not match its checksum",
    -2: "the record's length does not match its checksum",
    TRUNCATED: "the file is cut short inside a record",
    -4: "the record claims more than protobuf's limit of 2 GB",
    BAD_COMPRESSION: "the compressed data is damaged or cut short",
}
"""The meaning of each negative record length. All codes except BAD_COMPRESSION are also defined in framing.h."""

masked_crc = _native.masked_crc
read_file_ranges = _native.read_ranges


def allocate(size: int) -> Array:
    """Returns uninitialized memory for records. The decoder reads past their end, so it needs this padded memory."""
    return np.frombuffer(_native.allocate(size), np.uint8)


def address_of(data: Array) -> int:
    return data.__array_interface__["data"][0]


@dataclass(frozen=True)
class Records:
    """The addresses and lengths of serialized records. Slicing or shuffling them copies no record bytes."""

    memory: tuple[Any, ...]  # The buffers that contain the records. This reference keeps them from being freed.
    addresses: Array  # int64
    lengths: Array  # int64
    tags: Array | None = None  # A number that stays with each record, for a caller that needs one.

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: slice | Array) -> "Records":
        tags = None if self.tags is None else self.tags[index]
        return Records(self.memory, self.addresses[index], self.lengths[index], tags)

    def copy(self) -> "Records":
        """Returns the records in memory of their own, so that the buffers that they came from can be freed."""
        lengths = np.ascontiguousarray(self.lengths)
        memory = np.frombuffer(_native.copy_records(np.ascontiguousarray(self.addresses), lengths), np.uint8)
        return Records((memory,), offsets_of(np.maximum(lengths, 0))[:-1] + address_of(memory), lengths, self.tags)

    @classmethod
    def copy_of(cls, records: Sequence[bytes]) -> "Records":
        lengths = np.fromiter(map(len, records), np.int64, len(records))
        offsets = offsets_of(lengths)
        memory = allocate(int(offsets[-1]))
        memory[:] = np.frombuffer(b"".join(records), np.uint8)
        return cls((memory,), offsets[:-1] + address_of(memory), lengths)

    @classmethod
    def join(cls, groups: Iterable["Records"]) -> "Records":
        """Concatenates the groups, without copying the records."""
        groups = list(groups)
        buffers_by_id = {id(buffer): buffer for group in groups for buffer in group.memory}
        addresses = np.concatenate([group.addresses for group in groups])
        lengths = np.concatenate([group.lengths for group in groups])
        tags = [group.tags for group in groups if group.tags is not None]
        all_tags = np.concatenate(tags) if sum(map(len, tags)) == len(lengths) > 0 else None
        return cls(tuple(buffers_by_id.values()), addresses, lengths, all_tags)


@dataclass(frozen=True)
class Frames:
    """The frames that `split_frames` found in a buffer."""

    offsets: Array  # Where each frame starts.
    lengths: Array  # The length of each frame's record, or a key of DAMAGE.
    consumed_bytes: int  # The number of bytes up to the end of the last of these frames.
    next_frame_bytes: int  # The size of the incomplete frame that follows, or 0 if it is unknown.


def split_frames(data: Array, *, last: bool, check_records: bool = True) -> Frames:
    """Finds and checks the frames in `data`.

    `last` means that no more data follows. Otherwise, an incomplete frame at the end is not consumed.
    Without `check_records`, only the checksums of the lengths are checked.
    """
    offsets, lengths, consumed_bytes, next_frame_bytes = _native.split(data, last, check_records)
    return Frames(np.frombuffer(offsets, np.int64), np.frombuffer(lengths, np.int64), consumed_bytes, next_frame_bytes)


def starts_with_frame(data: bytes) -> bool:
    """Returns whether `data` starts with a frame header whose checksum is correct."""
    return len(data) >= HEADER_BYTES and masked_crc(data[:8]) == int.from_bytes(data[8:12], "little")


def group_by_size(sizes: Array, max_size: int) -> list[slice]:
    """Cuts the items into ranges whose total size is at most `max_size`. A larger item gets a range of its own."""
    offsets = offsets_of(sizes)
    groups = []
    start = 0
    while start < len(sizes):
        stop = int(np.searchsorted(offsets, offsets[start] + max_size, "right")) - 1
        stop = max(stop, start + 1)
        groups.append(slice(start, stop))
        start = stop
    return groups
