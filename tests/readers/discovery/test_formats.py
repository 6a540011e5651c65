"""Files that only look hidden are read, and those that only look damaged get their real cause."""

import bz2
import gzip
import lzma
import struct

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.tfrecords import example, framed, put, put_ids

RECORD = framed(example(id=1))
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 12345\n"


def test_records_whose_names_start_with_an_underscore_are_read(read):
    for id_, name in enumerate(["-0.tfrecord", "_0.tfrecord", "_1", "__.tfrecord", "a0.tfrecord"]):
        put_ids(f"t/{name}", id_)
    put("t/_2", gzip.compress(framed(example(id=9))))
    for name in ("_old/a.tfrecord", "_old/_a.tfrecord", ".a.tfrecord", "_a.tfrecord.tmp"):
        put_ids(f"t/{name}", -1)
    put("t/_notes", "These are no records.")
    put("t/_SUCCESS")
    assert read("t") == [0, 1, 2, 9, 3, 4]
    assert read("t/*.tfrecord") == [0, 1, 3, 4]
    assert read("t/_*.tfrecord") == [1, 3]


def test_parquet_with_an_underscore_stays_hidden_as_in_spark(read):
    put_ids("t/a.parquet", 1)
    put_ids("t/_b.parquet", 2)
    assert (read("t"), read("t/_*.parquet")) == ([1], [2])


def test_an_empty_parquet_file_is_refused(read):
    put_ids("t/a.parquet", 1)
    put("t/000001_0")
    put("t/day_$folder$")
    assert read("t") == [1]
    put("t/b.parquet")
    for source in ("t", "t/*.parquet"):
        with pytest.raises(Error, match=r"t/b.parquet has 0 bytes"):
            read(source)


@pytest.mark.parametrize("extension", ["parquet", "tfrecord"])
def test_a_pointer_of_git_lfs_is_named_also_after_real_files(read, extension):
    put(f"t/b.{extension}", POINTER)
    for _ in range(2):
        with pytest.raises(Error, match=f"b.{extension} is a pointer of Git LFS.*git lfs pull"):
            read("t")
        put_ids(f"t/a.{extension}", 1)
    with pytest.raises(Error, match="Git LFS"):
        seqrecords.load("t", on_error="skip")


def hadoop_block(codec):
    packed = pa.compress(RECORD, codec, asbytes=True)
    return struct.pack(">II", len(RECORD), len(packed)) + packed


@pytest.mark.parametrize(
    ("name", "data", "codec"),
    [
        ("p.tfrecord.snappy", hadoop_block("snappy"), "Snappy"),
        ("p.lz4", hadoop_block("lz4_raw"), "LZ4"),
        ("p.tfrecord.bz2", bz2.compress(RECORD), "bzip2"),
        ("p", bz2.compress(RECORD), "bzip2"),
        ("p", lzma.compress(RECORD), "xz"),
        ("p", pa.compress(RECORD, "zstd", asbytes=True), "Zstandard"),
    ],
    ids=range(6),
)
def test_another_codec_is_named(read, name, data, codec):
    put(f"t/{name}", data)
    with pytest.raises(Error, match=f"t/{name} is compressed with {codec}"):
        read("t")


def test_parquet_may_be_named_after_its_codec(read):
    put_ids("t/a.parquet.snappy", 1)
    assert read("t") == [1]


def test_the_root_of_a_lerobot_dataset_points_to_its_data(read):
    put_ids("robot/data/chunk-000/file-000.parquet", 1)
    put_ids("robot/meta/tasks.parquet", 2)
    put("robot/meta/info.json", "{}")
    with pytest.raises(Error, match=r"robot is a LeRobot dataset.* robot/data$"):
        read("robot")
    assert read("robot/data") == [1]


@pytest.mark.parametrize("name", ["a.parquet", "a.tfrecord"])
def test_folder_keys_that_differ_only_in_case_are_refused(read, name):
    put_ids(f"t/Day=1/{name}", 1)
    put_ids(f"t/day=2/{name}", 2)
    with pytest.raises(Error, match="the folder Day=1 has Day, and the folder day=2 has day"):
        read("t")
    assert len(seqrecords.load("t", columns=["id"])) == 2
