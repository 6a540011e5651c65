"""Encodes Arrow tables as serialized records."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow.dictionaries import (
    LARGE_DICTIONARY_BYTES,
    decoded_bytes,
    dictionaries_of,
    has_dictionary,
    has_long_values,
)
from seqcodecs.arrow.flatten import flatten, refuse_overflow
from seqcodecs.arrow.validity import refuse_invalid
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import Error, RowError
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.profile import check
from seqcodecs.schema.conflicts import refuse_conflicts
from seqcodecs.spec import Spec
from seqcodecs.wire.records import FRAME_BYTES, HEADER_BYTES

BATCH_BYTES = 8 << 20
"""The size of a batch to encode: large enough that Python's overhead is small, but small enough for the CPU cache."""

_MAX_UNDERESTIMATE = 8  # The mean size of a dictionary's values is not used if it is this far off.


def encode(table: Any, spec: Spec) -> list[bytes]:
    """Returns one serialized record for each row of a pyarrow Table, or of anything that `pyarrow.table` takes.

    Only the columns that are in both the table and the spec are encoded. So a table for serving may omit the label.
    """
    table = table if isinstance(table, pa.Table) else pa.table(table)
    spec = spec.without_folder_columns()
    refuse_conflicts([("the table", table.schema), ("the spec", spec.schema)])
    table_names = set(table.column_names)
    common_names = [name for name in spec.schema.names if name in table_names]
    if not common_names:
        raise Error(f"the table has none of the spec's columns ({', '.join(spec.schema.names[:30])})")
    stored_types = {cast.name: cast.stored for cast in spec.casts}
    encoder = Encoder(replace(spec.view(common_names).without_casts().plan, types=stored_types))
    records: list[bytes] = []
    for batch in split_by_size(table.select(common_names)):
        try:
            columns = encoder.flatten(batch)
            check(columns, spec.profile.lengths, spec.profile.nulls)
            records += encoder.encode(columns).records()
        except RowError as error:
            raise error.with_location(f"row {len(records) + error.row}") from None
    return records


@dataclass(frozen=True)
class Encoded:
    """Consecutive TFRecord frames, one for each row."""

    data: Array
    offsets: Array  # Where in `data` each frame starts, and where the last one ends.
    checksums: Array  # uint32: each record's masked CRC-32C.
    exact_bytes: int = 0  # The bytes that the #exact keys use. It is 0 in the result of slicing or `take`.

    def __len__(self) -> int:
        return len(self.checksums)

    def __getitem__(self, rows: slice) -> "Encoded":
        start, stop, _ = rows.indices(len(self))
        return Encoded(self.data, self.offsets[start : stop + 1], self.checksums[start:stop])

    def take(self, order: Array) -> "Encoded":
        """Returns a copy of the frames at the indexes in `order`."""
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        _, offsets, data = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(order).buffers()
        return Encoded(
            np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64, len(order) + 1), self.checksums[order]
        )

    def records(self) -> list[bytes]:
        """Returns the records without their frames."""
        footer_bytes = FRAME_BYTES - HEADER_BYTES
        frames = pairwise(self.offsets.tolist())
        return [self.data[start + HEADER_BYTES : stop - footer_bytes].tobytes() for start, stop in frames]


class Encoder:
    """Encodes batches in two stages, `flatten` and `encode`, so that a caller can inspect the Columns in between."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._native_plan = plan.compile()

    def flatten(self, batch: pa.RecordBatch) -> Columns:
        columns = flatten(batch, self.plan, keep_doubles=True)
        refuse_invalid(columns)
        return columns

    def encode(self, columns: Columns) -> Encoded:
        wire = [_widen_for_wire(node, column) for node, column in zip(self.plan.nodes, columns.nodes, strict=True)]
        try:
            data, offsets, checksums, exact_bytes, overflowed = _native.encode(self._native_plan, wire, columns.rows)
        except _native.Fault as fault:
            cause, _, row, _ = fault.args
            if row >= 0:
                raise RowError(row, None, cause) from None
            raise Error(cause) from None
        if overflowed:  # The native encoder does not say which value overflowed, so search for it.
            for node in self.plan.leaves:
                if node.type is Type.FLOAT:
                    refuse_overflow(columns, node, columns.nodes[node.index].values, "use --doubles exact")
        data = np.frombuffer(data, np.uint8)
        offsets = np.frombuffer(offsets, np.int64)
        return Encoded(data, offsets, np.frombuffer(checksums, np.uint32), exact_bytes)


def _widen_for_wire(node: Node, column: Column) -> Column:
    """Widens numbers to the types that the native encoder takes: int32, 64-bit integers, float32 and float64."""
    if node.type is Type.INT and column.values.itemsize < 8:
        wide = np.promote_types(column.values.dtype, np.int32)  # For uint32, this is int64.
        return column._replace(values=column.values.astype(wide, copy=False))
    if node.type is Type.FLOAT and column.values.itemsize < 4:
        return column._replace(values=column.values.astype(np.float32))
    return column


def split_by_size(
    table: pa.Table | pa.RecordBatch, max_bytes: int = BATCH_BYTES, max_dictionary_bytes: float = LARGE_DICTIONARY_BYTES
) -> Iterator[pa.RecordBatch]:
    """Yields the rows in batches of about `max_bytes` or less, without copying. No batch is empty."""
    batches = table.to_batches() if isinstance(table, pa.Table) else [table]
    for batch in batches:
        size = estimate_record_bytes(batch, max_dictionary_bytes)
        if size <= 2 * max_bytes or batch.num_rows == 1:
            if batch.num_rows:
                yield batch
            continue
        rows_per_slice = max(1, batch.num_rows * max_bytes // size)
        for start in range(0, batch.num_rows, rows_per_slice):
            sliced = batch.slice(start, rows_per_slice)
            # Rows differ in size, so a slice may still be too large. But if the slice is hardly smaller than the
            # batch, its size may come from shared data such as a dictionary, and cutting it again would not help.
            is_smaller = estimate_record_bytes(sliced, max_dictionary_bytes) < size * 0.9
            if is_smaller or _decoded_bytes(sliced) > 2 * max_bytes:
                yield from split_by_size(sliced, max_bytes, max_dictionary_bytes)
            else:
                yield sliced


def estimate_record_bytes(batch: pa.RecordBatch, max_dictionary_bytes: float = LARGE_DICTIONARY_BYTES) -> int:
    """Estimates how many bytes the rows take as records. Dictionaries of up to `max_dictionary_bytes` count too.

    The estimate decides the order of a shuffle, so it must stay the same to the byte, as must each source's limit.
    """
    size = _buffer_bytes(batch) + batch.num_rows * (FRAME_BYTES + 8 * batch.num_columns)
    encoded = [batch.column(index) for index, type_ in enumerate(batch.schema.types) if has_dictionary(type_)]
    if not encoded:
        return size
    # A record stores the value and not its index, so add an average value for each row.
    estimate = size + sum(
        len(batch) * array.dictionary.get_total_buffer_size() // len(array.dictionary)
        for array in encoded
        if isinstance(array, pa.DictionaryArray) and len(array.dictionary)
    )
    dictionaries = (dictionary for array in encoded for dictionary in dictionaries_of(array))
    shared_bytes = dictionary_bytes(batch)
    if shared_bytes <= LARGE_DICTIONARY_BYTES and not any(map(has_long_values, dictionaries)):
        return estimate
    measured = max(size - shared_bytes, len(batch)) + _decoded_bytes(batch)
    return estimate if shared_bytes <= max_dictionary_bytes and measured <= _MAX_UNDERESTIMATE * estimate else measured


def dictionary_bytes(batch: pa.RecordBatch) -> int:
    encoded = (batch.column(index) for index, type_ in enumerate(batch.schema.types) if has_dictionary(type_))
    return sum(_buffer_bytes(dictionary) for array in encoded for dictionary in dictionaries_of(array))


def _decoded_bytes(batch: pa.RecordBatch) -> int:
    return sum(int(decoded_bytes(array).sum()) for array in batch.columns if has_dictionary(array.type))


def _buffer_bytes(data: pa.RecordBatch | pa.Array) -> int:
    try:
        return data.nbytes
    except pa.ArrowTypeError:  # Arrow cannot compute the size of a slice of view arrays.
        return data.get_total_buffer_size()
