"""Reads the blocks of Arrow IPC files. A block is one or more adjacent record batches."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from readers.storage import partitions
from readers.storage.files import OpenedFile, open_file
from readers.storage.locations import Location
from seqcodecs import Error
from seqcodecs.arrow.dictionaries import LARGE_DICTIONARY_BYTES, share_memory
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import RowError
from seqcodecs.plan import Plan
from seqcodecs.wire.batches import regroup
from seqcodecs.wire.encoder import BATCH_BYTES


@contextmanager
def translate_ipc_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, Error | MemoryError):
            raise
        problem = "uses a part of Arrow that pyarrow cannot read"
        if not isinstance(error, NotImplementedError):
            problem = "is not a valid Arrow IPC file"
        raise Error(f"{location} {problem}: {' '.join(str(error).split())}") from None


@dataclass(frozen=True, slots=True)
class BlockRange:
    """The rows [start, stop) of a block. A conversion uses it as a `Fragment` of its input."""

    file: OpenedFile
    schema_message: bytes
    dictionaries: tuple[range, ...]  # Where the file has the dictionaries that the batches need.
    batches: range  # Where the file has the batches.
    first_row: int  # The number of rows in the file before the block.
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> "BlockRange":
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    @property
    def read_start(self) -> Hashable:
        return self.file, self.first_row

    @staticmethod
    def read(ranges: Sequence["BlockRange"], plan: Plan) -> Iterator[tuple[pa.RecordBatch, str, int]]:
        """Yields the rows in batches, each with the name of its file and the number of its first row there."""
        for block in merge_adjacent(ranges):
            first_row = block.first_row + block.start
            for batch in block.decode(plan):
                yield batch, str(block.file.location), first_row
                first_row += len(batch)

    def decode(self, plan: Plan, max_dictionary_bytes: float = LARGE_DICTIONARY_BYTES) -> Iterator[pa.RecordBatch]:
        """Yields the rows in batches of bounded size that have the plan's schema."""
        location = self.file.location
        first_row = self.first_row + self.start
        for batch in chain.from_iterable(regroup(self._read_batches(plan), max_dictionary_bytes)):
            try:
                yield cast_batch(partitions.add_columns(batch, self.file.partition, plan), plan)
            except RowError as error:
                raise error.with_location(f"{location}, row {first_row + error.row}") from None
            except Error as error:
                raise Error(f"{location}: {error}") from None
            first_row += len(batch)

    def _read_batches(self, plan: Plan) -> Iterator[pa.RecordBatch]:
        stream = self._fetch()
        wanted = set(plan.schema.names)
        with translate_ipc_errors(self.file.location):
            names = pa.ipc.read_schema(pa.py_buffer(self.schema_message)).names
            # With no included fields, pyarrow reads all of them.
            fields = [index for index, name in enumerate(names) if name in wanted] or [0]
            options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            position = 0
            checked: dict[int, pa.Array] = {}
            for batch in pa.ipc.open_stream(stream, options=options):
                if position + len(batch) > self.start:
                    _validate(batch, checked)  # The reader trusts the file's offsets, and a wrong one would crash.
                    yield batch[max(self.start - position, 0) : self.stop - position]
                position += len(batch)
                if position >= self.stop:
                    return
        raise self.file.location.changed_error()

    def _fetch(self) -> pa.Buffer:
        """Returns a stream that has only this block."""
        location, stamp = self.file.location, self.file.stamp
        ranges = (*self.dictionaries, self.batches)
        position = len(self.schema_message)
        stream = pa.allocate_buffer(position + sum(map(len, ranges)))
        memory = np.frombuffer(stream, np.uint8)
        memory[:position] = np.frombuffer(self.schema_message, np.uint8)
        for offsets in ranges:
            target = memory[position : position + len(offsets)]
            if location.is_local or len(offsets) <= BATCH_BYTES:
                count, _ = location.read_into(target, offsets.start, stamp)
            else:  # Several requests run at the same time.
                with open_file(location, stamp, offsets) as file:
                    file.seek(offsets.start)
                    pieces = (target[start : start + BATCH_BYTES] for start in range(0, len(target), BATCH_BYTES))
                    count = sum(_fill(piece, file.read(len(piece))) for piece in pieces)
            if count < len(offsets):
                raise location.changed_error()
            position += count
        return stream


def _validate(batch: pa.RecordBatch, checked: dict[int, pa.Array]) -> None:
    """Checks all values, but a column's dictionary only once. `checked` has the latest one of each column."""
    if not any(isinstance(type_, pa.DictionaryType) for type_ in batch.schema.types):
        batch.validate(full=True)
        return
    batch.validate()
    for index, array in enumerate(batch.columns):
        if isinstance(array, pa.DictionaryArray):
            if index in checked and share_memory(checked[index], array.dictionary):
                array.indices.validate(full=True)
                pa.DictionaryArray.from_arrays(array.indices, array.dictionary)  # This checks the bounds.
                continue
            checked[index] = array.dictionary
        array.validate(full=True)


def _fill(target: np.ndarray, data: bytes) -> int:
    target[: len(data)] = np.frombuffer(data, np.uint8)
    return len(data)


def merge_adjacent(ranges: Iterable[BlockRange], max_bytes: int = BATCH_BYTES) -> Iterator[BlockRange]:
    """Merges ranges of consecutive rows, so that a block is read only once, and small blocks are read together."""
    merged = None
    for current in ranges:
        if merged and _continues(merged, current, max_bytes):
            batches = range(merged.batches.start, current.batches.stop)
            merged = replace(merged, batches=batches, stop=merged.stop + len(current))
            continue
        if merged:
            yield merged
        merged = current
    if merged:
        yield merged


def _continues(first: BlockRange, second: BlockRange, max_bytes: int) -> bool:
    if first.file != second.file or first.first_row + first.stop != second.first_row + second.start:
        return False
    if first.batches.stop == second.batches.stop:
        return True
    is_small = len(first.batches) + len(second.batches) <= max_bytes
    return is_small and first.batches.stop == second.batches.start
