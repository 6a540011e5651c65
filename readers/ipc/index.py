"""Divides Arrow IPC files into blocks, and finds one schema for all files."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from readers.ipc.blocks import BlockRange, translate_ipc_errors
from readers.ipc.messages import DICTIONARY, RECORD_BATCH, HeaderReader, Message, read_messages
from readers.storage import partitions
from readers.storage.files import OpenedFile
from readers.storage.listing import File
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.schema import leaf_types, schemas
from seqcodecs.schema.conflicts import refuse_conflicts

_BLOCK_BYTES = 1_000_000  # A block ends with the first batch at which it has this size in the file.


@dataclass(frozen=True)
class IpcFiles:
    """Arrow IPC files that are read as one table."""

    files: list[OpenedFile]
    blocks: list[BlockRange]
    schema: pa.Schema
    all_columns: pa.Schema  # It also has the columns that were not selected.
    folder_columns: frozenset[str]  # The columns that no file stores, because key=value folders give them.
    # The blocks whose headers show the first nulls of an array, or lists of other lengths than in the blocks before.
    unusual: frozenset[BlockRange]


class _Counts(NamedTuple):
    """What the header of a batch says about each of its arrays."""

    has_nulls: Array
    per_row: Array  # The number of entries for each row. It is constant if all lists have a fixed length.


@dataclass
class _CountTracker:
    """Notices each batch whose counts say something new about one schema."""

    first: _Counts | None = None
    known: Array = field(default_factory=lambda: np.zeros(0, np.bool_))

    def is_new(self, counts: _Counts) -> bool:
        if self.first is None:
            self.first = counts
            self.known = np.append(counts.has_nulls, np.zeros_like(counts.has_nulls))
            return True
        if len(counts.per_row) != len(self.first.per_row):
            raise ValueError("its batches have different numbers of arrays")
        facts = np.append(counts.has_nulls, counts.per_row != self.first.per_row)
        is_new = bool((facts & ~self.known).any())
        self.known |= facts
        return is_new


class _FileIndex(NamedTuple):
    file: OpenedFile
    stored: pa.Schema
    blocks: list[BlockRange]
    unusual: list[tuple[int, _Counts]]  # The position of a block, and the counts of one of its batches.


def index_files(
    files: Sequence[File], keys: pa.Schema, columns: Sequence[str] | None, types: leaf_types.LeafTypes
) -> IpcFiles:
    """Reads the headers in `files` and unifies their schemas. The arguments are those of `read_footers`."""
    indexes = parallel_map(_index_file, files, files[0].location.max_requests)
    trackers: dict[pa.Schema, _CountTracker] = {}
    distinct: list[tuple[str, pa.Schema]] = []
    unusual = set()
    null_keys: set[str] = set()
    for index in indexes:
        if index.stored not in trackers:
            trackers[index.stored] = _CountTracker()
            distinct.append((str(index.file.location), leaf_types.with_types(_normalize(index, columns), types)))
        with translate_ipc_errors(index.file.location):
            unusual |= {index.blocks[i] for i, counts in index.unusual if trackers[index.stored].is_new(counts)}
        missing = set(keys.names) - {key for key, text in index.file.partition if text is not None}
        if index.blocks and not missing <= null_keys:
            null_keys |= missing
            unusual.add(index.blocks[0])

    first_files = {index.stored.serialize().to_pybytes(): index for index in reversed(indexes)}
    with translate_ipc_errors(files[0].location):
        refuse_conflicts(((str(each.file.location), each.stored) for each in reversed(first_files.values())), columns)
    schema = schemas.unify_files(distinct, types)
    folder_columns = frozenset(keys.names) - set(schema.names)
    schema = pa.schema([*schema, *(key for key in keys if key.name in folder_columns)])
    with translate_ipc_errors(files[0].location):
        by_name = {column.name: column for stored in (*trackers, schema) for column in stored}
    all_columns = pa.schema(by_name.values())
    leaf_types.require_leaves(types, all_columns, partitions.key_names(file.location.path for file in files))
    return IpcFiles(
        files=[index.file for index in indexes],
        blocks=[block for index in indexes for block in index.blocks],
        schema=schema if columns is None else schemas.select(all_columns, columns),
        all_columns=all_columns,
        folder_columns=folder_columns,
        unusual=frozenset(unusual),
    )


def _normalize(index: _FileIndex, columns: Sequence[str] | None) -> pa.Schema:
    """Returns the normalized schema of a file's top-level columns that `columns` may refer to."""
    with translate_ipc_errors(index.file.location):  # A name may not be UTF-8.
        try:
            return schemas.normalize(schemas.top_level(index.stored, columns))
        except Error as error:
            raise Error(f"{index.file.location}: {error}") from None


def _index_file(listed: File) -> _FileIndex:
    location = listed.location
    reader = HeaderReader(location)
    stamp = reader.stamp
    if stamp.size != listed.size:
        raise location.changed_error()
    with translate_ipc_errors(location):
        schema_message, messages = read_messages(reader)
        stored = pa.ipc.read_schema(pa.py_buffer(schema_message)).remove_metadata()
        empty = BlockRange(OpenedFile(location, listed.partition, stamp, b""), schema_message, (), range(0), 0, 0, 0)
        blocks, unusual, digest = _cut_blocks(empty, messages)
    file = replace(empty.file, digest=digest)
    return _FileIndex(file, stored, [replace(block, file=file) for block in blocks], unusual)


def _cut_blocks(
    empty: BlockRange, messages: Iterable[Message]
) -> tuple[list[BlockRange], list[tuple[int, _Counts]], bytes]:
    """Returns the blocks, their unusual counts, and a digest of all headers. `empty` is a block without batches."""
    blocks: list[BlockRange] = []
    unusual = []
    digest = hashlib.sha256(empty.schema_message)
    tracker = _CountTracker()
    dictionaries: dict[int, list[range]] = {}  # The messages that make up the current dictionary of each id.
    block = empty
    next_start = -1  # A batch that starts here can be added to the block.
    for message in messages:
        digest.update(message.header)
        is_adjacent = message.start == next_start
        next_start = message.stop if is_adjacent else -1
        if message.kind == DICTIONARY:
            earlier = dictionaries.get(message.dictionary_id, []) if message.is_delta else []
            dictionaries[message.dictionary_id] = [*earlier, range(message.start, message.stop)]
        elif message.kind != RECORD_BATCH:
            raise ValueError(f"the message at byte {message.start} is neither a batch nor a dictionary")
        elif rows := message.rows:
            if is_adjacent:
                block = replace(blocks.pop(), batches=range(block.batches.start, message.stop), stop=block.stop + rows)
            else:
                needed = sorted(
                    (part for parts in dictionaries.values() for part in parts), key=lambda part: part.start
                )
                batches = range(message.start, message.stop)
                first_row = block.first_row + block.stop
                block = replace(empty, dictionaries=tuple(needed), batches=batches, first_row=first_row, stop=rows)
            blocks.append(block)
            # The schema and the dictionaries are read again for each block, so they must not be larger than it.
            shared_bytes = len(block.schema_message) + sum(map(len, block.dictionaries))
            is_full = len(block.batches) >= max(_BLOCK_BYTES, shared_bytes)
            next_start = -1 if is_full else message.stop
            nodes = message.nodes
            counts = _Counts(nodes["nulls"] != 0, nodes["length"] / rows)
            if tracker.is_new(counts):
                unusual.append((len(blocks) - 1, counts))
    return blocks, unusual, digest.digest()
