"""seqrecords.spark.cache."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.converting import parquet, rows
from tests.services.spark_sessions import spark  # noqa: F401

# ruff: noqa: F811


def frame(spark):
    return spark.range(0, 12, 1, 2).selectExpr("id", "CAST(sequence(id, id + 9) AS array<float>) AS v")


def reshape(rows):
    rows["v"] = rows["v"].map(lambda v: v.reshape(2, 5))
    rows["id"] += 10000
    return rows


def test_batches_have_static_shapes_also_after_a_pandas_function(spark, tmp_path):
    values = np.arange(12)[:, None] + np.arange(10)
    with seqrecords.spark.cache(frame(spark), tmp_path) as data:
        assert isinstance(data, seqrecords.Dataset)
        plain = data.batches(4).to_tensorflow()
        assert plain.element_spec["v"].shape.as_list() == [None, 10]
        np.testing.assert_array_equal(np.concatenate([batch["v"] for batch in plain]), values)
        mapped = data.map(reshape, format="pandas").batches(4).to_tensorflow()
        assert mapped.element_spec["v"].shape.as_list() == [None, 2, 5]
        np.testing.assert_array_equal(np.concatenate([batch["v"] for batch in mapped]), values.reshape(12, 2, 5))
        assert np.concatenate([batch["id"] for batch in mapped]).tolist() == list(range(10000, 10012))
        assert len(pickle.loads(pickle.dumps(data))) == 12
    assert os.listdir(tmp_path) == []


@pytest.mark.integration
def test_the_same_function_serves_as_a_transform(spark, tmp_path):
    seqrecords.spark.write(frame(spark), tmp_path / "out", transform=reshape, transform_format="pandas", quiet=True)
    batch = next(iter(seqrecords.load(tmp_path / "out").batches(4)))
    assert batch["v"].shape == (4, 2, 5)
    assert batch["id"].tolist() == [10000, 10001, 10002, 10003]


def test_one_plan_is_stored_once_and_kept_until_its_last_user_leaves(spark, tmp_path):
    (tmp_path / "mine").mkdir()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: seqrecords.spark.cache(frame(spark), tmp_path), range(2))
    (stored,) = tmp_path.glob("seqrecords-cache-*")
    with first:
        with first.shuffle(0):
            pass
        (stored / "notes.txt").write_text("mine too")
    with pytest.raises(Error, match="call cache again"), first:
        pass
    with second:
        assert second.to_arrow()["id"].to_pylist() == list(range(12))
    assert {path.name for path in tmp_path.rglob("*")} == {"mine", stored.name, "notes.txt"}


@pytest.mark.integration
def test_other_names_or_files_are_another_plan(spark, tmp_path):
    cache, table = seqrecords.spark.cache, str(tmp_path / "table")
    spark.range(1).write.parquet(table)
    with (
        cache(spark.read.parquet(table), tmp_path) as old,
        cache(spark.read.parquet(table).toDF("n"), tmp_path) as named,
    ):
        spark.range(5, 6).write.parquet(table, mode="overwrite")
        with cache(spark.read.parquet(table), tmp_path) as new:
            assert [*old, *named, *new] == [{"id": 0}, {"n": 0}, {"id": 5}]


def test_a_file_that_was_written_again_under_its_name_is_another_plan(spark, tmp_path):
    path = parquet(tmp_path / "a b.parquet", rows(0, 2))
    with seqrecords.spark.cache(spark.read.parquet(path), tmp_path) as old:
        parquet(path, rows(2, 4))
        with seqrecords.spark.cache(spark.read.parquet(path), tmp_path) as new:
            assert [row["id"] for row in [*old, *new]] == [0, 1, 2, 3]


def test_a_failed_write_leaves_nothing(spark, tmp_path):
    with pytest.raises(Exception, match="on purpose"):
        seqrecords.spark.cache(spark.range(2).selectExpr("IF(id = 1, raise_error('on purpose'), id) AS id"), tmp_path)
    assert os.listdir(tmp_path) == []
