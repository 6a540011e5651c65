"""Finds the rows that are large because they repeat long strings, which no size in a footer shows.

A column chunk stores each such string once, in its dictionary page. Three steps look ever closer, and nearly all
chunks stop at the first or the second: the page headers, the dictionary, and the indices of all rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from readers.parquet.byte_ranges import extent
from seqcodecs import _native
from seqcodecs.arrow.dictionaries import decoded_bytes, dictionaries_of
from seqcodecs.columns import Array

_HARMLESS_BYTES = 64 << 20  # Repeats that cannot take more than this are not measured.
_SHORT_STRING_BYTES = 256  # Repeats of strings up to this size are measured only if a row has very many.
_SCAN_ROWS = 4096
_MAX_HEADER_BYTES = 16 << 10
# LZ4 is missing, because pyarrow has one name for two formats. Its chunks skip the second step.
_CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "GZIP": "gzip", "ZSTD": "zstd", "BROTLI": "brotli"}

# The numbers of the fields of a PageHeader in parquet.thrift.
_PAGE_BYTES, _COMPRESSED_BYTES, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 2, 3, 5, 7, 8
_NUM_VALUES, _ENCODING, _ENCODING_V2 = 1, 2, 4
_DICTIONARY_ENCODINGS = (2, 8)
# The types of Thrift's compact protocol that a PageHeader has, apart from booleans.
_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12


def repeated_bytes(handle: pa.NativeFile, metadata: pq.FileMetaData, group: int, leaves: Sequence[int]) -> Array | None:
    """Returns the size of each row's dictionary-encoded strings in a row group, or None if they are all small.

    `leaves` are columns of the physical type BYTE_ARRAY.
    """
    row_group = metadata.row_group(group)
    suspects = [leaf for leaf in leaves if _may_grow(handle, row_group.column(leaf), row_group.num_rows)]
    if not suspects:
        return None
    reader = pq.ParquetFile(
        handle, metadata=metadata, read_dictionary=suspects, pre_buffer=False, buffer_size=64 << 10
    ).reader
    measured = [_measure(reader, group, row_group.num_rows, leaf) for leaf in suspects]
    found = [sizes for sizes in measured if sizes is not None]
    return np.sum(found, axis=0) if found else None


def _may_grow(handle: pa.NativeFile, chunk: pq.ColumnChunkMetaData, rows: int) -> bool:
    """Returns whether the chunk would be large if all its repeats were of the longest string in its dictionary."""
    if chunk.num_values * chunk.total_uncompressed_size <= _HARMLESS_BYTES:
        return False
    start, size = extent(chunk)
    try:
        header, pages_start = _read_header(handle, start)
        if _DICTIONARY_PAGE not in header:
            return False
        distinct = header[_DICTIONARY_PAGE][_NUM_VALUES]
        longest = max(header[_PAGE_BYTES] - 4 * distinct, 1)
        max_values = distinct + _HARMLESS_BYTES // longest
        if chunk.num_values <= max_values or not _has_more_indices(handle, pages_start, start + size, max_values):
            return False
        if chunk.compression in _CODECS and header[_COMPRESSED_BYTES] <= size:
            page = handle.read_at(header[_COMPRESSED_BYTES], pages_start - header[_COMPRESSED_BYTES])
            codec = _CODECS[chunk.compression]
            longest = _native.longest_string(
                pa.decompress(page, header[_PAGE_BYTES], codec, asbytes=True) if codec else page
            )
    except (IndexError, KeyError, TypeError, RecursionError):  # A header is very long, or it is damaged.
        return True
    repeats = chunk.num_values - distinct
    return longest * (repeats // max(rows, 1) if longest <= _SHORT_STRING_BYTES else repeats) > _HARMLESS_BYTES


def _has_more_indices(handle: pa.NativeFile, position: int, stop: int, count: int) -> bool:
    """Returns whether more than `count` values use the dictionary. A writer stops using it when it is full."""
    while count >= 0 and position < stop:
        header, position = _read_header(handle, position)
        page = header.get(_DATA_PAGE) or header[_DATA_PAGE_V2]
        if page[_ENCODING if _DATA_PAGE in header else _ENCODING_V2] not in _DICTIONARY_ENCODINGS:
            break
        count -= page[_NUM_VALUES]
    return count < 0


def _measure(reader: Any, group: int, rows: int, leaf: int) -> Array | None:
    """Reads a column as a dictionary and its indices, for as long as its pages use their dictionary."""
    sizes = np.zeros(rows, np.int64)
    row = distinct = 0
    for batch in reader.iter_batches(1, [group], [leaf], use_threads=False):
        dictionary = next(dictionaries_of(batch[0]), None)
        if dictionary is None:  # pyarrow reads some extension types only as plain strings.
            return None
        part = sizes[row : row + len(batch)]
        part[:] = decoded_bytes(batch[0])[: len(part)]
        distinct = distinct or len(dictionary)
        if len(dictionary) > distinct:  # The other pages are plain, so the footer has their size.
            break
        row += len(batch)
        reader.set_batch_size(min(row, _SCAN_ROWS))
    return sizes


def _read_header(handle: pa.NativeFile, position: int) -> tuple[dict[int, Any], int]:
    """Returns the fields of the page header at `position`, and the position of the next page."""
    header, length = _parse_struct(handle.read_at(_MAX_HEADER_BYTES, position), 0)
    return header, position + length + max(header[_COMPRESSED_BYTES], 0)


def _parse_struct(data: bytes, position: int) -> tuple[dict[int, Any], int]:
    """Returns the integers and structs in a Thrift struct, by the numbers of their fields, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[position]:
        number, type_, position = number + (tag >> 4), tag & 15, position + 1
        if type_ == _STRUCT:
            fields[number], position = _parse_struct(data, position)
        elif type_ in _INTEGERS:
            zigzag, position = _parse_varint(data, position)
            fields[number] = zigzag >> 1 ^ -(zigzag & 1)
        elif type_ == _BINARY:
            length, position = _parse_varint(data, position)
            position += length
    return fields, position + 1


def _parse_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position
