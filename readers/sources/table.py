"""A Table in memory as a source."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from readers.sources.arrow import ArrowDecoder
from readers.sources.base import Rows
from readers.tfrecord.index import BLOCK_BYTES
from seqcodecs import Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch, join
from seqcodecs.columns import Array, offsets_of
from seqcodecs.plan import Plan
from seqcodecs.profile import Profile
from seqcodecs.wire.encoder import decoded_size, split_by_size


@dataclass(frozen=True)
class TableSource(ArrowDecoder):
    data: pa.Table
    plan: Plan
    declared: Profile
    remote = False

    @property
    def rows(self) -> int:
        return self.data.num_rows

    @cached_property
    def _batches(self) -> list[pa.RecordBatch]:
        return list(split_by_size(self.data, BLOCK_BYTES))

    @cached_property
    def spec(self) -> Spec:
        profile = Profile()
        for batch in split_by_size(self.data):
            profile.observe(flatten(batch, self.plan))
        return Spec(
            self.schema, self.plan.layout, profile.finalized(self.plan, self.declared), self.rows, inferred="scan"
        )

    @cached_property
    def block_rows(self) -> Array:
        return np.fromiter(map(len, self._batches), np.int64)

    @cached_property
    def block_bytes(self) -> Array:
        return np.fromiter(map(decoded_size, self._batches), np.int64)

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256()
        for batch in self._batches:
            for column in flatten(batch, self.plan).nodes:
                text = None if column.text is None else column.text[column.offsets[0] : column.offsets[-1]]
                lengths = None if column.offsets is None else np.diff(column.offsets)
                for part in (column.values, lengths, text, column.nulls):
                    digest.update(b"" if part is None else part)
        return digest.hexdigest()

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        firsts = offsets_of(self.block_rows)
        for block, start, stop in spans.tolist():
            yield partial(self._copy, self._batches[block][start:stop], firsts[block] + start)

    def _copy(self, batch: pa.RecordBatch, first: int) -> Rows:
        """A user may write to a batch, which must not change the table."""
        return Rows(join([cast_batch(batch, self.concat_plan)]), np.arange(first, first + len(batch)))

    def locate_row(self, number: int) -> str:
        return f"row {number}"
