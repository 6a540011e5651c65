"""Finds the blocks of a shard: from its index file, or by scanning its frames."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from readers.storage.stores.client import Stamp
from readers.tfrecord.decompress import Chunk, Compression
from seqcodecs.columns import Array
from seqcodecs.wire.records import FRAME_BYTES, masked_crc

BLOCK_BYTES = 1_000_000
"""A block ends with the first record at which the total size of its frames reaches this value."""

_HEADER = struct.Struct("<4sHH")
_MAGIC = b"SRIX"
_VERSION = 1
_ENTRY_BYTES = 24  # Three int64 values for each block.


@dataclass(frozen=True)
class Index:
    compression: Compression
    blocks: Array  # One row for each block: its size in the file, its uncompressed size, and its number of records.
    # These two are known only for a file that was scanned.
    stamp: Stamp | None = None
    digest: bytes = b""  # Covers the checksums of all records.

    def to_bytes(self) -> bytes:
        body = _HEADER.pack(_MAGIC, _VERSION, self.compression) + self.blocks.astype("<i8").tobytes()
        return body + masked_crc(body).to_bytes(4, "little")

    @classmethod
    def from_bytes(cls, data: bytes, size: int, rows: int) -> "Index | None":
        """Parses an index. Returns None if it is damaged, has another version, or does not match `size` and `rows`."""
        body = data[:-4]
        if len(body) % _ENTRY_BYTES != _HEADER.size or masked_crc(body).to_bytes(4, "little") != data[-4:]:
            return None
        magic, version, compression = _HEADER.unpack_from(body)
        if (magic, version) != (_MAGIC, _VERSION) or compression > max(Compression):
            return None
        blocks = np.frombuffer(body, "<i8", offset=_HEADER.size).reshape(-1, 3)
        stored_bytes, raw_bytes, row_counts = blocks.T
        if not (blocks > 0).all() or (row_counts > raw_bytes // FRAME_BYTES).any():
            return None
        if not compression and (stored_bytes != raw_bytes).any():
            return None
        # The sums use Python integers, which cannot overflow.
        if sum(stored_bytes.tolist()) != size or sum(row_counts.tolist()) != rows:
            return None
        return cls(Compression(compression), blocks)


class BlockCutter:
    """Groups consecutive frames into blocks, using only their sizes."""

    def __init__(self) -> None:
        self._boundaries = [(0, 0)]  # The total bytes and rows before each block.
        self.bytes = 0
        self.rows = 0

    def add(self, frame_ends: Array) -> None:
        """Adds frames, given the offset at which each one ends. The offsets count from the start of the first one."""
        while True:
            block_start, _ = self._boundaries[-1]
            last_frame = int(np.searchsorted(frame_ends, block_start + BLOCK_BYTES - self.bytes))
            if last_frame >= len(frame_ends):
                break
            self._boundaries.append((self.bytes + int(frame_ends[last_frame]), self.rows + last_frame + 1))
        if len(frame_ends):
            self.bytes += int(frame_ends[-1])
            self.rows += len(frame_ends)

    def blocks(self) -> Array:
        """Returns the blocks in the format of `Index.blocks`, for a file that is not compressed."""
        boundaries = list(self._boundaries)
        _, rows_in_full_blocks = boundaries[-1]
        if self.rows > rows_in_full_blocks:
            boundaries.append((self.bytes, self.rows))
        bytes_and_rows = np.diff(np.array(boundaries, np.int64), axis=0)
        return bytes_and_rows[:, [0, 0, 1]]  # The size in the file equals the uncompressed size.


class _Boundary(NamedTuple):
    """The totals of a file up to the start or the end of a block."""

    stored_bytes: int
    raw_bytes: int
    rows: int


class IndexBuilder:
    """Builds the index of a file from all its chunks.

    In a compressed file, a block can start only after a gzip member or after a flush written by seqrecords.
    """

    def __init__(self, compression: Compression, size: int, stamp: Stamp | None = None) -> None:
        self._compression, self._size, self._stamp = compression, size, stamp
        self._cutter = BlockCutter()
        self._boundaries = [_Boundary(0, 0, 0)]
        self._digest = hashlib.sha256()

    def add(self, chunk: Chunk) -> None:
        cutter = self._cutter
        self._digest.update(chunk.checksums().data)
        if len(chunk.frames.offsets):
            cutter.add(np.append(chunk.frames.offsets[1:], chunk.frames.consumed_bytes))
        if chunk.restart_offset and cutter.bytes - self._boundaries[-1].raw_bytes >= BLOCK_BYTES:
            self._boundaries.append(_Boundary(chunk.restart_offset, cutter.bytes, cutter.rows))

    def index(self) -> Index:
        cutter, boundaries = self._cutter, list(self._boundaries)
        if self._compression is Compression.NONE:
            blocks = cutter.blocks()
            # The bytes after the header of a truncated frame were not read. Add them to both sizes of the last block.
            blocks[-1:, :2] += self._size - cutter.bytes
        else:
            if cutter.rows > boundaries[-1].rows:
                boundaries.append(_Boundary(self._size, cutter.bytes, cutter.rows))
            blocks = np.diff(np.array(boundaries, np.int64), axis=0)
        return Index(self._compression, blocks, self._stamp, self._digest.digest())


def scan_index(chunks: Iterable[Chunk], compression: Compression, size: int, stamp: Stamp | None = None) -> Index:
    builder = IndexBuilder(compression, size, stamp)
    for chunk in chunks:
        builder.add(chunk)
    return builder.index()
