"""A shard's blocks: the index file that lists them, and the scan that finds them without it."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from readers.tfrecord.decompress import Chunk, Compression
from seqcodecs.columns import Array
from seqcodecs.wire.records import FRAME_BYTES, masked_crc

BLOCK_BYTES = 1_000_000
"""A block ends with the record that brings its frames to this size."""

_HEADER = struct.Struct("<4sHH")
_MAGIC, _VERSION = b"SRIX", 1


@dataclass(frozen=True)
class Index:
    compression: Compression
    blocks: Array  # For each: its bytes in the file, its bytes uncompressed, and its rows.

    def to_bytes(self) -> bytes:
        body = _HEADER.pack(_MAGIC, _VERSION, self.compression) + self.blocks.astype("<i8").tobytes()
        return body + masked_crc(body).to_bytes(4, "little")

    @classmethod
    def from_bytes(cls, data: bytes, size: int, rows: int) -> "Index | None":
        """None unless it is sound, of this version, and fits a shard of that size and those rows."""
        body = data[:-4]
        if len(body) % 24 != _HEADER.size or masked_crc(body).to_bytes(4, "little") != data[-4:]:
            return None
        magic, version, compression = _HEADER.unpack_from(body)
        if (magic, version) != (_MAGIC, _VERSION) or compression > max(Compression):
            return None
        blocks = np.frombuffer(body, "<i8", offset=_HEADER.size).reshape(-1, 3)
        stored, raw, counts = blocks.T
        valid = (blocks > 0).all() and (counts <= raw // FRAME_BYTES).all() and (compression or (stored == raw).all())
        return (
            cls(Compression(compression), blocks)
            if valid and (sum(stored.tolist()), sum(counts.tolist())) == (size, rows)
            else None
        )


class BlockCutter:
    """Cuts a run of frames into blocks, by their sizes alone."""

    def __init__(self) -> None:
        self._ends = [(0, 0)]  # Bytes and rows so far.
        self.bytes = self.rows = 0

    def add(self, ends: Array) -> None:
        """Takes where some more frames end, counted from the start of the first of them."""
        while (last := int(np.searchsorted(ends, self._ends[-1][0] + BLOCK_BYTES - self.bytes))) < len(ends):
            self._ends.append((self.bytes + int(ends[last]), self.rows + last + 1))
        if len(ends):
            self.bytes += int(ends[-1])
            self.rows += len(ends)

    def blocks(self) -> Array:
        """As an index has them for a file that is not compressed."""
        ends = self._ends + [(self.bytes, self.rows)] * (self.rows > self._ends[-1][1])
        return np.diff(np.array(ends, np.int64), axis=0)[:, [0, 0, 1]]


def scan_index(chunks: Iterable[Chunk], compression: Compression, size: int) -> Index:
    """From all chunks of a file. Compressed data can be entered only after a gzip member or a flush of ours."""
    cutter, ends = BlockCutter(), [(0, 0, 0)]
    for chunk in chunks:
        if len(chunk.frames.offsets):
            cutter.add(np.append(chunk.frames.offsets[1:], chunk.frames.consumed))
        if chunk.member_end and cutter.bytes - ends[-1][1] >= BLOCK_BYTES:
            ends.append((chunk.member_end, cutter.bytes, cutter.rows))
    if compression is Compression.NONE:
        blocks = cutter.blocks()
        blocks[-1:, :2] += size - cutter.bytes  # What follows a cut frame's header is not read.
        return Index(compression, blocks)
    ends += [(size, cutter.bytes, cutter.rows)] * (cutter.rows > ends[-1][2])
    return Index(compression, np.diff(np.array(ends, np.int64), axis=0))
