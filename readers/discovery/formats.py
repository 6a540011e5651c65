"""Detects the format of data files from their first bytes, and explains the files that cannot be read."""

import re
import zlib
from contextlib import suppress

from readers.ipc.messages import FILE_MAGIC, MESSAGE_MAGIC
from readers.storage import layout
from readers.storage.listing import File
from readers.storage.stores.client import Stamp
from readers.tfrecord.decompress import sniff
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.wire.records import HEADER_BYTES, starts_with_frame

PARQUET = "Parquet"
IPC = "Arrow IPC"

_HEAD_BYTES = 1024
_JSON_NAME = re.compile(r".*\.(jsonl?|ndjson)(\.\w+)?")
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
_RECORDS_NAME = re.compile(r".*\.(tfrecords?|tfrec|records?)(-\d+-of-\d+)?(\.gz|\.zlib)?")
_TABLE_NAME = re.compile(r".*\.(parquet|parq|pq|arrows?|feather)", re.IGNORECASE)
_LFS_START = b"version https://git-lfs.github.com/spec/"
_LFS_SIZES = range(126, 145)  # A pointer has a text of 125 bytes, and the digits of a size.
# For each codec, the end of a file's name, and how such a file starts. Hadoop's own framing has no magic bytes.
_CODECS = {
    "bzip2": (".bz2", b"BZh"),
    "Zstandard": (".zst", b"\x28\xb5\x2f\xfd"),
    "xz": (".xz", b"\xfd7zXZ\0"),
    "LZO": (".lzo", b"\x89LZO"),
    "LZ4": (".lz4", b"\x04\x22\x4d\x18"),
    "Snappy": (".snappy", b"\xff\x06\0\0sNaPpY"),
}
_CODEC_SUFFIXES = tuple(suffix for suffix, _ in _CODECS.values())


def refuse_other_content(files: list[File]) -> None:
    """Raises for a folder or a file that would only look damaged later. It reads only files that are suspect."""
    for file in files:
        if file.path_in_folder.endswith("meta/info.json"):
            data = file.location.parent.parent / "data"
            if any(other.location.relative_to(data) for other in files):
                raise Error(
                    f"{data.parent} is a LeRobot dataset, which also has metadata and videos; its frames are in {data}"
                )
    suspects = [file for file in files if file.size in _LFS_SIZES or file.location.name.endswith(_CODEC_SUFFIXES)]
    if suspects:
        parallel_map(_detect, suspects, suspects[0].location.max_requests)


def detect_table_format(files: list[File]) -> str | None:
    """Returns PARQUET, IPC, or None for TFRecords. The first file that starts like one of them decides for all."""
    files = [file for file in files if file.size]
    for file in files:
        if kind := _detect(file):
            return kind if kind in (PARQUET, IPC) else None
    if not files:
        return None
    if _JSON_NAME.fullmatch(files[0].location.name) or _is_json(_read_head(files[0])):
        raise Error(
            f"{files[0].location} is JSON, which seqrecords does not parse. Pass duckdb.read_json(PATH) to"
            " seqrecords.to_records: see JSON Lines in docs/inputs.md"
        )
    raise Error(f"{files[0].location} is neither Parquet nor TFRecord nor Arrow IPC, or is damaged at byte 0")


def with_hidden_records(entries: list[File]) -> list[File]:
    """Returns the visible files, and the TFRecords that only a leading "_" hides. AudioSet has such names."""
    hidden = {entry.location for entry in entries if entry.hidden}

    def is_records(file: File) -> bool:
        name = file.location.name
        if not name.startswith("_") or not file.size or name.endswith((".tmp", "_COPYING_")):
            return False
        if file.location.parent in hidden:
            return False
        return bool(_RECORDS_NAME.fullmatch(name)) or starts_with_frame(_inflate(_read_head(file)))

    candidates = [entry for entry in entries if entry.hidden]
    found = {file for file, wanted in zip(candidates, parallel_map(is_records, candidates), strict=True) if wanted}
    return [entry for entry in entries if not entry.hidden or entry in found]


def without_empty_files(files: list[File]) -> list[File]:
    """Leaves out the empty files beside tables, such as those that stand for a folder or for an empty bucket of Hive.

    A table always has some bytes, so an empty file that is named like one has lost its rows.
    """
    empty = [file for file in files if not file.size and (file.named or _TABLE_NAME.fullmatch(file.location.name))]
    folders = layout.parent_folders(file.location.path for file in files) if empty else ()
    for file in empty:
        if file.location.path not in folders:
            raise Error(
                f"{file.location} has 0 bytes, so it is not a valid Parquet or Arrow file: its writer or its copy did"
                " not finish. Get it again, or remove it"
            )
    return [file for file in files if file.size]


def _detect(file: File) -> str | None:
    """Returns PARQUET, IPC, "TFRecord", or None for anything else. Raises if there is more to say about the file."""
    head = _read_head(file)
    name = file.location.name
    # TFRecord is tested first, because the length of a record can look like the magic bytes of another format.
    if sniff(head[:HEADER_BYTES]) is not None and not (_JSON_NAME.fullmatch(name) and _is_json(head)):
        return "TFRecord"
    if head.startswith((b"PAR1", b"PARE")):
        return PARQUET
    if head.startswith((FILE_MAGIC, MESSAGE_MAGIC)):
        return IPC
    if head.startswith(_LFS_START):
        raise Error(f"{file.location} is a pointer of Git LFS, and not the data; run `git lfs pull` in its repository")
    for codec, (suffix, magic) in _CODECS.items():
        if name.endswith(suffix) or head.startswith(magic):
            raise Error(
                f"{file.location} is compressed with {codec}, which neither seqrecords nor TensorFlow's TFRecordDataset"
                " reads. Decompress it, as `hadoop fs -text` does for Hadoop's codecs, or write it again with gzip"
            )
    return None


def _read_head(file: File) -> bytes:
    head, _ = file.location.read_range(0, _HEAD_BYTES, Stamp(file.size))
    return head


def _inflate(head: bytes) -> bytes:
    """Returns the first bytes of a file after decompression, if it has gzip or zlib."""
    with suppress(zlib.error):
        return head if starts_with_frame(head) else zlib.decompressobj(wbits=47).decompress(head, _HEAD_BYTES)
    return head


def _is_json(head: bytes) -> bool:
    """Returns whether a file starts like an object or a list of objects."""
    head = _inflate(head)
    return not starts_with_frame(head) and bool(_JSON_START.match(head))
