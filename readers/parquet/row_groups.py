"""Streams Parquet row groups as Arrow batches of bounded size."""

import hashlib
import threading
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import tee
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from readers.parquet.byte_ranges import join_small_groups
from readers.parquet.footers import (
    ParquetFile,
    ParquetFiles,
    dictionary_leaves,
    leaf_indices,
    parse_for_reading,
    range_indexes,
    translate_parquet_errors,
)
from readers.parquet.large_rows import RowLimit, large_dictionary_bytes, min_decoded_bytes, read_carefully
from readers.parquet.legacy_calendar import find_legacy_calendar
from readers.parquet.repeats import repeated_bytes
from readers.storage import partitions
from readers.storage.files import ByteRange, Prefetcher, ReadPlan, check_local_file
from readers.storage.stores.client import Stamp
from seqcodecs import Error
from seqcodecs.arrow.dictionaries import LARGE_DICTIONARY_BYTES, ROW_TOO_LARGE
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.columns import Array
from seqcodecs.errors import RowError, locate_rows, rows_start_at
from seqcodecs.plan import Plan
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes, split_by_size

_BATCH_BYTES_PER_NODE = 256 << 10
_INITIAL_BATCH_ROWS = 64
_MAX_BATCH_ROWS = 1 << 16
_MAX_BATCH_ROWS_IN_NEW_FILE = 512  # The limit for the first batch of each later file, whose rows may be larger.
_GROWTH_FACTOR = 128  # A batch has at most this many times the rows of the previous batch.
_BUFFER_BYTES = 32 << 20  # The size of the read buffers of all columns together.
_BYTES_PER_COPIED_BYTE = 4
_MAX_REPEATED_BYTES_IN_SAMPLE = 64 << 20
_MAX_CACHED_FOOTERS = 16
_PREFETCH_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class RowRange:
    """The rows [start, stop) of consecutive row groups of a file, counted from the start of the first group.

    A conversion uses it as a `Fragment` of its input.
    """

    file: ParquetFile
    groups: range
    first_row: int  # The number of rows in the file before the first group.
    start: int
    stop: int
    int96_unit: str
    byte_ranges: tuple[tuple[ByteRange, ...], ...] = field(compare=False)  # For each group, as in `Footer`.

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> "RowRange":
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    @property
    def read_start(self) -> Hashable:
        """Identifies where reading has to start. A row group can be read only from its first row."""
        return self.file, self.groups

    @staticmethod
    def read(ranges: Sequence["RowRange"], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        """Yields the rows in batches, each with the name of its file and the number of its first row there."""
        # pyarrow copies a batch several times, which is faster if it fits the processor's cache. But each node has a
        # fixed cost in Python for each batch.
        batch_bytes = min(max(len(plan.nodes) * _BATCH_BYTES_PER_NODE, BATCH_BYTES // 2), BATCH_BYTES)
        for row_range, batches in RowGroupReader(plan, batch_bytes=batch_bytes).read_each(merge_adjacent(ranges)):
            first_row = row_range.first_row + row_range.start
            for batch in batches:
                yield batch, str(row_range.file.location), first_row
                first_row += len(batch)


def merge_adjacent(ranges: Iterable[RowRange]) -> Iterator[RowRange]:
    """Merges each range into the previous one if it starts where the previous one ends."""
    remaining = iter(ranges)
    merged = next(remaining, None)
    if merged is None:
        return
    for current in remaining:
        if merged.first_row + merged.stop == current.first_row + current.start and merged.file == current.file:
            groups = range(merged.groups.start, current.groups.stop)
            new_byte_ranges = current.byte_ranges[merged.groups.stop - current.groups.start :]
            merged = replace(
                merged, groups=groups, stop=merged.stop + len(current), byte_ranges=merged.byte_ranges + new_byte_ranges
            )
        else:
            yield merged
            merged = current
    yield merged


def list_row_groups(files: ParquetFiles) -> Iterator[tuple[RowRange, int]]:
    """Yields each row group that has rows, with its size in bytes according to the footer."""
    for footer in files.footers:
        first_row = 0
        for group, (rows, size) in enumerate(zip(footer.rows, footer.bytes, strict=True)):
            if rows:
                groups = range(group, group + 1)
                byte_ranges = (footer.byte_ranges[group],)
                yield RowRange(footer.file, groups, first_row, 0, rows, files.int96_unit, byte_ranges), size
            first_row += rows


def _plan_reads(row_ranges: Iterable[RowRange]) -> Iterator[ReadPlan]:
    """Yields what `RowGroupReader` will read for each range: the footer, unless that is cached, and the columns."""
    cached: list[ParquetFile] = []
    for row_range in row_ranges:
        file = row_range.file
        byte_ranges = []
        if not file.location.is_local:
            if file in cached:
                cached.remove(file)
            else:
                byte_ranges.append(ByteRange(file.stamp.size - file.footer_bytes, file.stamp.size, file.footer_bytes))
            cached = [*cached, file][-_MAX_CACHED_FOOTERS:]
            byte_ranges += join_small_groups(row_range.byte_ranges)
        yield ReadPlan(file.location, file.stamp, byte_ranges)


class _OpenFile(NamedTuple):
    prefetcher: Prefetcher
    handle: pa.NativeFile
    metadata: pq.FileMetaData

    def reader(self, row_range: RowRange) -> pq.ParquetFile:
        # Unless pre_buffer is off and buffer_size is set, pyarrow holds whole row groups in memory. But a remote store
        # is faster with few, large requests.
        column_buffer_bytes = max(_BUFFER_BYTES // max(self.metadata.num_columns, 1), 16 << 10)
        return pq.ParquetFile(
            self.handle,
            metadata=self.metadata,
            pre_buffer=False,
            buffer_size=min(column_buffer_bytes, (64 << 10) if row_range.file.location.is_local else (8 << 20)),
            coerce_int96_timestamp_unit=row_range.int96_unit,
            page_checksum_verification=True,
        )

    def repeated_bytes(self, leaves: Sequence[int], group: int) -> Array | None:
        with self.prefetcher.peeking():
            return repeated_bytes(self.handle, self.metadata, group, leaves)


class RowGroupReader:
    """Reads row ranges in batches of about `batch_bytes`.

    Footers do not predict decoded sizes, so the reader starts with small batches and learns how many rows fit.
    Dictionaries of more than `max_dictionary_bytes` do not count towards the size of a batch. With `is_sample`, a batch
    need not have all their categories. The batches of a sample decide the order of a shuffle, so they must not change.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        threads: bool = False,
        batch_bytes: int = BATCH_BYTES,
        is_sample: bool = False,
        max_dictionary_bytes: int = LARGE_DICTIONARY_BYTES,
    ) -> None:
        self._is_sample = is_sample
        self._max_dictionary_bytes = max_dictionary_bytes
        self.skipped_dictionaries = False
        self._plan = plan
        self._use_threads = threads
        # Each column has a fixed cost in Python for each batch, so wide tables get batches up to 4 times as large.
        bytes_per_node = batch_bytes // 512
        self._batch_bytes = min(max(batch_bytes, len(plan.nodes) * bytes_per_node), 4 * batch_bytes)
        self._footers: dict[tuple[ParquetFile, Stamp], pq.FileMetaData] = {}  # The most recently used is last.
        self._last_file: ParquetFile | None = None
        self._batch_rows = _INITIAL_BATCH_ROWS

    def read_each(
        self, row_ranges: Iterable[RowRange], prefetch_bytes: int = _PREFETCH_BYTES
    ) -> Iterator[tuple[RowRange, Iterator[pa.RecordBatch]]]:
        """Yields each range with its rows, in batches that have the plan's schema. Remote bytes are fetched ahead.

        The caller may stop reading the batches of a range, and go on with the next range.
        """
        to_plan, to_read = tee(row_ranges)
        with closing(Prefetcher(_plan_reads(to_plan), prefetch_bytes)) as prefetcher:
            for row_range in to_read:
                with closing(self._read(prefetcher, row_range)) as batches:
                    yield row_range, batches

    def _read(self, prefetcher: Prefetcher, row_range: RowRange) -> Generator[pa.RecordBatch, None, None]:
        location = row_range.file.location
        stamp = row_range.file.stamp
        if location.is_local:
            # The file's own stamp may come from another machine. Then only its size and its footer can be compared.
            _, stamp = location.read_range(0, 0, stamp)
        try:
            with translate_parquet_errors(location), prefetcher.open_next() as handle, locate_rows(location):
                file = _OpenFile(prefetcher, handle, self._get_metadata(handle, row_range.file, stamp))
                for batch in self._read_in_smaller_batches_if_needed(file, row_range):
                    check_local_file(location, stamp)
                    yield batch
        except Error:
            check_local_file(location, stamp)  # A file that is being replaced only looks damaged.
            raise

    def _get_metadata(self, handle: pa.NativeFile, file: ParquetFile, stamp: Stamp) -> pq.FileMetaData:
        metadata = self._footers.pop((file, stamp), None)
        if metadata is None:
            footer = handle.read_at(file.footer_bytes, stamp.size - file.footer_bytes)
            if hashlib.sha256(footer).digest() != file.footer_digest:
                raise file.location.changed_error()
            metadata, has_large = parse_for_reading(footer, self._max_dictionary_bytes if self._is_sample else None)
            self.skipped_dictionaries |= has_large
        self._footers = dict([*self._footers.items(), ((file, stamp), metadata)][-_MAX_CACHED_FOOTERS:])
        return metadata

    def _read_in_smaller_batches_if_needed(self, file: _OpenFile, row_range: RowRange) -> Iterator[pa.RecordBatch]:
        max_batch_rows = _MAX_BATCH_ROWS
        next_row = row_range.start
        while next_row < row_range.stop:
            try:
                for batch in self._read_range(file, replace(row_range, start=next_row), max_batch_rows):
                    next_row += batch.num_rows
                    yield batch
            except pa.ArrowNotImplementedError as error:
                # The rows grew so suddenly that a batch overflowed Arrow's offsets. pyarrow's reader cannot continue
                # after that, so retry with a new reader and smaller batches.
                if "chunked array" not in str(error):
                    raise
                if self._batch_rows == 1:
                    raise RowError(row_range.first_row + next_row, None, ROW_TOO_LARGE) from None
                self._batch_rows = max(self._batch_rows // _GROWTH_FACTOR, 1)
                max_batch_rows = self._batch_rows

    def _read_range(self, file: _OpenFile, row_range: RowRange, max_batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yields the rows of the range, cast to the plan's schema, and adjusts the batch size after each batch."""
        location = row_range.file.location
        rows_decoded = 0
        for decoded in self._decode(file, row_range):
            batch = decoded[max(row_range.start - rows_decoded, 0) : row_range.stop - rows_decoded]
            rows_decoded += decoded.num_rows
            try:
                batch = cast_batch(partitions.add_columns(batch, row_range.file.partition, self._plan), self._plan)
            except RowError as error:
                first_row = row_range.first_row + max(rows_decoded - decoded.num_rows, row_range.start)
                raise error.with_location(f"{location}, row {first_row + error.row}") from None
            except Error as error:
                raise Error(f"{location}: {error}") from None
            measured = batch if batch.num_rows else decoded  # All decoded rows may be before the start of the range.
            row_bytes = estimate_record_bytes(measured, self._max_dictionary_bytes) / max(measured.num_rows, 1)
            rows_that_fit = self._batch_bytes // max(row_bytes, 1)
            self._batch_rows = int(max(1, min(rows_that_fit, self._batch_rows * _GROWTH_FACTOR, max_batch_rows)))
            if row_bytes * batch.num_rows > 2 * self._batch_bytes:
                yield from split_by_size(batch, self._batch_bytes, self._max_dictionary_bytes)
            elif batch.num_rows:
                yield batch
            if rows_decoded >= row_range.stop:
                return
        raise Error(
            f"{location} gave {rows_decoded} rows where its footer promised {row_range.stop};"
            " it is damaged, or has changed"
        )

    def _decode(self, file: _OpenFile, row_range: RowRange) -> Iterator[pa.RecordBatch]:
        """Yields pyarrow's batches for the range's row groups, from the start of the first group."""
        parquet, metadata = file.reader(row_range), file.metadata
        stored = parquet.schema_arrow
        leaves = leaf_indices(stored, self._plan.schema.names)

        if row_range.file != self._last_file:
            self._batch_rows = min(self._batch_rows, _MAX_BATCH_ROWS_IN_NEW_FILE)
            self._last_file = row_range.file

        # pyarrow cannot put the dictionaries of two row groups into one nested array, so read one group at a time.
        dictionaries = set(dictionary_leaves(stored))
        reads: Sequence[Sequence[int]] = [[i] for i in row_range.groups] if dictionaries else [row_range.groups]
        pandas_indexes = range_indexes(stored, metadata.num_rows)
        # If pyarrow's own threads waited for a store, the main thread could not react to Ctrl-C.
        is_main_thread = threading.current_thread() is threading.main_thread()
        use_threads = self._use_threads and (row_range.file.location.is_local or not is_main_thread)
        row = row_range.first_row
        calendar = find_legacy_calendar(metadata, leaves)
        strings = [leaf for leaf in leaves if metadata.schema.column(leaf).physical_type == "BYTE_ARRAY"]
        measure = partial(file.repeated_bytes, [leaf for leaf in strings if leaf not in dictionaries])
        for group_indices in reads:
            groups = [metadata.row_group(i) for i in group_indices]
            group_rows = [group.num_rows for group in groups]
            group_bytes = [min_decoded_bytes(group, leaves) for group in groups]
            # The sizes in the footer give a limit for the first batch.
            row_bytes = max(size / max(rows, 1) for size, rows in zip(group_bytes, group_rows, strict=True))
            self._batch_rows = int(max(1, min(self._batch_rows, 2 * self._batch_bytes // max(row_bytes, 1))))
            max_repeated_bytes = _MAX_REPEATED_BYTES_IN_SAMPLE if self._is_sample else self._batch_bytes
            limit = RowLimit(group_indices, group_rows, group_bytes, measure, max_repeated_bytes)
            if dictionaries:  # Each small piece would have a copy of the whole dictionary, so there are no pieces.
                group_bytes = [0]
            # pyarrow copies the dictionaries for each batch, so that must have several times their size.
            copied_bytes = sum(
                large_dictionary_bytes(groups[0].column(leaf)) for leaf in dictionaries.intersection(leaves)
            )
            is_large = copied_bytes > self._max_dictionary_bytes
            min_rows = int(_BYTES_PER_COPIED_BYTE * copied_bytes / max(row_bytes, 1)) if is_large else 0
            batch_rows = partial(self._next_batch_rows, limit, min_rows)
            with rows_start_at(row):
                batches = parquet.reader.iter_batches(batch_rows(0), group_indices, leaves, use_threads)
                for batch in read_carefully(
                    parquet.reader, batches, group_rows, group_bytes, batch_rows, self._batch_bytes
                ):
                    if calendar:
                        batch = calendar.convert(batch)
                    for name, values in pandas_indexes.items():
                        batch = batch.append_column(name, pa.array(values[row] + values.step * np.arange(len(batch))))
                    row += len(batch)
                    yield batch

    def _next_batch_rows(self, limit: RowLimit, min_rows: int, row: int) -> int:
        return limit.rows_that_fit(row, max(self._batch_rows, min_rows))
