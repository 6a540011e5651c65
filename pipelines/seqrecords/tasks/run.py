"""Converts parts of the input to shards: it transforms, encodes, routes and writes their rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from readers.storage.upload import publish_bytes
from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.columns import Array, Columns
from seqcodecs.errors import RowError, TransientError
from seqcodecs.merge import first_loss
from seqcodecs.plan import make_plan
from seqcodecs.wire.encoder import Encoded, Encoder, split_by_size
from seqrecords.commit.protocol import check_not_ended
from seqrecords.job import misfits, transforms
from seqrecords.job.job import Job, Receipt
from seqrecords.job.renaming import rename_batch
from seqrecords.job.splits import bins_of
from seqrecords.modes import bad_rows
from seqrecords.tasks.inputs import read_fragments
from seqrecords.tasks.plan import Task
from seqrecords.tasks.routing import Route, Router
from seqrecords.tasks.shard_set import Destination, ShardSet

T = TypeVar("T")


def run_task(job: Job, task: Task, on_rows: Callable[[int], object] = lambda rows: None) -> list[Receipt]:
    """Writes the shards of each part and then its receipt, which tells a later run that the part is finished."""
    batches = read_fragments([fragment for part in task for fragment in part.fragments], job.source_plan)
    receipts = []
    leftover = None  # The end of a batch that continues into the next part.
    for part in task:
        with PartWriter(job, part.number) as writer, misfits.advising_on_casts(job.options):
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
        job.output.run_together(
            partial(publish_bytes, receipt.to_json().encode(), job.work / f"{part.number}.json", job.work),
            partial(check_not_ended, job.output, job.work),
        )
    if leftover or next(batches, None):
        raise Error(f"the task from part {task[0].number} read more rows than the footers have")
    return receipts


def write_tables(job: Job, number: int, tables: Iterable[pa.Table | pa.RecordBatch], origin: str) -> Receipt:
    """Writes tables that an engine has read by itself as one part. They are cast to the job's source schema."""
    with PartWriter(job, number) as writer:
        add_table = make_table_adder(job, writer.add, origin)
        for table in tables:
            add_table(table)
        return writer.close()


def make_table_adder(
    job: Job, add: Callable[[pa.RecordBatch, str, int], None], origin: str
) -> Callable[[pa.Table | pa.RecordBatch], None]:
    """Returns a function that passes tables of any size to `add`, and numbers their rows for error messages."""
    plan = job.source_plan
    rows_added = 0

    def add_table(table: pa.Table | pa.RecordBatch) -> None:
        nonlocal rows_added
        for batch in split_by_size(table):
            try:
                # A batch is divided again after a cast, because sparse vectors grow when they become dense.
                cast_batches = [batch] if batch.schema.equals(plan.schema) else split_by_size(cast_batch(batch, plan))
            except RowError as error:
                where = f"{origin}, row {rows_added + error.row}"
                raise Error(f"{error.with_location(where)}. {misfits.ADVICE}") from None
            for cast in cast_batches:
                add(cast, origin, rows_added)
                rows_added += len(cast)

    return add_table


class PartWriter:
    """Writes the shards of one part. Use it in a `with` block, or call `discard` after a failure.

    Parts that share a number, as Beam's bundles do, each need their own `salt`. Otherwise two parts with the same rows
    would write the same file.
    """

    def __init__(self, job: Job, number: int, salt: bytes = b"") -> None:
        self._shards = ShardSet(job, number, salt)
        self._encoder = RowEncoder(job, number, self._write_records)

    def __enter__(self) -> "PartWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def add(self, batch: pa.RecordBatch, origin: str, first_row: int) -> None:
        """Converts a batch of bounded size. Error messages use `origin` and `first_row` to say where a row is."""
        self._encoder.add(batch, origin, first_row)

    def close(self) -> Receipt:
        """Finishes all open shards, and returns the receipt of the part."""
        return replace(self._encoder.receipt, shards=self._shards.close())

    def discard(self) -> None:
        """Removes the temporary files of the shards that are still open."""
        self._shards.discard()

    def _write_records(self, destination: Destination, records: Encoded, numbers: Array) -> None:
        for full_shard in self._shards.add(destination, records):
            self._shards.publish(full_shard)


class RowEncoder:
    """Transforms, checks, encodes and routes rows. It passes the records to `write`, and counts them in `receipt`.

    `write` also gets the number of each row. Those count the rows after the transform, and include bad ones.
    """

    def __init__(self, job: Job, number: int, write: Callable[[Destination, Encoded, Array], None]) -> None:
        self._job = job
        self._write = write
        self._encoder = Encoder(job.contract.spec.plan)
        self._router = Router(job.contract.spec, job.options, job.output.store.kind)
        self._cast_plan = replace(job.source_plan, casts_later=False) if job.source_plan.casts_later else None
        self.receipt = Receipt(number)
        self.next_number = 0

    def add(self, batch: pa.RecordBatch, origin: str, first_row: int) -> None:
        """With --bad-rows and --types, the batch still has the types of the input."""
        self.receipt.rows_read += len(batch)
        rows = _Rows(batch, origin, first_row)
        if not self._job.transform:
            self._write_encoded(*self._convert(rows, lambda batch: self._encode(self._cast(batch))), origin)
            return
        cast, _ = self._convert(rows, self._cast)
        results = [] if cast is None else list(self._transform(cast, rows.description))
        # If the transform changed the number of rows, an error cannot name the exact input row.
        start = first_row if sum(map(len, results)) == len(batch) else None
        for result in results:
            self._write_encoded(*self._convert(rows._replace(transformed=result, start=start), self._encode), origin)
            start = None if start is None else start + len(result)

    def _convert(self, rows: "_Rows", attempt: Callable[[pa.RecordBatch], T]) -> tuple[T | None, list[int]]:
        """Returns `attempt` of the rows, and those that --bad-rows has set aside, which may be all."""
        options = self._job.options
        batch = rows.batch if rows.transformed is None else rows.transformed
        try:
            if not options.bad_rows:
                return attempt(batch), []
            result, errors = misfits.separate(batch, attempt, options.max_bad_rows)
        except RowError as error:
            raise Error(f"{error.with_location(rows.locate(error.row))}. {misfits.ADVICE}") from None
        except TransientError:
            raise
        except Error as error:
            raise Error(f"{rows.description}: {error}") from None
        if errors:
            numbers = [rows.first_row + row if rows.transformed is None else None for row in errors]
            bad_rows.set_aside(self._job, self.receipt, batch, errors, rows.origin, numbers)
        return result, list(errors)

    def _cast(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return cast_batch(batch, self._cast_plan) if self._cast_plan else batch

    def _transform(self, batch: pa.RecordBatch, description: str) -> Iterator[pa.RecordBatch]:
        """Applies the transform, and checks its result against the schema that was inferred from the sample."""
        function = self._job.transform
        assert function
        result = transforms.apply(function, pa.Table.from_batches([batch]), description)
        expected_schema = self._job.transformed_schema
        if result.num_rows and not result.schema.equals(expected_schema):
            if set(result.column_names) != set(expected_schema.names):
                raise Error(f"{description}: {function} returned other columns than it did for a sample of the rows")
            if loss := first_loss(make_plan(result.schema), make_plan(expected_schema)):
                raise Error(
                    f"{description}: unlike for a sample of the rows, {function} returned {loss}; return fixed types"
                )
        return split_by_size(result)

    def _encode(self, batch: pa.RecordBatch) -> "_EncodedBatch":
        """It changes nothing, so it can be called again without the rows that it has refused."""
        if renames := self._job.options.rename:
            if not batch.schema.equals(self._job.transformed_schema):  # A struct of nulls may have no fields to lift.
                batch = cast_batch(batch, make_plan(self._job.transformed_schema))
            batch = rename_batch(batch, renames)
        if folded_plan := self._job.contract.folded_plan:
            batch = cast_batch(batch, folded_plan)
        columns = self._encoder.flatten(batch)
        self._job.contract.check(columns)
        records = self._encoder.encode(columns)
        hashes = self._router.hash_keys(batch)
        return _EncodedBatch(columns, records, list(self._router.route(batch, records, hashes)), hashes)

    def _write_encoded(self, encoded: "_EncodedBatch | None", bad: list[int], origin: str) -> None:
        first_number = self.next_number
        self.next_number += len(bad) + (len(encoded.records) if encoded else 0)
        if encoded is None:
            return
        columns, records, routes, hashes = encoded
        receipt = self.receipt
        receipt.profile.observe(columns)
        receipt.rows_kept += columns.rows
        receipt.key_bins |= bins_of(hashes) if len(hashes) else 0
        receipt.record_bytes += int(records.offsets[-1] - records.offsets[0])
        receipt.exact_bytes += records.exact_bytes
        receipt.add_to_digest(records.checksums)
        numbers = np.arange(first_number, self.next_number)
        numbers = np.delete(numbers, bad) if bad else numbers
        for route in routes:
            receipt.partitions.setdefault(origin, set()).add(route.partition_path)
            self._write((route.split, route.partition_path), route.records, numbers[route.rows])


class _Rows(NamedTuple):
    """A batch of the input, and where it is from."""

    batch: pa.RecordBatch
    origin: str
    first_row: int
    transformed: pa.RecordBatch | None = None  # A piece of the transform's result for it.
    start: int | None = None  # The input row of that piece's first row, if it has one.

    @property
    def description(self) -> str:
        return f"{self.origin}, rows {self.first_row} to {self.first_row + len(self.batch) - 1}"

    def locate(self, row: int) -> str:
        start = self.first_row if self.transformed is None else self.start
        return f"{self.description}, transformed" if start is None else f"{self.origin}, row {start + row}"


class _EncodedBatch(NamedTuple):
    columns: Columns
    records: Encoded
    routes: list[Route]
    hashes: Array  # As `Router.hash_keys` gives them.
