"""Writes records back to Parquet."""

import uuid
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from readers.batching.chain import Chain
from readers.sources.discovery import discover
from readers.sources.factory import LoadOptions, open_records
from readers.sources.records import RecordSource
from readers.storage import layout
from readers.storage.delete import remove, remove_folder
from readers.storage.locations import Location
from readers.storage.upload import make_folder
from seqcodecs import Error, Spec
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.plan import Node, Plan, make_plan
from seqcodecs.schema import arrow_types

from ..reporting import format_bytes, pluralize, progress_bar

_UNVIEWED = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

_GROUP_BYTES = 32 << 20  # In memory.
_FILE_BYTES = 256_000_000


def _storable(spec: Spec) -> pa.Schema:
    """A schema that holds the same values."""
    return pa.schema([_field(node, spec) for node in spec.plan.children[-1]])


def _field(node: Node, spec: Spec) -> pa.Field:
    type_, plain = node.field.type, node.arrow
    if not node.is_leaf:
        inner = [_field(child, spec) for child in spec.plan.children[node.index]]
        if pa.types.is_fixed_size_list(plain) and node.id in spec.profile.nulls:
            type_ = pa.list_(inner[0])
        elif inner != arrow_types.children(type_):
            type_ = arrow_types.with_children(type_, inner)
    elif plain in _UNVIEWED:
        type_ = _UNVIEWED[plain]
    elif pa.types.is_decimal(plain) and not 0 <= plain.scale <= plain.precision:
        digits = min(max(plain.precision - min(plain.scale, 0), plain.scale), 76)
        type_ = (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, max(plain.scale, 0))
    return node.field if type_ == node.field.type else pa.field(node.field.name, type_, node.field.nullable)


def to_parquet(paths: list[str], output: Location, quiet: bool) -> None:
    existed = output.exists()
    if output.info().is_file or output.list(recursive=False):
        raise Error(f"the output {output} exists and is not an empty folder; remove it, or choose another")
    if (found := discover(paths)).is_parquet:
        raise Error(f"{paths[0]} is Parquet already; restore takes records")
    source = open_records(found, LoadOptions(scan=True))
    # A new local folder appears whole, by one rename. Elsewhere, the files move out of a folder that readers pass over.
    renaming = output.is_local and not existed
    staging = output.parent / f".{output.name[:50]}-{uuid.uuid4().hex}.tmp" if renaming else output / "_temporary"
    try:
        with output.translate_errors("write to"):
            make_folder(staging)
            sizes = _write_files(source, staging, quiet)
            if renaming:
                (staging / layout.SUCCESS).create().close()
                staging.move_to(output)
            else:
                _move_out(staging, output, list(sizes))
    finally:
        with suppress(Error):
            remove_folder(staging)
    if not quiet:
        files = pluralize(len(sizes), "file")
        print(f"Wrote {pluralize(source.rows, 'row')} to {output} in {files}, {format_bytes(sum(sizes.values()))}.")


def _move_out(staging: Location, output: Location, names: list[str]) -> None:
    try:
        for name in names:
            (staging / name).move_to(output / name)
        (output / layout.SUCCESS).create().close()
    except BaseException:
        for name in names:
            with suppress(Error):
                remove(output, [name])
        raise


def _write_files(source: RecordSource, staging: Location, quiet: bool) -> dict[str, int]:
    """Their sizes by name. There is one even for no rows, to keep the schema."""
    sizes: dict[str, int] = {}
    plan = make_plan(_storable(source.spec))
    groups = _row_groups(source, plan, quiet)
    group = next(groups, pa.Table.from_batches([], plan.schema))
    while group is not None:
        name = f"part-{len(sizes):05d}.parquet"
        with (staging / name).create() as file:
            try:
                with pq.ParquetWriter(file, plan.schema, write_page_checksum=True) as writer:
                    while group is not None and file.tell() < _FILE_BYTES:
                        writer.write_table(group)
                        group = None  # Its memory serves the next.
                        group = next(groups, None)
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
                raise Error(f"pyarrow cannot write this table as Parquet: {error}") from None
            sizes[name] = file.tell()
    return sizes


def _row_groups(source: RecordSource, plan: Plan, quiet: bool) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    size = 0
    with progress_bar(source.rows, 0, quiet) as bar:
        for batches in Chain(source).stream(
            lambda rows: [cast_batch(b, plan) for b in source.table(rows).to_batches()]
        ):
            bar.update(sum(map(len, batches)))
            held += batches
            if (size := size + sum(batch.get_total_buffer_size() for batch in batches)) >= _GROUP_BYTES:
                yield pa.Table.from_batches(held)
                held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
