"""Reads a stretch of a TFRecord file from its start, in bounded memory, whatever its compression."""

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

_PIECE_BYTES = 1 << 20
_TRUSTED_BYTES = 16 << 20  # More than this is held only for a frame that is known to be there.
_FLUSH = b"\0\0\xff\xff"  # The empty block with which deflate ends a flush.
_BAD_HEADERS = (-2, -4)  # The DAMAGE after which the next frame has to be searched for.
_BAD_STREAM = (igzip_lib.IsalError, EOFError)


class Compression(IntEnum):
    NONE = 0
    GZIP = 1
    ZLIB = 2


def sniff(head: bytes) -> Compression | None:
    """By a file's first bytes. A frame comes first, since its length may look like either header."""
    if not head or starts_with_frame(head):
        return Compression.NONE
    if head.startswith(b"\x1f\x8b\x08"):
        return Compression.GZIP
    if head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0:
        return Compression.ZLIB
    return None


@dataclass(frozen=True)
class Chunk:
    data: Array
    frames: Frames
    first: int  # How many bytes of frames came before, in this stretch.
    member_end: int | None = None  # Where in the file inflating can start afresh, after this chunk's last frame.

    def records(self) -> Records:
        return Records((self.data,), self.frames.offsets + (address_of(self.data) + HEADER_BYTES), self.frames.lengths)


def read_chunks(
    file: pa.NativeFile,
    compression: Compression,
    start: int,
    stop: int,
    *,
    raw: int | None = None,
    flushed: bool = False,
) -> Iterator[Chunk]:
    """Damage is reported as a frame, not raised.

    `raw` is the stretch's size after decompression, if known. `flushed` says that it is a zlib stream of ours.
    """
    most = raw if compression else min(stop, file.size()) - start
    counted = _TRUSTED_BYTES if most is None else most
    pieces = (
        _inflate(file, compression, start, stop, flushed)
        if compression
        else ((p, None) for p in _read(file, start, stop))
    )
    held: list[Array] = []
    first = size = wanted = 0
    ending = None
    try:
        for piece, member_end in pieces:
            held.append(np.frombuffer(piece, np.uint8))
            size += len(piece)
            if size < wanted or (size < _PIECE_BYTES and member_end is None):
                continue
            data = np.concatenate(held, out=allocate(size))
            frames = split_frames(data, last=False)
            if searching := _search_goes_on(frames, size) and member_end is None:
                frames = Frames(frames.offsets[:-1], frames.lengths[:-1], int(frames.offsets[-1]), 0)
            held, size = [data[frames.consumed :]], size - frames.consumed
            wanted = 2 * size if searching else frames.wanted
            yield Chunk(data, frames, first, None if size else member_end)
            first += frames.consumed
            if most is None and frames.wanted > _TRUSTED_BYTES and first + wanted > counted:
                # Counting twice as far as is needed keeps the work in step with the file's size.
                counted = _inflated_size(file, compression, start, stop, 2 * (first + wanted))
                most = counted if first + wanted > counted else None
            if most is not None and first + max(size, frames.wanted) > most:
                held, size, ending = [], 0, TRUNCATED if frames.wanted else BAD_COMPRESSION
                break
    except _BAD_STREAM:  # type: ignore[misc]
        ending = BAD_COMPRESSION
    if size:
        data = np.concatenate(held, out=allocate(size))
        frames = split_frames(data, last=ending is None)
        yield Chunk(data, frames, first)
        first += frames.consumed
    if ending:
        yield Chunk(allocate(0), Frames(np.zeros(1, np.int64), np.array([ending]), 0, 0), first)


def _search_goes_on(frames: Frames, size: int) -> bool:
    """Whether the data ends in what follows a damaged length. Waiting for more lets that count as one record."""
    if not len(frames.lengths) or frames.lengths[-1] not in _BAD_HEADERS:
        return False
    return frames.consumed == size and size - int(frames.offsets[-1]) < _TRUSTED_BYTES


def _inflated_size(file: pa.NativeFile, compression: Compression, start: int, stop: int, enough: int) -> int:
    size = 0
    with suppress(*_BAD_STREAM):  # type: ignore[arg-type]
        for piece, _ in _inflate(file, compression, start, stop, False):
            if (size := size + len(piece)) >= enough:
                break
    return size


def _read(file: pa.NativeFile, start: int, stop: int) -> Iterator[bytes]:
    stop = min(stop, file.size())
    while start < stop and (piece := file.read_at(min(stop - start, _PIECE_BYTES), start)):
        start += len(piece)
        yield piece


def _at_flushes(pieces: Iterator[bytes]) -> Iterator[tuple[bytes, bool]]:
    """The same bytes, cut after all that looks like the end of a flush. Each piece says whether it ends in one."""
    before = b""
    for piece in pieces:
        start = 0
        for match in re.finditer(_FLUSH, before + piece):
            yield piece[start : (start := match.end() - len(before))], True
        yield piece[start:], False
        before = (before + piece)[1 - len(_FLUSH) :]


def _inflate(
    file: pa.NativeFile, compression: Compression, start: int, stop: int, flushed: bool
) -> Iterator[tuple[bytes, int | None]]:
    """Pieces, each with the file offset at which it ends a gzip member or a flush, if it does."""
    # Our zlib shards are one stream that is flushed after each block, so a later block is bare deflate data.
    flag = (
        igzip_lib.DECOMP_GZIP
        if compression is Compression.GZIP
        else igzip_lib.DECOMP_DEFLATE
        if start
        else igzip_lib.DECOMP_ZLIB
    )
    inflater, position = None, start
    pieces = _read(file, start, stop)
    for piece, at_flush in _at_flushes(pieces) if flushed else ((piece, False) for piece in pieces):
        position += len(piece)
        while piece or inflater:
            inflater = inflater or igzip_lib.IgzipDecompressor(flag)
            inflated, piece = inflater.decompress(piece, _PIECE_BYTES), b""
            if inflater.eof:
                piece, inflater = inflater.unused_data, None
                yield inflated, position - len(piece) if compression is Compression.GZIP else None
                if flag == igzip_lib.DECOMP_DEFLATE:
                    return
            elif inflater.needs_input and not inflated:
                yield inflated, position if at_flush else None
                break
            else:
                yield inflated, None
    if position < stop or (inflater and (compression is Compression.GZIP or stop == file.size())):
        raise EOFError
