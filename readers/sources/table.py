"""Reads a pyarrow Table as a source."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from readers.sources.base import Rows, identity_with_types
from readers.sources.decoders import ArrowDecoder
from readers.tfrecord.index import BLOCK_BYTES
from readers.tfrecord.shards import DamagePolicy
from readers.threads import lazy_property, without_keys
from seqcodecs import Spec
from seqcodecs.arrow.dictionaries import LARGE_DICTIONARY_BYTES
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch, join
from seqcodecs.columns import Array, Columns, offsets_of
from seqcodecs.errors import rows_start_at
from seqcodecs.plan import Plan
from seqcodecs.profile import Profile
from seqcodecs.wire.encoder import estimate_record_bytes, split_by_size


@dataclass(frozen=True, eq=False)
class _TableDecoder(ArrowDecoder):
    """Infers its spec from all rows when that is first needed."""

    data: pa.Table
    plan: Plan
    declared: Profile

    @lazy_property
    def spec(self) -> Spec:
        profile = Profile()
        for columns in _flatten(split_by_size(self.data), self.plan, for_profile=True):
            profile.observe(columns)
        profile = profile.finalized(self.plan, self.declared)
        return Spec(self.schema, self.plan.layout, profile, self.data.num_rows, inferred="scan")


@dataclass(frozen=True, eq=False)
class TableSource:
    data: pa.Table
    plan: Plan
    declared: Profile  # The shapes and nulls that the user declared.
    counts_dictionaries: bool = False  # See `loops/block_sizes.py`.
    sends_requests = False
    group_offsets = None
    damage = DamagePolicy()  # Only records can be skipped.

    @property
    def rows(self) -> int:
        return self.data.num_rows

    @property
    def _max_dictionary_bytes(self) -> float:
        return math.inf if self.counts_dictionaries else LARGE_DICTIONARY_BYTES

    @lazy_property
    def _blocks(self) -> list[pa.RecordBatch]:
        if "block_rows" not in vars(self):
            return list(split_by_size(self.data, BLOCK_BYTES, self._max_dictionary_bytes))
        edges = offsets_of(self.block_rows).tolist()  # This source was unpickled.
        return [block for start, stop in pairwise(edges) for block in self.data[start:stop].to_batches() if len(block)]

    def __getstate__(self) -> dict[str, Any]:
        """Keeps the sizes of the blocks. They decide the order of a shuffle, and pickling a table can change them."""
        return without_keys(vars(self), "_blocks") | {"block_rows": self.block_rows, "block_bytes": self.block_bytes}

    @lazy_property
    def decoder(self) -> _TableDecoder:
        return _TableDecoder(self.data, self.plan, self.declared)

    @lazy_property
    def block_rows(self) -> Array:
        return np.fromiter(map(len, self._blocks), np.int64)

    @lazy_property
    def block_bytes(self) -> Array:
        return np.array([estimate_record_bytes(block, self._max_dictionary_bytes) for block in self._blocks], np.int64)

    @lazy_property
    def identity(self) -> str:
        digest = hashlib.sha256()
        for columns in _flatten(self._blocks, self.plan):
            for column in columns.nodes:
                text = None if column.text is None else column.text[column.offsets[0] : column.offsets[-1]]
                lengths = None if column.offsets is None else np.diff(column.offsets)
                for array in (column.values, lengths, text, column.nulls):
                    if array is not None:
                        digest.update(array)
        return identity_with_types(digest.hexdigest(), self.plan.types)

    def project(self, columns: Sequence[str]) -> "TableSource":
        return replace(self, plan=self.plan.with_schema(pa.schema([self.plan.schema.field(name) for name in columns])))

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        block_offsets = offsets_of(self.block_rows)
        for block, start, stop in spans.tolist():
            yield partial(self._copy_rows, self._blocks[block][start:stop], block_offsets[block] + start)

    def _copy_rows(self, batch: pa.RecordBatch, first_row: int) -> Rows:
        """Copies the rows, so that a user who modifies a batch does not change the table. `join` makes the copy."""
        with rows_start_at(int(first_row)):
            copied = join([cast_batch(batch, self.decoder.concat_plan)])
        return Rows(copied, np.arange(first_row, first_row + len(batch)))

    def locate_row(self, number: int) -> str:
        return f"row {number}"


def _flatten(batches: Iterable[pa.RecordBatch], plan: Plan, for_profile: bool = False) -> Iterator[Columns]:
    """Flattens batches that have all rows of a table, in order."""
    first_row = 0
    for batch in batches:
        with rows_start_at(first_row):
            yield flatten(batch, plan, for_profile=for_profile)
        first_row += len(batch)
