"""Copies records from stored shards to a new one. It checks every checksum, and decodes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from posixpath import basename, dirname, join
from typing import TypeVar

import numpy as np

from readers.storage.locations import Location
from readers.storage.stores.client import Stamp
from readers.tfrecord.decompress import Chunk, Compression
from readers.tfrecord.shards import DamagePolicy, ShardFile, check_size, read_shard
from readers.threads import IO_THREADS, ThreadGroup, check_cancelled
from seqcodecs import Error
from seqcodecs.columns import Array, offsets_of
from seqcodecs.spec import Shard
from seqcodecs.wire.encoder import Encoded
from seqcodecs.wire.records import allocate, split_frames
from seqrecords.commit.state import read_snapshot
from seqrecords.tasks.shard_writer import EXTENSIONS, ShardWriter

T = TypeVar("T")

_READ_BYTES = (2 << 20) - 64  # With the padding of `allocate`, it is 2 MiB.
_USUAL_COMPRESSION = 4


def copy_shards(folder: Location, shards: Sequence[Shard], work: Location, wanted: Array | None = None) -> Shard:
    """Returns a shard for the place of the first of `shards`. It has their records, or those that are `wanted`.

    `folder` is that of their dataset, and `work` that of the write.
    """
    first = shards[0]
    number, _, _ = basename(first.path).rpartition("-")
    # Two groups may have equal records and equal numbers, so the names of their shards go into the digest.
    salt = " ".join(shard.path for shard in shards).encode()
    writer = ShardWriter(
        folder, join(dirname(first.path), f"{number}-0000"), compression_of(first), work, salt, work.name
    )
    try:
        row = 0
        with ThreadGroup() as threads:
            for chunk in chain.from_iterable(_read_ahead(folder, shards, threads)):
                count = len(chunk.frames.offsets)
                offsets = np.append(chunk.frames.offsets, chunk.frames.consumed_bytes)
                records = Encoded(chunk.data, offsets, chunk.checksums())
                writer.add(records if wanted is None else _select(records, wanted[row : row + count]))
                row += count
        return writer.close()
    finally:
        writer.discard()


def is_small(shard: Shard) -> bool:
    """Returns whether reading a remote shard is mostly waiting for the reply, and many such fit in memory."""
    return shard.bytes * (_USUAL_COMPRESSION if compression_of(shard) else 1) <= _READ_BYTES


def read_chunks(folder: Location, shard: Shard) -> Iterator[Chunk]:
    """Yields the checked frames of a shard.

    A plain shard is read directly, which saves a copy of its bytes and a request, unless it must be fetched ahead.
    """
    file = ShardFile.in_dataset(folder, shard)
    if compression_of(shard) or not (folder.is_local or is_small(shard)):
        chunks: Iterator[Chunk] = (shard_records.chunk for shard_records in read_shard(file, DamagePolicy()))
    else:
        chunks = _read_directly(file)
    rows = 0
    for chunk in chunks:
        check_cancelled()
        rows += len(chunk.frames.offsets)
        yield chunk
    if rows != shard.rows:
        raise Error(file.describe_wrong_count(rows))


def compression_of(shard: Shard) -> Compression:
    _, _, extension = shard.path.rpartition(".tfrecord")
    return next(compression for compression, text in EXTENSIONS.items() if text == extension)


def unless_removed(output: Location, split: str, shards: Sequence[Shard], read: Callable[[], T]) -> T | None:
    """Returns `read()`, or None if that fails because another write has removed one of the shards."""
    try:
        return read()
    except Error:
        spec = read_snapshot(output).parse_specs(output).get(split)
        if spec and set(shards) <= set(spec.shards):
            raise
        return None


def _read_ahead(folder: Location, shards: Sequence[Shard], threads: ThreadGroup) -> Iterable[Iterable[Chunk]]:
    """Returns the chunks of each shard. Small remote shards are read in the background, and the others when needed."""

    def read(shard: Shard) -> Iterable[Chunk]:
        chunks = read_chunks(folder, shard)
        return list(chunks) if is_small(shard) else chunks

    if folder.is_local:
        return (read_chunks(folder, shard) for shard in shards)
    count = min(IO_THREADS, len(shards))
    return threads.run((partial(read, shard) for shard in shards), threads=count, ahead=count)


def _select(records: Encoded, wanted: Array) -> Encoded:
    if wanted.all():
        return records
    sizes = np.diff(records.offsets)
    data = records.data[records.offsets[0] : records.offsets[-1]][np.repeat(wanted, sizes)]
    return Encoded(data, offsets_of(sizes[wanted]), records.checksums[wanted])


def _read_directly(shard: ShardFile) -> Iterator[Chunk]:
    damage = DamagePolicy()
    position = 0
    next_frame_bytes = 0
    while position < shard.size:
        memory = allocate(min(max(_READ_BYTES, next_frame_bytes), shard.size - position))
        _, stamp = shard.read(partial(Location.read_into, memory=memory, start=position, expected=Stamp(shard.size)))
        check_size(shard, damage, stamp)
        chunk = Chunk(memory, split_frames(memory, last=position + len(memory) == shard.size), 0)
        damage.check_chunk(shard, Compression.NONE, position, chunk)
        yield chunk
        position += chunk.frames.consumed_bytes
        next_frame_bytes = chunk.frames.next_frame_bytes
