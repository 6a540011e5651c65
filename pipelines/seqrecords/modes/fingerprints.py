"""Computes the digests by which a write recognizes files, rows and an earlier run of the same command.

Specs and the log store them, so what is hashed here must never change. Otherwise a newer version of seqrecords would
append the same rows a second time. Only `command_digest` is free to change.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from posixpath import dirname

from isal import isal_zlib

from readers.parquet.footers import ParquetFile
from readers.storage import layout, partitions
from readers.storage.files import OpenedFile
from readers.storage.locations import Location
from readers.storage.snapshot import FileId, short_digest
from readers.threads import check_cancelled
from seqcodecs.wire.records import allocate
from seqrecords.job.job import Receipt
from seqrecords.job.options import Options, format_flags

InputFile = ParquetFile | OpenedFile

_LOCAL_READ_BYTES = 1 << 20  # This stays in the processor's cache.
_REMOTE_READ_BYTES = 16 << 20


def digest(*values: object) -> str:
    return short_digest(json.dumps(values, sort_keys=True).encode())


def identify(file: InputFile) -> FileId:
    outline = digest(file.stamp.size, file.digest.hex(), partitions.parse(file.location.path))
    kind, path = _path_of(file)
    shard = layout.SHARD.fullmatch(file.location.name)
    place = digest(kind, dirname(path), shard["number"]) if shard else ""
    return FileId(digest(kind, path), outline, digest(file.stamp.version), place)


def checksum(file: InputFile) -> str:
    crc = 0
    memory = allocate(min(file.stamp.size + 1, _LOCAL_READ_BYTES if file.location.is_local else _REMOTE_READ_BYTES))
    for start in range(0, file.stamp.size, len(memory)):
        check_cancelled()
        count, _ = file.location.read_into(memory[: file.stamp.size - start], start, file.stamp)
        crc = isal_zlib.crc32(memory[:count].data, crc)
    return f"{crc:08x}"


def command_digest(files: Sequence[InputFile], options: Options, *more: str | None) -> str:
    """Covers the files as they are now, and every option that changes what is written."""
    states = [(*identify(file), file.partition) for file in files]
    return digest(states, format_flags(replace(options, engine="local")), *more)


def rows_digest(total: Receipt) -> str:
    """Covers the written records, in any order."""
    return digest(total.rows_kept, total.digest)


def append_digest(files: Sequence[InputFile], options: Options, total: Receipt) -> str:
    """Covers the written records and the paths of their input. It is what a spec lists in `appends`."""

    def digest_repr(*values: object) -> str:
        return hashlib.sha256(repr(values).encode()).hexdigest()[:24]

    inputs = digest_repr(sorted(map(_path_of, files)), options.columns, options.split_rule)
    return digest_repr(inputs, total.rows_kept, total.digest)


def source_path(location: Location) -> str:
    """Returns a path as the history shows its sources."""
    return location.path if location.is_local else str(location)


def _path_of(file: InputFile) -> tuple[str, str]:
    return file.location.store.kind, file.location.resolved().path
