"""Writes each value of a binary column as one record. The values can be anything, so the files have no spec."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from readers.storage import layout
from readers.storage.delete import remove, remove_scratch_folder
from readers.storage.locations import Location
from readers.storage.upload import make_folder, move, publish, publish_bytes, sync, temporary_spool
from readers.tfrecord.compress import Compressor
from readers.tfrecord.decompress import Compression
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.schema import arrow_types
from seqcodecs.wire.records import masked_crc
from seqrecords.job.options import Options
from seqrecords.tasks.shard_writer import EXTENSIONS

_FILE_NAME = re.compile(r"part-\d{5,}-bytes-[0-9a-f]{32}\.tfrecord(\.gz|\.zlib)?")
_STAGING_PREFIX = "_bytes-"


@dataclass(frozen=True)
class PendingWrite:
    """A write that is not committed yet. Tasks write to `staging`, and the commit moves their files to `output`."""

    output: Location
    staging: Location
    options: Options


def prepare(output: Location, schema: pa.Schema, options: Options) -> PendingWrite:
    """Checks the schema and the output folder, and creates the staging folder."""
    if len(schema) != 1 or schema[0].type not in arrow_types.BINARIES:
        columns = ", ".join(f"{field.name} ({arrow_types.format_type(field.type)})" for field in schema)
        raise Error(f"ByteArray records are written from one binary column, and the frame has {columns}")
    if output.info().is_file:
        raise Error(f"the output {output} is a file, not a folder")
    names = output.list(recursive=False)
    if layout.SPEC in names or layout.LOG in names:
        raise Error(f"{output} holds a converted dataset, whose spec ByteArray records lack; choose another folder")
    unknown_files = [name for name in names if name[0] not in "._" and not _FILE_NAME.fullmatch(name)]
    if unknown_files and options.mode == "overwrite":
        raise Error(
            f"{output} holds files that seqrecords did not write, such as {unknown_files[0]}; choose another folder"
        )
    staging = output / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    make_folder(staging, output)
    return PendingWrite(output, staging, options)


def stage(pending: PendingWrite, partition: int, batches: Iterable[pa.RecordBatch]) -> str | None:
    """Writes a partition to the staging folder. Returns the file's name, or None if there were no rows.

    Each attempt at a task writes its own file, and only one of them is committed.
    """
    compression = Compression[(pending.options.compression or "none").upper()]
    name = f"part-{partition:05d}-bytes-{uuid.uuid4().hex}.tfrecord{EXTENSIONS[compression]}"
    rows = 0
    compressor = Compressor(compression)
    with pending.output.translate_errors("write to"), temporary_spool(pending.staging) as spool:
        with open(spool, "wb") as file:
            for batch in batches:
                records = batch[0].to_pylist()
                if batch[0].null_count:
                    raise Error(f"partition {partition}, row {rows + records.index(None)}: a record cannot be null")
                data = b"".join(map(_frame_record, records))
                file.write(compressor.block(data, last=False) if compression else data)
                rows += len(records)
            if compression is Compression.ZLIB:
                file.write(compressor.block(b"", last=True))
        if rows:
            publish(spool, pending.staging / name, pending.staging)
    return name if rows else None


def _frame_record(record: bytes) -> bytes:
    length = len(record).to_bytes(8, "little")
    return b"".join(
        (length, masked_crc(length).to_bytes(4, "little"), record, masked_crc(record).to_bytes(4, "little"))
    )


def commit(pending: PendingWrite, names: list[str]) -> None:
    """Moves the named files to the output. There is no spec, so only `_SUCCESS` shows that the output is complete."""
    output = pending.output
    overwrite = pending.options.mode == "overwrite"
    old_names = output.list(recursive=False)
    remove(output, [layout.SUCCESS])
    parallel_map(lambda name: move(pending.staging / name, output / name, pending.staging), names)
    if replaced := [name for name in old_names if overwrite and _FILE_NAME.fullmatch(name)]:
        sync(output, names)
        remove(output, replaced)
    publish_bytes(b"", output / layout.SUCCESS, pending.staging)
    for name in old_names:
        # An overwrite also removes the staging folders that other writes left.
        if name == pending.staging.name or (overwrite and re.fullmatch(f"{_STAGING_PREFIX}[0-9a-f]{{32}}", name)):
            remove_scratch_folder(output / name)
