"""One TFRecord file: its index, its records in order, and what to do about damage in it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from readers.storage.locations import Location
from readers.tfrecord.decompress import Chunk, Compression, read_chunks, sniff
from readers.tfrecord.index import Index, scan_index
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.errors import MismatchError, RowError
from seqcodecs.wire.records import BAD_COMPRESSION, DAMAGE, HEADER_BYTES, Records, starts_with_frame


@dataclass(frozen=True, slots=True)
class ShardFile:
    location: Location
    size: int
    rows: int | None = None  # Known only for our own, as is the index.
    index: Location | None = None


@dataclass(frozen=True)
class DamagePolicy:
    """Raises for damaged records or, if they are to be skipped, remembers and reports them."""

    skip: bool = False
    skipped: set[int] = field(default_factory=set)  # Their positions in the source.

    def check_chunk(self, shard: ShardFile, compression: Compression, start: int, chunk: Chunk) -> str | None:
        """The first damage in a chunk of the stretch that begins at the file offset `start`."""
        if (valid := chunk.frames.lengths >= 0).all():
            return None
        frame = int(valid.argmin())
        offset = chunk.first + int(chunk.frames.offsets[frame])
        place = f"byte {start} + {offset} after decompression" if compression else f"byte {start + offset}"
        message = f"{shard.location}, {place}: {DAMAGE[int(chunk.frames.lengths[frame])]}"
        if shard.rows is None and not start + offset and not starts_with_frame(chunk.data[:HEADER_BYTES].tobytes()):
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
    return sniff(shard.location.read(HEADER_BYTES) or b"") or Compression.NONE


@dataclass(frozen=True)
class ShardRecords:
    """The valid records in one chunk of a file."""

    shard: ShardFile
    chunk: Chunk
    records: Records
    numbers: Array  # The position of each record in the file.
    damaged: Array  # The positions of the records that were left out.

    @contextmanager
    def locate_errors(
        self, remedy: Callable[[MismatchError], str] | None = None, advice: str = "", first: int = 0
    ) -> Iterator[None]:
        """Adds the file and the record's position to an error about `records[first:]`.

        `remedy` is for a record that does not match the spec. `advice` ends any error that is not about one record.
        """
        try:
            yield
        except RowError as error:
            if remedy and isinstance(error, MismatchError):
                error = error.with_remedy(remedy(error))
            raise error.at(f"{self.shard.location}, record {self.numbers[first + error.row]}") from None
        except Error as error:
            raise Error(f"{self.shard.location}: {error}{advice}") from None


def read_shard(
    shard: ShardFile, damage: DamagePolicy, compression: Compression | None = None
) -> Iterator[ShardRecords]:
    """Reads a file from its start to its end. It needs no index."""
    compression = detect_compression(shard) if compression is None else compression
    flushed = compression is Compression.ZLIB and shard.rows is not None
    seen = 0
    with shard.location.translate_errors(), shard.location.open() as file:
        for chunk in read_chunks(file, compression, 0, file.size(), flushed=flushed):
            damage.check_chunk(shard, compression, 0, chunk)
            records = chunk.records()
            valid, damaged = np.flatnonzero(records.lengths >= 0), np.flatnonzero(records.lengths < 0)
            yield ShardRecords(shard, chunk, records[valid], seen + valid, seen + damaged)
            seen += len(records)


def check_size(shard: ShardFile, damage: DamagePolicy) -> None:
    """Holds a shard of ours to the size that its spec gives."""
    if shard.rows is None:
        return
    info = shard.location.info()
    if not info.is_file:
        raise Error(f"{shard.location} is missing, though the spec lists it")
    if info.size != shard.size and not damage.skip:
        state = "is cut short" if info.size < shard.size else "has grown"
        raise Error(f"{shard.location} {state}: it ends at byte {info.size}, and the spec says {shard.size}")


def read_index(shard: ShardFile) -> Index | None:
    stored = shard.index.read() if shard.index else None
    return Index.from_bytes(stored, shard.size, shard.rows or 0) if stored else None


def find_index(shard: ShardFile, damage: DamagePolicy) -> Index:
    """From its file if that is sound, else by a scan."""
    check_size(shard, damage)
    if index := read_index(shard):
        return index
    compression = detect_compression(shard)
    index = scan_index((read.chunk for read in read_shard(shard, damage, compression)), compression, shard.size)
    found = int(index.blocks[:, 2].sum())
    if shard.rows is None or found == shard.rows:
        return index
    if not damage.skip:
        raise Error(f"{shard.location} holds {found} records, and the spec says {shard.rows}")
    # Damage hides how many records each block had, so the file is read as one.
    return Index(compression, np.array([[shard.size, max(shard.size, index.blocks[:, 1].sum()), shard.rows]]))
