"""seqrecords.spark.write."""

import os
import sys

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands import verify
from seqrecords.spark.shipping import for_workers
from tests.services.spark_frames import RICH, ids_in, rich_frame, rows_in
from tests.services.spark_sessions import spark  # noqa: F401

# ruff: noqa: F811


def write(df, output, **options):
    return seqrecords.spark.write(df, output, **{"quiet": True} | options)


def numbers(spark, start=0, stop=20, partitions=2):
    return spark.range(start, stop, 1, partitions)


def test_every_type_comes_back_whatever_the_sessions_zone(spark, tmp_path, capsys):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        spec = write(rich_frame(spark), tmp_path / "out", quiet=False)
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")
    assert rows_in(tmp_path / "out") == RICH
    assert spec.schema.field("at").type == pa.timestamp("us", "UTC")
    assert "Wrote 3 rows" in capsys.readouterr().out


def test_each_row_is_computed_once_and_keeps_its_order(spark, tmp_path):
    computed = spark.sparkContext.accumulator(0)

    def count(batches):
        for batch in batches:
            computed.add(len(batch))
            yield batch

    spec = write(numbers(spark, partitions=3).mapInArrow(count, "id long"), tmp_path / "out")
    assert computed.value == 20
    assert len(spec.shards) == 3
    assert [row["id"] for row in seqrecords.load(tmp_path / "out")] == list(range(20))


@pytest.mark.parametrize(("chosen", "largest"), [(None, 256), ("700", 700)])
def test_nested_lists_come_in_small_batches_and_the_session_keeps_its_setting(spark, tmp_path, chosen, largest):
    setting = "spark.sql.execution.arrow.maxRecordsPerBatch"

    def add_sizes(batches):
        return (batch.append_column("size", pa.array([len(batch)] * len(batch))) for batch in batches)

    frame = numbers(spark, stop=1000, partitions=1).mapInArrow(add_sizes, "id long, size long")
    if chosen:
        spark.conf.set(setting, chosen)
    try:
        write(frame.selectExpr("*", "array(array(id)) AS x"), tmp_path / "out")
        assert spark.conf.get(setting, None) == chosen
        with pytest.raises(Error, match="partition 0, row 900"):
            write(
                frame.selectExpr("array(IF(id = 900, array(id), array(id, id))) AS x"),
                tmp_path / "no",
                shape={"x": (1, 2)},
            )
        assert spark.conf.get(setting, None) == chosen
    finally:
        spark.conf.unset(setting)
    rows = rows_in(tmp_path / "out")
    assert [row["x"] for row in rows] == [[[i]] for i in range(1000)]
    assert max(row["size"] for row in rows) == largest


def test_columns_shards_and_compression(spark, tmp_path):
    frame = numbers(spark).selectExpr("id", "struct(id AS a, 1 AS b) AS s", "make_ym_interval(1) AS unwanted")
    spec = write(frame, tmp_path / "out", columns=["s.a", "id"], nullable=["unwanted"], shards=5, compression="gzip")
    assert [shard.rows for shard in spec.shards] == [4] * 5
    assert all(shard.path.endswith(".gz") for shard in spec.shards)
    assert rows_in(tmp_path / "out") == [{"s": {"a": i}, "id": i} for i in range(20)]
    with pytest.raises(Error, match="column unwanted has the type interval"):
        write(frame, tmp_path / "other")


def test_splits_and_partitions_are_those_of_the_local_engine(spark, tmp_path):
    frame = numbers(spark).selectExpr("id", "id % 2 AS odd")
    options = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id", "partition_by": "odd", "quiet": True}
    write(frame, tmp_path / "spark", **options)
    seqrecords.to_records(
        pa.Table.from_pylist([row.asDict() for row in frame.collect()]), tmp_path / "local", **options
    )
    for part in ("train/odd=0", "train/odd=1", "eval/odd=0", "eval/odd=1"):
        assert rows_in(tmp_path / "spark" / part) == rows_in(tmp_path / "local" / part)


def test_modes(spark, tmp_path):
    out = tmp_path / "out"
    write(numbers(spark, 0, 2), out)
    with pytest.raises(Error, match="already holds a dataset"):
        write(numbers(spark, 2, 4), out)
    assert write(numbers(spark, 2, 9), out, mode="ignore").rows == 2
    write(numbers(spark, 2, 4), out, mode="append")
    with pytest.raises(Error, match="the same rows"):
        write(numbers(spark, 2, 4, partitions=1), out, mode="append")
    write(numbers(spark, 2, 4, partitions=1), out, mode="append", append_id=7)
    with pytest.raises(Error, match="the input has no rows"):
        write(numbers(spark).limit(0), out, mode="overwrite")
    assert ids_in(out) == [0, 1, 2, 2, 3, 3]


def test_the_sessions_dynamic_overwrite_replaces_only_partitions_that_get_rows(spark, tmp_path):
    seqrecords.to_records({"id": [0, 1], "odd": [0, 1]}, tmp_path, partition_by="odd", quiet=True)
    spark.conf.set("spark.sql.sources.partitionOverwriteMode", "DYNAMIC")
    try:
        write(numbers(spark, 3, 4, partitions=1).selectExpr("id", "id % 2 AS odd"), tmp_path, mode="overwrite")
    finally:
        spark.conf.unset("spark.sql.sources.partitionOverwriteMode")
    assert ids_in(tmp_path) == [0, 3]


def test_a_transform_whose_first_rows_are_dropped(spark, tmp_path):
    def late(table):
        kept = table.filter(pc.field("id") >= 15)
        return {"id": kept["id"], "name": [f"n{value}" for value in kept["id"].to_pylist()]}

    write(numbers(spark), tmp_path / "out", transform=late)
    assert rows_in(tmp_path / "out") == [{"id": i, "name": f"n{i}"} for i in range(15, 20)]


@pytest.mark.integration
def test_workers_follow_the_module_of_a_transform_as_it_changes(spark, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shifting.py").write_text(
        "import shifting_step\ndef shift(table):\n    return {'id': table['id'].to_numpy() + shifting_step.STEP}\n"
    )
    for step in (1, 100):
        (tmp_path / "shifting_step.py").write_text(f"STEP = {step}\n")
        write(numbers(spark), tmp_path / "out", transform="shifting:shift", mode="overwrite")
        assert ids_in(tmp_path / "out") == list(range(step, step + 20))
        del sys.modules["shifting"], sys.modules["shifting_step"]


@pytest.mark.integration
def test_a_retried_task_neither_duplicates_nor_loses_rows(spark, tmp_path):
    def fail_once_midway(batches):
        from pyspark import TaskContext

        retried = TaskContext.get().attemptNumber()
        for batch in batches:
            yield batch[::-1] if retried else batch  # So the two attempts write different shards.
        if not retried:
            raise OSError("the first attempt")

    frame = numbers(spark, stop=60_000).mapInArrow(fail_once_midway, "id long")
    spec = write(frame, tmp_path / "out", shard_size="100kB")
    assert sorted(seqrecords.load(tmp_path / "out").to_arrow()["id"].to_pylist()) == list(range(60_000))
    assert {path.name for path in (tmp_path / "out").glob("part-*")} == {shard.path for shard in spec.shards}


@pytest.mark.parametrize("shuffle", [None, pytest.param(0, marks=pytest.mark.slow)])
def test_an_error_is_raised_even_if_spark_discards_the_attempt_that_met_it(spark, tmp_path, monkeypatch, shuffle):
    def losing_first_attempts(deployment, function):
        def run(batches):
            from pyspark import TaskContext

            results = list(function(batches))
            if not TaskContext.get().attemptNumber():
                raise OSError("the executor is lost")
            yield from results

        return for_workers(deployment, run)

    write(numbers(spark), tmp_path / "out")
    before = seqrecords.load(tmp_path / "out").to_arrow()
    for module in ("dataframe", "shuffle"):
        monkeypatch.setattr(f"seqrecords.spark.{module}.for_workers", losing_first_attempts)
    huge = numbers(spark).selectExpr("IF(id = 13, 1e300, 0.0) AS x")
    with pytest.raises(Error, match=r"^partition 1, row 3, column x: 1e\+300 does not fit float32"):
        write(huge, tmp_path / "out", mode="overwrite", doubles="float32", shuffle=shuffle)
    assert seqrecords.load(tmp_path / "out").to_arrow() == before


def test_a_failure_is_explained_and_keeps_the_old_data(spark, tmp_path):
    out = tmp_path / "out"
    write(numbers(spark), out)
    before = sorted(os.listdir(out))
    huge = numbers(spark).selectExpr("IF(id = 13, 1e300, 0.0) AS x")
    with pytest.raises(Error, match=r"^partition 1, row 3, column x: 1e\+300 does not fit float32[^\n]*$"):
        write(huge, out, mode="overwrite", doubles="float32")
    with pytest.raises(Exception, match="the frame's own fault"):
        write(
            numbers(spark).selectExpr('IF(id = 13, raise_error("the frame\'s own fault"), id) AS id'),
            out,
            mode="overwrite",
        )
    assert sorted(os.listdir(out)) == before
    assert ids_in(out) == list(range(20))


def test_what_is_not_a_bounded_frame_is_refused(spark, tmp_path):
    with pytest.raises(Error, match="takes a Spark DataFrame"):
        write(pa.table({"id": [1]}), tmp_path / "out")
    with pytest.raises(Error, match="foreachBatch"):
        write(spark.readStream.format("rate").load(), tmp_path / "out")
    with pytest.raises(Error, match=r"'id'.* rename one"):
        write(numbers(spark).select("id", "id"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.integration
def test_vectors_stay_sparse_if_their_fields_are_chosen(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    size = 2**18
    rows = [(Vectors.sparse(size, [i, size - 1], [0.5, 2.0]), str(i)) for i in range(20)]
    frame = spark.createDataFrame([*rows, (Vectors.dense(1.5), "20")], ["v", "id"]).coalesce(1)
    frame.write.parquet(source := str(tmp_path / "in"))
    expected = [{"v": {"size": size, "indices": [i, size - 1], "values": [0.5, 2.0]}, "id": i} for i in range(20)]
    expected.append({"v": {"size": None, "indices": None, "values": [1.5]}, "id": 20})

    options = {"columns": ["v.size", "v.indices", "v.values", "id"], "types": {"id": "int8"}}
    assert list(seqrecords.load(source, **options)) == expected
    write(frame, tmp_path / "frame", transform=lambda table: table, **options)
    spec = seqrecords.to_records(source, tmp_path / "files", quiet=True, **options)
    assert rows_in(tmp_path / "frame") == rows_in(tmp_path / "files") == expected
    assert sum(shard.bytes for shard in spec.shards) < 5000
    assert verify.main([str(tmp_path / "files"), "--against", source, "--types", "id=int8"]) == 0


@pytest.mark.integration
def test_rename_and_a_transform_that_depends_on_the_batches(spark, tmp_path):
    options = {"transform": lambda table: table.sort_by([("id", "descending")]), "rename": {"id": "key"}}
    with pytest.raises(Error, match="depends on which rows share a batch"):
        write(numbers(spark), tmp_path / "out", **options)
    write(numbers(spark), tmp_path / "out", per_batch=True, **options)
    assert sorted(row["key"] for row in seqrecords.load(tmp_path / "out")) == list(range(20))
