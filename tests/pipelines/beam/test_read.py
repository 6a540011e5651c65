"""ReadRecords on datasets written by seqrecords, and on other tools' files."""

import gzip
import pickle
import shutil
import struct
import uuid
import zlib
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from apache_beam.io.tfrecordio import _TFRecordUtil

import seqrecords
from seqcodecs import Error
from seqrecords.beam import ReadRecords, WriteRecords, read
from tests.helpers.comparing import assert_same_table
from tests.helpers.messages import Example, FeatureList, SequenceExample
from tests.helpers.tfrecords import feature
from tests.services.beam_pipelines import counters, new_pipeline


@pytest.fixture
def collect(tmp_path_factory):
    def run(path, **options):
        folder = tmp_path_factory.mktemp("tables")
        with new_pipeline() as pipeline:
            tables = pipeline | ReadRecords(path, **options)
            tables | beam.Map(lambda table: (folder / uuid.uuid4().hex).write_bytes(pickle.dumps(table)))
        return [pickle.loads(file.read_bytes()) for file in folder.iterdir()], counters(pipeline.result)

    return run


def framed(messages):
    def crc(data):
        return struct.pack("<I", _TFRecordUtil._masked_crc32c(data))

    records = [message.SerializeToString() for message in messages]
    return b"".join(part + crc(part) for record in records for part in (struct.pack("<Q", len(record)), record))


def example(number, **more):
    features = {name: feature(value) for name, value in {"id": number, **more}.items()}
    return Example(features={"feature": features})


def test_a_large_shard_is_read_in_ranges_of_blocks(tmp_path, collect, monkeypatch):
    table = pa.table({"id": range(350), "blob": [bytes([i % 256]) * 10_000 for i in range(350)]})
    spec = seqrecords.to_records(table, tmp_path, shards=1, quiet=True)
    monkeypatch.setattr(read, "RANGE_BYTES", 600_000)  # This gives more ranges than there are blocks.
    tables, counts = collect(tmp_path)
    assert len(tables) == 4
    assert_same_table(pa.concat_tables(tables).sort_by("id"), table)
    assert (counts["rows_read"], counts["bytes_read"]) == (350, spec.shards[0].bytes)


def test_columns_and_partitions_are_chosen_and_written_again(tmp_path):
    table = pa.table({"id": range(9), "day": list("abc") * 3, "x": [[[0.1], None]] * 9})
    seqrecords.to_records(table, tmp_path / "in", partition_by="day", compression="gzip", quiet=True)
    with new_pipeline() as pipeline:
        tables = pipeline | ReadRecords(tmp_path / "in", columns=["id", "x"], where=pc.field("day") != "b")
        tables | WriteRecords(tmp_path / "out")
    expected = table.filter(pc.field("day") != "b").select(["id", "x"])
    assert_same_table(seqrecords.load(tmp_path / "out").to_arrow().sort_by("id"), expected)


def test_no_pickled_element_or_argument_grows_with_the_dataset(tmp_path):
    def sizes(shards):
        seqrecords.to_records(pa.table({"id": range(shards)}), tmp_path / f"{shards:03}", shards=shards, quiet=True)
        pipeline = new_pipeline()
        pipeline | ReadRecords(tmp_path / f"{shards:03}")
        pieces, decode = pipeline.transforms_stack[0].parts[0].parts
        return max(map(len, pieces.transform._pickles)), len(pickle.dumps(decode.transform.args))

    assert sizes(100) == pytest.approx(sizes(2), abs=10)


def test_other_tools_files_are_detected_by_content(tmp_path, collect):
    def sequence(number):
        steps = [{"float_list": {"value": [0.5] * length}} for length in range(number % 3)]
        context = {"id": feature(number), "raw": feature(b"\xff")}
        return SequenceExample(
            context={"feature": context}, feature_lists={"feature_list": {"x": FeatureList(feature=steps)}}
        )

    files = {"a.gz": bytes, "b.tfrecord": gzip.compress, "c-00000-of-00001": zlib.compress}
    for at, (name, compress) in enumerate(files.items()):
        (tmp_path / name).write_bytes(compress(framed(map(sequence, range(4 * at, 4 * at + 4)))))
        (tmp_path / f"empty-{name}").write_bytes(compress(b""))
    tables, counts = collect(tmp_path)
    assert pa.concat_tables(tables).sort_by("id").to_pylist() == [
        {"id": i, "raw": b"\xff", "x": [[], [[]], [[], [0.5]]][i % 3]} for i in range(12)
    ]
    assert (len(tables), counts["rows_read"]) == (3, 12)


def test_a_record_outside_the_sample_is_an_error_with_its_remedy(tmp_path, collect):
    for number in range(70):  # Not every file is sampled.
        (tmp_path / f"{number:02}").write_bytes(framed([example(0), example(1, late=5) if number == 1 else example(1)]))
    with pytest.raises(Exception, match=r"01, record 1.*late.*--scan"):
        collect(tmp_path)
    tables, _ = collect(tmp_path, spec=seqrecords.load(tmp_path / "01").spec)
    assert pa.concat_tables(tables)["late"].drop_null().to_pylist() == [5]


def test_damage_is_an_error_or_is_counted(tmp_path, collect):
    data = bytearray(framed(map(example, range(3))))
    data[-6] ^= 1
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(Exception, match=r"file, byte \d+"):
        collect(tmp_path)
    with pytest.warns(UserWarning, match="skipped 1"):
        (table,), counts = collect(tmp_path, on_error="skip")
    assert (table["id"].to_pylist(), counts["records_skipped"]) == ([0, 1], 1)


def test_parquet_is_refused(tmp_path):
    pq.write_table(pa.table({"id": [1]}), tmp_path / "file")
    with pytest.raises(Error, match="holds no TFRecords"):
        new_pipeline() | ReadRecords(tmp_path)


def test_types_casts_each_dataset(collect, tmp_path):
    for name, values in (("a", [4]), ("b", [9.0]), ("c", ["7"])):
        seqrecords.to_records(pa.table({"x": values}), tmp_path / name, quiet=True)
    tables, _ = collect(tmp_path, types={"x": "int64"})
    assert pa.concat_tables(tables).sort_by("x") == pa.table({"x": [4, 7, 9]})


def test_a_split_of_a_tfds_folder_is_read_and_counted(tmp_path, collect):
    folder = shutil.copytree(Path(__file__).parents[2] / "golden/tfds/episodes", tmp_path / "episodes")
    tables, _ = collect(folder, split="val")
    found = sorted(pa.concat_tables(tables).to_pylist(), key=lambda row: row["metadata"]["id"])
    assert found == sorted(seqrecords.load(folder, split="val"), key=lambda row: row["metadata"]["id"])
    (folder / "episodes-val.tfrecord-00000-of-00002").write_bytes(b"")
    with pytest.raises(Exception, match=r"holds 0 records, and dataset_info\.json says"):
        collect(folder, split="val")
