"""Keeps a batch small when its rows turn out far larger than the rows before them.

pyarrow takes a number of rows for each batch. After many small rows, that number could take gigabytes of large ones.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_PIECE_ROWS = 16
_MAX_UNEXPLAINED_BYTES = 32 << 20
_MIN_VALUE_BYTES = {"INT32": 1, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}  # An INT32 may be an int8 in Arrow.


def min_decoded_bytes(group: pq.RowGroupMetaData, leaves: Sequence[int]) -> int:
    """Returns about how many bytes these leaves of a row group take at least. Repeated strings can take far more."""
    return sum(
        max(chunk.total_uncompressed_size, chunk.num_values * _MIN_VALUE_BYTES.get(chunk.physical_type, 0))
        for chunk in map(group.column, leaves)
    )


def read_carefully(
    reader: Any,
    batches: Iterator[pa.RecordBatch],
    group_rows: Sequence[int],
    group_bytes: Sequence[int],
    batch_rows: Callable[[], int],
    batch_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yields the `batches` of pyarrow's `reader`, each with up to `batch_rows()` rows.

    If the row groups of the next batch hold many more bytes than the size of the latest rows explains, there are large
    rows somewhere in them. That batch is then read in small pieces, and ends when it has `batch_bytes`.
    """
    row_offsets, byte_offsets = [0, *accumulate(group_rows)], [0, *accumulate(group_bytes)]
    row = bytes_read = 0
    row_bytes = 0.0
    while row < row_offsets[-1]:
        rows = batch_rows()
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
