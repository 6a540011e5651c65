"""Reads the records and the index of one TFRecord file, and handles damage in it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from readers.storage import layout
from readers.storage.cache import Cache
from readers.storage.files import check_local_file, open_file, with_fallback
from readers.storage.locations import Location, MissingFileError
from readers.storage.partitions import PartitionValues
from readers.storage.stores.client import Stamp
from readers.tfrecord.decompress import Chunk, Compression, read_chunks, sniff
from readers.tfrecord.index import Index, IndexBuilder, scan_index
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.errors import MismatchError, RowError
from seqcodecs.spec import Shard
from seqcodecs.wire.records import BAD_COMPRESSION, DAMAGE, HEADER_BYTES, Records, starts_with_frame

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ShardFile:
    location: Location
    size: int
    rows: int | None = None  # `rows` and `index` are known only for shards written by seqrecords.
    index: Location | None = None
    listed_rows: int | None = None  # The number of records that a TFDS folder lists for the file.
    partition: PartitionValues = ()  # The values of the key=value folders above it, or above its dataset.

    @classmethod
    def in_dataset(cls, folder: Location, shard: Shard, partition: PartitionValues = ()) -> "ShardFile":
        index = folder / layout.index_path(shard.path)
        return cls(folder / shard.path, shard.bytes, shard.rows, index, partition=partition)

    @property
    def expected_rows(self) -> int | None:
        return self.listed_rows if self.rows is None else self.rows

    def describe_wrong_count(self, count: int) -> str:
        origin = "the spec" if self.listed_rows is None else "dataset_info.json"
        return f"{self.location} holds {count} records, and {origin} says {self.expected_rows}"

    @property
    def kept(self) -> Location | None:
        """Where the shard is after a write with --keep has replaced it."""
        return self.index.parent.parent / layout.kept_path(self.location.name) if self.index else None

    def read(self, read: Callable[[Location], T]) -> T:
        """Calls `read` with the shard's location, and with `kept` if the shard is no longer there."""
        try:
            return read(self.location)
        except MissingFileError:  # Finding `kept` takes as long as a small read, so it is done only now.
            return with_fallback(read, self.location, self.kept)

    @contextmanager
    def open(self, stamp: Stamp, sequential: range) -> Iterator[pa.NativeFile]:
        with self.location.translate_errors(), open_file(self.location, stamp, sequential, self.kept) as file:
            yield file


@dataclass(frozen=True)
class DamagePolicy:
    """Raises an error for damaged records. With `skip`, it remembers them and warns instead."""

    skip: bool = False
    skipped: set[int] = field(default_factory=set)  # The positions of the skipped records in the source.

    def check_chunk(self, shard: ShardFile, compression: Compression, start: int, chunk: Chunk) -> str | None:
        """Checks a chunk of the range that begins at the file offset `start`.

        Returns None if the chunk is intact. Otherwise raises, or with `skip` returns a message about the first damage.
        """
        valid = chunk.frames.lengths >= 0
        if valid.all():
            return None
        frame = int(valid.argmin())
        offset = chunk.bytes_before + int(chunk.frames.offsets[frame])
        position = f"byte {start} + {offset} after decompression" if compression else f"byte {start + offset}"
        message = f"{shard.location}, {position}: {DAMAGE[int(chunk.frames.lengths[frame])]}"
        at_file_start = start + offset == 0
        if shard.rows is None and at_file_start and not starts_with_frame(chunk.data[:HEADER_BYTES].tobytes()):
            message += ", or it is not a TFRecord file (a glob can leave it out)"
        if not self.skip:
            raise Error(f'{message}; get the file again, or pass over damage with load(..., on_error="skip")')
        if shard.rows is None and chunk.frames.lengths[-1] == BAD_COMPRESSION:
            message += "; all that follows is lost, and counts as one record"
        return message

    def record_skipped(self, numbers: list[int], message: str) -> None:
        if new := set(numbers) - self.skipped:
            self.skipped.update(new)
            warnings.warn(f"skipped {len(new)} damaged record(s), {len(self.skipped)} so far: {message}", stacklevel=2)


def detect_compression(shard: ShardFile) -> Compression:
    compression, _ = _read_head(shard)
    return compression


def _read_head(shard: ShardFile) -> tuple[Compression, Stamp]:
    """Returns the file's compression, and the stamp with which to read the rest of it."""
    head, stamp = shard.read(lambda location: location.read_range(0, HEADER_BYTES))
    if shard.rows is not None:
        stamp = Stamp(stamp.size)
    elif stamp.size != shard.size:
        raise shard.location.changed_error()
    return sniff(head) or Compression.NONE, stamp


@dataclass(frozen=True)
class ShardRecords:
    """The valid records in one chunk of a file."""

    shard: ShardFile
    chunk: Chunk
    records: Records
    numbers: Array  # The position of each record in the file.
    damaged: Array  # The positions of the damaged records, which were left out.

    @contextmanager
    def locate_errors(
        self, remedy: Callable[[MismatchError], str] | None = None, advice: str = "", first: int = 0
    ) -> Iterator[None]:
        """Adds the file and the record's position to an error about `records[first:]`.

        `remedy` returns the advice for a record that does not match the spec. `advice` is appended to any error that is
        not about a single record.
        """
        try:
            yield
        except RowError as error:
            if remedy and isinstance(error, MismatchError):
                error = error.with_remedy(remedy(error))
            raise error.with_location(f"{self.shard.location}, record {self.numbers[first + error.row]}") from None
        except Error as error:
            raise Error(f"{self.shard.location}: {error}{advice}") from None


def read_shard(shard: ShardFile, damage: DamagePolicy) -> Iterator[ShardRecords]:
    """Reads a file from its start to its end. It needs no index."""
    first_record = 0
    for chunk in _read_checked_chunks(shard, damage, *_read_head(shard)):
        records = chunk.records()
        valid, damaged = np.flatnonzero(records.lengths >= 0), np.flatnonzero(records.lengths < 0)
        yield ShardRecords(shard, chunk, records[valid], first_record + valid, first_record + damaged)
        first_record += len(records)


def _read_checked_chunks(
    shard: ShardFile, damage: DamagePolicy, compression: Compression, stamp: Stamp
) -> Iterator[Chunk]:
    check_size(shard, damage, stamp)
    flushed = compression is Compression.ZLIB and shard.rows is not None
    with shard.open(stamp, range(stamp.size)) as file:
        for chunk in read_chunks(file, compression, 0, stamp.size, flushed=flushed):
            check_local_file(shard.location, stamp)
            damage.check_chunk(shard, compression, 0, chunk)
            yield chunk


def read_and_index(shard: ShardFile, damage: DamagePolicy, keep: Callable[[Index], None]) -> Iterator[Records]:
    """Yields all records of another tool's file, and then calls `keep` with its index."""
    compression, stamp = _read_head(shard)
    builder = IndexBuilder(compression, shard.size, stamp)
    for chunk in _read_checked_chunks(shard, damage, compression, stamp):
        builder.add(chunk)
        yield chunk.records()
    keep(builder.index())


def is_one_stream(shard: ShardFile) -> bool:
    """Returns whether a file is compressed, and its first megabytes have no place from which it could be read."""
    compression, stamp = _read_head(shard)
    first_chunks = islice(_read_checked_chunks(shard, DamagePolicy(), compression, stamp), 2)
    return bool(compression) and all(chunk.restart_offset in (None, shard.size) for chunk in first_chunks)


def check_size(shard: ShardFile, damage: DamagePolicy, stamp: Stamp) -> None:
    """Checks a shard written by seqrecords against the size in its spec."""
    if shard.rows is not None and stamp.size != shard.size and not damage.skip:
        problem = "is cut short" if stamp.size < shard.size else "has grown"
        raise Error(f"{shard.location} {problem}: it ends at byte {stamp.size}, and the spec says {shard.size}")


def read_index(shard: ShardFile, cache: Cache | None = None) -> Index | None:
    file = shard.index
    if file is None:
        return None

    def fetch() -> bytes:
        return file.read() or b""

    def parse(data: bytes | memoryview) -> Index | None:
        return Index.from_bytes(bytes(data), shard.size, shard.rows or 0)

    return parse(cache.get(file.path, fetch, lambda data: parse(data) is not None) if cache else fetch())


def find_index(shard: ShardFile, damage: DamagePolicy, cache: Cache | None = None) -> Index:
    """Returns the shard's index: from its index file if that is valid, and otherwise by scanning the shard."""
    # A remote shard is checked when it is read, because that needs no request of its own.
    if shard.rows is not None and shard.location.is_local and not cache:
        check_size(shard, damage, shard.read(Location.stamp))
    if index := read_index(shard, cache):
        return index
    compression, stamp = _read_head(shard)
    index = scan_index(_read_checked_chunks(shard, damage, compression, stamp), compression, shard.size, stamp)
    _, raw_bytes, row_counts = index.blocks.T
    scanned_rows = int(row_counts.sum())
    if shard.expected_rows in (None, scanned_rows):
        return index
    if not damage.skip:
        raise Error(shard.describe_wrong_count(scanned_rows))
    # Damage hides how many records each block had, so the file is read as a single block.
    return replace(index, blocks=np.array([[shard.size, max(shard.size, raw_bytes.sum()), shard.expected_rows]]))
