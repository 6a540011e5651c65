"""Combines small batches, because each batch has a fixed cost in Python."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from seqcodecs.schema import schemas
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes

_MAX_GROUP_BATCHES = 1024  # A tiny batch takes far more memory than its rows do.
_MAX_JOINED_BYTES = BATCH_BYTES // 8  # Copying larger batches costs more than it saves.


def group_small(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Yields the batches in groups. A group ends with the batch at which it reaches half of `BATCH_BYTES`."""
    group = []
    size = 0
    for batch in batches:
        group.append(batch)
        size += estimate_record_bytes(batch)
        if size >= BATCH_BYTES // 2 or len(group) == _MAX_GROUP_BATCHES:
            yield group
            group, size = [], 0
    if group:
        yield group


def join_group(group: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Returns batches of one schema as a single batch, if they are small and Arrow concatenates their types well."""
    schema = group[0].schema
    if len(group) == 1 or estimate_record_bytes(group[0]) > _MAX_JOINED_BYTES:
        return group
    # Concatenating could reorder the categories of a dictionary, or overflow its indices.
    if "dictionary" in str(schema.types) or not schemas.concat_safe(schema).equals(schema):
        return group
    return [pa.concat_batches(group)]
