"""Writes records back to Parquet."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from readers.batching.chain import Chain
from readers.discovery.discover import as_locations, discover
from readers.sources.base import Rows
from readers.sources.factory import LoadOptions, open_records
from readers.sources.records import RecordSource
from readers.storage import layout
from readers.storage.delete import remove, remove_scratch_folder
from readers.storage.locations import Location, locate
from readers.storage.upload import make_folder, move, publish, publish_bytes, temporary_spool
from seqcodecs import Error, Spec
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.plan import Node, Plan, make_plan
from seqcodecs.schema import arrow_types
from seqrecords.reporting import format_bytes, pluralize, progress_bar

_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_MAX_DECIMAL128_DIGITS = 38
_MAX_DECIMAL256_DIGITS = 76

_ROW_GROUP_BYTES = 32 << 20  # The target size of a row group, measured in memory.
_FILE_BYTES = 256_000_000  # The target size of a file.


def to_parquet(paths: list[str], folder: str, options: LoadOptions, quiet: bool) -> None:
    """Writes the records at `paths` as Parquet files into `folder`, which must be new or empty."""
    (output,) = locate([folder], retry_seconds=options.retry_seconds)
    output_existed = output.exists()
    # Some clones of S3 still list a subfolder for a while after its last file is gone.
    if output_existed and (output.info().is_file or output.list(recursive=False)):
        raise Error(f"the output {output} exists and is not an empty folder; remove it, or choose another")
    discovered = discover(as_locations(paths, retry_seconds=options.retry_seconds), split=options.split)
    if discovered.table_format:
        raise Error(f"{discovered.files[0].location} is {discovered.table_format} already; restore takes records")
    source = open_records(discovered, options)
    # A new local folder is published atomically, by one rename. For any other output, the files are written to a
    # subfolder that readers skip, and then moved out one by one.
    rename_folder = output.is_local and not output_existed
    staging = output.parent / f".{output.name[:50]}-{uuid.uuid4().hex}.tmp" if rename_folder else output / "_temporary"
    with _after_failure(staging, remove_scratch_folder), output.translate_errors("write to"):
        make_folder(staging, output)
        sizes = _write_files(source, staging, quiet)
        if rename_folder:
            publish_bytes(b"", staging / layout.SUCCESS, staging)
            move(staging, output, staging)
        else:
            with _after_failure(output, lambda folder: remove(folder, list(sizes))):
                for name in sizes:
                    move(staging / name, output / name, staging)
                publish_bytes(b"", output / layout.SUCCESS, staging)
    remove_scratch_folder(staging)
    if not quiet:
        files = pluralize(len(sizes), "file")
        print(f"Wrote {pluralize(source.rows, 'row')} to {output} in {files}, {format_bytes(sum(sizes.values()))}.")


def _write_files(source: RecordSource, staging: Location, quiet: bool) -> dict[str, int]:
    """Writes the files, and returns their sizes by name. A source without rows gets one file, to keep the schema."""
    sizes: dict[str, int] = {}
    spec = source.decoder.spec
    plan = make_plan(pa.schema([_parquet_field(column, spec) for column in spec.plan.children[-1]]))
    row_groups = _read_row_groups(source, plan, quiet)
    row_group = next(row_groups, pa.Table.from_batches([], plan.schema))
    while row_group is not None:
        name = f"part-{len(sizes):05d}.parquet"
        with temporary_spool(staging) as spool:
            try:
                with (
                    pa.OSFile(spool, "wb") as file,
                    pq.ParquetWriter(file, plan.schema, write_page_checksum=True) as writer,
                ):
                    while row_group is not None and file.tell() < _FILE_BYTES:
                        writer.write_table(row_group)
                        row_group = None  # Releases its memory before the next row group is read.
                        row_group = next(row_groups, None)
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
                raise Error(f"pyarrow cannot write this table as Parquet: {error}") from None
            sizes[name] = os.path.getsize(spool)
            publish(spool, staging / name, staging)
    return sizes


def _read_row_groups(source: RecordSource, plan: Plan, quiet: bool) -> Iterator[pa.Table]:
    """Yields all rows, cast to the types of `plan`, in tables of about `_ROW_GROUP_BYTES`."""

    def decode(rows: Rows) -> list[pa.RecordBatch]:
        return [cast_batch(batch, plan) for batch in source.decoder.table(rows).to_batches()]

    pending: list[pa.RecordBatch] = []
    pending_bytes = 0
    with progress_bar(source.rows, 0, quiet) as bar:
        for batches in Chain(source).stream(decode):
            bar.update(sum(map(len, batches)))
            pending += batches
            pending_bytes += sum(batch.get_total_buffer_size() for batch in batches)
            if pending_bytes >= _ROW_GROUP_BYTES:
                yield pa.Table.from_batches(pending)
                pending = []
                pending_bytes = 0
    if pending:
        yield pa.Table.from_batches(pending)


@contextmanager
def _after_failure(folder: Location, clean_up: Callable[[Location], object]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if folder.is_local or not isinstance(error, KeyboardInterrupt):  # Ctrl-C must not wait for a store.
            with suppress(Error):
                clean_up(folder.with_brief_retries())
        raise


def _parquet_field(node: Node, spec: Spec) -> pa.Field:
    """Returns the field, with each type that Parquet cannot store replaced by one that has the same values."""
    type_ = node.field.type
    plain_type = node.arrow
    if not node.is_leaf:
        children = [_parquet_field(child, spec) for child in spec.plan.children[node.index]]
        if pa.types.is_fixed_size_list(plain_type) and node.id in spec.profile.nulls:
            type_ = pa.list_(children[0])
        elif children != arrow_types.children(type_):
            type_ = arrow_types.with_children(type_, children)
    elif plain_type in _VIEW_REPLACEMENTS:
        type_ = _VIEW_REPLACEMENTS[plain_type]
    elif pa.types.is_decimal(plain_type) and not 0 <= plain_type.scale <= plain_type.precision:
        # Parquet requires a scale from 0 to the precision, so the implied zeros become digits.
        trailing_zeros = max(-plain_type.scale, 0)
        precision = max(plain_type.precision + trailing_zeros, plain_type.scale)
        precision = min(precision, _MAX_DECIMAL256_DIGITS)
        decimal = pa.decimal128 if precision <= _MAX_DECIMAL128_DIGITS else pa.decimal256
        type_ = decimal(precision, max(plain_type.scale, 0))
    return node.field if type_ == node.field.type else pa.field(node.field.name, type_, node.field.nullable)
