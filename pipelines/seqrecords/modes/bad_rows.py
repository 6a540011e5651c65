"""Keeps the rows of --bad-rows. Tasks put them into the work folder, and the commit publishes those of its receipts.

So an attempt that was repeated leaves no rows behind, and a resumed run has those of the parts that it takes over.
"""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from readers.storage import layout
from readers.storage.delete import remove
from readers.storage.locations import Location, locate
from readers.storage.snapshot import short_digest
from readers.storage.upload import make_folder, publish_bytes, require_bucket
from seqcodecs import Error
from seqcodecs.errors import RowError, TransientError, UsageError
from seqrecords.job.job import Job, Receipt
from seqrecords.job.misfits import join_ranges
from seqrecords.job.options import Options
from seqrecords.modes import bad_row_tables
from seqrecords.modes.fingerprints import digest, rows_digest, source_path


def find_folder(output: Location, options: Options, sources: Sequence[str]) -> Location | None:
    """Returns the folder of --bad-rows, after checking that its files will not be taken for data."""
    if options.bad_rows is None:
        return None
    (folder,) = locate([options.bad_rows], retry_seconds=options.retry_seconds)
    if (folder.resolved() / "_").relative_to(output.resolved()) is not None:
        raise UsageError(f"--bad-rows {folder} is in the output; choose a folder beside it")
    for source in sources:
        rest = f"{source_path(folder)}/".removeprefix(f"{source.rstrip('/')}/")
        if rest != f"{source_path(folder)}/" and not re.search(r"(^|/)[._]", rest):
            raise UsageError(
                f"--bad-rows {folder} is in the input, so the next run would read it; choose another folder"
            )
    require_bucket(folder)
    if folder.info().is_file:
        raise UsageError(f"--bad-rows names a folder, and {folder} is a file")
    return folder


def set_aside(
    job: Job,
    receipt: Receipt,
    batch: pa.RecordBatch,
    errors: Mapping[int, RowError],
    origin: str,
    rows: Sequence[int | None],
) -> None:
    """Stores the rows of a batch that have errors. `rows` has the number of each in `origin`, if that is known."""
    causes = [f"column {error.column}: {error.cause}" if error.column else error.cause for error in errors.values()]
    receipt.bad_rows += len(errors)
    receipt.partitions.setdefault(origin, set())
    place = origin if rows[0] is None else f"{origin}, row {rows[0]}"
    receipt.first_bad_row = receipt.first_bad_row or f"{place}, {causes[0]}"
    if job.bad_row_counts is not None:
        job.bad_row_counts.append(len(errors))
    require_few(job.options, max(receipt.bad_rows, sum(job.bad_row_counts or ())), receipt)

    bad = join_ranges(batch, ((row, row + 1) for row in errors))
    try:
        data = _to_parquet(bad_row_tables.make_table(job, bad, causes, origin, rows))
    except pa.ArrowException as error:
        raise Error(f"{receipt.first_bad_row}. Parquet cannot hold that row for --bad-rows: {error}") from None
    name = f"{uuid.uuid4().hex}.parquet"
    publish_bytes(data, job.work / name, job.work)
    receipt.bad_row_files.append(f"{job.write_id}/{name}")


def require_few(options: Options, count: int, receipt: Receipt) -> None:
    if count > options.max_bad_rows:
        raise Error(
            f"more than {options.max_bad_rows:,} rows do not fit, which is the limit of --max-bad-rows, so nothing is"
            f" committed. One of them is {receipt.first_bad_row}"
        )


def are_stored(job: Job, receipt: Receipt) -> bool:
    """Returns whether a receipt of an earlier run can be taken over, as far as its bad rows go."""
    with suppress(pa.ArrowException, OSError):  # The files were not synced, so a power cut may have damaged them.
        return all(job.options.bad_rows and _from_parquet(_read(job, path)) for path in receipt.bad_row_files)
    return False


@contextmanager
def published(job: Job, folder: Location | None, total: Receipt, *, replaces_all: bool) -> Iterator[None]:
    """Writes the bad rows before the block commits, so that a kill cannot lose them.

    The names of the files depend on the output and on its new rows, so running the job again replaces them. After the
    commit, the bad rows of replaced writes are removed: all with `replaces_all`, or those for the same partitions.
    """
    if folder is None:
        yield
        return
    require_few(job.options, total.bad_rows, total)
    prefix = f"bad-{digest(source_path(job.output.resolved()))[:8]}-"
    earlier = {name for name in folder.list(recursive=False) if re.fullmatch(rf"{prefix}[0-9a-f]+-\d+\.parquet", name)}
    partitions = sorted({name for origin, folders in total.partitions.items() for name in folders or [origin]})
    own_prefix = prefix + digest(partitions)[:8]
    names = _publish(job, total, folder, own_prefix) if total.bad_row_files else []
    try:
        yield
    except Error as error:
        if not isinstance(error, TransientError):  # Otherwise the commit may have been made.
            with suppress(Error):
                remove(folder, set(names) - earlier)
        raise
    if replaces_all:
        remove(folder, earlier - set(names))
    elif job.options.mode == "overwrite-partitions" and total.shards:
        remove(folder, {name for name in earlier if name.startswith(own_prefix)} - set(names))


def _publish(job: Job, total: Receipt, folder: Location, prefix: str) -> list[str]:
    """Joins the files of the tasks. Returns the names of the results."""
    pieces = [_read(job, path) for path in total.bad_row_files]
    if not all(pieces):
        raise TransientError(f"some bad rows were written, but are not there. Do all workers see {job.output}?")
    # If all rows are bad, only they tell one write from another.
    rows = rows_digest(total) if total.rows_kept else sorted(map(short_digest, pieces))
    stem = prefix + digest(rows, total.bad_rows, job.options.append_id)
    tables = bad_row_tables.join(job, list(map(_from_parquet, pieces)))
    names = [f"{stem}-{number}.parquet" for number in range(len(tables))]
    make_folder(folder, folder)
    for name, table in zip(names, tables, strict=True):
        publish_bytes(_to_parquet(table), folder / name, folder, durable=True)
    return names


def _read(job: Job, path: str) -> bytes:
    return (job.output / layout.WORK / path).read() or b""


def _to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return bytes(sink.getvalue())


def _from_parquet(data: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
