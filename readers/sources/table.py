"""Reads a pyarrow Table as a source."""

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
from seqcodecs.wire.encoder import estimate_record_bytes, split_by_size


@dataclass(frozen=True)
class TableSource(ArrowDecoder):
    data: pa.Table
    plan: Plan
    declared: Profile  # The shapes and nulls that the user declared.
    sends_requests = False

    @property
    def rows(self) -> int:
        return self.data.num_rows

    @cached_property
    def _blocks(self) -> list[pa.RecordBatch]:
        return list(split_by_size(self.data, BLOCK_BYTES))

    @cached_property
    def spec(self) -> Spec:
        profile = Profile()
        for batch in split_by_size(self.data):
            profile.observe(flatten(batch, self.plan))
        profile = profile.finalized(self.plan, self.declared)
        return Spec(self.schema, self.plan.layout, profile, self.rows, inferred="scan")

    @cached_property
    def block_rows(self) -> Array:
        return np.fromiter(map(len, self._blocks), np.int64)

    @cached_property
    def block_bytes(self) -> Array:
        return np.fromiter(map(estimate_record_bytes, self._blocks), np.int64)

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256()
        for batch in self._blocks:
            for column in flatten(batch, self.plan).nodes:
                text = None if column.text is None else column.text[column.offsets[0] : column.offsets[-1]]
                lengths = None if column.offsets is None else np.diff(column.offsets)
                for array in (column.values, lengths, text, column.nulls):
                    if array is not None:
                        digest.update(array)
        return digest.hexdigest()

    @property
    def identity_v1(self) -> str:
        return self.identity

    def narrow(self, start: int, stop: int) -> tuple["TableSource", int]:
        return self, 0

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        block_offsets = offsets_of(self.block_rows)
        for block, start, stop in spans.tolist():
            yield partial(self._copy_rows, self._blocks[block][start:stop], block_offsets[block] + start)

    def _copy_rows(self, batch: pa.RecordBatch, first_row: int) -> Rows:
        """Copies the rows, so that a user who modifies a batch does not change the table. `join` makes the copy."""
        return Rows(join([cast_batch(batch, self.concat_plan)]), np.arange(first_row, first_row + len(batch)))

    def locate_row(self, number: int) -> str:
        return f"row {number}"
