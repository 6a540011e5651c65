"""Reads a byte range of a TFRecord file sequentially, in bounded memory, with any compression."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa
from isal import igzip_lib

from seqcodecs.columns import Array
from seqcodecs.wire.records import (
    BAD_COMPRESSION,
    HEADER_BYTES,
    TRUNCATED,
    Frames,
    Records,
    address_of,
    allocate,
    split_frames,
    starts_with_frame,
)

_READ_BYTES = 1 << 20
_MAX_UNVERIFIED_BYTES = 16 << 20  # More than this is buffered only for a frame that is known to fit in the data.
_FLUSH_MARKER = b"\0\0\xff\xff"  # The empty deflate block that ends a flush.
_BAD_HEADER_CODES = (-2, -4)  # The keys of DAMAGE after which the next frame has to be searched for.
_STREAM_ERRORS = (igzip_lib.IsalError, EOFError)


class Compression(IntEnum):
    NONE = 0
    GZIP = 1
    ZLIB = 2


def sniff(head: bytes) -> Compression | None:
    """Detects the compression from a file's first bytes. Returns None if they match no format.

    It checks for a frame first, because a frame's length can look like a gzip or zlib header.
    """
    if not head or starts_with_frame(head):
        return Compression.NONE
    if head.startswith(b"\x1f\x8b\x08"):
        return Compression.GZIP
    if head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0:  # The zlib header of RFC 1950.
        return Compression.ZLIB
    return None


@dataclass(frozen=True)
class Chunk:
    """Consecutive frames from the range that is being read, after decompression."""

    data: Array
    frames: Frames
    bytes_before: int  # The total size of the earlier frames in the range.
    restart_offset: int | None = None  # The file offset after the last frame, if decompression can start there.

    def records(self) -> Records:
        return Records((self.data,), self.frames.offsets + (address_of(self.data) + HEADER_BYTES), self.frames.lengths)

    def checksums(self) -> Array:
        """Returns the masked CRC-32C that each valid frame has for its record."""
        valid = self.frames.lengths >= 0
        positions = self.frames.offsets[valid] + HEADER_BYTES + self.frames.lengths[valid]
        word_at_each_byte: Array = np.ndarray(max(len(self.data) - 3, 0), "<u4", self.data.data, strides=(1,))
        return word_at_each_byte[positions]


@dataclass(frozen=True)
class FileSlice:
    """The bytes of a file from `start`, in memory. `read_chunks` can read it in place of the file."""

    data: bytes | memoryview
    start: int
    file_size: int

    def size(self) -> int:
        return self.file_size

    def read_at(self, length: int, offset: int) -> bytes | memoryview:
        return memoryview(self.data)[offset - self.start :][:length]


def read_chunks(
    file: pa.NativeFile,
    compression: Compression,
    start: int,
    stop: int,
    *,
    raw: int | None = None,
    flushed: bool = False,
) -> Iterator[Chunk]:
    """Yields the frames in the bytes [start, stop) of a file. Damage is not raised, but reported as a frame.

    `raw` is the size of the range after decompression, if known. `flushed` says that the range is a zlib stream written
    by seqrecords, which is flushed after each block.
    """
    if compression:
        total_bytes = raw
        buffers = _decompress(file, compression, start, stop, flushed)
    else:
        total_bytes = min(stop, file.size()) - start
        buffers = ((buffer, None) for buffer in _read_range(file, start, stop))
    # While the total is unknown, frames that end before this offset are buffered without a check that they fit.
    verified_bytes = _MAX_UNVERIFIED_BYTES if total_bytes is None else total_bytes
    pending: list[Array] = []  # The data after the last frame that was yielded.
    pending_bytes = 0
    needed_bytes = 0  # Splitting is not tried again until this much data is pending.
    bytes_before = 0
    final_damage = None  # The key of DAMAGE for whatever ended the reading early.
    try:
        for buffer, restart_offset in buffers:
            pending.append(np.frombuffer(buffer, np.uint8))
            pending_bytes += len(buffer)
            if pending_bytes < needed_bytes or (pending_bytes < _READ_BYTES and restart_offset is None):
                continue
            data = np.concatenate(pending, out=allocate(pending_bytes))
            frames = split_frames(data, last=False)
            searching = _ends_in_frame_search(frames, pending_bytes) and restart_offset is None
            if searching:  # Keep the damaged frame pending, and split it again with twice as much data.
                frames = Frames(frames.offsets[:-1], frames.lengths[:-1], int(frames.offsets[-1]), 0)
            pending = [data[frames.consumed_bytes :]]
            pending_bytes -= frames.consumed_bytes
            needed_bytes = 2 * pending_bytes if searching else frames.next_frame_bytes
            yield Chunk(data, frames, bytes_before, None if pending_bytes else restart_offset)
            bytes_before += frames.consumed_bytes

            # Check that a large frame fits in the data before buffering it.
            needed_end = bytes_before + needed_bytes
            if total_bytes is None and frames.next_frame_bytes > _MAX_UNVERIFIED_BYTES and needed_end > verified_bytes:
                # Counting twice as far as needed keeps the total work proportional to the file's size.
                verified_bytes = _count_decompressed_bytes(file, compression, start, stop, 2 * needed_end)
                if needed_end > verified_bytes:
                    total_bytes = verified_bytes
            if total_bytes is not None and bytes_before + max(pending_bytes, frames.next_frame_bytes) > total_bytes:
                pending = []
                pending_bytes = 0
                final_damage = TRUNCATED if frames.next_frame_bytes else BAD_COMPRESSION
                break
    except _STREAM_ERRORS:  # type: ignore[misc]
        final_damage = BAD_COMPRESSION
    if pending_bytes:
        data = np.concatenate(pending, out=allocate(pending_bytes))
        frames = split_frames(data, last=final_damage is None)
        yield Chunk(data, frames, bytes_before)
        bytes_before += frames.consumed_bytes
    if final_damage:
        yield Chunk(allocate(0), Frames(np.zeros(1, np.int64), np.array([final_damage]), 0, 0), bytes_before)


def _ends_in_frame_search(frames: Frames, size: int) -> bool:
    """Returns whether the data ended during the search for the next frame after a damaged length.

    The caller then waits for more data, so that the whole damaged range counts as one record.
    """
    if not len(frames.lengths) or frames.lengths[-1] not in _BAD_HEADER_CODES:
        return False
    return frames.consumed_bytes == size and size - int(frames.offsets[-1]) < _MAX_UNVERIFIED_BYTES


def _count_decompressed_bytes(file: pa.NativeFile, compression: Compression, start: int, stop: int, limit: int) -> int:
    """Returns the size of the range after decompression. It stops counting at damage, or once it reaches `limit`."""
    size = 0
    with suppress(*_STREAM_ERRORS):  # type: ignore[arg-type]
        for buffer, _ in _decompress(file, compression, start, stop, flushed=False):
            size += len(buffer)
            if size >= limit:
                break
    return size


def _read_range(file: pa.NativeFile, start: int, stop: int) -> Iterator[bytes]:
    stop = min(stop, file.size())
    while start < stop:
        buffer = file.read_at(min(stop - start, _READ_BYTES), start)
        if not buffer:
            return
        start += len(buffer)
        yield buffer


def _split_at_flushes(buffers: Iterator[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yields the same bytes, split after everything that looks like a flush marker.

    Each buffer is paired with whether it ends at such a marker.
    """
    tail = b""  # The end of the previous data, because a marker can span two buffers.
    for buffer in buffers:
        start = 0
        for match in re.finditer(_FLUSH_MARKER, tail + buffer):
            end = match.end() - len(tail)
            yield buffer[start:end], True
            start = end
        yield buffer[start:], False
        tail = (tail + buffer)[-(len(_FLUSH_MARKER) - 1) :]


def _decompress(
    file: pa.NativeFile, compression: Compression, start: int, stop: int, flushed: bool
) -> Iterator[tuple[bytes, int | None]]:
    """Yields decompressed buffers, each with the file offset where it ends a gzip member or a flush, or with None."""
    if compression is Compression.GZIP:
        stream_format = igzip_lib.DECOMP_GZIP
    elif start:
        # A zlib shard written by seqrecords is one stream with a flush after each block, so only the first block has a
        # header. Later blocks are raw deflate data.
        stream_format = igzip_lib.DECOMP_DEFLATE
    else:
        stream_format = igzip_lib.DECOMP_ZLIB
    decompressor = None
    position = start
    buffers = _read_range(file, start, stop)
    inputs = _split_at_flushes(buffers) if flushed else ((buffer, False) for buffer in buffers)
    for compressed, ends_at_flush in inputs:
        position += len(compressed)
        while compressed or decompressor:
            decompressor = decompressor or igzip_lib.IgzipDecompressor(stream_format)
            output = decompressor.decompress(compressed, _READ_BYTES)
            compressed = b""  # The decompressor keeps the input that it has not used yet.
            if decompressor.eof:
                compressed = decompressor.unused_data
                decompressor = None
                member_end = position - len(compressed) if compression is Compression.GZIP else None
                yield output, member_end
                if stream_format == igzip_lib.DECOMP_DEFLATE:
                    return
            elif decompressor.needs_input and not output:
                flush_end = position if ends_at_flush else None
                yield output, flush_end
                break
            else:
                yield output, None
    # A stream may be unfinished only if it is zlib, and the range ends before the end of the file.
    if position < stop or (decompressor and (compression is Compression.GZIP or stop == file.size())):
        raise EOFError
