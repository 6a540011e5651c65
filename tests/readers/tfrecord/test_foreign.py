"""Other tools' TFRecords load with no spec."""

import gzip
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2

import seqrecords
from readers.tfrecord import blocks, infer
from seqcodecs import Error
from seqrecords.commands import describe
from tests.helpers.tfrecords import example, framed, sequence_example


def write(path, records, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
            writer.flush()
    return path


def rows_of(source, **options):
    return seqrecords.load(source, **options).to_arrow().to_pylist()


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_examples_are_detected_by_content(tmp_path, compression):
    rows = [{"id": n - 2, "raw": b"\xff\0" * n, "w": [0.5, float(n)], "ids": list(range(n))} for n in range(6)]
    write(tmp_path / "a.gz", [example(**row) for row in rows[:2]], compression)
    write(tmp_path / "b-00000-of-00001", [], compression)
    write(tmp_path / "c.parquet", [example(**row) for row in rows[2:]], compression)
    data = seqrecords.load(tmp_path)
    assert data.to_arrow().to_pylist() == rows
    assert data.schema == pa.schema(
        {"id": pa.int64(), "ids": pa.list_(pa.int64()), "raw": pa.binary(), "w": pa.list_(pa.float32())}
    )
    assert (len(data), data[4]) == (6, rows[4])
    assert "inferred from a sample" in repr(data.spec)
    assert rows_of((tmp_path / "c.parquet").read_bytes()) == rows[2:]


def test_sequence_examples_of_mixed_compression_train(tmp_path):
    rows = [{"id": n, "steps": [[float(n), 1.0]] * (n % 4)} for n in range(30)]
    for at, compression in enumerate(["", "GZIP", "ZLIB"]):
        records = [sequence_example({"id": row["id"]}, steps=row["steps"]) for row in rows[at * 10 : at * 10 + 10]]
        write(tmp_path / f"part-r-{at}", records, compression)
    data = seqrecords.load(tmp_path)
    assert data.to_arrow().to_pylist() == rows
    seen = []
    for worker in range(2):
        batches = data.shuffle(1).shard(worker, 2).batches(4)
        assert len(batches) == 4
        for batch in batches:
            assert batch["steps"].flat_values.shape[1:] == (2,)
            assert batch["steps"].to_list() == [rows[n]["steps"] for n in batch["id"]]
            seen += batch["id"].tolist()
    assert sorted(seen) == list(range(30)) != seen


def test_a_plain_file_may_start_as_gzip_or_zlib_does(tmp_path):
    for length in (0x088B1F, 0x9C78):
        record = next(r for n in range(length - 30, length) if len(r := example(x=bytes(n))) == length)
        assert len(rows_of(write(tmp_path / "a", [record]))) == 1


def test_gzip_members_may_end_inside_a_record():
    data = framed(*(example(id=n) for n in range(50)))
    members = b"".join(gzip.compress(data[at : at + 7]) for at in range(0, len(data), 7)) + gzip.compress(b"")
    assert rows_of(members) == [{"id": n} for n in range(50)]


def test_a_folder_of_empty_shards_needs_a_spec(tmp_path):
    for compression in ("", "GZIP", "ZLIB"):
        write(tmp_path / f"empty{compression}", [], compression)
    with pytest.raises(Error, match="no record has a key to infer a spec from; pass one with spec="):
        seqrecords.load(tmp_path)
    data = seqrecords.load(tmp_path, spec=seqrecords.load(framed(example(id=1))).spec)
    assert (len(data), data.to_arrow().column_names, list(data.batches(2))) == (0, ["id"], [])


def test_a_feature_with_no_kind_is_missing():
    records = [
        sequence_example({"never": None, "some": 0, "list": []}, steps=[[1], None]),
        sequence_example({"never": None, "some": None, "list": None}, steps=[]),
        b"",
    ]
    data = seqrecords.load(framed(*records))
    assert data.to_arrow().to_pydict() == {
        "list": [[], None, None],
        "never": [None, None, None],
        "some": [0, None, None],
        "steps": [[[1], None], [], None],
    }
    assert next(iter(data.batches(3)))["some.null0"].tolist() == [False, True, True]


def test_keys_that_look_like_seqrecords_keys_are_plain_columns():
    row = {"x": 0.5, "x#exact": 7, "x#null0": 1, "a.b/c": b"d"}
    assert rows_of(framed(example(**row))) == [row]


def test_unpacked_numbers_read_as_protobuf_reads_them():
    ints = field(3, b"\x08\x01" + b"\x08" + b"\xff" * 9 + b"\x01" + field(1, b"\x02\x03"))
    floats = field(2, b"\x0d" + struct.pack("<f", 0.5) + b"\x0d" + struct.pack("<f", -2))
    record = field(1, field(1, field(1, b"i") + field(2, ints)) + field(1, field(2, floats) + field(1, b"f")))
    parsed = tf.train.Example.FromString(record).features.feature
    expected = {"i": list(parsed["i"].int64_list.value), "f": list(parsed["f"].float_list.value)}
    assert rows_of(framed(record)) == [expected] == [{"i": [1, -1, 2, 3], "f": [0.5, -2]}]


def test_the_last_of_a_repeated_key_counts():
    records = [example(a=[1, 2], b=b"x") + example(a=3, b=None), example(a=4, b=b"y")]
    assert rows_of(framed(*records)) == [{"a": 3, "b": None}, {"a": 4, "b": b"y"}]


@pytest.mark.parametrize(
    "record",
    [
        tf.compat.v1.Event(wall_time=1.5, file_version="brain.Event:2").SerializeToString(),
        descriptor_pb2.FileDescriptorProto(name="a.proto", package="b").SerializeToString(),
        field(1, example(a=1)) * 2,  # A list of Examples, as ranking data has it.
        b'{"a": 1}',
        b"\x89PNG\r\n",
    ],
    ids=["event", "descriptor", "wrapper", "json", "image"],
)
def test_other_messages_are_refused_as_such(tmp_path, record):
    with pytest.raises(Error, match=r"other.*neither (a )?tf.train.Example nor"):
        seqrecords.load(write(tmp_path / "other", [record]))


def test_two_kinds_under_one_key_are_refused():
    with pytest.raises(Error, match="the key 'a' holds both a FloatList and an Int64List"):
        seqrecords.load(framed(example(a=1), example(a=1.5)))


@pytest.mark.parametrize(
    ("late", "column", "value"),
    [
        (example(id=1, new=b"x", unset=None), "new", b"x"),
        (example(id=[1, 2], unset=None), "id", [1, 2]),
        (example(unset=None), "id", None),
        (example(id=1, unset=b"x"), "unset", b"x"),
        (sequence_example({"id": 1}, steps=[[1]]), "steps", [[1]]),
    ],
    ids=["key", "length", "missing", "kind", "feature list"],
)
def test_a_mismatch_outside_the_sample_names_its_record_and_a_fix_that_works(tmp_path, capsys, late, column, value):
    folder = tmp_path / "data"
    folder.mkdir()
    for number in range(40):  # A sample takes every second file.
        (folder / f"{number:02d}").write_bytes(framed(example(id=1, unset=None), *[late] * (number == 39)))
    for read in (seqrecords.Dataset.to_arrow, lambda data: list(data.batches(8))):
        with pytest.raises(Error, match=f"39, record 1, column {column}: .*describe PATH --scan --format json"):
            read(seqrecords.load(folder))
    assert describe.main([str(folder), "--scan", "--format", "json"]) == 0
    (tmp_path / "spec.json").write_text(capsys.readouterr().out)
    assert rows_of(folder, spec=tmp_path / "spec.json")[40][column] == value


def test_where_chooses_among_folders(tmp_path):
    for day in (1, 2, 10):
        write(tmp_path / f"day={day}" / "part-0", [example(id=day)])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "day=1" / ".part-0.crc").write_bytes(b"crc")
    assert rows_of(tmp_path, where=pc.field("day") > 1) == [{"id": 10, "day": 10}, {"id": 2, "day": 2}]
    assert rows_of(tmp_path, where=pc.field("day") > 10) == []


def test_a_file_that_is_not_a_tfrecord_file_is_named(tmp_path):
    write(tmp_path / "a.tfrecord", [example(id=1)])
    (tmp_path / "dataset_info.json").write_text('{"name": "some dataset"}')
    with pytest.raises(Error, match=r"dataset_info.json, byte 0: .* not a TFRecord file"):
        rows_of(tmp_path)
    assert rows_of(tmp_path / "*.tfrecord") == [{"id": 1}]


def test_one_large_gzip_member_is_streamed_once_in_bounded_memory(tmp_path, monkeypatch):
    blob = bytes(100_000)
    with tf.io.TFRecordWriter(str(tmp_path / "large"), tf.io.TFRecordOptions("GZIP", compression_level=1)) as writer:
        for n in range(1000):
            writer.write(example(id=n, blob=blob))
    starts, read_chunks = [], blocks.read_chunks
    monkeypatch.setattr(blocks, "read_chunks", lambda *a, **k: starts.append(a[2]) or read_chunks(*a, **k))
    # Allocate with NumPy, because tracemalloc can see those allocations.
    monkeypatch.setattr("readers.tfrecord.decompress.allocate", lambda size: np.empty(size + 64, np.uint8)[:size])
    tracemalloc.start()
    try:
        data = seqrecords.load(tmp_path, columns=["id"])
        ids = [n for batch in data.shuffle(0, buffer_bytes=4 << 20).batches(16) for n in batch["id"].tolist()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(ids) == list(range(1000)) != ids
    assert starts == [0]
    assert 4e6 < peak < 60e6
    assert data[999] == {"id": 999}


def test_keys_that_were_not_asked_for_may_hold_anything(tmp_path, monkeypatch):
    records = [example(label=0, mixed=1), example(label=1, mixed=b"x"), sequence_example({"label": 2}, mixed=[[0.5]])]
    write(tmp_path / "a", records)
    write(tmp_path / "b", [example(label=3, late=1)])
    with pytest.raises(Error, match="name them in columns="):
        seqrecords.load(tmp_path)
    monkeypatch.setattr(infer, "SAMPLE_FILES", 1)
    expected = [{"label": n} for n in range(4)]
    data = seqrecords.load(tmp_path, columns=["label"])
    assert data.to_arrow().to_pylist() == rows_of(tmp_path, columns=["label"], spec=data.spec) == expected
    assert [batch["label"].tolist() for batch in data.batches(4)] == [[0, 1, 2, 3]]
    with pytest.raises(Error, match="the key 'mixed'"):
        seqrecords.load(tmp_path, columns=["label", "mixed"])
    with pytest.raises(Error, match="there is no column 'lable'; the columns are label, mixed"):
        seqrecords.load(tmp_path, columns=["lable"])
    for options in ({"columns": ["late"]}, {"columns": ["label"], "types": {"late": "int8"}}):
        with pytest.raises(Error, match=r"no column 'late'.*inferred from a sample.*--scan"):
            seqrecords.load(tmp_path, **options)
