"""Reads the records in blocks of TFRecord files, from their store or from the local cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from readers.storage.cache import Cache
from readers.storage.files import check_local_file
from readers.storage.stores.client import Stamp
from readers.tfrecord.decompress import Chunk, Compression, FileSlice, read_chunks
from readers.tfrecord.shards import DamagePolicy, ShardFile, check_size
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.wire.records import TRUNCATED, Records, allocate, split_frames


class Block(NamedTuple):
    """The location and the size of one block."""

    shard: int  # The position of its file in the source.
    compression: int  # A value of `Compression`.
    offset: int  # Where the block starts in its file.
    stored_bytes: int  # The size in the file.
    raw_bytes: int  # The size after decompression.
    rows: int
    first_row: int  # The position of the block's first row in the source.


class Span(NamedTuple):
    """The rows `start:stop` of a block."""

    block: Block
    start: int
    stop: int


class NumberedRecords(NamedTuple):
    records: Records
    numbers: Array  # The position of each record in the source.


@dataclass(frozen=True)
class BlockReader:
    shard: ShardFile
    stamp: Stamp  # The file as it was when its blocks were found.
    damage: DamagePolicy
    cache: Cache | None

    def read_compressed(self, spans: Sequence[Span]) -> Iterator[NumberedRecords]:
        """Reads adjacent blocks, and yields the records of the spans."""
        if self.cache:
            for span in spans:
                file = FileSlice(self._read_cached(span.block), span.block.offset, self.shard.size)
                yield self.extract(span, list(_read_block_chunks(file, span.block)))
            return
        start = spans[0].block.offset
        data, stamp = self._read_range(start, sum(span.block.stored_bytes for span in spans))
        file = FileSlice(data, start, stamp.size)
        for span in spans:
            yield self.extract(span, list(_read_block_chunks(file, span.block)))

    def stream(self, span: Span) -> Iterator[NumberedRecords]:
        """Yields the records of a span in a large block, one chunk at a time."""
        block, start, stop = span
        rows_seen = 0
        message = None
        _, stamp = self._read_range(0, 0)
        offsets = range(block.offset, min(block.offset + block.stored_bytes, stamp.size))
        with self.shard.open(self.stamp._replace(size=stamp.size), offsets) as file:
            for chunk in _read_block_chunks(file, block):
                check_local_file(self.shard.location, self.stamp)
                message = self._check_chunk(block, chunk) or message
                records = chunk.records()[max(start - rows_seen, 0) : stop - rows_seen]
                if records:
                    yield self._number(records, block.first_row + max(start, rows_seen), message)
                rows_seen += len(chunk.frames.lengths)
                if rows_seen >= stop:
                    return
        # The block ended too early, so the remaining rows count as damaged.
        start = max(start, rows_seen)
        message = message or self._report_wrong_count(block, rows_seen)
        yield self._number(placeholder_records(stop - start), block.first_row + start, message)

    def read_into(self, memory: Array, blocks: Sequence[Block]) -> int:
        """Reads blocks in ascending order, and returns how many bytes there were. Remote ones must be adjacent."""
        if self.cache:
            count = 0
            for block in blocks:
                data = self._read_cached(block)
                memory[count : count + len(data)] = np.frombuffer(data, np.uint8)
                count += len(data)
            return count
        starts, sizes = [block.offset for block in blocks], [block.stored_bytes for block in blocks]
        if self.shard.location.is_local:
            count, stamp = self.shard.read(lambda file: file.read_local_ranges(memory, starts, sizes, self.stamp))
        else:
            count, stamp = self.shard.read(lambda file: file.read_into(memory, starts[0], self.stamp))
        check_size(self.shard, self.damage, stamp)
        return count

    def _read_range(self, start: int, length: int) -> tuple[bytes, Stamp]:
        data, stamp = self.shard.read(lambda location: location.read_range(start, length, self.stamp))
        check_size(self.shard, self.damage, stamp)
        return data, stamp

    def _read_cached(self, block: Block) -> bytes | memoryview:
        assert self.cache

        def fetch() -> bytes:
            data, _ = self._read_range(block.offset, block.stored_bytes)
            return data

        # The name of a shard contains a digest of its content, so the key always means the same bytes.
        key = f"{self.shard.location.path} {self.shard.size} {block.offset} {block.stored_bytes}"
        return self.cache.get(key, fetch, partial(self._is_intact, block))

    def _is_intact(self, block: Block, data: bytes) -> bool:
        chunks = _read_block_chunks(FileSlice(data, block.offset, self.shard.size), block)
        lengths = np.concatenate([np.zeros(0, np.int64), *(chunk.frames.lengths for chunk in chunks)])
        return len(data) == block.stored_bytes and len(lengths) == block.rows and lengths.min() >= 0

    def extract(self, span: Span, chunks: list[Chunk]) -> NumberedRecords:
        """Returns the records of a span, given all chunks of its block."""
        block, start, stop = span
        message = next(filter(None, (self._check_chunk(block, chunk) for chunk in chunks)), None)
        records = Records.join([chunk.records() for chunk in chunks] or [placeholder_records(0)])
        if len(records) != block.rows:
            message = message or self._report_wrong_count(block, len(records))
            records = _fit_record_count(records, block.rows)
        return self._number(records[start:stop], block.first_row + start, message)

    def _check_chunk(self, block: Block, chunk: Chunk) -> str | None:
        """Raises an error if the chunk is damaged. If damage is skipped, returns the message instead."""
        return self.damage.check_chunk(self.shard, Compression(block.compression), block.offset, chunk)

    def _report_wrong_count(self, block: Block, count: int) -> str:
        """Raises an error for a block that has `count` records. If damage is skipped, returns the message instead."""
        location = self.shard.location
        message = f"{location}, byte {block.offset}: the block there holds {count} records instead of {block.rows}"
        if not self.damage.skip:
            raise Error(f"{message}; the file was cut or changed")
        return message

    def _number(self, records: Records, first_row: int, damage_message: str | None) -> NumberedRecords:
        """Numbers the records from `first_row`, and reports the damaged ones as skipped."""
        if damage_message:
            self.damage.record_skipped((first_row + np.flatnonzero(records.lengths < 0)).tolist(), damage_message)
        return NumberedRecords(records, np.arange(first_row, first_row + len(records)))


def read_uncompressed(spans: Sequence[Span], reader_of: Callable[[int], BlockReader]) -> list[NumberedRecords]:
    """Returns the records of spans in any blocks. `reader_of` returns the reader of the shard at a position.

    If all blocks are intact, they are handled together. Otherwise each block is handled separately, so that damage in
    one block cannot affect the next.
    """
    blocks = sorted({span.block for span in spans})
    byte_edges = [0, *accumulate(block.stored_bytes for block in blocks)]
    starts = dict(zip(blocks, byte_edges, strict=False))
    memory = allocate(byte_edges[-1])
    ends = {}  # By shard, where its data ends in the memory.
    is_complete = True
    for shard, group in groupby(blocks, lambda block: block.shard):
        of_shard = list(group)
        start, stop = starts[of_shard[0]], starts[of_shard[-1]] + of_shard[-1].stored_bytes
        ends[shard] = start + reader_of(shard).read_into(memory[start:stop], of_shard)
        is_complete &= ends[shard] == stop
    if is_complete:
        chunk = Chunk(memory, split_frames(memory, last=True), 0)
        row_edges = [0, *accumulate(block.rows for block in blocks)]
        if chunk.frames.lengths.min() >= 0 and chunk.frames.offsets.searchsorted(byte_edges).tolist() == row_edges:
            first_frames = dict(zip(blocks, row_edges, strict=False))
            positions = _concatenate_spans(spans, [first_frames[span.block] for span in spans])
            numbers = _concatenate_spans(spans, [span.block.first_row for span in spans])
            return [NumberedRecords(chunk.records()[positions], numbers)]
    results = []
    for span in spans:
        data = memory[starts[span.block] : ends[span.block.shard]][: span.block.stored_bytes]
        results.append(reader_of(span.block.shard).extract(span, [Chunk(data, split_frames(data, last=True), 0)]))
    return results


def _concatenate_spans(spans: Sequence[Span], firsts: list[int]) -> Array:
    """Returns the numbers of the spans' rows, given the number of the first row of each span's block."""
    ranges = zip(firsts, spans, strict=True)
    return np.concatenate([np.arange(first + span.start, first + span.stop) for first, span in ranges])


def _read_block_chunks(file: pa.NativeFile | FileSlice, block: Block) -> Iterator[Chunk]:
    stop = block.offset + block.stored_bytes
    return read_chunks(file, Compression(block.compression), block.offset, stop, raw=block.raw_bytes)


def _fit_record_count(records: Records, count: int) -> Records:
    """Adds or removes damaged records, so that there are `count` records. The intact records keep their order.

    This is needed because one damaged range can hide several records, or can look like several records.
    """
    damaged = np.flatnonzero(records.lengths < 0)
    if len(records) < count:
        position = int(damaged[0]) if len(damaged) else len(records)
        return Records.join([records[:position], placeholder_records(count - len(records)), records[position:]])
    excess = len(records) - count
    return records[np.delete(np.arange(len(records)), damaged[-excess:])]


def placeholder_records(count: int) -> Records:
    """Returns `count` records that are marked as damaged, to replace records that could not be read."""
    return Records((), np.zeros(count, np.int64), np.full(count, TRUNCATED))
