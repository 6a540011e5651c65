"""The Spark data source, under its format names tfrecord and tfrecords."""

import os
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.converting import parquet
from tests.helpers.tfrecords import put_ids
from tests.services.spark_frames import RICH, ids_in, rich_frame, rows_in
from tests.services.spark_sessions import spark  # noqa: F401

# ruff: noqa: F811

GZIP, ZLIB = (f"org.apache.hadoop.io.compress.{name}Codec" for name in ("Gzip", "Default"))


@pytest.fixture(scope="module")
def session(spark):
    seqrecords.spark.register(spark)
    return spark


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def save(df, path, mode="append", format="tfrecord", **options):
    df.write.format(format).options(**options).mode(mode).save(str(path))


def load(session, path, schema=None, **options):
    reader = session.read.format("tfrecord").options(**options)
    return (reader.schema(schema) if schema else reader).load(path if isinstance(path, list) else str(path))


def read_here(path, schema=None, **options):
    """Runs the data source's reader in this process, because Spark's Python processes are slow to start."""
    from seqrecords.spark.datasource.reader import infer_schema, make_reader

    options["path"] = str(path)
    reader = make_reader({}, options, schema or infer_schema(options), schema is None)
    return [row for part in reader.partitions() for batch in reader.read(part) for row in batch.to_pylist()]


def write_here(table, path, mode="append", **options):
    """Does the same for the writer. As Spark does, it passes the options as text, with their names in lower case."""
    from seqrecords.spark.datasource.writer import make_writer
    from seqrecords.spark.types import spark_schema

    options = {name.lower(): str(value) for name, value in options.items()} | {"path": str(path)}
    writer = make_writer({}, options, spark_schema(table.schema), mode == "overwrite")
    with mock.patch("pyspark.TaskContext.get", return_value=SimpleNamespace(partitionId=lambda: 0)):
        messages = [writer.write(iter(table.to_batches()))]
    try:
        writer.commit(messages)
    except Error:
        writer.abort(messages)
        raise


def rows(df):
    return df.toArrow().sort_by(df.columns[0]).to_pylist()


def write_foreign(tf, path, records, compression=""):
    """Each record is a context and its feature lists, as dicts of plain lists."""

    def feature(values):
        kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(values[0])]
        return {kind: {"value": values}}

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for context, lists in records:
            steps = {key: {"feature": list(map(feature, values))} for key, values in lists.items()}
            record = tf.train.SequenceExample(
                context={"feature": {key: feature(values) for key, values in context.items()}},
                feature_lists={"feature_list": steps} if steps else None,
            )
            writer.write(record.SerializeToString())


@pytest.mark.integration
def test_a_parser_for_the_connectors_layout_reads_the_output(session, tf, tmp_path):
    frame = session.range(1, 3).selectExpr(
        "int(id) AS id",
        "id / 2 AS ratio",
        "CAST(id / 4 AS decimal(5, 2)) AS price",
        "IF(id = 1, NULL, 'b') AS name",
        "sequence(1, id) AS tags",
        "array_repeat(array(double(id), 0.5d), int(id)) AS frames",
    )
    context = {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "ratio": tf.io.FixedLenFeature([], tf.float32),
        "price": tf.io.FixedLenFeature([], tf.float32),
        "name": tf.io.FixedLenFeature([], tf.string, default_value="absent"),
        "tags": tf.io.RaggedFeature(tf.int64),
    }
    wanted = [
        {"id": 1, "ratio": 0.5, "price": 0.25, "name": b"absent", "tags": [1]},
        {"id": 2, "ratio": 1.0, "price": 0.5, "name": b"b", "tags": [1, 2]},
    ]

    def parsed(folder, compression, parse):
        records = tf.data.TFRecordDataset(sorted(map(str, folder.glob("part-*"))), compression)
        return [{key: tf.reshape(v, v.shape).numpy() for key, v in parse(record).items()} for record in records]

    def parse_sequence(record):
        lists = {"frames": tf.io.FixedLenSequenceFeature([2], tf.float32)}
        first, second = tf.io.parse_single_sequence_example(record, context, lists)
        return first | second

    def plain(found):
        return [
            {key: value if isinstance(value, bytes) else value.tolist() for key, value in row.items()} for row in found
        ]

    save(frame, tmp_path / "sequences", codec=GZIP)
    assert plain(parsed(tmp_path / "sequences", "GZIP", parse_sequence)) == [
        wanted[0] | {"frames": [[1.0, 0.5]]},
        wanted[1] | {"frames": [[2.0, 0.5], [2.0, 0.5]]},
    ]
    save(frame.drop("frames"), tmp_path / "examples", format="tfrecords", recordType="Example", codec=ZLIB)
    assert plain(parsed(tmp_path / "examples", "ZLIB", lambda r: tf.io.parse_single_example(r, context))) == wanted


@pytest.mark.integration
def test_datasets_written_by_seqrecords_keep_their_types(session, tmp_path):
    frame = rich_frame(session)
    save(frame, tmp_path / "out")
    back = load(session, tmp_path / "out")
    assert back.drop("vector", "inner").schema == frame.drop("vector", "inner").schema
    # toArrow fails on a required field under a null struct.
    back = back.withColumn("events", back.events.cast("array<struct<kind: string, n: int>>"))
    assert rows_in(tmp_path / "out") == rows(back) == RICH
    as_vectors = load(session, tmp_path / "out", frame.select("id", "vector", "inner").schema).orderBy("id").collect()
    assert [row.vector and row.vector.toArray().tolist() for row in as_vectors] == [row["vector"] for row in RICH]
    assert [v and v.toArray().tolist() for v in as_vectors[0].inner.vectors] == RICH[0]["inner"]["vectors"]


def test_types_that_spark_lacks_become_the_nearest_spark_type(session, tmp_path):
    table = pa.table(
        {
            "big": pa.array([2**64 - 1], pa.uint64()),
            "pair": pa.array([[200, 1]], pa.list_(pa.uint8(), 2)),
            "kind": pa.array(["a"]).dictionary_encode(),
            "at": pa.array([datetime(2020, 1, 2)], pa.timestamp("ns")),
            "time": pa.array([5], pa.time32("s")),
        }
    )
    seqrecords.to_records(table, tmp_path / "day=7", quiet=True)
    assert rows(load(session, tmp_path)) == [
        {"big": Decimal(2**64 - 1), "pair": [200, 1], "kind": "a", "at": datetime(2020, 1, 2), "time": 5, "day": 7}
    ]


@pytest.mark.integration
def test_append_always_appends_and_a_failed_overwrite_keeps_the_data(session, tmp_path):
    out, frame = tmp_path / "out", session.range(2).selectExpr("id", "id AS key")
    save(frame, out, partitionBy="key")
    save(frame, out)
    before = sorted(os.listdir(out))
    assert "key=1" in before
    with pytest.raises(Exception, match="does not fit float32"):
        save(frame.selectExpr("1e300 AS x"), out, "overwrite", doubles="float32")
    assert sorted(os.listdir(out)) == before
    assert ids_in(out) == [0, 0, 1, 1]
    save(session.range(7, 8), out, "overwrite")
    assert ids_in(out) == [7]


def test_an_overwrite_of_some_partitions_must_say_what_it_means(tmp_path):
    seqrecords.to_records({"id": [0, 1, 2], "key": [0, 1, 2]}, tmp_path, partition_by="key", quiet=True)
    table = pa.table({"id": [11], "key": [1]})
    with pytest.raises(Error, match=r"would remove key=0 .* Give the option partitionOverwriteMode"):
        write_here(table, tmp_path, "overwrite", partitionBy="key")
    write_here(table, tmp_path, "overwrite", partitionOverwriteMode="dynamic")
    assert (ids_in(tmp_path), (tmp_path / "_SUCCESS").exists()) == ([0, 2, 11], True)
    write_here(table, tmp_path, "overwrite", replace="key>0")
    for _ in range(2):
        write_here(table, tmp_path, appendId=7)
    assert ids_in(tmp_path) == [0, 11, 11]
    write_here(table, tmp_path, "overwrite", partitionBy="key", partitionOverwriteMode="static")
    assert ids_in(tmp_path) == [11]


def test_a_frame_is_saved_and_loaded(session, tmp_path):
    save(session.range(0, 3, 1, 1), tmp_path, recordType="Example")
    assert rows(load(session, tmp_path, "id long")) == [{"id": 0}, {"id": 1}, {"id": 2}]


def test_other_tools_files_need_no_spec(session, tf, tmp_path):
    first = {"id": [1], "name": [b"a"], "x": [0.5, 1.5]}, {"steps": [[1], [2]]}
    write_foreign(tf, tmp_path / "day=a%2Fb" / "part-r-00000", [first], "ZLIB")
    write_foreign(tf, tmp_path / "day=c" / "data.gz", [({"id": [2], "x": [2.5]}, {})], "GZIP")
    write_foreign(tf, tmp_path / "day=c" / "empty", [])
    assert rows(load(session, tmp_path)) == [
        {"id": 1, "name": b"a", "steps": [[1], [2]], "x": [0.5, 1.5], "day": "a/b"},
        {"id": 2, "name": None, "steps": None, "x": [2.5], "day": "c"},
    ]
    schema = "id int, name string, x array<decimal(3, 1)>, steps array<long>, absent double, day string"
    assert rows(load(session, [str(path) for path in tmp_path.iterdir()], schema, recordType="SequenceExample")) == [
        {"id": 1, "name": "a", "x": [Decimal("0.5"), Decimal("1.5")], "steps": [1, 2], "absent": None, "day": "a/b"},
        {"id": 2, "name": None, "x": [Decimal("2.5")], "steps": None, "absent": None, "day": "c"},
    ]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("x float", "record 0, column x"),
        ("id string", "record 0, column id"),
        ("id byte", "record 1, column id: 300 does not fit"),
        ("steps long", "column steps is a feature list"),
        ("x array<array<float>>", "column x is a plain feature"),
        ("steps array<long>", "record 0, column steps"),
        ("ID long", "the schema has ID, and the records have id"),
        ("x array<float> not null", "record 1, column x: it is null or missing"),
    ],
)
def test_a_schema_that_does_not_fit_is_an_error(session, tf, tmp_path, schema, message):
    from pyspark.sql.types import StructType

    write_foreign(tf, tmp_path / "data", [({"id": [1], "x": [0.5, 1.5]}, {"steps": [[1, 2]]}), ({"id": [300]}, {})])
    with pytest.raises(Error, match=message):
        read_here(tmp_path, StructType.fromDDL(schema))


@pytest.mark.parametrize("schema", ["n boolean", "x decimal(9,0)", "x float", "t date", "N long"])
def test_a_schema_that_would_change_a_converted_value_is_an_error(session, tmp_path, schema):
    from pyspark.sql.types import StructType

    table = pa.table({"n": [2, 3], "x": [0.4, 1e300], "t": pa.array([1, 2], pa.timestamp("us", "UTC"))})
    seqrecords.to_records(table, tmp_path, quiet=True)
    with pytest.raises(Error, match=rf"(column|has) {schema[0]}\b"):
        read_here(tmp_path, StructType.fromDDL(schema))


def test_nanoseconds_can_be_read_as_long(session, tmp_path):
    seqrecords.to_records(pa.table({"t": pa.array([1], pa.timestamp("ns"))}), tmp_path, quiet=True)
    assert read_here(tmp_path, session.range(1).toDF("t").schema) == [{"t": 1}]


def test_a_key_that_the_sample_missed_is_an_error(session, tf, tmp_path):
    for number in range(70):
        write_foreign(tf, tmp_path / f"{number:02}", [({"id": [number]} | ({"rare": [1]} if number == 1 else {}), {})])
    with pytest.raises(Error, match=r"01, record 0.*rare.*inferred from a sample"):
        read_here(tmp_path)


def test_a_truncated_shard_is_an_error(session, tmp_path):
    spec = seqrecords.to_records(pa.table({"id": [1, 2]}), tmp_path / "out", quiet=True)
    os.truncate(tmp_path / "out" / spec.shards[0].path, spec.shards[0].bytes // 2)
    with pytest.raises(Error, match="cut short"):
        read_here(tmp_path / "out")


@pytest.mark.parametrize(("codec", "compression"), [(GZIP, "GZIP"), (ZLIB, "ZLIB")])
def test_byte_arrays_pass_unchanged(session, tf, tmp_path, codec, compression):
    write_here(pa.table({"old": [b"old"]}), tmp_path, recordType="ByteArray")
    frame = session.range(3).selectExpr("binary(repeat('x', int(id))) AS anything")
    save(frame, tmp_path, "overwrite", recordType="ByteArray", codec=codec)
    files = sorted(map(str, tmp_path.glob("part-*")))
    assert list(tf.data.TFRecordDataset(files, compression).as_numpy_iterator()) == [b"", b"x", b"xx"]
    assert len(os.listdir(tmp_path)) == len(files) + 1
    assert rows(load(session, tmp_path, recordType="ByteArray")) == [{"byteArray": b"x" * n} for n in range(3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recordtype": "Tensor"}, "recordType is Example, SequenceExample or ByteArray"),
        ({"codec": "org.apache.hadoop.io.compress.SnappyCodec"}, "codec is GzipCodec or DefaultCodec"),
        ({"shards": "2"}, "repartition the frame"),
        ({"dubles": "float32"}, "is it doubles"),
        ({"recordtype": "ByteArray"}, "one binary column"),
        ({}, "files that seqrecords did not write"),
    ],
)
def test_a_write_that_cannot_be_done_as_asked_is_refused(session, tmp_path, options, message):
    from seqrecords.spark.datasource.writer import make_writer

    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(Error, match=message):
        make_writer({}, options | {"path": str(tmp_path)}, session.range(1).schema, True)
    assert os.listdir(tmp_path) == ["mine.txt"]


def test_an_option_that_would_choose_other_files_is_refused(session, tmp_path):
    with pytest.raises(Error, match="no option pathglobfilter"):
        read_here(tmp_path, pathglobfilter="*.gz")


def test_an_option_with_an_empty_name_is_refused_like_any_other(session, tmp_path):
    with pytest.raises(Error, match="no option '' for reading"):
        read_here(tmp_path, **{"": "x", "pathglobfilter": "*.gz"})


def test_the_option_types_casts_what_is_written(tmp_path):
    table = pa.table({"id": pa.array([1400000000000000001], pa.decimal128(38, 0)), "x": [1.5]})
    write_here(table, tmp_path / "out", types="x=decimal128(4, 2) id=int64")
    assert repr(rows_in(tmp_path / "out")) == repr([{"id": 1400000000000000001, "x": Decimal("1.50")}])


def test_a_split_of_a_tfds_folder_has_its_declared_types(session):
    folder = Path(__file__).parents[3] / "golden/tfds/episodes"
    found = load(session, folder, input_split="val").toArrow().to_pylist()
    expected = seqrecords.load(folder, split="val").to_arrow().to_pylist()
    assert sorted(found, key=str) == sorted(expected, key=str)


@pytest.mark.integration
def test_only_the_files_that_a_streaming_job_committed_are_read(session, tmp_path):
    parquet(tmp_path / "in/a.parquet", pa.table({"id": [1, 2], "day": ["a b", "c:%d"]}))
    stream = session.readStream.schema("id long, day string").parquet(str(tmp_path / "in")).writeStream
    stream = stream.partitionBy("day").option("checkpointLocation", str(tmp_path / "checkpoint"))
    stream.trigger(availableNow=True).start(str(tmp_path / "sink")).awaitTermination()
    for file in list((tmp_path / "sink").glob("*/part-*")):
        file.with_name("part-00000-failed.c000.snappy.parquet").write_bytes(file.read_bytes())
    expected = rows(session.read.parquet(str(tmp_path / "sink")))
    assert list(seqrecords.load((tmp_path / "sink").rename(tmp_path / "moved"))) == expected
    assert len(expected) == 2


def test_the_reader_follows_the_rules_for_folders(tmp_path):
    for id_, name in enumerate(["Split-train/_0.tfrecord", "Split-train/beam-temp-1/a", "Split-eval/x-00000-of-00002"]):
        put_ids(tmp_path / name, id_)
    assert read_here(tmp_path, input_split="train") == [{"id": 0}]
    for options, message in [({}, "has the splits eval, train"), ({"input_split": "all"}, "lacks x-00001-of-00002")]:
        with pytest.raises(Error, match=message):
            read_here(tmp_path, **options)


def test_rename_and_the_seed_of_a_split_are_options(tmp_path):
    table = pa.table({"id": range(40), "image": [{"encoded": number + 1} for number in range(40)]})
    options = {"split": "a=0.5 b=0.5", "split_by": "key", "split_seed": 3}
    write_here(table, tmp_path / "out", rename="id=key image.encoded=image/encoded", **options)
    table = pa.table({"key": range(40), "image/encoded": range(1, 41)})
    seqrecords.to_records(table, tmp_path / "expected", quiet=True, **options | {"split": {"a": 0.5, "b": 0.5}})
    assert list(seqrecords.load(tmp_path / "out/a")) == list(seqrecords.load(tmp_path / "expected/a"))
