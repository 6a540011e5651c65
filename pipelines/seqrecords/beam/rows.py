"""Gathers the elements of a PCollection into Arrow batches, which have the types of their values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.timestamp import Timestamp

from readers.udf.rows import RowBatcher
from readers.udf.values import Converter
from seqcodecs import Error
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes, split_by_size
from seqrecords.tasks.inputs import TableFragment

# Each bundle is converted by itself, so only UTC is sure to be the time zone of all.
CONVERTER = Converter(
    {beam.Row: beam.Row.as_dict, Timestamp: lambda time: time.to_utc_datetime(has_tz=True)}, keeps_zone=False
)

_MAX_PENDING = 4096  # The maximum number of small batches that wait to be joined into one batch.
_SMALL_BYTES = 64_000  # Smaller batches are joined, because each batch has a fixed cost in every later Beam step.


class ToFragments(beam.DoFn):
    """Joins rows and small tables, and splits large tables, to make fragments of about BATCH_BYTES at most."""

    def __init__(self, hint: pa.Schema, columns: Sequence[str] | None) -> None:
        super().__init__()
        self._hint = hint
        self._columns = columns

    def start_bundle(self) -> None:
        self._rows = RowBatcher(CONVERTER, self._hint, self._columns)
        self._batches: list[pa.RecordBatch] = []
        self._batches_bytes = 0

    def process(self, element: Any) -> Iterator[TableFragment]:
        if isinstance(element, pa.Table | pa.RecordBatch):
            yield from self._add_table(element)
        elif batches := self._rows.add(_as_mapping(element)):
            yield from _as_fragments(batches)

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value, [*_as_fragments(self._rows.flush()), *self._flush_batches()])

    def _add_table(self, table: pa.Table | pa.RecordBatch) -> Iterator[TableFragment]:
        # A table with no rows becomes one empty batch, because its schema is still needed.
        batches = split_by_size(table) if len(table) else [pa.RecordBatch.from_pylist([], table.schema)]
        for batch in batches:
            size = estimate_record_bytes(batch)
            is_large = size >= _SMALL_BYTES
            if self._batches and (is_large or not batch.schema.equals(self._batches[0].schema)):
                yield from self._flush_batches()
            self._batches.append(batch)
            self._batches_bytes += size
            if is_large or self._batches_bytes >= BATCH_BYTES or len(self._batches) >= _MAX_PENDING:
                yield from self._flush_batches()

    def _flush_batches(self) -> list[TableFragment]:
        batches = self._batches
        self._batches = []
        self._batches_bytes = 0
        if len(batches) > 1:
            # Joining can fail, for example if the combined dictionary is too large for its index type.
            with suppress(pa.ArrowException):
                return [TableFragment(pa.concat_batches(batches))]
        return [TableFragment(batch) for batch in batches]


def _as_fragments(batches: list[pa.RecordBatch]) -> list[TableFragment]:
    return [TableFragment(smaller) for batch in batches for smaller in split_by_size(batch)]


def _as_mapping(element: Any) -> Mapping[str, Any]:
    if isinstance(element, dict | Mapping):
        return element
    if isinstance(element, beam.Row):
        return element.as_dict()
    if isinstance(element, tuple) and hasattr(element, "_asdict"):
        return element._asdict()
    raise Error(f"WriteRecords takes Arrow tables, dicts or rows with a schema, not {type(element).__name__}")
