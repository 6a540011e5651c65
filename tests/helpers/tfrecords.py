"""Builds TFRecord files as another tool would, without using seqrecords."""

import gzip
import struct
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers.messages import Example, Feature, FeatureList, SequenceExample

COMPRESS = {"none": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def _entry(byte):
    for _ in range(8):
        byte = byte >> 1 ^ 0x82F63B78 * (byte & 1)
    return byte


_TABLE = [_entry(byte) for byte in range(256)]


def _checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[crc & 255 ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + _checksum(struct.pack("<Q", length))


def framed(*records):
    return b"".join(header(len(record)) + record + _checksum(record) for record in records)


def feature(values):
    """Returns a Feature that holds a value or a list of values. None gives a Feature with no kind."""
    if values is None:
        return Feature()
    values = values if isinstance(values, list) else [values]
    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0]) if values else int]
    return Feature(**{kind: {"value": values}})


def example(**values):
    return Example(features={"feature": {key: feature(held) for key, held in values.items()}}).SerializeToString()


def sequence_example(context, **lists):
    return SequenceExample(
        context={"feature": {key: feature(held) for key, held in context.items()}},
        feature_lists={"feature_list": {key: FeatureList(feature=map(feature, steps)) for key, steps in lists.items()}},
    ).SerializeToString()


def put(path, data=b""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data.encode() if isinstance(data, str) else data)


def put_ids(path, *ids):
    """Writes a file with the column `id`: Parquet if its name says so, and otherwise records."""
    put(path, framed(*(example(id=id_) for id_ in ids)))
    if ".parquet" in str(path):
        pq.write_table(pa.table({"id": pa.array(ids, pa.int64())}), path)
