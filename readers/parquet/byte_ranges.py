"""Works out which bytes of a remote Parquet file to fetch for a row group, and in which order."""

from collections.abc import Iterable, Sequence

import pyarrow.parquet as pq

from readers.storage.files import ByteRange

_MAX_REQUEST_BYTES = 4 << 20
_MAX_GAP_BYTES = 256 << 10  # Fetching a gap of this size costs less than another request.


def ranges_of(group: pq.RowGroupMetaData, leaves: Sequence[int], file_size: int) -> tuple[ByteRange, ...]:
    """Returns the ranges that have the columns `leaves`.

    The columns are decoded side by side, so the ranges with the start of each column come first.
    """
    ranges: list[tuple[float, ByteRange]] = []  # Each range, after the fraction of its column that comes before it.
    for start, size in sorted(extent(group.column(leaf)) for leaf in leaves):
        if not 0 <= start <= start + size <= file_size:  # The footer is damaged, which the reader will report.
            return ()
        count = -(-size // _MAX_REQUEST_BYTES)  # Rounds up.
        for i in range(count):
            low, high = start + size * i // count, start + size * (i + 1) // count
            current = ByteRange(low, high, high - low)
            if count == 1 and ranges and ranges[-1][0] == 0 and (joined := _join(ranges[-1][1], current)):
                ranges[-1] = (0, joined)
            else:
                ranges.append((i / count, current))
    return tuple(byte_range for _, byte_range in sorted(ranges))


def join_small_groups(groups: Iterable[Sequence[ByteRange]]) -> list[ByteRange]:
    """Returns the ranges of consecutive row groups. Small row groups share a request."""
    ranges: list[ByteRange] = []
    previous_is_single = False
    for group in groups:
        if previous_is_single and len(group) == 1 and (joined := _join(ranges[-1], group[0])):
            ranges[-1] = joined
        else:
            ranges += group
        previous_is_single = len(group) == 1
    return ranges


def extent(column: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Returns the offset and the size of a column chunk, as pyarrow's reader computes them."""
    start = column.data_page_offset
    if column.has_dictionary_page and 0 < column.dictionary_page_offset < start:
        start = column.dictionary_page_offset
    return start, column.total_compressed_size


def _join(first: ByteRange, second: ByteRange) -> ByteRange | None:
    if 0 <= second.start - first.stop <= _MAX_GAP_BYTES and second.stop - first.start <= _MAX_REQUEST_BYTES:
        return ByteRange(first.start, second.stop, first.wanted + second.wanted)
    return None
