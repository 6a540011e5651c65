"""Reads a pyarrow Table as a source."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from readers.sources.arrow import ArrowDecoder
from readers.sources.base import Rows, identity_with_types
from readers.tfrecord.index import BLOCK_BYTES
from seqcodecs import Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch, join
from seqcodecs.columns import Array, Columns, offsets_of
from seqcodecs.errors import rows_start_at
from seqcodecs.plan import Plan
from seqcodecs.profile import Profile
from seqcodecs.wire.encoder import estimate_record_bytes, split_by_size


@dataclass(frozen=True)
class TableSource(ArrowDecoder):
    data: pa.Table
    plan: Plan
    declared: Profile  # The shapes and nulls that the user declared.
    sends_requests = False
    group_offsets = None
    expanded_row_bytes = 0

    @property
    def rows(self) -> int:
        return self.data.num_rows

    @cached_property
    def _blocks(self) -> list[pa.RecordBatch]:
        if "block_rows" not in vars(self):
            return list(split_by_size(self.data, BLOCK_BYTES))
        edges = offsets_of(self.block_rows).tolist()  # This source was unpickled.
        return [block for start, stop in pairwise(edges) for block in self.data[start:stop].to_batches() if len(block)]

    def __getstate__(self) -> dict[str, Any]:
        """Keeps the sizes of the blocks. They decide the order of a shuffle, and pickling a table can change them."""
        state = vars(self) | {"block_rows": self.block_rows, "block_bytes": self.block_bytes}
        return {name: value for name, value in state.items() if name != "_blocks"}

    @cached_property
    def spec(self) -> Spec:
        profile = Profile()
        for columns in self._flatten(split_by_size(self.data)):
            profile.observe(columns)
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
        for columns in self._flatten(self._blocks):
            for column in columns.nodes:
                text = None if column.text is None else column.text[column.offsets[0] : column.offsets[-1]]
                lengths = None if column.offsets is None else np.diff(column.offsets)
                for array in (column.values, lengths, text, column.nulls):
                    if array is not None:
                        digest.update(array)
        return identity_with_types(digest.hexdigest(), self.plan.types)

    def _flatten(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Columns]:
        """Flattens batches that have all rows of the table, in order."""
        first_row = 0
        for batch in batches:
            with rows_start_at(first_row):
                yield flatten(batch, self.plan)
            first_row += len(batch)

    @property
    def identity_v1(self) -> str:
        return self.identity

    def narrow(self, start: int, stop: int) -> tuple["TableSource", int]:
        return self, 0

    def project(self, columns: Sequence[str]) -> "TableSource":
        return replace(self, plan=self.plan.with_schema(pa.schema([self.schema.field(name) for name in columns])))

    def select_files(self, choose: object) -> "TableSource":
        return self

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        block_offsets = offsets_of(self.block_rows)
        for block, start, stop in spans.tolist():
            yield partial(self._copy_rows, self._blocks[block][start:stop], block_offsets[block] + start)

    def _copy_rows(self, batch: pa.RecordBatch, first_row: int) -> Rows:
        """Copies the rows, so that a user who modifies a batch does not change the table. `join` makes the copy."""
        with rows_start_at(int(first_row)):
            return Rows(join([cast_batch(batch, self.concat_plan)]), np.arange(first_row, first_row + len(batch)))

    def locate_row(self, number: int) -> str:
        return f"row {number}"
