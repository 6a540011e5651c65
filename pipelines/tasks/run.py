"""Converts parts of the input to shards: it transforms, encodes, routes and writes their rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from readers.storage.upload import publish_bytes
from readers.tfrecord.decompress import Compression
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.columns import mix_bits
from seqcodecs.errors import RowError, TransientError
from seqcodecs.merge import first_loss
from seqcodecs.plan import make_plan
from seqcodecs.spec import Shard
from seqcodecs.wire.encoder import Encoded, Encoder, split_by_size

from ..job import transforms
from ..job.job import Job, Receipt
from .inputs import read_fragments
from .plan import Task
from .routing import Router
from .shard_writer import ShardWriter

DEFAULT_SHARD_BYTES = 256_000_000
_UNLIMITED_BYTES = 2**62

_Destination = tuple[str, str]
"""The folder of a shard, as its split and its path of key=value/ folders. Each of the two may be ""."""


def run_task(job: Job, task: Task, on_rows: Callable[[int], object] = lambda rows: None) -> list[Receipt]:
    """Writes the shards of each part and then its receipt, which tells a later run that the part is finished."""
    batches = read_fragments([fragment for part in task for fragment in part.fragments], job.source_plan)
    receipts = []
    leftover = None  # The end of a batch that continues into the next part.
    for part in task:
        with PartWriter(job, part.number) as writer:
            remaining_rows = part.rows
            while remaining_rows:
                batch, origin, first_row = leftover or next(batches)
                leftover = None
                if len(batch) > remaining_rows:
                    leftover = (batch[remaining_rows:], origin, first_row + remaining_rows)
                    batch = batch[:remaining_rows]
                writer.add(batch, origin, first_row)
                on_rows(len(batch))
                remaining_rows -= len(batch)
            receipt = writer.close()
        receipts.append(receipt)
        publish_bytes(receipt.to_json().encode(), job.work / f"{part.number}.json", job.work)
    if leftover or next(batches, None):
        raise Error(f"the task from part {task[0].number} read more rows than the footers have")
    return receipts


def write_tables(job: Job, number: int, tables: Iterable[pa.Table | pa.RecordBatch], origin: str) -> Receipt:
    """Writes tables that an engine has read by itself as one part. They are cast to the job's source schema."""
    with PartWriter(job, number) as writer:
        add_table = make_table_adder(job, writer, origin)
        for table in tables:
            add_table(table)
        return writer.close()


def make_table_adder(job: Job, writer: "PartWriter", origin: str) -> Callable[[pa.Table | pa.RecordBatch], None]:
    """Returns a function that adds tables of any size to the writer, and numbers their rows for error messages."""
    plan = job.source_plan
    rows_added = 0

    def add_table(table: pa.Table | pa.RecordBatch) -> None:
        nonlocal rows_added
        for batch in split_by_size(table):
            try:
                # A batch is divided again after a cast, because sparse vectors grow when they become dense.
                cast_batches = [batch] if batch.schema.equals(plan.schema) else split_by_size(cast_batch(batch, plan))
            except RowError as error:
                raise error.with_location(f"{origin}, row {rows_added + error.row}") from None
            for cast in cast_batches:
                writer.add(cast, origin, rows_added)
                rows_added += len(cast)

    return add_table


class PartWriter:
    """Writes the shards of one part. Use it in a `with` block, or call `discard` after a failure.

    Parts that share a number, as Beam's bundles do, each need their own `salt`. Otherwise two parts with the same rows
    would write the same file.
    """

    def __init__(self, job: Job, number: int, salt: bytes = b"") -> None:
        self._job = job
        self._salt = salt
        self._encoder = Encoder(job.contract.spec.plan)
        self._router = Router(job.contract.spec, job.options.split, job.options.split_by)
        if job.options.shard_size:
            self._max_shard_bytes = job.options.shard_size
        elif job.options.shards:  # A size limit would give more shards than the user asked for.
            self._max_shard_bytes = _UNLIMITED_BYTES
        else:
            self._max_shard_bytes = DEFAULT_SHARD_BYTES
        self._open_shards: dict[_Destination, ShardWriter] = {}
        self._shard_counts: Counter[_Destination] = Counter()
        self._receipt = Receipt(number)

    def __enter__(self) -> "PartWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def add(self, batch: pa.RecordBatch, origin: str, first_row: int) -> None:
        """Converts a batch of bounded size. Error messages use `origin` and `first_row` to say where a row is."""
        self._receipt.rows_read += len(batch)
        description = f"{origin}, rows {first_row} to {first_row + len(batch) - 1}"
        results = list(self._transform(batch, description)) if self._job.transform else [batch]
        # If the transform changed the number of rows, an error cannot name the exact input row.
        same_row_count = sum(map(len, results)) == len(batch)
        for result in results:
            try:
                self._write_batch(result)
            except RowError as error:
                where = f"{origin}, row {first_row + error.row}" if same_row_count else f"{description}, transformed"
                raise error.with_location(where) from None
            except TransientError:
                raise
            except Error as error:
                raise Error(f"{description}: {error}") from None
            first_row += len(result)

    def close(self) -> Receipt:
        """Finishes all open shards, and returns the receipt of the part."""
        if self._job.output.is_local:
            for destination in list(self._open_shards):
                self._close_shard(destination)
        else:  # An upload spends most of its time waiting, so uploads run in parallel.
            parallel_map(self._close_shard, list(self._open_shards))
        # The shards of one folder are already in row order, which a stable sort keeps. Sorting by folder makes the
        # order independent of where the batches ended.
        self._receipt.shards.sort(key=_destination_sort_key)
        return self._receipt

    def discard(self) -> None:
        """Removes the temporary files of the shards that are still open."""
        for writer in self._open_shards.values():
            writer.discard()
        self._open_shards.clear()

    def _transform(self, batch: pa.RecordBatch, description: str) -> Iterator[pa.RecordBatch]:
        """Applies the transform, and checks its result against the schema that was inferred from the sample."""
        function = self._job.transform
        assert function
        result = transforms.apply(function, pa.Table.from_batches([batch]), description)
        expected_schema = self._job.written_schema
        if result.num_rows and not result.schema.equals(expected_schema):
            if set(result.column_names) != set(expected_schema.names):
                raise Error(f"{description}: {function} returned other columns than it did for a sample of the rows")
            if loss := first_loss(make_plan(result.schema), make_plan(expected_schema)):
                raise Error(
                    f"{description}: unlike for a sample of the rows, {function} returned {loss}; return fixed types"
                )
        return split_by_size(result)

    def _write_batch(self, batch: pa.RecordBatch) -> None:
        receipt = self._receipt
        if folded_plan := self._job.contract.folded_plan:
            batch = cast_batch(batch, folded_plan)
        columns = self._encoder.flatten(batch)
        self._job.contract.check(columns)
        receipt.profile.observe(columns)
        records = self._encoder.encode(columns)
        receipt.rows_kept += len(batch)
        receipt.record_bytes += int(records.offsets[-1] - records.offsets[0])
        receipt.exact_bytes += records.exact_bytes
        receipt.digest = (receipt.digest + int(mix_bits(records.checksums).sum())) % 2**64
        for split, partition_path, routed_records in self._router.route(batch, records):
            self._write_records((split, partition_path), routed_records)

    def _write_records(self, destination: _Destination, records: Encoded) -> None:
        """Adds records to the open shard of a destination, and starts a new shard whenever that one is full."""
        while len(records):
            writer = self._open_shards.get(destination) or self._open_shard(destination)
            max_offset = records.offsets[0] + self._max_shard_bytes - writer.bytes
            rows_that_fit = int(np.searchsorted(records.offsets, max_offset, "right")) - 1
            # An empty shard takes at least one record, so a record that is larger than the limit gets its own shard.
            min_rows = 0 if writer.bytes else 1
            rows = max(rows_that_fit, min_rows)
            if rows:
                writer.add(records[:rows])
            records = records[rows:]
            if len(records):
                self._close_shard(destination)

    def _open_shard(self, destination: _Destination) -> ShardWriter:
        job = self._job
        split, partition_path = destination
        number = job.first_shard_number + self._receipt.number
        prefix = f"{partition_path}part-{number:05d}-{self._shard_counts[destination]:04d}"
        self._shard_counts[destination] += 1
        compression = Compression[job.options.compression.upper()]
        writer = ShardWriter(job.folder_of(split), prefix, compression, job.work, self._salt)
        self._open_shards[destination] = writer
        return writer

    def _close_shard(self, destination: _Destination) -> None:
        split, _ = destination
        shard = self._open_shards[destination].close()
        self._receipt.shards.append((split, shard))
        del self._open_shards[destination]


def _destination_sort_key(split_and_shard: tuple[str, Shard]) -> tuple[str, str]:
    split, shard = split_and_shard
    folder, _, _ = shard.path.rpartition("/")
    return split, folder
