"""Reads TFRecord files as a source: shards written by seqrecords, with their spec and indexes, or other files."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from readers.sources.base import ChooseFiles, Rows, identity_with_types, merge_adjacent_spans, warn_if_not_pinned
from readers.storage import partitions
from readers.storage.cache import Cache
from readers.storage.files import OpenedFile
from readers.storage.stores.client import MAX_REQUESTS, Stamp
from readers.tfrecord.blocks import Block, BlockReader, NumberedRecords, Span, placeholder_records
from readers.tfrecord.index import Index
from readers.tfrecord.infer import SAMPLE_REMEDY, sample
from readers.tfrecord.picking import RecordPicker
from readers.tfrecord.shards import DamagePolicy, ShardFile, find_index
from readers.threads import IO_THREADS, lazy_property, parallel_map
from seqcodecs import Spec
from seqcodecs.columns import Array, Columns, offsets_of
from seqcodecs.errors import MismatchError, NullError
from seqcodecs.schema.leaf_types import LeafTypes
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.mixed_types import MixedTypesDecoder
from seqcodecs.wire.records import Records, allocate, group_by_size

# One work item reads blocks up to this total size, or one larger block. With the padding of `allocate`, it is 8 MiB.
_MAX_READ_BYTES = (8 << 20) - 64
# For a remote store, a work item is one request, and many of them run at the same time.
_MAX_REQUEST_BYTES = 2_500_000
# A larger block is streamed in chunks, so that it is never entirely in memory.
_MAX_UNSTREAMED_BYTES = 16 << 20
_MEASURED_ROWS = 4

_BLOCK_DTYPE = np.dtype([(name, np.int64) for name in Block._fields])


class RecordSource:
    """A source of TFRecord files.

    `stored` describes everything that the records contain, and `spec` describes the columns to decode. Without
    `strict`, the records may also contain keys that `stored` lacks. `types` has the types that the user chose, which
    `spec` already has. If the shards differ in the types that they store for those leaves, `stored_by_shard` has the
    spec of each.
    """

    group_offsets = None

    def __init__(
        self,
        shards: Sequence[ShardFile],
        stored: Spec,
        spec: Spec,
        damage: DamagePolicy,
        *,
        strict: bool = True,
        cache: Cache | None = None,
        types: LeafTypes | None = None,
        stored_by_shard: Sequence[Spec] = (),
    ) -> None:
        self.shards = shards
        self.stored = stored
        self.spec = spec
        self.damage = damage
        self.strict = strict
        self.cache = cache
        self.types = types or {}
        self.stored_by_shard = stored_by_shard
        self.schema = spec.schema
        self.sends_requests = any(not shard.location.is_local for shard in shards)
        self._decoders: dict[int, Decoder | MixedTypesDecoder] = {}
        self._indexes: dict[int, Index] = {}  # The indexes that were read so far, by the position of their shard.
        self._visible = range(len(shards))  # The shards that have blocks in this source. See `narrow`.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "picker"} | {"_decoders": {}}

    @lazy_property
    def picker(self) -> RecordPicker | None:
        if self.sends_requests or self.cache:
            return None
        # The picker must not refer to this source, or only the garbage collector could free them.
        return RecordPicker(self.shards, self._shard_offsets, copy.copy(self)._find_indexes)

    @lazy_property
    def _has_row_counts(self) -> bool:
        return all(shard.rows is not None for shard in self.shards)

    @lazy_property
    def _shard_offsets(self) -> Array:
        """The number of each shard's first row, followed by the total number of rows."""
        if None not in (counts := [shard.expected_rows for shard in self.shards]):
            return offsets_of(np.array(counts, np.int64))
        indexes = self._find_indexes(range(len(self.shards)))
        offsets = offsets_of(np.array([index.blocks[:, 2].sum() for index in indexes], np.int64))
        warn_if_not_pinned(self.spec, int(offsets[-1]))
        return offsets

    @property
    def rows(self) -> int:
        return int(self._shard_offsets[self._visible.stop] - self._shard_offsets[self._visible.start])

    def _find_indexes(self, positions: range) -> list[Index]:
        unread = [position for position in positions if position not in self._indexes]
        # Scanning a file needs much more memory than reading its index.
        threads = MAX_REQUESTS if self.sends_requests and self._has_row_counts else IO_THREADS
        found = parallel_map(
            lambda position: find_index(self.shards[position], self.damage, self.cache), unread, threads
        )
        self._indexes.update(zip(unread, found, strict=True))
        return [self._indexes[position] for position in positions]

    @lazy_property
    def _block_table(self) -> Array:
        """A structured array with the fields of `Block`, and one element for each block of each visible shard."""
        indexes = self._find_indexes(self._visible)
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
    def expanded_row_bytes(self) -> float:
        """If tensors are compressed inside the records, this decodes a few rows to measure them."""
        if not any(placement.tensor and placement.tensor.zlib for placement in self.spec.plan.placements.values()):
            return 0
        for first in sample(self.shards, DamagePolicy(skip=True), scan=False):
            with first.locate_errors(self.remedy):
                columns = self._get_decoder(self.spec).columns(first.records[:_MEASURED_ROWS])
            return sum(array.nbytes for column in columns.nodes for array in column if array is not None) / columns.rows
        return 0

    @lazy_property
    def identity_v1(self) -> str:
        files = [(shard.location.name, shard.size) for shard in self.shards]
        return identity_with_types(hashlib.sha256(repr(files).encode()).hexdigest(), self.types)

    @lazy_property
    def identity(self) -> str:
        if self._has_row_counts:  # The name of a shard written by seqrecords contains a digest of its records.
            return self.identity_v1
        digests = [index.digest for index in self._find_indexes(range(len(self.shards)))]
        return hashlib.sha256(b"".join([self.identity_v1.encode(), *digests])).hexdigest()

    def narrow(self, start: int, stop: int) -> tuple["RecordSource", int]:
        if "_block_table" in vars(self) or start == stop:
            return self, 0
        first_shard = int(np.searchsorted(self._shard_offsets, start, "right")) - 1
        narrowed = copy.copy(self)  # It shares `_indexes`, so no index is read twice.
        narrowed._visible = range(first_shard, int(np.searchsorted(self._shard_offsets, stop)))
        return narrowed, int(self._shard_offsets[first_shard])

    def project(self, columns: Sequence[str]) -> "RecordSource":
        projected = copy.copy(self)  # It shares `_indexes`, so no index is read twice.
        projected.spec = self.spec.view(columns)
        projected.schema = projected.spec.schema
        return projected

    def select_files(self, choose: ChooseFiles) -> "RecordSource":
        if not self._has_row_counts or not self.shards:  # The folders of other tools' files give no columns.
            return self
        values = [partitions.parse(shard.path) for shard in self.spec.shards]
        names = {key for partition in values for key, _ in partition}
        keys = pa.schema([field for field in self.schema if field.name in names])
        chosen = choose(values, [shard.rows for shard in self.spec.shards], keys)
        if len(chosen) == len(self.shards):
            return self
        shards = tuple(self.spec.shards[i] for i in chosen)
        spec = replace(self.spec, shards=shards, rows=sum(shard.rows for shard in shards))
        damage = DamagePolicy(self.damage.skip)  # The rows get other numbers.
        files = [self.shards[i] for i in chosen]
        stored_by_shard = [self.stored_by_shard[i] for i in chosen] if self.stored_by_shard else ()
        return RecordSource(
            files,
            self.stored,
            spec,
            damage,
            strict=self.strict,
            cache=self.cache,
            types=self.types,
            stored_by_shard=stored_by_shard,
        )

    def split_by_file(self) -> Iterator[tuple[OpenedFile, "RecordSource"]]:
        """Yields each file, with a source that has only its rows and knows nothing about the other files."""
        indexes = iter(self._find_indexes(range(len(self.shards))))
        for shards, *specs in self.group_by_stored_types():
            stored, spec = (replace(spec, shards=(), rows=None, appends=()) for spec in specs)
            for shard, index in zip(shards, indexes, strict=False):
                source = RecordSource([shard], stored, spec, self.damage, strict=self.strict, types=self.types)
                source._indexes = {0: index}
                stamp = index.stamp if index.stamp and shard.rows is None else Stamp(shard.size)
                yield OpenedFile(shard.location, (), stamp, index.digest), source

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        # A compressed block can be read only from its start, so consecutive spans of one block are read as one.
        spans = merge_adjacent_spans(spans)
        table = self._block_table[spans[:, 0]]
        for group in group_by_size(table["raw_bytes"], _MAX_REQUEST_BYTES if self.sends_requests else _MAX_READ_BYTES):
            blocks = map(Block._make, table[group].tolist())
            group_spans = [Span(block, *rows) for block, rows in zip(blocks, spans[group, 1:].tolist(), strict=True)]
            # A block that is large enough to be streamed is always alone in its group.
            first_block = group_spans[0].block
            if first_block.raw_bytes > _MAX_UNSTREAMED_BYTES and not self.cache:
                for numbered in self._make_reader(first_block.shard).stream(group_spans[0]):
                    yield partial(self._to_rows, numbered)  # The records are already read.
            elif self.sends_requests:
                yield from (partial(self._read_spans, adjacent) for adjacent in _group_adjacent(group_spans))
            else:
                yield partial(self._read_spans, group_spans)

    def _read_spans(self, spans: list[Span]) -> Rows:
        results: list[NumberedRecords] = []
        memory = allocate(sum(span.block.stored_bytes for span in spans if not span.block.compression))
        for adjacent in _group_adjacent(spans):
            first_block = adjacent[0].block
            reader = self._make_reader(first_block.shard)
            if first_block.compression:
                results += reader.read_compressed(adjacent)
            else:
                size = sum(span.block.stored_bytes for span in adjacent)
                results += reader.read_uncompressed(adjacent, memory[:size])
                memory = memory[size:]
        return Rows.join([self._to_rows(numbered) for numbered in results])

    def _to_rows(self, numbered: NumberedRecords) -> Rows:
        records, first_row = numbered
        numbers = np.arange(first_row, first_row + len(records))
        if self.stored_by_shard:  # A selection gives the rows other numbers, so those cannot tell their shard later.
            records = replace(records, tags=np.searchsorted(self._shard_offsets, numbers, "right") - 1)
        return Rows(records, numbers)

    def _make_reader(self, position: int) -> BlockReader:
        shard = self.shards[position]
        return BlockReader(shard, self._indexes[position].stamp or Stamp(shard.size), self.damage, self.cache)

    def _get_decoder(self, view: Spec) -> Decoder | MixedTypesDecoder:
        """Returns the decoder for a view. The four newest decoders are cached."""
        # A decoder keeps its view alive, so no other view can get the same id while the decoder is cached.
        decoder = self._decoders.get(id(view))
        if decoder is None:
            if self.stored_by_shard:
                decoder = MixedTypesDecoder(self.stored_by_shard, view, strict=self.strict)
            else:
                decoder = Decoder(self.stored, view, strict=self.strict)
            # Other threads may be using the dict, so it is replaced and not modified.
            newest = dict(list(self._decoders.items())[-3:])
            self._decoders = {**newest, id(view): decoder}
        return decoder

    def group_by_stored_types(self) -> Iterator[tuple[Sequence[ShardFile], Spec, Spec]]:
        """Yields consecutive shards that one Decoder can read, with the two specs that it needs."""
        if not self.stored_by_shard:
            yield self.shards, self.stored, self.spec
            return
        for _, group in groupby(zip(self.shards, self.stored_by_shard, strict=True), lambda pair: pair[1].casts):
            shards, (stored, *_) = zip(*group, strict=True)
            yield shards, stored, replace(self.spec, casts=stored.casts)

    def empty_rows(self) -> Rows:
        return Rows(placeholder_records(0), np.zeros(0, np.int64))

    def columns(self, rows: Rows, view: Spec) -> Columns:
        assert isinstance(rows.data, Records)
        return self._get_decoder(view).columns(rows.data)

    def table(self, rows: Rows) -> pa.Table:
        assert isinstance(rows.data, Records)
        return self._get_decoder(self.spec).table(rows.data)

    def locate_row(self, number: int) -> str:
        position = int(np.searchsorted(self._shard_offsets, number, "right")) - 1
        return f"{self.shards[position].location}, record {number - self._shard_offsets[position]}"

    def remedy(self, error: MismatchError) -> str:
        if any(error.column in (placement.leaf, *placement.keys) for placement in self.stored.layout.placements):
            remedy = "features.json, or the spec or the shapes that were given, do not describe this record"
            return f"{remedy}; if it is optional, name it in nullable=" if isinstance(error, NullError) else remedy
        if self.stored.inferred == "sample":
            return SAMPLE_REMEDY
        return "the spec or the shapes that were given do not describe this record"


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
