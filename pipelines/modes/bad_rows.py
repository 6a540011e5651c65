"""Keeps the rows of --bad-rows. Tasks put them into the work folder, and the commit publishes those of its receipts.

So an attempt that was repeated leaves no rows behind, and a resumed run has those of the parts that it takes over.
"""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from readers.storage import layout
from readers.storage.delete import remove
from readers.storage.locations import Location, locate
from readers.storage.upload import make_folder, publish_bytes, require_bucket, temporary_spool
from seqcodecs import Error
from seqcodecs.errors import RowError, TransientError, UsageError
from seqcodecs.schema import arrow_types

from ..job.job import Job, Receipt
from ..job.misfits import join_ranges
from ..job.options import Options
from .fingerprints import digest, rows_digest, source_path

_ADDED_COLUMNS = ("_error", "_source", "_row")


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
    receipt.first_bad_row = (
        receipt.first_bad_row or f"{origin}{'' if rows[0] is None else f', row {rows[0]}'}, {causes[0]}"
    )
    if job.bad_row_counts is not None:
        job.bad_row_counts.append(len(errors))
    require_few(job.options, max(receipt.bad_rows, sum(job.bad_row_counts or ())), receipt)

    bad = join_ranges(batch, ((row, row + 1) for row in errors))
    bad = bad.select([name for name in bad.schema.names if name not in _ADDED_COLUMNS])
    sink = pa.BufferOutputStream()
    try:
        table = pa.table(bad).cast(pa.schema(map(_storable, bad.schema)))
        added = pa.array(causes), pa.repeat(origin, len(bad)), pa.array(rows, pa.int64())
        pq.write_table(pa.table([*table.columns, *added], [*table.schema.names, *_ADDED_COLUMNS]), sink)
    except pa.ArrowException as error:
        raise Error(f"{receipt.first_bad_row}. Parquet cannot hold that row for --bad-rows: {error}") from None
    name = f"{uuid.uuid4().hex}.parquet"
    publish_bytes(sink.getvalue().to_pybytes(), job.work / name, job.work)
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
        return all(job.options.bad_rows and _read(job, path) is not None for path in receipt.bad_row_files)
    return False


@contextmanager
def published(job: Job, folder: Location | None, total: Receipt, *, replaces_all: bool) -> Iterator[None]:
    """Writes the bad rows before the block commits, so that a kill cannot lose them.

    The names of the files depend on the output and on its new rows, so running the job again replaces them. With
    `replaces_all`, those of earlier writes to this output are removed after the commit.
    """
    if folder is None:
        yield
        return
    require_few(job.options, total.bad_rows, total)
    prefix = f"bad-{digest(source_path(job.output.resolved()))[:8]}-"
    earlier = {name for name in folder.list(recursive=False) if re.fullmatch(rf"{prefix}[0-9a-f]+-\d+\.parquet", name)}
    # If all rows are bad, only their errors tell one write from another.
    rows = rows_digest(total) if total.rows_kept else total.first_bad_row
    names = _merge(job, total, folder, prefix + digest(rows, total.bad_rows, job.options.append_id))
    try:
        yield
    except Error as error:
        if not isinstance(error, TransientError):  # Otherwise the commit may have been made.
            with suppress(Error):
                remove(folder, set(names) - earlier)
        raise
    if replaces_all:
        remove(folder, earlier - set(names))


def _merge(job: Job, total: Receipt, folder: Location, stem: str) -> list[str]:
    """Writes one file for each schema that the rows have. Returns their names."""
    if not total.bad_row_files:
        return []
    make_folder(folder, folder)
    writers: dict[pa.Schema, tuple[str, pq.ParquetWriter]] = {}
    with folder.translate_errors("write to"), ExitStack() as spools:
        with ExitStack() as open_files:
            for path in total.bad_row_files:
                if (table := _read(job, path)) is None:
                    raise TransientError(
                        f"some bad rows were written, but are not there. Do all workers see {job.output}?"
                    )
                if table.schema not in writers:
                    spool = spools.enter_context(temporary_spool(job.work))
                    writers[table.schema] = spool, open_files.enter_context(pq.ParquetWriter(spool, table.schema))
                writers[table.schema][1].write_table(table)
        names = [f"{stem}-{number}.parquet" for number in range(len(writers))]
        for name, (spool, _) in zip(names, writers.values(), strict=True):
            with open(spool, "rb") as merged:  # The folder may be on another store than the spool.
                publish_bytes(merged.read(), folder / name, folder, durable=True)
    return names


def _read(job: Job, path: str) -> pa.Table | None:
    data = (job.output / layout.WORK / path).read()
    return None if data is None else pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)


def _storable(field: pa.Field) -> pa.Field:
    """Returns a field with the same values that Parquet can hold, whatever is wrong with them."""
    type_ = arrow_types.without_view(arrow_types.plain(field.type))
    children = list(map(_storable, arrow_types.children(type_)))
    if pa.types.is_fixed_size_list(type_):
        type_ = pa.list_(children[0])
    elif children and not pa.types.is_map(type_):
        type_ = arrow_types.with_children(type_, children)
    return pa.field(field.name, type_)
