"""Writes a binary column as records, unchanged. They may hold anything, so they are plain files with no spec."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from readers.storage import layout
from readers.storage.delete import remove, remove_folder
from readers.storage.locations import Location
from readers.storage.upload import make_folder, publish, publish_bytes, temporary_spool
from readers.tfrecord.compress import Compressor
from readers.tfrecord.decompress import Compression
from seqcodecs import Error
from seqcodecs.schema import arrow_types
from seqcodecs.wire.records import masked_crc

from ...job.options import Options
from ...tasks.shard_writer import EXTENSIONS

_FILE = re.compile(r"part-\d{5,}-bytes-[0-9a-f]{32}\.tfrecord(\.gz|\.zlib)?")
_STAGING = "_bytes-"


@dataclass(frozen=True)
class Writing:
    output: Location
    staging: Location
    options: Options


def prepare(output: Location, schema: pa.Schema, options: Options) -> Writing:
    if len(schema) != 1 or schema[0].type not in arrow_types.BINARIES:
        found = ", ".join(f"{field.name} ({arrow_types.format_type(field.type)})" for field in schema)
        raise Error(f"ByteArray records are written from one binary column, and the frame has {found}")
    if output.info().is_file:
        raise Error(f"the output {output} is a file, not a folder")
    held = output.list(recursive=False)
    if layout.SPEC in held:
        raise Error(f"{output} holds a converted dataset, whose spec ByteArray records lack; choose another folder")
    strangers = [name for name in held if name[0] not in "._" and not _FILE.fullmatch(name)]
    if strangers and options.mode == "overwrite":
        raise Error(
            f"{output} holds files that seqrecords did not write, such as {strangers[0]}; choose another folder"
        )
    staging = output / f"{_STAGING}{uuid.uuid4().hex}"
    with output.translate_errors("write to"):
        make_folder(staging)
    return Writing(output, staging, options)


def stage(writing: Writing, partition: int, batches: Iterable[pa.RecordBatch]) -> str | None:
    """The name of the file, unless there were no rows. Each attempt has its own, and only one is committed."""
    compression = Compression[writing.options.compression.upper()]
    name, rows = f"part-{partition:05d}-bytes-{uuid.uuid4().hex}.tfrecord{EXTENSIONS[compression]}", 0
    compressor = Compressor(compression)
    with writing.output.translate_errors("write to"), temporary_spool(writing.staging) as spool:
        with open(spool, "wb") as file:
            for batch in batches:
                records = batch[0].to_pylist()
                if batch[0].null_count:
                    raise Error(f"partition {partition}, row {rows + records.index(None)}: a record cannot be null")
                data = b"".join(map(_framed, records))
                file.write(compressor.block(data, last=False) if compression else data)
                rows += len(records)
            if compression is Compression.ZLIB:
                file.write(compressor.block(b"", last=True))
        if rows:
            publish(spool, writing.staging / name, writing.staging)
    return name if rows else None


def _framed(record: bytes) -> bytes:
    length = len(record).to_bytes(8, "little")
    return b"".join(
        (length, masked_crc(length).to_bytes(4, "little"), record, masked_crc(record).to_bytes(4, "little"))
    )


def commit(writing: Writing, names: list[str]) -> None:
    """With no spec to commit by, `_SUCCESS` alone says that the files are all there."""
    output, overwrite = writing.output, writing.options.mode == "overwrite"
    before = output.list(recursive=False)
    remove(output, [layout.SUCCESS])
    with output.translate_errors("write to"):
        for name in names:
            (writing.staging / name).move_to(output / name)
    remove(output, [name for name in before if overwrite and _FILE.fullmatch(name)])
    publish_bytes(b"", output / layout.SUCCESS, writing.staging)
    for name in before:
        if name == writing.staging.name or (overwrite and re.fullmatch(f"{_STAGING}[0-9a-f]{{32}}", name)):
            remove_folder(output / name)
