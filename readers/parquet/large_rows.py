"""Keeps a batch small when its rows turn out far larger than the rows before them.

pyarrow takes a number of rows for each batch. After many small rows, that number could take gigabytes of large ones.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from seqcodecs.arrow.dictionaries import LARGE_DICTIONARY_BYTES, MAX_ROW_BYTES, ROW_TOO_LARGE
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import RowError

_GROUP_TOO_LARGE = "it, or another row of its row group, is over the limit of 2 GB"
_PIECE_ROWS = 16
_MAX_INDEX_BYTES = 3
_MAX_UNEXPLAINED_BYTES = 32 << 20
_MIN_VALUE_BYTES = {"INT32": 1, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}  # An INT32 may be an int8 in Arrow.


def min_decoded_bytes(group: pq.RowGroupMetaData, leaves: Sequence[int]) -> int:
    """Returns about how many bytes these leaves of a row group take at least. See also `repeats.py`."""
    return sum(
        max(chunk.total_uncompressed_size, chunk.num_values * _MIN_VALUE_BYTES.get(chunk.physical_type, 0))
        for chunk in map(group.column, leaves)
    )


def large_dictionary_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Returns about the size of a column's dictionary in one row group, or 0 if that is not large."""
    size = chunk.total_uncompressed_size - chunk.num_values * _MAX_INDEX_BYTES
    return size if size > LARGE_DICTIONARY_BYTES else 0


class RowLimit:
    """Ends a batch before the strings that its rows repeat take more than `max_bytes`, and refuses huge rows.

    `measure` is `repeated_bytes` for one of the `groups`. It is called when the first batch gets to that group.
    """

    def __init__(
        self,
        groups: Sequence[int],
        group_rows: Sequence[int],
        group_bytes: Sequence[int],
        measure: Callable[[int], Array | None],
        max_bytes: int,
    ) -> None:
        self._groups, self._group_bytes, self._measure, self._max_bytes = groups, group_bytes, measure, max_bytes
        self._row_offsets = [0, *accumulate(group_rows)]
        self._measured: dict[int, Array | None] = {}  # For a group's position: the repeated bytes before each row.

    def rows_that_fit(self, row: int, wanted: int) -> int:
        """Returns the size of the batch that starts at `row`, counted from the start of the first group."""
        first = bisect_right(self._row_offsets, row) - 1
        self._measured = {position: each for position, each in self._measured.items() if position >= first}
        for position in range(first, min(bisect_left(self._row_offsets, row + wanted), len(self._groups))):
            start, stop = self._row_offsets[position : position + 2]
            if position not in self._measured:
                if self._group_bytes[position] >= MAX_ROW_BYTES * (stop - start) > 0:
                    raise RowError(start, None, ROW_TOO_LARGE if stop - start == 1 else _GROUP_TOO_LARGE)
                sizes = self._measure(self._groups[position])
                self._measured[position] = None if sizes is None else offsets_of(sizes)
            if (offsets := self._measured[position]) is None:
                continue
            if position > first:
                return start - row
            if offsets[row - start + 1] - offsets[row - start] >= MAX_ROW_BYTES:
                raise RowError(row, None, ROW_TOO_LARGE)
            end = start + int(np.searchsorted(offsets, offsets[row - start] + self._max_bytes, "right")) - 1
            return max(1, min(wanted, end - row))
        return wanted


def read_carefully(
    reader: Any,
    batches: Iterator[pa.RecordBatch],
    group_rows: Sequence[int],
    group_bytes: Sequence[int],
    batch_rows: Callable[[int], int],
    batch_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yields the `batches` of pyarrow's `reader`, each with up to `batch_rows(its first row)` rows.

    If the row groups of the next batch hold many more bytes than the size of the latest rows explains, there are large
    rows somewhere in them. That batch is then read in small pieces, and ends when it has `batch_bytes`.
    """
    row_offsets, byte_offsets = [0, *accumulate(group_rows)], [0, *accumulate(group_bytes)]
    row = bytes_read = 0
    row_bytes = 0.0
    while row < row_offsets[-1]:
        rows = batch_rows(row)
        end = min(bisect_left(row_offsets, row + rows), len(group_rows))
        unexplained_bytes = byte_offsets[end] - bytes_read - 2 * row_bytes * (row_offsets[end] - row)
        piece_rows = min(rows, _PIECE_ROWS) if unexplained_bytes > _MAX_UNEXPLAINED_BYTES else rows
        reader.set_batch_size(piece_rows)
        pieces = _take(batches, rows // piece_rows, batch_bytes)
        if not pieces:
            return
        size, count = sum(piece.get_total_buffer_size() for piece in pieces), sum(map(len, pieces))
        row_bytes = size / max(count, 1)
        row += count
        group = min(bisect_right(row_offsets, row), len(group_rows)) - 1
        # Decoded sizes differ from those in the footer, so each row group is counted anew.
        bytes_read = bytes_read + size if row - count >= row_offsets[group] else byte_offsets[group]
        last = pieces.pop()  # It may be the large one, so it is not copied.
        if pieces:
            yield pa.concat_batches(pieces)
        del pieces
        yield last
        del last


def _take(batches: Iterator[pa.RecordBatch], max_count: int, max_bytes: int) -> list[pa.RecordBatch]:
    taken = []
    for batch in batches:
        taken.append(batch)
        max_bytes -= batch.get_total_buffer_size()
        if len(taken) == max_count or max_bytes <= 0:
            break
    return taken
