"""ReadRecords: divides the shards into ranges of blocks, and decodes each range on a worker."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

import readers
from readers.batching.chain import Chain
from readers.batching.order import Slice
from readers.discovery.discover import as_locations
from readers.sources.base import Rows
from readers.sources.decoders import RecordDecoder
from readers.sources.records import RecordSource
from readers.storage.locations import PathLike
from readers.tfrecord.shard_indexes import ShardIndexes
from readers.tfrecord.shards import DamagePolicy, ShardFile, read_shard
from seqcodecs import Error, Spec
from seqcodecs.spec import Cast
from seqrecords.beam.counters import increment_counters
from seqrecords.beam.runners import stage_package
from seqrecords.beam.transport import Distribute

RANGE_BYTES = 64_000_000


class ReadRecords(beam.PTransform):
    """Reads converted datasets, or other tools' TFRecords, as Arrow tables. It takes `seqrecords.load`'s arguments."""

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        *,
        columns: Sequence[str] | None = None,
        where: Any = None,
        spec: Spec | PathLike | Mapping[str, Any] | None = None,
        on_error: str = "raise",
        types: Mapping[str, pa.DataType | str] | None = None,
        split: str | None = None,
    ) -> None:
        super().__init__()
        self._path = path
        self._load = partial(
            readers.load, path, columns=columns, where=where, spec=spec, on_error=on_error, types=types, split=split
        )

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        source = self._load()._chain.source
        if not isinstance(source, RecordSource):
            shown = ", ".join(map(str, as_locations(self._path)))
            raise Error(f"{shown} holds no TFRecords; read Parquet with beam.io.ReadFromParquetBatched")
        stage_package(begin.pipeline.runner, begin.pipeline.options, [shard.location for shard in source.shards])
        # The specs are sent only once, and without their lists of shards.
        stored, wanted = (replace(spec, shards=(), appends=()) for spec in (source.decoder.stored, source.decoder.spec))
        ranges = [piece for own in source.shard_decoders() for piece in _divide_shard(own.shards[0], own.spec.casts)]
        decode = beam.FlatMap(_read_range, stored, wanted, source.damage.skip, source.decoder.strict)
        return begin | "Pieces" >> Distribute(ranges) | "Decode" >> decode.with_output_types(pa.Table)


@dataclass(frozen=True)
class _BlockRange:
    """A shard's blocks are divided into `count` equal ranges. This is the range with the number `index`."""

    shard: ShardFile
    index: int
    count: int
    casts: tuple[Cast, ...]  # The shards of several datasets may need different ones.


def _divide_shard(shard: ShardFile, casts: tuple[Cast, ...]) -> list[_BlockRange]:
    # A file without an index can only be read from its start, so it is one range, or none if it has no rows.
    count = -(-shard.size // RANGE_BYTES) if shard.index else min(shard.size or shard.listed_rows or 0, 1)
    return [_BlockRange(shard, index, count, casts) for index in range(count)]


def _read_range(pickled: bytes, stored: Spec, wanted: Spec, skip_damaged: bool, strict: bool) -> Iterator[pa.Table]:
    block_range = pickle.loads(pickled)
    shard = block_range.shard
    stored, wanted = (replace(spec, casts=block_range.casts) for spec in (stored, wanted))
    source = RecordSource(
        ShardIndexes([shard], DamagePolicy(skip_damaged)), RecordDecoder(stored, wanted, strict, [shard])
    )
    tables = _read_blocks(source, block_range) if shard.index else _read_whole_file(source, shard)
    for table in tables:
        increment_counters(rows_read=len(table))
        if len(table):
            yield table
    # Each range counts an equal share of the file's bytes, and the shares add up to exactly its size.
    start = shard.size * block_range.index // block_range.count
    end = shard.size * (block_range.index + 1) // block_range.count
    increment_counters(bytes_read=end - start, records_skipped=len(source.damage.skipped))


def _read_blocks(source: RecordSource, block_range: _BlockRange) -> Iterator[pa.Table]:
    rows_per_range = [int(rows.sum()) for rows in np.array_split(source.block_rows, block_range.count)]
    start = sum(rows_per_range[: block_range.index])
    return Chain(source, (Slice(start, start + rows_per_range[block_range.index]),)).tables()


def _read_whole_file(source: RecordSource, shard: ShardFile) -> Iterator[pa.Table]:
    """Reads a file that has no index in one pass. `_read_blocks` would first scan the file to build an index."""
    count = 0
    for read in read_shard(shard, source.damage):
        count += len(read.records)
        source.damage.record_skipped(read.damaged.tolist(), str(shard.location))
        with read.locate_errors(source.decoder.remedy):
            yield source.decoder.table(Rows(read.records, read.numbers))
    if shard.expected_rows not in (None, count) and not source.damage.skip:
        raise Error(shard.describe_wrong_count(count))
