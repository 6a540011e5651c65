"""TFRecord files as a source: ours, with their spec and indexes, or other tools'."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any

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

_READ_BYTES = (8 << 20) - 64
_LARGEST_UNSTREAMED = 16 << 20

BLOCK = np.dtype([(name, np.int64) for name in ("shard", "compression", "start", "stored", "raw", "rows", "first")])


class RecordSource:
    """`stored` describes all that the records hold, and `spec` the part that is wanted."""

    def __init__(
        self, shards: Sequence[ShardFile], stored: Spec, spec: Spec, damage: DamagePolicy, *, strict: bool = True
    ) -> None:
        self.shards, self.stored, self.spec, self.damage, self._strict = shards, stored, spec, damage, strict
        self.schema = spec.schema
        self.remote = any(not shard.location.is_local for shard in shards)
        self._decoders: dict[int, Decoder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoders": {}}

    @cached_property
    def rows(self) -> int:
        known = [shard.rows for shard in self.shards if shard.rows is not None]
        return sum(known) if len(known) == len(self.shards) else int(self._table["rows"].sum())

    @cached_property
    def _table(self) -> Array:
        """A BLOCK for each block of each shard."""
        indexes = parallel_map(partial(find_index, damage=self.damage), self.shards)
        counts = [len(index.blocks) for index in indexes]
        table = np.zeros(sum(counts), BLOCK)
        if len(table):
            table["stored"], table["raw"], table["rows"] = np.concatenate([index.blocks for index in indexes]).T
            table["shard"] = np.repeat(np.arange(len(indexes)), counts)
            table["compression"] = np.repeat([index.compression for index in indexes], counts)
            table["first"] = offsets_of(table["rows"])[:-1]
            starts = offsets_of(table["stored"])
            table["start"] = starts[:-1] - np.repeat(starts[offsets_of(np.array(counts))[:-1]], counts)
        return table

    @cached_property
    def block_rows(self) -> Array:
        return self._table["rows"].copy()

    @cached_property
    def block_bytes(self) -> Array:
        return np.maximum(self._table["raw"], 1)

    @cached_property
    def identity(self) -> str:
        """The names of our shards hold a digest of their records."""
        return hashlib.sha256(repr([(shard.location.name, shard.size) for shard in self.shards]).encode()).hexdigest()

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        # A compressed stream can be read only from its start, so spans that follow one another in it are read as one.
        apart = (spans[1:, 0] != spans[:-1, 0]) | (spans[1:, 1] != spans[:-1, 2])
        if not apart.all():
            spans = np.column_stack([spans[np.append(True, apart), :2], spans[np.append(apart, True), 2]])
        blocks = self._table[spans[:, 0]]
        for run in group_by_size(blocks["raw"], _READ_BYTES):
            block = blocks[run.start]
            if block["raw"] > _LARGEST_UNSTREAMED:
                for rows in self._stream(block, *spans[run.start, 1:].tolist()):
                    yield partial(Rows.join, [rows])
            else:
                yield partial(self._read, blocks[run], spans[run])

    def _read(self, blocks: Array, spans: Array) -> Rows:
        parts, listed = [], blocks.tolist()
        memory = allocate(sum(stored for _, compression, _, stored, *_ in listed if not compression))
        for run in _adjacent(listed):
            shard, compression, start = listed[run.start][:3]
            location, size = self.shards[shard].location, sum(block[3] for block in listed[run])
            with location.translate_errors(), location.open() as file:
                if compression:
                    for block, (_, *span) in zip(blocks[run], spans[run].tolist(), strict=True):
                        parts.append(self._rows_of(block, list(_chunks_of(file, block)), *span))
                    continue
                file.seek(min(start, file.size()))
                data, memory = memory[: file.readinto(memory[:size])], memory[size:]
            parts += self._plain_rows(data, blocks[run], spans[run].tolist())
        return Rows.join(parts)

    def _plain_rows(self, data: Array, blocks: Array, spans: list[list[int]]) -> Iterator[Rows]:
        """Blocks that are sound are taken in one go. Otherwise each is looked at alone, which confines the damage."""
        listed, whole = blocks.tolist(), Chunk(data, split_frames(data, last=True), 0)
        first, rows = listed[0][6], [block[5] for block in listed]
        uncut = sum(stop - start for _, start, stop in spans) == sum(rows)
        if uncut and len(whole.frames.lengths) == sum(rows) and whole.frames.lengths.min() >= 0:
            yield Rows(whole.records(), np.arange(first, first + sum(rows)))
            return
        for block, (_, start, stop) in zip(blocks, spans, strict=True):
            part, data = data[: block["stored"]], data[block["stored"] :]
            chunk = whole if len(blocks) == 1 else Chunk(part, split_frames(part, last=True), 0)
            yield self._rows_of(block, [chunk], start, stop)

    def _rows_of(self, block: Any, chunks: list[Chunk], start: int, stop: int) -> Rows:
        message = next(filter(None, (self._damage_in(block, chunk) for chunk in chunks)), None)
        records = Records.join([chunk.records() for chunk in chunks] or [_lost(0)])
        if lacking := int(block["rows"]) - len(records):
            message = message or self._miscounted(block, len(records))
            # Damage may hide several records, or look like several. The sound ones keep their order.
            damaged = np.flatnonzero(records.lengths < 0)
            if lacking > 0:
                at = int(damaged[0]) if len(damaged) else len(records)
                records = Records.join([records[:at], _lost(lacking), records[at:]])
            else:
                records = records[np.delete(np.arange(len(records)), damaged[lacking:])]
        return self._numbered(records[start:stop], int(block["first"]) + start, message)

    def _stream(self, block: Any, start: int, stop: int) -> Iterator[Rows]:
        location, seen, message = self.shards[block["shard"]].location, 0, None
        with location.translate_errors(), location.open() as file:
            for chunk in _chunks_of(file, block):
                message = self._damage_in(block, chunk) or message
                if records := chunk.records()[max(start - seen, 0) : stop - seen]:
                    yield self._numbered(records, int(block["first"]) + max(start, seen), message)
                if (seen := seen + len(chunk.frames.lengths)) >= stop:
                    return
        start = max(start, seen)
        yield self._numbered(_lost(stop - start), int(block["first"]) + start, message or self._miscounted(block, seen))

    def _damage_in(self, block: Any, chunk: Chunk) -> str | None:
        return self.damage.check_chunk(
            self.shards[block["shard"]], Compression(block["compression"]), int(block["start"]), chunk
        )

    def _miscounted(self, block: Any, found: int) -> str:
        place = f"{self.shards[block['shard']].location}, byte {block['start']}"
        message = f"{place}: the block there holds {found} records instead of {block['rows']}"
        if not self.damage.skip:
            raise Error(f"{message}; the file was cut or changed")
        return message

    def _numbered(self, records: Records, first: int, message: str | None) -> Rows:
        numbers = np.arange(first, first + len(records))
        if message:
            self.damage.record_skipped(numbers[records.lengths < 0].tolist(), message)
        return Rows(records, numbers)

    def _decoder(self, view: Spec) -> Decoder:
        if (decoder := self._decoders.get(id(view))) is None:  # It keeps the view alive, so the id is not reused.
            decoder = Decoder(self.stored, view, strict=self._strict)
            self._decoders = {**dict(list(self._decoders.items())[-3:]), id(view): decoder}
        return decoder

    def no_rows(self) -> Rows:
        return Rows(_lost(0), np.zeros(0, np.int64))

    def columns(self, rows: Rows, view: Spec) -> Columns:
        return self._decoder(view).columns(rows.data)

    def table(self, rows: Rows) -> pa.Table:
        return self._decoder(self.spec).table(rows.data)

    def locate_row(self, number: int) -> str:
        shard = self._table["shard"][np.searchsorted(self._table["first"], number, "right") - 1]
        first = self._table["first"][np.searchsorted(self._table["shard"], shard)]
        return f"{self.shards[shard].location}, record {number - first}"

    def remedy(self, error: MismatchError) -> str:
        if self.stored.inferred == "sample":
            return (
                "the spec was inferred from a sample. `seqrecords describe PATH --scan --format json` infers it from"
                " all records, and load(..., spec=...) takes the result"
            )
        return "the spec or the shapes that were given do not describe this record"


def _adjacent(blocks: list[tuple[int, ...]]) -> Iterator[slice]:
    """The runs of blocks that follow one another in a file."""
    ends = [(shard, start + stored) for shard, _, start, stored, *_ in blocks]
    firsts = [at for at, (shard, _, start, *_) in enumerate(blocks) if not at or ends[at - 1] != (shard, start)]
    return starmap(slice, pairwise([*firsts, len(blocks)]))


def _chunks_of(file: pa.NativeFile, block: Any) -> Iterator[Chunk]:
    start = int(block["start"])
    return read_chunks(
        file, Compression(block["compression"]), start, start + int(block["stored"]), raw=int(block["raw"])
    )


def _lost(count: int) -> Records:
    return Records((), np.zeros(count, np.int64), np.full(count, TRUNCATED))
