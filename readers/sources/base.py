"""Rows as sources deliver them, still undecoded, and what a source must offer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from readers.tfrecord.shards import DamagePolicy
from seqcodecs import Spec
from seqcodecs.arrow import rebuild
from seqcodecs.columns import Array, Columns
from seqcodecs.errors import MismatchError
from seqcodecs.wire.records import Records


@dataclass(frozen=True)
class Rows:
    data: Records | pa.RecordBatch
    numbers: Array  # Their positions in the source, by which errors find their file.

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> "Rows":
        direct = isinstance(self.data, Records) or isinstance(which, slice)
        return Rows(self.data[which] if direct else self.data.take(which), self.numbers[which])  # type: ignore[union-attr]

    def valid(self) -> Array | None:
        """Which rows are not damaged records that the user chose to skip. None stands for all."""
        if isinstance(self.data, Records) and not (valid := self.data.lengths >= 0).all():
            return valid
        return None

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        data = [part.data for part in parts]
        joined = Records.join(data) if isinstance(data[0], Records) else rebuild.join(data)
        return cls(joined, np.concatenate([part.numbers for part in parts]))


class Rebatcher:
    """Hands out a stream of rows in other portions."""

    def __init__(self, stream: Iterable[Rows]) -> None:
        self._stream = iter(stream)
        self._rest: Rows | None = None

    def take(self, count: int) -> list[Rows]:
        parts = []
        while count:
            rows = self._rest or next(self._stream)
            parts.append(rows[:count] if count < len(rows) else rows)
            self._rest = rows[count:] if count < len(rows) else None
            count -= len(parts[-1])
        return parts


class Blocks(Protocol):
    @property
    def block_rows(self) -> Array:
        """Of the units in which a source is read. None is empty."""

    @property
    def block_bytes(self) -> Array:
        """What each takes in memory."""


class RowDecoder(Protocol):
    """Decodes the Rows that a source or a `map` has produced."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def spec(self) -> Spec: ...

    def no_rows(self) -> Rows: ...

    def columns(self, rows: Rows, view: Spec) -> Columns:
        """Decodes the columns of `view`, which comes from `spec.view`, and checks their shapes and nulls."""

    def table(self, rows: Rows) -> pa.Table: ...

    def remedy(self, error: MismatchError) -> str:
        """Tells the user how to accept a row that does not match the spec."""


class Source(Blocks, RowDecoder, Protocol):
    """Rows grouped in blocks, with random access. Metadata is loaded lazily."""

    @property
    def rows(self) -> int: ...

    @property
    def identity(self) -> str:
        """A digest that changes when the data changes, but not when it is moved."""

    @property
    def remote(self) -> bool: ...

    @property
    def damage(self) -> DamagePolicy: ...

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        """Yields work items that may run in parallel. Their results are the rows of the spans, in order."""

    def locate_row(self, number: int) -> str:
        """Names the file of a row and its position there, for an error message."""
