"""Reads what `describe` shows: statistics of nulls, list lengths and bytes, and a source's first rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.batching.order import Slice
from readers.sources.base import Rows, Source
from readers.sources.decoders import RecordDecoder
from readers.sources.records import RecordSource
from readers.tfrecord.infer import sample
from readers.tfrecord.shards import DamagePolicy, ShardRecords
from seqcodecs.arrow.flatten import flatten
from seqcodecs.columns import Columns, offsets_of
from seqcodecs.plan import Type
from seqcodecs.profile import Profile
from seqcodecs.wire.encoder import Encoder
from seqcodecs.wire.infer import Survey
from seqcodecs.wire.records import FRAME_BYTES, HEADER_BYTES, Records, address_of
from seqrecords.inspection.values import NumberStats, StringStats

# A sample of Parquet comes from up to this many row groups, and is about this large when it is encoded as records.
_SAMPLE_GROUPS = 8
_SAMPLE_BYTES = 16 << 20
_NODES_PER_CHUNK, _MAX_JOINED_CHUNKS = 64, 16


@dataclass
class Stats:
    """Statistics of the rows that were observed so far. The counters and dicts are keyed by node index."""

    rows: int = 0
    complete: bool = False  # Whether all rows of the source were observed.
    record_bytes: int = 0  # The size of the records with their frames, before compression.
    profile: Profile = field(default_factory=Profile)
    survey: Survey = field(default_factory=Survey)
    entries: Counter[int] = field(default_factory=Counter)
    nulls: Counter[int] = field(default_factory=Counter)
    # How often each length occurs among the lists that are not null.
    lengths: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    values: dict[int, NumberStats | StringStats] = field(default_factory=dict)

    def observe(self, columns: Columns, records: Records) -> None:
        self.rows += columns.rows
        self.record_bytes += int(records.lengths.sum()) + FRAME_BYTES * len(records)
        self.profile.observe(columns)
        self.survey.observe(records)
        for node, column in zip(columns.plan.nodes, columns.nodes, strict=True):
            self.entries[node.index] += columns.entries(node)
            self.nulls[node.index] += 0 if column.nulls is None else int(column.nulls.sum())
            if node.is_leaf:
                if node.index not in self.values:
                    self.values[node.index] = StringStats() if node.type is Type.BYTES else NumberStats()
                self.values[node.index].observe(column)
            elif node.type is Type.LIST:
                lengths = np.diff(column.offsets)
                if column.nulls is not None:
                    lengths = lengths[~column.nulls]
                distinct, counts = np.unique(lengths, return_counts=True)
                self.lengths[node.index].update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def collect_stats(source: Source, *, scan: bool) -> Stats:
    """Returns the statistics of all rows if `scan`, and otherwise of a sample."""
    if isinstance(source, RecordSource):
        return _collect_record_stats(source, scan)
    return _collect_parquet_stats(source, scan)


def _collect_record_stats(source: RecordSource, scan: bool) -> Stats:
    stats = Stats()
    for decoder, shard_records in _sample_records(source, scan):
        if source.decoder.stored_by_shard:  # A key that is cast may have another kind in each shard.
            stats.survey.forget_kinds(stats.survey.keys)
        with shard_records.locate_errors():
            rows = Rows(shard_records.records, shard_records.numbers)
            stats.observe(decoder.columns(rows, decoder.spec), shard_records.records)
    # Files of other tools have no row count. If they are uncompressed, their size shows whether all rows were read.
    read_all_bytes = stats.record_bytes == sum(shard.size for shard in source.shards)
    stats.complete = scan or read_all_bytes or stats.rows == source.decoder.spec.rows
    return stats


def _sample_records(source: RecordSource, scan: bool) -> Iterator[tuple[RecordDecoder, ShardRecords]]:
    """Yields the records of `sample`, each time with their decoder."""
    decoders = {own.shards[0].location: replace(own, check_profile=False) for own in source.shard_decoders()}
    # Each column has a fixed cost for each call, so the chunks of a wide table are joined.
    count = min(len(source.decoder.spec.plan.nodes) // _NODES_PER_CHUNK + 1, _MAX_JOINED_CHUNKS)
    for location, chunks in groupby(sample(source.shards, DamagePolicy(), scan=scan), lambda read: read.shard.location):
        while joined := list(islice(chunks, count)):
            records = Records.join([chunk.records for chunk in joined])
            numbers = np.concatenate([chunk.numbers for chunk in joined])
            yield decoders[location], replace(joined[0], records=records, numbers=numbers)


def _collect_parquet_stats(source: Source, scan: bool) -> Stats:
    """Measures Parquet as the records that it would be converted to."""
    stats = Stats()
    encoder = Encoder(source.decoder.spec.plan)
    starts, blocks = offsets_of(source.block_rows).tolist(), len(source.block_rows)
    sampled = sorted({blocks * i // _SAMPLE_GROUPS for i in range(_SAMPLE_GROUPS)}) if blocks else []
    slices = [Slice(0, source.rows)] if scan else [Slice(starts[block], starts[block + 1]) for block in sampled]
    for row_slice in slices:
        target_bytes = stats.record_bytes + _SAMPLE_BYTES // len(slices)
        for columns, records in Chain(source, (row_slice,)).stream(partial(_encode, encoder)):
            stats.observe(columns, records)
            if not scan and stats.record_bytes >= target_bytes:
                break
    stats.complete = stats.rows == source.rows
    return stats


def _encode(encoder: Encoder, rows: Rows) -> tuple[Columns, Records]:
    columns = flatten(rows.data, encoder.plan, keep_doubles=True)  # Values that a conversion refuses can be looked at.
    encoded = encoder.encode(columns)
    addresses = encoded.offsets[:-1] + (address_of(encoded.data) + HEADER_BYTES)
    return columns, Records((encoded.data,), addresses, np.diff(encoded.offsets) - FRAME_BYTES)


def first_rows(source: Source, count: int) -> Iterator[pa.Table]:
    """Yields the first `count` rows. It uses no index, because building one could require a scan of every file."""
    for table in _read_tables(source, count) if count else ():
        yield table[:count]
        count -= len(table)
        if count <= 0:
            return


def _read_tables(source: Source, max_rows: int) -> Iterator[pa.Table]:
    """Yields tables from the start of a source. It decodes at most `max_rows` records of each chunk."""
    if not isinstance(source, RecordSource):
        yield from Chain(source).tables()
        return
    for decoder, shard_records in _sample_records(source, scan=True):
        with shard_records.locate_errors():
            table = decoder.table(Rows(shard_records.records, shard_records.numbers)[:max_rows])
        yield table
