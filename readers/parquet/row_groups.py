"""Streams Parquet row groups as Arrow batches of bounded size."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from readers.parquet.footers import ParquetFiles, leaf_indices, range_indexes, translate_parquet_errors
from readers.storage import partitions
from readers.storage.listing import File
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import RowError
from seqcodecs.plan import Plan, Type
from seqcodecs.wire.encoder import BATCH_BYTES, decoded_size, split_by_size

_FIRST_ROWS, _GROWTH, _MAX_ROWS = 64, 128, 1 << 16
_FIRST_ROWS_OF_A_LATER_FILE = 512
_BUFFER_BYTES = 32 << 20  # For all columns together.


@dataclass(frozen=True, slots=True)
class RowRange:
    """The rows [start, stop) of some consecutive row groups of a file. Both count from the first group's start."""

    file: File
    groups: range
    first_row: int  # The position of the first group in the file.
    start: int
    stop: int
    int96_unit: str

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> "RowRange":
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    @property
    def read_start(self) -> Hashable:
        return self.file, self.groups

    @staticmethod
    def read(ranges: Sequence["RowRange"], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        reader = RowGroupReader(plan)
        for rows in merge_adjacent(ranges):
            first = rows.first_row + rows.start
            for batch in reader.read(rows):
                yield batch, str(rows.file.location), first
                first += len(batch)


def merge_adjacent(ranges: Iterable[RowRange]) -> list[RowRange]:
    """Joins each range to the one before it, if it starts where that one ends."""
    merged: list[RowRange] = []
    for rows in ranges:
        last = merged[-1] if merged else None
        if last and last.first_row + last.stop == rows.first_row + rows.start and last.file == rows.file:
            merged[-1] = replace(last, groups=range(last.groups.start, rows.groups.stop), stop=last.stop + len(rows))
        else:
            merged.append(rows)
    return merged


def whole_groups(files: ParquetFiles) -> Iterator[tuple[RowRange, int]]:
    """Each row group that has rows, with its size in the footer."""
    for footer in files.footers:
        first = 0
        for group, (rows, size) in enumerate(zip(footer.rows, footer.bytes, strict=True)):
            if rows:
                yield RowRange(footer.file, range(group, group + 1), first, 0, rows, files.int96_unit), size
            first += rows


class RowGroupReader:
    """Footers do not predict decoded sizes, so it starts with few rows at a time and learns how many fit."""

    def __init__(self, plan: Plan, *, threads: bool = False, batch_bytes: int = BATCH_BYTES) -> None:
        self._plan, self._threads = plan, threads
        # Each column costs some Python for each batch, so wide tables take larger ones.
        self._batch_bytes = min(max(batch_bytes, len(plan.nodes) * (batch_bytes >> 9)), 4 * batch_bytes)
        self._footers: dict[File, pq.FileMetaData] = {}
        self._last: File | None = None
        self._rows = _FIRST_ROWS

    def read(self, run: RowRange) -> Iterator[pa.RecordBatch]:
        """Batches with the plan's schema."""
        location, most, done = run.file.location, _MAX_ROWS, run.start
        with translate_parquet_errors(location), location.open() as handle:
            while done < run.stop:
                try:
                    for batch in self._read_from(handle, replace(run, start=done), most):
                        done += batch.num_rows
                        yield batch
                except pa.ArrowNotImplementedError as error:
                    # Rows grew so suddenly that a batch overflowed Arrow's offsets. Only a new reader can go on.
                    if "chunked array" not in str(error):
                        raise
                    if self._rows == 1:
                        raise Error(f"{location}, row {run.first_row + done}: it is over the limit of 2 GB") from None
                    most = self._rows = max(self._rows // _GROWTH, 1)

    def _read_from(self, handle: pa.NativeFile, run: RowRange, most: int) -> Iterator[pa.RecordBatch]:
        location, seen = run.file.location, 0
        for batch in self._decode(handle, run):
            wanted = batch[max(run.start - seen, 0) : run.stop - seen]
            seen += batch.num_rows
            try:
                wanted = cast_batch(self._with_keys(wanted, run.file), self._plan)
            except RowError as error:
                first = run.first_row + max(seen - batch.num_rows, run.start)
                raise error.at(f"{location}, row {first + error.row}") from None
            except Error as error:
                raise Error(f"{location}: {error}") from None
            size = decoded_size(wanted if wanted.num_rows else batch) / max(wanted.num_rows or batch.num_rows, 1)
            self._rows = int(max(1, min(self._batch_bytes // max(size, 1), self._rows * _GROWTH, most)))
            if size * wanted.num_rows > 2 * self._batch_bytes:
                yield from split_by_size(wanted, self._batch_bytes)
            elif wanted.num_rows:
                yield wanted
            if seen >= run.stop:
                return
        raise Error(f"{location} gave {seen} rows where its footer promised {run.stop}; it is damaged, or has changed")

    def _decode(self, handle: pa.NativeFile, run: RowRange) -> Iterator[pa.RecordBatch]:
        if handle.size() != run.file.size:
            raise Error(f"{run.file.location} has changed since it was listed")
        metadata = self._footers.pop(run.file, None) or pq.read_metadata(handle)
        self._footers = {**dict(list(self._footers.items())[-15:]), run.file: metadata}
        groups = [metadata.row_group(i) for i in run.groups]
        small = sum(group.total_byte_size for group in groups) < _BUFFER_BYTES
        local = run.file.location.is_local
        parquet = pq.ParquetFile(
            handle,
            metadata=metadata,
            # Without both of these, pyarrow holds whole row groups in memory. A store prefers few, large requests.
            pre_buffer=small and not local,
            buffer_size=min(
                max(_BUFFER_BYTES // max(metadata.num_columns, 1), 16 << 10), (64 << 10) if local else (8 << 20)
            ),
            coerce_int96_timestamp_unit=run.int96_unit,
            page_checksum_verification=True,
        )
        stored = parquet.schema_arrow
        leaves = leaf_indices(stored, self._plan.schema.names)
        # Rows are at least as large as the footer says, which matters for the first batch.
        share = len(leaves) / max(metadata.num_columns, 1)
        widest = max(group.total_byte_size * share / max(group.num_rows, 1) for group in groups)
        if run.file != self._last:
            self._rows, self._last = min(self._rows, _FIRST_ROWS_OF_A_LATER_FILE), run.file
        self._rows = int(max(1, min(self._rows, 2 * self._batch_bytes // max(widest, 1))))
        # pyarrow cannot put the dictionaries of two row groups into one nested array.
        stretches: Sequence[Sequence[int]] = (
            [[i] for i in run.groups] if "dictionary" in str(stored.types) else [run.groups]
        )
        indexes, row = range_indexes(stored, metadata.num_rows), run.first_row
        for stretch in stretches:
            for batch in parquet.reader.iter_batches(self._rows, stretch, leaves, self._threads):
                for name, values in indexes.items():
                    batch = batch.append_column(name, pa.array(values[row] + values.step * np.arange(len(batch))))
                row += len(batch)
                yield batch
                parquet.reader.set_batch_size(self._rows)

    def _with_keys(self, batch: pa.RecordBatch, file: File) -> pa.RecordBatch:
        """A column in the file wins over a folder of its name."""
        for key, text in file.partition:
            node = self._plan.by_name.get(key, [None])[0]
            if node and node.parent < 0 and node.type > Type.STRUCT and key not in batch.schema.names:
                try:
                    value = partitions.cast_values([text], node.arrow)[0]
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                    raise Error(f"its folder gives {key} the value {text!r}, and the column is {node.arrow}") from None
                batch = batch.append_column(key, pa.repeat(value, batch.num_rows))
        return batch
