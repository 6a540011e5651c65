"""Counts what `describe` shows: nulls, list lengths and bytes, in a sample of a source's rows or in all."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.batching.order import Slice
from readers.sources.base import Rows, Source
from readers.sources.records import RecordSource
from readers.tfrecord.infer import sample
from readers.tfrecord.shards import DamagePolicy
from seqcodecs.columns import Columns, offsets_of
from seqcodecs.plan import Type
from seqcodecs.profile import Profile
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.encoder import Encoder
from seqcodecs.wire.infer import Survey
from seqcodecs.wire.records import FRAME_BYTES, HEADER_BYTES, Records, address_of

_SAMPLE_GROUPS = 8
_SAMPLE_BYTES = 16 << 20


@dataclass
class Stats:
    """Grows as it sees rows. Nodes go by their index in the plan."""

    rows: int = 0
    whole: bool = False  # They are all that the source has.
    record_bytes: int = 0  # With their frames, before compression.
    profile: Profile = field(default_factory=Profile)
    survey: Survey = field(default_factory=Survey)
    entries: Counter[int] = field(default_factory=Counter)
    nulls: Counter[int] = field(default_factory=Counter)
    lengths: dict[int, Counter[int]] = field(
        default_factory=lambda: defaultdict(Counter)
    )  # Of lists that are not null.

    def observe(self, columns: Columns, records: Records) -> None:
        self.rows += columns.rows
        self.record_bytes += int(records.lengths.sum()) + FRAME_BYTES * len(records)
        self.profile.observe(columns)
        self.survey.observe(records)
        for node, column in zip(columns.plan.nodes, columns.nodes, strict=True):
            self.entries[node.index] += columns.entries(node)
            self.nulls[node.index] += 0 if column.nulls is None else int(column.nulls.sum())
            if node.type is Type.LIST:
                lengths = np.diff(column.offsets)
                found = np.unique(lengths if column.nulls is None else lengths[~column.nulls], return_counts=True)
                self.lengths[node.index].update(dict(zip(*(part.tolist() for part in found), strict=True)))


def collect_stats(source: Source, *, scan: bool) -> Stats:
    stats = Stats()
    if isinstance(source, RecordSource):
        decoder = Decoder(source.stored, source.spec, check_profile=False)
        for read in sample(source.shards, DamagePolicy(), scan=scan):
            with read.locate_errors():
                stats.observe(decoder.columns(read.records), read.records)
        # Other tools' files do not tell their rows, but plain ones add up.
        plain = stats.record_bytes == sum(shard.size for shard in source.shards)
        stats.whole = scan or plain or stats.rows == source.spec.rows
        return stats
    # Parquet is measured as the records that it would become.
    encoder, groups = Encoder(source.spec.plan), len(source.block_rows)
    chosen = sorted({groups * at // _SAMPLE_GROUPS for at in range(_SAMPLE_GROUPS)})[:groups]
    firsts = offsets_of(source.block_rows).tolist()
    for part in [Slice(0, source.rows)] if scan else [Slice(firsts[group], firsts[group + 1]) for group in chosen]:
        enough = stats.record_bytes + _SAMPLE_BYTES // max(len(chosen), 1)
        for columns, records in Chain(source, (part,)).stream(partial(_encode, encoder)):
            stats.observe(columns, records)
            if not scan and stats.record_bytes >= enough:
                break
    stats.whole = stats.rows == source.rows
    return stats


def _encode(encoder: Encoder, rows: Rows) -> tuple[Columns, Records]:
    columns = encoder.flatten(rows.data)
    encoded = encoder.encode(columns)
    starts = encoded.offsets[:-1] + (address_of(encoded.data) + HEADER_BYTES)
    return columns, Records((encoded.data,), starts, np.diff(encoded.offsets) - FRAME_BYTES)


def first_rows(source: Source, count: int) -> Iterator[pa.Table]:
    """Without the scan of every file that an index would cost."""
    tables = _tables(source, count)
    while count > 0 and (table := next(tables, None)) is not None:
        yield table[:count]
        count -= len(table)


def _tables(source: Source, most: int) -> Iterator[pa.Table]:
    if not isinstance(source, RecordSource):
        yield from Chain(source).tables()
        return
    decoder = Decoder(source.stored, source.spec, check_profile=False)
    for read in sample(source.shards, DamagePolicy(), scan=True):
        with read.locate_errors():
            table = decoder.table(read.records[:most])
        yield table
