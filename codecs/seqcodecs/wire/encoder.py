"""Arrow tables to records."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow.flatten import flatten, refuse_overflow
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import Error, RowError
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.profile import check
from seqcodecs.spec import Spec
from seqcodecs.wire.records import FRAME_BYTES, HEADER_BYTES

BATCH_BYTES = 8 << 20
"""Large enough to hide Python's share of the work, small enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Encoded:
    """A run of TFRecord frames, one for each row."""

    data: Array
    offsets: Array  # Where in `data` each frame starts, and where the last one ends.
    checksums: Array  # uint32: each record's masked CRC-32C.
    exact_bytes: int = 0

    def __len__(self) -> int:
        return len(self.checksums)

    def __getitem__(self, rows: slice) -> "Encoded":
        start, stop, _ = rows.indices(len(self))
        return Encoded(self.data, self.offsets[start : stop + 1], self.checksums[start:stop])

    def take(self, order: Array) -> "Encoded":
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        _, offsets, data = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(order).buffers()
        return Encoded(
            np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64, len(order) + 1), self.checksums[order]
        )

    def records(self) -> list[bytes]:
        """Without their frames."""
        footer = FRAME_BYTES - HEADER_BYTES
        return [self.data[a + HEADER_BYTES : b - footer].tobytes() for a, b in pairwise(self.offsets.tolist())]


class Encoder:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._native = plan.compile()

    def flatten(self, batch: pa.RecordBatch) -> Columns:
        return flatten(batch, self.plan, keep_doubles=True)

    def encode(self, columns: Columns) -> Encoded:
        wire = [_for_the_wire(node, column) for node, column in zip(self.plan.nodes, columns.nodes, strict=True)]
        try:
            data, offsets, checksums, exact_bytes, overflowed = _native.encode(self._native, wire, columns.rows)
        except _native.Fault as fault:
            cause, _, row, _ = fault.args
            raise (RowError(row, None, cause) if row >= 0 else Error(cause)) from None
        for node in self.plan.leaves if overflowed else ():
            if node.type is Type.FLOAT:
                refuse_overflow(columns, node, columns.nodes[node.index].values, "use --doubles exact")
        data, offsets = np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64)
        return Encoded(data, offsets, np.frombuffer(checksums, np.uint32), exact_bytes)


def _for_the_wire(node: Node, column: Column) -> Column:
    if node.type is Type.INT and column.values.itemsize < 8:
        return column._replace(values=column.values.astype(np.int64))
    if node.type is Type.FLOAT and column.values.itemsize < 4:
        return column._replace(values=column.values.astype(np.float32))
    return column


def split_by_size(table: pa.Table | pa.RecordBatch, most: int = BATCH_BYTES) -> Iterator[pa.RecordBatch]:
    """The rows in batches of about `most` bytes or fewer, without copying."""
    for batch in table.to_batches() if isinstance(table, pa.Table) else [table]:
        size = decoded_size(batch)
        if size <= 2 * most or batch.num_rows == 1:
            yield from [batch] if batch.num_rows else []
            continue
        step = max(1, batch.num_rows * most // size)
        for start in range(0, batch.num_rows, step):
            piece = batch.slice(start, step)
            # Rows may differ in size. What slices share, such as a dictionary, does not shrink with them.
            yield from split_by_size(piece, most) if decoded_size(piece) < size * 0.9 else [piece]


def decoded_size(batch: pa.RecordBatch) -> int:
    """About how many bytes the rows take as records."""
    try:
        size = batch.nbytes
    except pa.ArrowTypeError:  # Arrow cannot size a slice of view arrays.
        size = batch.get_total_buffer_size()
    for at, type_ in enumerate(batch.schema.types):
        if isinstance(type_, pa.DictionaryType) and len(values := batch.column(at).dictionary):
            size += len(batch) * values.get_total_buffer_size() // len(values)
    return size + batch.num_rows * (FRAME_BYTES + 8 * batch.num_columns)


def encode(table: Any, spec: Spec) -> list[bytes]:
    """One serialized record for each row of a pyarrow Table, or of anything that `pyarrow.table` takes.

    Columns that the table lacks, such as a label when serving, are left out, as are those that the spec lacks.
    """
    table = table if isinstance(table, pa.Table) else pa.table(table)
    names = set(table.column_names)
    if not (shared := [name for name in spec.schema.names if name in names]):
        raise Error(f"the table has none of the spec's columns ({', '.join(spec.schema.names[:30])})")
    encoder = Encoder(spec.view(shared).plan)
    records: list[bytes] = []
    for batch in split_by_size(table.select(shared)):
        try:
            columns = encoder.flatten(batch)
            check(columns, spec.profile.lengths, spec.profile.nulls)
            records += encoder.encode(columns).records()
        except RowError as error:
            raise error.at(f"row {len(records) + error.row}") from None
    return records
