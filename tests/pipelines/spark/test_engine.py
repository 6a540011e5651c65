"""The Spark engine in a running session, and Parquet that Spark wrote."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error
from tests.services.spark_frames import RICH, ids_in, rich_frame, rows_in
from tests.services.spark_sessions import spark  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"id": range(40), "x": [1e300 if i == 33 else 0.5 for i in range(40)]}), path, 10)
    return path


def convert(source, output, **options):
    return seqrecords.to_records(source, output, engine="spark", quiet=True, shards=4, **options)


def test_an_error_in_a_worker_keeps_its_type_and_message(spark, table, tmp_path):
    with pytest.raises(Error, match=r"^\S+table.parquet, row 33, column x: 1e\+300 does not fit float32[^\n]*$"):
        convert(table, tmp_path / "out", doubles="float32")
    assert not (tmp_path / "out").exists()


def test_a_task_that_fails_once_is_retried(spark, table, tmp_path):
    def fail_once(rows):
        from pyspark import TaskContext

        if (task := TaskContext.get()) and not task.attemptNumber() and pc.max(rows["id"]).as_py() >= 20:
            (tmp_path / "failed").touch()
            raise OSError("the first attempt")
        return rows

    convert(table, tmp_path / "out", transform=fail_once)
    assert (tmp_path / "failed").exists()
    assert [row["id"] for row in seqrecords.load(tmp_path / "out")] == list(range(40))
    assert len(list((tmp_path / "out").glob("part-*"))) == 4


def test_a_task_that_always_fails_gives_its_cause_without_sparks_trace(spark, table, tmp_path):
    def fail(rows):
        if pc.max(rows["id"]).as_py() == 39:
            raise OSError('no "luck"')
        return rows

    with pytest.raises(Error, match=r'^\S+table.parquet, rows \d+ to 39: fail raised OSError[^\n]*no "luck"[^\n]*$'):
        convert(table, tmp_path / "out", transform=fail, workers=1)


def test_a_spark_task_is_sent_only_its_own_rows_of_a_table(spark, tmp_path, monkeypatch):
    from pyspark import SparkContext

    sent, parallelize = [], SparkContext.parallelize
    monkeypatch.setattr(
        SparkContext, "parallelize", lambda sc, items, n: sent.extend(items) or parallelize(sc, items, n)
    )
    table = pa.table({"id": np.arange(4000), "blob": [b"x" * 4000] * 4000})
    convert(table, tmp_path / "out")
    assert ids_in(tmp_path / "out") == list(range(4000))
    assert len(sent) == 2
    assert all(len(pickle.dumps(share)) < 0.9 * table.nbytes for share in sent)


@pytest.mark.parametrize("legacy", ["false", "true"])
def test_parquet_written_by_spark_converts_to_equal_rows(spark, tmp_path, legacy):
    spark.conf.set("spark.sql.parquet.writeLegacyFormat", legacy)
    try:
        frame = rich_frame(spark).selectExpr("*", "IF(id = 1, NULL, 'a/b=' || id) AS key", "array(id, 7) AS packed")
        frame.write.partitionBy("key").parquet(str(tmp_path / "table"))
    finally:
        spark.conf.unset("spark.sql.parquet.writeLegacyFormat")
    stored = pq.read_metadata(next((tmp_path / "table").glob("*/*.parquet"))).schema
    assert "INT96" in {column.physical_type for column in stored}
    assert ("packed.array" in {column.path for column in stored}) == (legacy == "true")
    seqrecords.to_records(tmp_path / "table", tmp_path / "out", quiet=True)
    # INT96 has no zone.
    wanted = [
        row
        | {"at": row["at"] and row["at"].replace(tzinfo=None), "key": None if i == 1 else f"a/b={i}", "packed": [i, 7]}
        for i, row in enumerate(RICH)
    ]
    assert rows_in(tmp_path / "out") == rows_in(tmp_path / "table") == wanted
