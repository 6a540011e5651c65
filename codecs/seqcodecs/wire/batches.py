"""Combines small batches, because each column of each batch has a fixed cost in Python."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from seqcodecs.schema import schemas
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes, split_by_size
from seqcodecs.wire.records import FRAME_BYTES

_MAX_GROUP_BATCHES = 1024  # A tiny batch takes far more memory than its rows do.
_MAX_JOINED_COLUMN_BYTES = 128 << 10  # Copying larger columns costs more than it saves.


def group_by_bytes(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Divides large batches of one schema, and yields all batches in groups of about `BATCH_BYTES`. None is empty."""
    group = []
    group_bytes = 0
    has_dictionaries = None
    for batch in batches:
        if has_dictionaries is None:
            has_dictionaries = _has_dictionaries(batch.schema)
        # This is much faster than the estimate, but it counts the whole buffers of a slice.
        size = batch.get_total_buffer_size() + len(batch) * (FRAME_BYTES + 8 * batch.num_columns)
        if has_dictionaries or size > BATCH_BYTES // 2:
            pieces = [(piece, estimate_record_bytes(piece)) for piece in split_by_size(batch)]
        else:
            pieces = [(batch, size)] if len(batch) else []
        for piece, size in pieces:
            group.append(piece)
            group_bytes += size
            if group_bytes >= BATCH_BYTES or len(group) == _MAX_GROUP_BATCHES:
                yield group
                group, group_bytes = [], 0
    if group:
        yield group


def join_group(group: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Returns a group as a single batch, if its batches are small and Arrow concatenates their types well."""
    schema = group[0].schema
    if len(group) == 1 or len(group) * len(schema) * _MAX_JOINED_COLUMN_BYTES < BATCH_BYTES:
        return group
    # Concatenating could reorder the categories of a dictionary, or overflow its indices.
    if _has_dictionaries(schema) or not schemas.concat_safe(schema).equals(schema):
        return group
    return [pa.concat_batches(group)]


def _has_dictionaries(schema: pa.Schema) -> bool:
    return "dictionary" in str(schema.types)
