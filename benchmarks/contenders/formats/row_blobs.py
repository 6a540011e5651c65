"""Encodes each row of a table as one blob, for a format that stores only bytes. Many blobs are decoded at once.

A blob is a sequence of segments: the lengths of each level of lists, the masks, and the values. It starts with their
sizes. Decoding runs no Python code for a row's values, so it is much faster than pickle or protobuf would be.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.contenders.formats.arrow_batches import children

Segment = Callable[[int], pa.Buffer]  # Returns the segment with this number, joined over the rows.
Decoder = Callable[[Segment], pa.Array]


def encode(table: pa.Table) -> tuple[list[bytes], Callable[[list[bytes], list[str] | None], pa.Table]]:
    """Return the blobs, and the function that decodes some columns of some of them."""
    segments: list[pa.Array] = []
    rows = np.arange(len(table) + 1)
    decoders = {name: _split(table[name].combine_chunks(), rows, segments) for name in table.column_names}
    sizes = np.stack([pc.binary_length(each).to_numpy() for each in segments], axis=1).astype(np.int32)
    count, header_bytes = len(segments), 4 * len(segments)
    blobs = pc.binary_join_element_wise(_binary(sizes, rows * header_bytes), *segments, b"").to_pylist()

    def decode(blobs: list[bytes], columns: list[str] | None = None) -> pa.Table:
        headers = np.frombuffer(b"".join([blob[:header_bytes] for blob in blobs]), np.int32).reshape(-1, count)
        pieces = _binary(b"".join(blobs), _offsets(np.insert(headers, 0, header_bytes, axis=1)))

        def segment(number: int) -> pa.Buffer:
            return pieces.take(np.arange(number + 1, len(pieces), count + 1)).buffers()[2]

        return pa.table({name: decoders[name](segment) for name in columns or decoders})

    return blobs, decode


def _split(array: pa.Array, rows: np.ndarray, segments: list[pa.Array]) -> Decoder:
    """Append the segments of an array, in which the table's rows start at `rows`, and return their decoder."""
    kind = array.type

    def add(items: np.ndarray, starts: np.ndarray = rows) -> Callable[[Segment], np.ndarray]:
        number, dtype = len(segments), items.dtype
        segments.append(_binary(items, starts * dtype.itemsize))
        return lambda segment: np.frombuffer(segment(number), dtype)

    valid = add(array.is_valid().to_numpy(zero_copy_only=False)) if array.null_count else None

    def build(segment: Segment, length: int, buffers: list[np.ndarray], items: list[pa.Array]) -> pa.Array:
        bitmap = pa.py_buffer(np.packbits(valid(segment), bitorder="little")) if valid else None
        return pa.Array.from_buffers(kind, length, [bitmap, *map(pa.py_buffer, buffers)], children=items)

    if pa.types.is_struct(kind):
        fields = [_split(array.field(index), rows, segments) for index in range(kind.num_fields)]

        def decode(segment: Segment) -> pa.Array:
            items = [field(segment) for field in fields]
            return build(segment, len(items[0]), [], items)

    elif pa.types.is_nested(kind):
        offsets, flat = children(array)
        lengths, child = add(np.diff(offsets)), _split(flat, offsets[rows], segments)

        def decode(segment: Segment) -> pa.Array:
            offsets = _offsets(lengths(segment))
            return build(segment, len(offsets) - 1, [offsets], [child(segment)])

    elif pa.types.is_string(kind):
        offsets = np.frombuffer(array.buffers()[1], np.int32)[array.offset :][: len(array) + 1]
        lengths, text = add(np.diff(offsets)), add(np.frombuffer(array.buffers()[2], np.uint8), offsets[rows])

        def decode(segment: Segment) -> pa.Array:
            offsets = _offsets(lengths(segment))
            return build(segment, len(offsets) - 1, [offsets, text(segment)], [])

    else:
        numbers = add(np.frombuffer(array.buffers()[1], f"u{kind.byte_width}")[array.offset :])

        def decode(segment: Segment) -> pa.Array:
            found = numbers(segment)
            return build(segment, len(found), [found], [])

    return decode


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(lengths.size + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _binary(data: bytes | np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
