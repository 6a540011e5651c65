"""Divides the records of one part among its shards."""

from collections import Counter
from collections.abc import Iterator

from readers.tfrecord.decompress import Compression
from readers.threads import IO_THREADS, parallel_map
from seqcodecs.spec import Shard
from seqcodecs.wire.encoder import Encoded
from seqrecords.commit.protocol import check_not_ended
from seqrecords.job.job import Job
from seqrecords.tasks.shard_writer import ShardWriter

DEFAULT_SHARD_BYTES = 256_000_000
_UNLIMITED_BYTES = 2**62

Destination = tuple[str, str]
"""The folder of a shard, as its split and its path of key=value/ folders. Each of the two may be ""."""

ShardId = tuple[Destination, int]
"""The folder of a shard, and its position among the part's shards in that folder."""


class ShardSet:
    """The shards of one part. One thread at a time may add records, while others publish the full shards."""

    def __init__(self, job: Job, number: int, salt: bytes = b"") -> None:
        self._job = job
        self._number = number
        self._salt = salt
        # With --shards, a size limit would give more shards than the user asked for.
        self._max_shard_bytes = job.options.shard_size or (
            _UNLIMITED_BYTES if job.options.shards else DEFAULT_SHARD_BYTES
        )
        self._full_counts: Counter[Destination] = Counter()
        self._unpublished: dict[ShardId, ShardWriter] = {}
        self._published: dict[ShardId, Shard] = {}

    def add(self, destination: Destination, records: Encoded) -> Iterator[ShardId]:
        """Adds records to the open shard of a destination. Yields each shard that gets full, for `publish`."""
        while len(records):
            shard_id = (destination, self._full_counts[destination])
            writer = self._unpublished.get(shard_id) or self._open(shard_id)
            max_offset = records.offsets[0] + self._max_shard_bytes - writer.bytes
            rows_that_fit = int(records.offsets.searchsorted(max_offset, "right")) - 1
            # An empty shard takes at least one record, so a record that is larger than the limit gets its own shard.
            rows = max(rows_that_fit, 0 if writer.bytes else 1)
            if rows == len(records):
                writer.add(records)
                return
            if rows:
                writer.add(records[:rows])
            records = records[rows:]
            self._full_counts[destination] += 1
            yield shard_id

    def publish(self, shard_id: ShardId) -> None:
        """Publishes a shard that is full, while the part goes on."""
        check_not_ended(self._job.output, self._job.work)
        self._close(shard_id)

    def _close(self, shard_id: ShardId) -> None:
        self._published[shard_id] = self._unpublished[shard_id].close()
        del self._unpublished[shard_id]

    def close(self, local_threads: int = 1) -> list[tuple[str, Shard]]:
        """Publishes the open shards. Returns all shards with their splits, by folder and then in row order."""
        # An upload spends most of its time waiting, so uploads run in parallel.
        threads = local_threads if self._job.output.is_local else max(local_threads, IO_THREADS)
        parallel_map(self._close, list(self._unpublished), threads)

        def sort_key(shard_id: ShardId) -> tuple[str, str, int]:
            (split, partition_path), position = shard_id
            return split, partition_path.removesuffix("/"), position

        return [(shard_id[0][0], self._published[shard_id]) for shard_id in sorted(self._published, key=sort_key)]

    def discard(self) -> None:
        """Removes the temporary files of the shards that are not published."""
        for writer in list(self._unpublished.values()):
            writer.discard()
        self._unpublished.clear()

    def _open(self, shard_id: ShardId) -> ShardWriter:
        job = self._job
        (split, partition_path), position = shard_id
        prefix = f"{partition_path}part-{job.first_shard_number + self._number:05d}-{position:04d}"
        compression = Compression[(job.options.compression or "none").upper()]
        writer = ShardWriter(job.folder_of(split), prefix, compression, job.work, self._salt, job.shard_suffix)
        self._unpublished[shard_id] = writer
        return writer
