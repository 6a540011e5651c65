"""ReadRecords: plan the pieces from the spec or the listing, and decode each on a worker."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

import readers
from readers.batching.chain import Chain
from readers.batching.order import Slice
from readers.sources.base import Rows
from readers.sources.records import RecordSource
from readers.storage.locations import PathLike
from readers.tfrecord.shards import DamagePolicy, ShardFile, read_shard
from seqcodecs import Error, Spec

from .runners import stage
from .steps import count
from .transport import Distribute

PIECE_BYTES = 64_000_000


class ReadRecords(beam.PTransform):
    """Gives Arrow tables of converted datasets or of other tools' TFRecords. The arguments are `readers.load`'s."""

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        *,
        columns: Sequence[str] | None = None,
        where: Any = None,
        spec: Spec | PathLike | Mapping[str, Any] | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__()
        self._path, self._request = path, {"columns": columns, "where": where, "spec": spec, "on_error": on_error}

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        source = readers.load(self._path, **self._request)._chain.source
        if not isinstance(source, RecordSource):
            raise Error(f"{self._path} holds no TFRecords; read Parquet with beam.io.ReadFromParquetBatched")
        stage(begin.pipeline.runner, begin.pipeline.options, [shard.location for shard in source.shards])
        # The lists of shards stay behind, so that nothing sent to a worker grows with the dataset.
        stored, wanted = (replace(spec, shards=(), appends=()) for spec in (source.stored, source.spec))
        pieces = [piece for shard in source.shards for piece in _pieces(shard)]
        decode = beam.FlatMap(_read, stored, wanted, source.damage.skip).with_output_types(pa.Table)
        return begin | "Pieces" >> Distribute(pieces) | "Decode" >> decode


@dataclass(frozen=True)
class _Piece:
    """One of `count` equal runs of a shard's blocks."""

    shard: ShardFile
    number: int
    count: int


def _pieces(shard: ShardFile) -> list[_Piece]:
    """A file without an index can be entered only at its start."""
    count = -(-shard.size // PIECE_BYTES) if shard.index else min(shard.size, 1)
    return [_Piece(shard, number, count) for number in range(count)]


def _read(pickled: bytes, stored: Spec, wanted: Spec, skip: bool) -> Iterator[pa.Table]:
    piece = pickle.loads(pickled)
    source = RecordSource([piece.shard], stored, wanted, DamagePolicy(skip))
    for table in _blocks(source, piece) if piece.shard.index else _whole(source, piece.shard):
        count(rows_read=len(table))
        yield from [table] if len(table) else []
    size = piece.shard.size
    share = size * (piece.number + 1) // piece.count - size * piece.number // piece.count
    count(bytes_read=share, records_skipped=len(source.damage.skipped))


def _blocks(source: RecordSource, piece: _Piece) -> Iterator[pa.Table]:
    rows = [int(blocks.sum()) for blocks in np.array_split(source.block_rows, piece.count)]
    start = sum(rows[: piece.number])
    return Chain(source, (Slice(start, start + rows[piece.number]),)).tables()


def _whole(source: RecordSource, shard: ShardFile) -> Iterator[pa.Table]:
    """In one pass, where `_blocks` would first scan the file for an index."""
    for read in read_shard(shard, source.damage):
        source.damage.record_skipped(read.damaged.tolist(), str(shard.location))
        with read.locate_errors(source.remedy):
            yield source.table(Rows(read.records, read.numbers))
