"""Reads TFRecord files as a source: shards written by seqrecords, with their spec and indexes, or other files."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from readers.sources.base import Rows, identity_with_types, merge_adjacent_spans
from readers.sources.decoders import RecordDecoder
from readers.sources.pushdown import ChooseFiles
from readers.storage import partitions
from readers.storage.cache import Cache
from readers.storage.files import OpenedFile
from readers.storage.stores.client import Stamp
from readers.tfrecord.blocks import Block, BlockReader, NumberedRecords, Span, read_uncompressed
from readers.tfrecord.picking import RecordPicker
from readers.tfrecord.shard_indexes import ShardIndexes
from readers.tfrecord.shards import DamagePolicy, ShardFile, is_one_stream
from readers.threads import IO_THREADS, ThreadGroup, check_cancelled, lazy_property, reading_threads, without_keys
from seqcodecs import Spec
from seqcodecs.columns import Array, offsets_of
from seqcodecs.schema.leaf_types import LeafTypes
from seqcodecs.spec import Cast
from seqcodecs.wire.records import FRAME_BYTES, Records, group_by_size

# One work item reads blocks up to this total size, or one larger block. With the padding of its buffer, it is 16 MiB.
_MAX_READ_BYTES = (16 << 20) - 64
# For a remote store, a work item is one request, and many of them run at the same time.
_MAX_REQUEST_BYTES = 2_500_000
# A larger block is streamed in chunks, so that it is never entirely in memory.
_MAX_UNSTREAMED_BYTES = 16 << 20

_BLOCK_DTYPE = np.dtype([(name, np.int64) for name in Block._fields])


@dataclass(frozen=True, eq=False)
class RecordSource:
    """A source of TFRecord files. All its views share `indexes`, so no index is read twice."""

    indexes: ShardIndexes
    decoder: RecordDecoder
    types: LeafTypes = field(default_factory=dict)  # The types that the user chose. The decoder's spec has them.
    visible: range | None = None  # If set, only these shards have blocks in this source.
    group_offsets = None

    @property
    def shards(self) -> Sequence[ShardFile]:
        return self.indexes.shards

    @property
    def damage(self) -> DamagePolicy:
        return self.indexes.damage

    @property
    def cache(self) -> Cache | None:
        return self.indexes.cache

    @property
    def sends_requests(self) -> bool:
        return self.indexes.are_remote

    def __getstate__(self) -> dict[str, Any]:
        return without_keys(vars(self), "picker")

    @lazy_property
    def picker(self) -> RecordPicker | None:
        if self.sends_requests or self.indexes.cache:
            return None
        return RecordPicker(self.shards, self._shard_offsets, self.indexes.find, self.decoder.needs_tags)

    @lazy_property
    def _shard_offsets(self) -> Array:
        return self.indexes.offsets

    @property
    def _visible(self) -> range:
        return range(len(self.shards)) if self.visible is None else self.visible

    @property
    def rows(self) -> int:
        return int(self._shard_offsets[self._visible.stop] - self._shard_offsets[self._visible.start])

    @lazy_property
    def _block_table(self) -> Array:
        """A structured array with the fields of `Block`, and one element for each block of each visible shard."""
        indexes = self.indexes.find(self._visible)
        block_counts = [len(index.blocks) for index in indexes]
        table = np.zeros(sum(block_counts), _BLOCK_DTYPE)
        if len(table):
            sizes = np.concatenate([index.blocks for index in indexes])
            table["stored_bytes"], table["raw_bytes"], table["rows"] = sizes.T
            table["shard"] = np.repeat(self._visible, block_counts)
            table["compression"] = np.repeat([index.compression for index in indexes], block_counts)
            table["first_row"] = self._shard_offsets[self._visible.start] + offsets_of(table["rows"])[:-1]
            # These offsets count the bytes of all earlier files too.
            block_offsets = offsets_of(table["stored_bytes"])
            file_offsets = block_offsets[offsets_of(np.array(block_counts))[:-1]]
            table["offset"] = block_offsets[:-1] - np.repeat(file_offsets, block_counts)
        return table

    @lazy_property
    def block_rows(self) -> Array:
        return self._block_table["rows"].copy()

    @lazy_property
    def block_bytes(self) -> Array:
        return np.maximum(self._block_table["raw_bytes"], 1)

    @lazy_property
    def identity_v1(self) -> str:
        files = [(shard.location.name, shard.size) for shard in self.shards]
        return identity_with_types(hashlib.sha256(repr(files).encode()).hexdigest(), self.types)

    @lazy_property
    def identity(self) -> str:
        if self.indexes.have_row_counts:  # The name of a shard written by seqrecords contains a digest of its records.
            return self.identity_v1
        digests = [index.digest for index in self.indexes.find()]
        return hashlib.sha256(b"".join([self.identity_v1.encode(), *digests])).hexdigest()

    @property
    def content_digest(self) -> str:
        files = [(shard.partition, index.digest) for shard, index in zip(self.shards, self.indexes.find(), strict=True)]
        return hashlib.sha256(repr(files).encode()).hexdigest()

    def with_stored_specs(self, stored_by_shard: Sequence[Spec]) -> "RecordSource":
        return replace(self, decoder=replace(self.decoder, stored_by_shard=stored_by_shard))

    def narrow(self, start: int, stop: int) -> tuple["RecordSource", int]:
        if start == stop:
            return self, 0
        first_shard = int(np.searchsorted(self._shard_offsets, start, "right")) - 1
        visible = range(first_shard, int(np.searchsorted(self._shard_offsets, stop)))
        if visible == self._visible:
            return self, int(self._shard_offsets[first_shard])
        return replace(self, visible=visible), int(self._shard_offsets[first_shard])

    def project(self, columns: Sequence[str]) -> "RecordSource":
        return replace(self, decoder=replace(self.decoder, spec=self.decoder.spec.view(columns)))

    def select_files(self, choose: ChooseFiles) -> "RecordSource":
        if not self.indexes.have_row_counts or not self.shards:  # A spec lists no shards of other tools.
            return self
        spec, stored_by_shard = self.decoder.spec, self.decoder.stored_by_shard
        values = [partitions.parse(shard.path) for shard in spec.shards]
        names = {key for partition in values for key, _ in partition}
        keys = pa.schema([column for column in spec.schema if column.name in names])
        chosen = choose(values, [shard.rows for shard in spec.shards], keys)
        if len(chosen) == len(self.shards):
            return self
        listed = tuple(spec.shards[i] for i in chosen)
        shards = [self.shards[i] for i in chosen]
        decoder = replace(
            self.decoder,
            spec=replace(spec, shards=listed, rows=sum(shard.rows for shard in listed)),
            shards=shards,
            stored_by_shard=[stored_by_shard[i] for i in chosen] if stored_by_shard else (),
        )
        damage = DamagePolicy(self.damage.skip)  # The rows get other numbers.
        return RecordSource(ShardIndexes(shards, damage, self.indexes.cache), decoder, self.types)

    def shard_decoders(self) -> Iterator[RecordDecoder]:
        """Yields a decoder for each shard, which knows nothing about the others. They share their specs."""
        decoder = self.decoder
        by_casts: dict[tuple[Cast, ...], list[Spec]] = {}
        for position, shard in enumerate(self.shards):
            stored = decoder.stored_by_shard[position] if decoder.stored_by_shard else decoder.stored
            if stored.casts not in by_casts:
                view = replace(decoder.spec, casts=stored.casts) if decoder.stored_by_shard else decoder.spec
                by_casts[stored.casts] = [replace(spec, shards=(), rows=None, appends=()) for spec in (stored, view)]
            stored, view = by_casts[stored.casts]
            yield RecordDecoder(stored, view, decoder.strict, [shard])

    def split_by_file(self) -> Iterator[tuple[OpenedFile, "RecordSource"]]:
        """Yields each file, with a source that has only its rows."""
        for shard, index, decoder in zip(self.shards, self.indexes.find(), self.shard_decoders(), strict=True):
            source = RecordSource(ShardIndexes([shard], self.damage, known={0: index}), decoder, self.types)
            stamp = index.stamp if index.stamp and shard.rows is None else Stamp(shard.size)
            yield OpenedFile(shard.location, shard.partition, stamp, index.digest), source

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        # A compressed block can be read only from its start, so consecutive spans of one block are read as one.
        spans = merge_adjacent_spans(spans)
        table = self._block_table[spans[:, 0]]
        max_bytes = _MAX_READ_BYTES // 2 if table["compression"].any() else _MAX_READ_BYTES  # Inflating is slow.
        for group in group_by_size(table["raw_bytes"], _MAX_REQUEST_BYTES if self.sends_requests else max_bytes):
            blocks = map(Block._make, table[group].tolist())
            group_spans = [Span(block, *rows) for block, rows in zip(blocks, spans[group, 1:].tolist(), strict=True)]
            # A block that is large enough to be streamed is always alone in its group.
            first_block = group_spans[0].block
            if first_block.raw_bytes > _MAX_UNSTREAMED_BYTES and not self.indexes.cache:
                for numbered in self._make_reader(first_block.shard).stream(group_spans[0]):
                    yield partial(self._to_rows, numbered)  # The records are already read.
            elif self.sends_requests:
                yield from (partial(self._read_spans, adjacent) for adjacent in _group_adjacent(group_spans))
            else:
                yield partial(self._read_spans, group_spans)

    @property
    def is_uncounted(self) -> bool:
        """Whether `rows` would have to read another tool's files, and `read_uncounted` can do without that number."""
        if self.damage.skip or self.decoder.needs_tags or self.visible is not None:
            return False
        return len(self.indexes.known) < len(self.shards) and all(shard.expected_rows is None for shard in self.shards)

    def read_uncounted(self, thread_group: ThreadGroup) -> Iterator[Rows] | None:
        """Returns all rows in order, and finds the indexes on the way. So the files are decompressed only once.

        Returns None if the files have blocks, because several threads can read those, which is worth a scan.
        """
        if not is_one_stream(max(self.shards, key=lambda shard: shard.size)):
            return None

        def start_reading(position: int) -> Iterator[Records]:
            remaining = self.indexes.scan(position)
            first: deque[Records] = deque()
            size = 0
            while size < _MAX_UNSTREAMED_BYTES and (records := next(remaining, None)) is not None:
                check_cancelled()
                first.append(records)
                size += int(records.lengths.sum()) + FRAME_BYTES * len(records)
            return chain((first.popleft() for _ in range(len(first))), remaining)

        def numbered(files: Iterator[Iterator[Records]]) -> Iterator[Rows]:
            count = 0
            for records in chain.from_iterable(files):
                yield Rows(records, np.arange(count, count + len(records)))
                count += len(records)

        threads = IO_THREADS if self.sends_requests else reading_threads()
        work_items = (partial(start_reading, position) for position in range(len(self.shards)))
        return numbered(thread_group.run(work_items, threads=threads, ahead=threads))

    def _read_spans(self, spans: list[Span]) -> Rows:
        results: list[NumberedRecords] = []
        for is_compressed, group in groupby(spans, lambda span: span.block.compression > 0):
            if is_compressed:
                for adjacent in _group_adjacent(list(group)):
                    results += self._make_reader(adjacent[0].block.shard).read_compressed(adjacent)
            else:
                results += read_uncompressed(list(group), self._make_reader)
        return Rows.join([self._to_rows(numbered) for numbered in results])

    def _to_rows(self, numbered: NumberedRecords) -> Rows:
        records, numbers = numbered
        # A selection gives the rows other numbers, so those cannot tell their shard later.
        if self.decoder.needs_tags:
            records = replace(records, tags=np.searchsorted(self._shard_offsets, numbers, "right") - 1)
        return Rows(records, numbers)

    def _make_reader(self, position: int) -> BlockReader:
        shard = self.shards[position]
        stamp = self.indexes.known[position].stamp or Stamp(shard.size)
        return BlockReader(shard, stamp, self.damage, self.indexes.cache)

    def locate_row(self, number: int) -> str:
        position = int(np.searchsorted(self._shard_offsets, number, "right")) - 1
        return f"{self.shards[position].location}, record {number - self._shard_offsets[position]}"


def _group_adjacent(spans: list[Span]) -> list[list[Span]]:
    """Divides the spans into groups whose blocks directly follow one another in one file."""
    edges = []
    previous_end = None
    for i, (block, _, _) in enumerate(spans):
        if (block.shard, block.offset) != previous_end:
            edges.append(i)
        previous_end = (block.shard, block.offset + block.stored_bytes)
    edges.append(len(spans))
    return [spans[start:stop] for start, stop in pairwise(edges)]
