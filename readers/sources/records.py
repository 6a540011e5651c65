"""Reads TFRecord files as a source: shards written by seqrecords, with their spec and indexes, or other files."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from readers.sources.base import Rows
from readers.tfrecord.decompress import Chunk, Compression, read_chunks
from readers.tfrecord.shards import DamagePolicy, ShardFile, find_index
from readers.threads import parallel_map
from seqcodecs import Error, Spec
from seqcodecs.columns import Array, Columns, offsets_of
from seqcodecs.errors import MismatchError
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.records import TRUNCATED, Records, allocate, group_by_size, split_frames

# One work item reads blocks up to this total size, or one larger block. With the padding of `allocate`, it is 8 MiB.
_MAX_READ_BYTES = (8 << 20) - 64
# A larger block is streamed in chunks, so that it is never entirely in memory.
_MAX_UNSTREAMED_BYTES = 16 << 20


class _Block(NamedTuple):
    """The location and the size of one block."""

    shard: int  # An index into `RecordSource.shards`.
    compression: int  # A value of `Compression`.
    offset: int  # Where the block starts in its file.
    stored_bytes: int  # The size in the file.
    raw_bytes: int  # The size after decompression.
    rows: int
    first_row: int  # The position of the block's first row in the source.


_BLOCK_DTYPE = np.dtype([(name, np.int64) for name in _Block._fields])


class RecordSource:
    """A source of TFRecord files.

    `stored` describes everything that the records contain, and `spec` describes the columns to decode.
    """

    def __init__(
        self, shards: Sequence[ShardFile], stored: Spec, spec: Spec, damage: DamagePolicy, *, strict: bool = True
    ) -> None:
        self.shards = shards
        self.stored = stored
        self.spec = spec
        self.damage = damage
        self._strict = strict
        self.schema = spec.schema
        self.remote = any(not shard.location.is_local for shard in shards)
        self._decoders: dict[int, Decoder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoders": {}}

    @cached_property
    def rows(self) -> int:
        known_counts = [shard.rows for shard in self.shards if shard.rows is not None]
        if len(known_counts) == len(self.shards):
            return sum(known_counts)
        return int(self._block_table["rows"].sum())

    @cached_property
    def _block_table(self) -> Array:
        """A structured array with the fields of `_Block`, and one element for each block of each shard."""
        indexes = parallel_map(partial(find_index, damage=self.damage), self.shards)
        block_counts = [len(index.blocks) for index in indexes]
        table = np.zeros(sum(block_counts), _BLOCK_DTYPE)
        if len(table):
            sizes = np.concatenate([index.blocks for index in indexes])
            table["stored_bytes"], table["raw_bytes"], table["rows"] = sizes.T
            table["shard"] = np.repeat(np.arange(len(indexes)), block_counts)
            table["compression"] = np.repeat([index.compression for index in indexes], block_counts)
            table["first_row"] = offsets_of(table["rows"])[:-1]
            # These offsets count the bytes of all earlier files too.
            block_offsets = offsets_of(table["stored_bytes"])
            file_offsets = block_offsets[offsets_of(np.array(block_counts))[:-1]]
            table["offset"] = block_offsets[:-1] - np.repeat(file_offsets, block_counts)
        return table

    @cached_property
    def block_rows(self) -> Array:
        return self._block_table["rows"].copy()

    @cached_property
    def block_bytes(self) -> Array:
        return np.maximum(self._block_table["raw_bytes"], 1)

    @cached_property
    def identity(self) -> str:
        # The name of a shard written by seqrecords contains a digest of its records.
        return hashlib.sha256(repr([(shard.location.name, shard.size) for shard in self.shards]).encode()).hexdigest()

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        # A compressed block can be read only from its start, so consecutive spans of one block are read as one.
        spans = _merge_adjacent_spans(spans)
        block_indices, _, _ = spans.T
        table = self._block_table[block_indices]
        for group in group_by_size(table["raw_bytes"], _MAX_READ_BYTES):
            # A block that is large enough to be streamed is always alone in its group.
            if table["raw_bytes"][group.start] > _MAX_UNSTREAMED_BYTES:
                block = _Block._make(table[group.start].tolist())
                _, start, stop = spans[group.start].tolist()
                for rows in self._stream_block(block, start, stop):
                    yield partial(Rows.join, [rows])  # The rows are already read, so this only returns them.
            else:
                yield partial(self._read_blocks, table[group], spans[group])

    def _read_blocks(self, table: Array, spans: Array) -> Rows:
        """Reads the rows of `spans`. `table` has the element of `_block_table` for each span."""
        blocks = list(map(_Block._make, table.tolist()))
        results = []
        memory = allocate(sum(block.stored_bytes for block in blocks if not block.compression))
        for group in _group_adjacent_blocks(blocks):
            first_block = blocks[group.start]
            location = self.shards[first_block.shard].location
            size = sum(block.stored_bytes for block in blocks[group])
            with location.translate_errors(), location.open() as file:
                if first_block.compression:
                    for block, (_, start, stop) in zip(blocks[group], spans[group].tolist(), strict=True):
                        results.append(self._extract_rows(block, list(_read_block_chunks(file, block)), start, stop))
                    continue
                file.seek(min(first_block.offset, file.size()))
                bytes_read = file.readinto(memory[:size])
                data = memory[:bytes_read]
                memory = memory[size:]
            results += self._split_uncompressed(data, blocks[group], spans[group].tolist())
        return Rows.join(results)

    def _split_uncompressed(self, data: Array, blocks: list[_Block], spans: list[list[int]]) -> Iterator[Rows]:
        """Yields the rows of `spans` from `data`, which has the bytes of adjacent uncompressed blocks.

        If all rows are needed and intact, the blocks are handled together. Otherwise each block is handled
        separately, so that damage in one block cannot affect the next.
        """
        combined = Chunk(data, split_frames(data, last=True), 0)
        lengths = combined.frames.lengths
        total_rows = sum(block.rows for block in blocks)
        needs_all_rows = sum(stop - start for _, start, stop in spans) == total_rows
        if needs_all_rows and len(lengths) == total_rows and lengths.min() >= 0:
            first_row = blocks[0].first_row
            yield Rows(combined.records(), np.arange(first_row, first_row + total_rows))
            return
        for block, (_, start, stop) in zip(blocks, spans, strict=True):
            block_data, data = data[: block.stored_bytes], data[block.stored_bytes :]
            chunk = combined if len(blocks) == 1 else Chunk(block_data, split_frames(block_data, last=True), 0)
            yield self._extract_rows(block, [chunk], start, stop)

    def _extract_rows(self, block: _Block, chunks: list[Chunk], start: int, stop: int) -> Rows:
        """Returns the rows `start:stop` of a block, given all chunks of the block."""
        message = None
        for chunk in chunks:
            message = self._check_chunk(block, chunk)
            if message:
                break
        records = Records.join([chunk.records() for chunk in chunks] or [_placeholder_records(0)])
        if len(records) != block.rows:
            message = message or self._report_wrong_count(block, len(records))
            records = _fit_record_count(records, block.rows)
        return self._make_rows(records[start:stop], block.first_row + start, message)

    def _stream_block(self, block: _Block, start: int, stop: int) -> Iterator[Rows]:
        """Yields the rows `start:stop` of a large block, one chunk at a time."""
        location = self.shards[block.shard].location
        rows_seen = 0
        message = None
        with location.translate_errors(), location.open() as file:
            for chunk in _read_block_chunks(file, block):
                message = self._check_chunk(block, chunk) or message
                records = chunk.records()[max(start - rows_seen, 0) : stop - rows_seen]
                if records:
                    yield self._make_rows(records, block.first_row + max(start, rows_seen), message)
                rows_seen += len(chunk.frames.lengths)
                if rows_seen >= stop:
                    return
        # The block ended too early, so the remaining rows count as damaged.
        start = max(start, rows_seen)
        message = message or self._report_wrong_count(block, rows_seen)
        yield self._make_rows(_placeholder_records(stop - start), block.first_row + start, message)

    def _check_chunk(self, block: _Block, chunk: Chunk) -> str | None:
        """Raises an error if the chunk is damaged. If damage is skipped, returns the message instead."""
        return self.damage.check_chunk(self.shards[block.shard], Compression(block.compression), block.offset, chunk)

    def _report_wrong_count(self, block: _Block, count: int) -> str:
        """Raises an error for a block that has `count` records. If damage is skipped, returns the message instead."""
        location = self.shards[block.shard].location
        message = f"{location}, byte {block.offset}: the block there holds {count} records instead of {block.rows}"
        if not self.damage.skip:
            raise Error(f"{message}; the file was cut or changed")
        return message

    def _make_rows(self, records: Records, first_row: int, damage_message: str | None) -> Rows:
        """Numbers the records from `first_row`, and reports the damaged ones as skipped."""
        numbers = np.arange(first_row, first_row + len(records))
        if damage_message:
            self.damage.record_skipped(numbers[records.lengths < 0].tolist(), damage_message)
        return Rows(records, numbers)

    def _get_decoder(self, view: Spec) -> Decoder:
        """Returns the decoder for a view. The four newest decoders are cached."""
        # A decoder keeps its view alive, so no other view can get the same id while the decoder is cached.
        decoder = self._decoders.get(id(view))
        if decoder is None:
            decoder = Decoder(self.stored, view, strict=self._strict)
            # Other threads may be using the dict, so it is replaced and not modified.
            newest = dict(list(self._decoders.items())[-3:])
            self._decoders = {**newest, id(view): decoder}
        return decoder

    def empty_rows(self) -> Rows:
        return Rows(_placeholder_records(0), np.zeros(0, np.int64))

    def columns(self, rows: Rows, view: Spec) -> Columns:
        return self._get_decoder(view).columns(rows.data)

    def table(self, rows: Rows) -> pa.Table:
        return self._get_decoder(self.spec).table(rows.data)

    def locate_row(self, number: int) -> str:
        table = self._block_table
        shard = table["shard"][np.searchsorted(table["first_row"], number, "right") - 1]
        shard_first_row = table["first_row"][np.searchsorted(table["shard"], shard)]
        return f"{self.shards[shard].location}, record {number - shard_first_row}"

    def remedy(self, error: MismatchError) -> str:
        if self.stored.inferred == "sample":
            return (
                "the spec was inferred from a sample. `seqrecords describe PATH --scan --format json` infers it from"
                " all records, and load(..., spec=...) takes the result"
            )
        return "the spec or the shapes that were given do not describe this record"


def _merge_adjacent_spans(spans: Array) -> Array:
    """Merges each span with the next one if that continues in the same block, at the next row."""
    blocks, starts, stops = spans.T
    has_gap = (blocks[1:] != blocks[:-1]) | (starts[1:] != stops[:-1])
    if has_gap.all():
        return spans
    is_first = np.append(True, has_gap)
    is_last = np.append(has_gap, True)
    return np.column_stack([blocks[is_first], starts[is_first], stops[is_last]])


def _group_adjacent_blocks(blocks: list[_Block]) -> list[slice]:
    """Divides the list into groups of blocks that directly follow one another in one file."""
    edges = []
    previous_end = None
    for i, block in enumerate(blocks):
        if (block.shard, block.offset) != previous_end:
            edges.append(i)
        previous_end = (block.shard, block.offset + block.stored_bytes)
    edges.append(len(blocks))
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _read_block_chunks(file: pa.NativeFile, block: _Block) -> Iterator[Chunk]:
    stop = block.offset + block.stored_bytes
    return read_chunks(file, Compression(block.compression), block.offset, stop, raw=block.raw_bytes)


def _fit_record_count(records: Records, count: int) -> Records:
    """Adds or removes damaged records, so that there are `count` records. The intact records keep their order.

    This is needed because one damaged range can hide several records, or can look like several records.
    """
    damaged = np.flatnonzero(records.lengths < 0)
    if len(records) < count:
        position = int(damaged[0]) if len(damaged) else len(records)
        return Records.join([records[:position], _placeholder_records(count - len(records)), records[position:]])
    excess = len(records) - count
    return records[np.delete(np.arange(len(records)), damaged[-excess:])]


def _placeholder_records(count: int) -> Records:
    """Returns `count` records that are marked as damaged, to replace records that could not be read."""
    return Records((), np.zeros(count, np.int64), np.full(count, TRUNCATED))
