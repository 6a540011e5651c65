"""Gives batches a good size to work on. Each column of each batch has a fixed cost in Python."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import pyarrow as pa

from seqcodecs.arrow.dictionaries import LARGE_DICTIONARY_BYTES, dictionaries_of, share_memory
from seqcodecs.schema import schemas
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes, split_by_size
from seqcodecs.wire.records import FRAME_BYTES

_MAX_GROUP_BATCHES = 1024  # A tiny batch takes far more memory than its rows do.
_MAX_JOINED_COLUMN_BYTES = 128 << 10  # Copying larger columns costs more than it saves.


def regroup(
    batches: Iterable[pa.RecordBatch], max_dictionary_bytes: float = LARGE_DICTIONARY_BYTES
) -> Iterator[list[pa.RecordBatch]]:
    """Yields batches of one schema in groups of about `BATCH_BYTES`. It divides large ones, and joins small ones."""
    remaining: Iterator[pa.RecordBatch] = filter(len, batches)
    first = next(remaining, None)
    if first is None:
        return
    schema = first.schema
    has_dictionaries = "dictionary" in str(schema.types)
    remaining = chain(iter([first]), remaining)
    del first  # It may be large.
    can_join = None
    for group in _group(remaining, has_dictionaries, max_dictionary_bytes):
        if len(group) == 1 or len(group) * len(schema) * _MAX_JOINED_COLUMN_BYTES < BATCH_BYTES:
            yield group
            continue
        if can_join is None:
            others = pa.schema([field for field in schema if not isinstance(field.type, pa.DictionaryType)])
            can_join = schemas.concat_safe(others).equals(others)
        # Concatenating different dictionaries could reorder their categories, or overflow their indices.
        if can_join and (not has_dictionaries or _share_large_dictionaries(group, max_dictionary_bytes)):
            group[:] = [pa.concat_batches(group)]  # This frees the small batches at once.
        yield group


def _share_large_dictionaries(group: list[pa.RecordBatch], max_dictionary_bytes: float) -> bool:
    first, *others = ([each for array in batch.columns for each in dictionaries_of(array)] for batch in group)
    is_large = sum(dictionary.get_total_buffer_size() for dictionary in first) > max_dictionary_bytes
    return is_large and all(all(map(share_memory, first, other)) for other in others)


def _group(
    batches: Iterable[pa.RecordBatch], has_dictionaries: bool, max_dictionary_bytes: float
) -> Iterator[list[pa.RecordBatch]]:
    estimate = partial(estimate_record_bytes, max_dictionary_bytes=max_dictionary_bytes)
    group = []
    group_bytes = 0
    for batch in batches:
        if has_dictionaries:
            size = estimate(batch)
        else:  # This is much faster than the estimate, but it counts the whole buffers of a slice.
            size = batch.get_total_buffer_size() + len(batch) * (FRAME_BYTES + 8 * batch.num_columns)
        pieces = [(batch, size)]
        if size > BATCH_BYTES // 2:
            pieces = [(piece, estimate(piece)) for piece in split_by_size(batch, BATCH_BYTES, max_dictionary_bytes)]
        for piece, size in pieces:
            group.append(piece)
            group_bytes += size
            if group_bytes >= BATCH_BYTES or len(group) == _MAX_GROUP_BATCHES:
                yield group
                group, group_bytes = [], 0
    if group:
        yield group
