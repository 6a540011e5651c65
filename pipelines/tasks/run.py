"""Turns one part of the input into shards: transform, encode, route, write."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from readers.storage.upload import publish_bytes
from readers.tfrecord.decompress import Compression
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import RowError, TransientError
from seqcodecs.merge import first_loss
from seqcodecs.plan import make_plan
from seqcodecs.wire.encoder import Encoded, Encoder, split_by_size

from ..job import transforms
from ..job.job import Job, Receipt
from .inputs import read_fragments
from .plan import Task
from .routing import Router, mix
from .shard_writer import ShardWriter

SHARD_BYTES = 256_000_000


class PartWriter:
    """Use it in a `with` block, or call `discard` after a failure.

    Parts that share a number, as Beam's bundles do, each need their own `salt`, or equal ones would be one file.
    """

    def __init__(self, job: Job, number: int, salt: bytes = b"") -> None:
        self._job, self._salt = job, salt
        self._encoder = Encoder(job.contract.spec.plan)
        self._router = Router(job.contract.spec, job.options.split, job.options.split_by)
        self._limit = job.options.shard_size or (2**62 if job.options.shards else SHARD_BYTES)
        self._open: dict[tuple[str, str], ShardWriter] = {}
        self._opened: Counter[tuple[str, str]] = Counter()
        self._receipt = Receipt(number)

    def __enter__(self) -> "PartWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def add(self, batch: pa.RecordBatch, origin: str, first_row: int) -> None:
        """Takes a batch of bounded size, with the place of its first row for errors."""
        self._receipt.rows_read += len(batch)
        rows = f"{origin}, rows {first_row} to {first_row + len(batch) - 1}"
        batches = list(self._transformed(batch, rows)) if self._job.transform else [batch]
        aligned = sum(map(len, batches)) == len(batch)
        for piece in batches:
            try:
                self._write(piece)
            except RowError as error:
                raise error.at(
                    f"{origin}, row {first_row + error.row}" if aligned else f"{rows}, transformed"
                ) from None
            except Error as error:
                raise error if isinstance(error, TransientError) else Error(f"{rows}: {error}") from None
            first_row += len(piece)

    def _transformed(self, batch: pa.RecordBatch, rows: str) -> Iterator[pa.RecordBatch]:
        assert self._job.transform
        result = transforms.apply(self._job.transform, pa.Table.from_batches([batch]), rows)
        first, function = self._job.written_schema, self._job.transform
        if result.num_rows and not result.schema.equals(first):
            if set(result.column_names) != set(first.names):
                raise Error(f"{rows}: {function} returned other columns than it did for a sample of the rows")
            if loss := first_loss(make_plan(result.schema), make_plan(first)):
                raise Error(f"{rows}: unlike for a sample of the rows, {function} returned {loss}; return fixed types")
        return split_by_size(result)

    def _write(self, batch: pa.RecordBatch) -> None:
        receipt = self._receipt
        columns = self._encoder.flatten(batch)
        self._job.contract.check(columns)
        receipt.profile.observe(columns)
        records = self._encoder.encode(columns)
        receipt.rows_kept += len(batch)
        receipt.record_bytes += int(records.offsets[-1] - records.offsets[0])
        receipt.exact_bytes += records.exact_bytes
        receipt.digest = (receipt.digest + int(mix(records.checksums).sum())) % 2**64
        for split, folders, routed in self._router.route(batch, records):
            self._append((split, folders), routed)

    def _append(self, place: tuple[str, str], records: Encoded) -> None:
        while len(records):
            writer = self._open.get(place) or self._start(place)
            fitting = (
                int(np.searchsorted(records.offsets, records.offsets[0] + self._limit - writer.bytes, "right")) - 1
            )
            fitting = max(fitting, int(not writer.bytes))  # A record larger than the limit gets a shard of its own.
            if fitting:
                writer.add(records[:fitting])
            if len(records := records[fitting:]):
                self._finish(place)

    def _start(self, place: tuple[str, str]) -> ShardWriter:
        job, (split, folders) = self._job, place
        prefix = f"{folders}part-{job.first_number + self._receipt.number:05d}-{self._opened[place]:04d}"
        self._opened[place] += 1
        compression = Compression[job.options.compression.upper()]
        self._open[place] = ShardWriter(job.folder_of(split), prefix, compression, job.work, self._salt)
        return self._open[place]

    def _finish(self, place: tuple[str, str]) -> None:
        self._receipt.shards.append((place[0], self._open[place].close()))
        del self._open[place]

    def close(self) -> Receipt:
        if self._job.output.is_local:
            for place in list(self._open):
                self._finish(place)
        else:  # Each upload mostly waits.
            parallel_map(self._finish, list(self._open))
        # Within a folder they are in row order already. This makes the rest independent of where batches ended.
        self._receipt.shards.sort(key=lambda item: (item[0], item[1].path.rpartition("/")[0]))
        return self._receipt

    def discard(self) -> None:
        for writer in self._open.values():
            writer.discard()
        self._open.clear()


def write_tables(job: Job, number: int, tables: Iterable[pa.Table | pa.RecordBatch], origin: str) -> Receipt:
    """For rows that an engine delivers itself. They are cast to the job's source schema."""
    with PartWriter(job, number) as writer:
        add = table_adder(job, writer, origin)
        for table in tables:
            add(table)
        return writer.close()


def table_adder(job: Job, writer: PartWriter, origin: str) -> Callable[[pa.Table | pa.RecordBatch], None]:
    """A function that gives the writer tables of any size, and counts their rows."""
    plan, seen = job.source_plan, 0

    def add(table: pa.Table | pa.RecordBatch) -> None:
        nonlocal seen
        for batch in split_by_size(table):
            # Sparse vectors grow when they are made dense.
            try:
                pieces = [batch] if batch.schema.equals(plan.schema) else split_by_size(cast_batch(batch, plan))
            except RowError as error:
                raise error.at(f"{origin}, row {seen + error.row}") from None
            for piece in pieces:
                writer.add(piece, origin, seen)
                seen += len(piece)

    return add


def run_task(job: Job, task: Task, on_rows: Callable[[int], object] = int) -> list[Receipt]:
    """Writes the shards of each part, and then its receipt, by which a later run knows that it is finished."""
    batches = read_fragments([fragment for part in task for fragment in part.fragments], job.source_plan)
    receipts, rest = [], None
    for part in task:
        with PartWriter(job, part.number) as writer:
            lacking = part.rows
            while lacking:
                batch, origin, row = rest or next(batches)
                rest = (batch[lacking:], origin, row + lacking) if len(batch) > lacking else None
                writer.add(batch[:lacking] if rest else batch, origin, row)
                on_rows(min(len(batch), lacking))
                lacking -= min(len(batch), lacking)
            receipts.append(writer.close())
        publish_bytes(receipts[-1].to_json().encode(), job.work / f"{part.number}.json", job.work)
    if rest or next(batches, None):
        raise Error(f"the task from part {task[0].number} read more rows than the footers have")
    return receipts
