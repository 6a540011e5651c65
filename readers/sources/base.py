"""Defines the interface of a source, and the undecoded rows that a source returns."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from readers.tfrecord.shards import DamagePolicy
from seqcodecs import Spec
from seqcodecs.arrow import rebuild
from seqcodecs.arrow.take import take_rows
from seqcodecs.columns import Array, Columns
from seqcodecs.errors import MismatchError
from seqcodecs.schema.leaf_types import LeafTypes, format_types
from seqcodecs.wire.encoder import estimate_record_bytes
from seqcodecs.wire.records import FRAME_BYTES, Records


class CompositeRows(Protocol):
    """The rows of a source that is made from other sources. Selecting and joining them is cheap."""

    def __getitem__(self, index: slice | Array) -> Self: ...

    def size_in_bytes(self) -> int: ...

    def valid_mask(self) -> Array | None: ...

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self: ...


@dataclass(frozen=True)
class Rows:
    """Rows that have been read from a source, but not yet decoded."""

    data: Records | pa.RecordBatch | CompositeRows
    numbers: Array  # The position of each row in the source. Errors use it to find the row's file.

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: slice | Array) -> "Rows":
        if isinstance(index, slice) or not isinstance(self.data, pa.RecordBatch):
            return Rows(self.data[index], self.numbers[index])
        return Rows(take_rows(self.data, index), self.numbers[index])

    def size_in_bytes(self) -> int:
        """Returns about how many bytes the rows take. It is at least 1 for each row."""
        if isinstance(self.data, Records):
            return int(self.data.lengths.sum()) + FRAME_BYTES * len(self)
        if isinstance(self.data, pa.RecordBatch):
            return estimate_record_bytes(self.data)
        return self.data.size_in_bytes()

    @property
    def is_composite(self) -> bool:
        """Whether the rows are CompositeRows. Those may grow when they are decoded, some far more than others."""
        return not isinstance(self.data, Records | pa.RecordBatch)

    def valid_mask(self) -> Array | None:
        """Returns a mask that is False for damaged records, or None if there are no damaged records.

        Rows contain damaged records only if the user chose to skip them.
        """
        if isinstance(self.data, pa.RecordBatch):
            return None
        if not isinstance(self.data, Records):
            return self.data.valid_mask()
        valid = self.data.lengths >= 0
        return None if valid.all() else valid

    @classmethod
    def join(cls, chunks: Sequence["Rows"]) -> "Rows":
        if len(chunks) == 1:
            return chunks[0]
        data: list[Any] = [chunk.data for chunk in chunks]
        joined = rebuild.join(data) if isinstance(data[0], pa.RecordBatch) else data[0].join(data)
        return cls(joined, np.concatenate([chunk.numbers for chunk in chunks]))


class Rebatcher:
    """Regroups a stream of Rows into groups of the sizes that the caller asks for."""

    def __init__(self, stream: Iterable[Rows]) -> None:
        self._stream = filter(len, stream)
        self._leftover: Rows | None = None

    def take(self, count: int) -> list[Rows]:
        """Returns the next `count` rows, as chunks that `Rows.join` can concatenate."""
        chunks = []
        while count:
            rows = self._leftover or next(self._stream)
            if count < len(rows):
                chunks.append(rows[:count])
                self._leftover = rows[count:]
            else:
                chunks.append(rows)
                self._leftover = None
            count -= len(chunks[-1])
        return chunks


def identity_with_types(identity: str, types: LeafTypes) -> str:
    """Returns the identity of a source that is read with `types`. Without any, the identity stays as it is."""
    return hashlib.sha256(repr((identity, format_types(types))).encode()).hexdigest() if types else identity


class Blocks(Protocol):
    """The sizes of a source's blocks. A block is the unit in which a source is read."""

    @property
    def block_rows(self) -> Array:
        """The number of rows in each block. No block is empty."""

    @property
    def block_bytes(self) -> Array:
        """The size of each block in memory."""

    @property
    def group_offsets(self) -> Array | None:
        """Where each group of rows starts that must stay in one shuffle buffer, or None if there are no such groups."""


def merge_adjacent_spans(spans: Array) -> Array:
    """Merges each span with the next one if that continues in the same block, at the next row."""
    blocks, starts, stops = spans.T
    has_gap = (blocks[1:] != blocks[:-1]) | (starts[1:] != stops[:-1])
    if has_gap.all():
        return spans
    is_first = np.append(True, has_gap)
    is_last = np.append(has_gap, True)
    return np.column_stack([blocks[is_first], starts[is_first], stops[is_last]])


class RowDecoder(Protocol):
    """Decodes the Rows that a source or a `map` has produced."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def spec(self) -> Spec: ...

    @property
    def expanded_row_bytes(self) -> float:
        """The mean size of a decoded row, if that can be far more than `Rows.size_in_bytes` says. Otherwise 0."""

    def empty_rows(self) -> Rows:
        """Returns empty Rows of the kind that this decoder accepts."""

    def columns(self, rows: Rows, view: Spec) -> Columns:
        """Decodes the columns of `view`, which comes from `spec.view`, and checks their shapes and nulls."""

    def table(self, rows: Rows) -> pa.Table: ...

    def remedy(self, error: MismatchError) -> str:
        """Returns advice for the user on how to accept a row that does not match the spec."""


class Source(Blocks, Protocol):
    """Rows grouped in blocks, with random access. `pushdown.py` has the methods that are optional.

    A source is a frozen dataclass. It computes metadata when that is first needed, and only from its own fields.
    Another view is made with `replace`, which takes over none of that metadata. So threads may share a source.
    """

    @property
    def decoder(self) -> RowDecoder: ...

    @property
    def rows(self) -> int: ...

    @property
    def identity(self) -> str:
        """A digest that changes when the data changes, but not when the data is moved.

        If resume states of version 1 had another digest, the source also has that one, as `identity_v1`.
        """

    @property
    def sends_requests(self) -> bool:
        """Whether each work item of `scan` waits for a remote store, so that many should run at the same time."""

    @property
    def damage(self) -> DamagePolicy: ...

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        """Yields work items that may run in parallel. Their results are the rows of the spans, in order.

        Each row of `spans` is (block, start, stop), and means the rows `start:stop` of that block.
        """

    def locate_row(self, number: int) -> str:
        """Returns the file of a row and the row's position in that file, for an error message."""
