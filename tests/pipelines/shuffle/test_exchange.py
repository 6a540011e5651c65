"""--shuffle on each engine, from DataFrames and PCollections, and when something fails."""

import errno
import itertools
import os
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqrecords
import seqrecords.spark
from seqcodecs import Error
from seqrecords.beam import WriteRecords
from seqrecords.shuffle import groups, spill
from seqrecords.shuffle.runs import Run
from tests.helpers.converting import contents, convert, ids, parquet, rows, tree
from tests.helpers.shuffle.plain import in_order, small_parts, small_runs  # noqa: F401
from tests.services.beam_pipelines import counters, new_pipeline
from tests.services.killing import kill  # noqa: F401
from tests.services.spark_sessions import spark  # noqa: F401

# ruff: noqa: F811 (fixtures)

FOLDERS = {"partition_by": "day", "split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}


@pytest.fixture(params=["local", "spark", "beam"])
def engine(request):
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


@pytest.fixture
def source(tmp_path, small_parts):
    """It has four parts. The rows 7 and 41 do not fit float32."""
    table = rows(0, 60).append_column("x", [[1e300 if i in (7, 41) else 0.5 for i in range(60)]])
    return parquet(tmp_path / "in.parquet", table, row_group_size=15)


def is_mixed(values):
    """Whether these numbers have about the descents of a random order, and no trend."""
    return 0.4 < np.mean(np.diff(values) < 0) < 0.6 and abs(np.corrcoef(values, range(len(values)))[0, 1]) < 0.2


@pytest.mark.parametrize("engine", ["spark", "beam"], indirect=True)
@pytest.mark.parametrize(
    "options",
    [{"shards": 3, **FOLDERS}, pytest.param({"shard_size": 1000, "workers": 1}, marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_every_engine_writes_the_same_bytes(engine, options, source, tmp_path, monkeypatch):
    def uneven(table):
        return table.take([row for row, i in enumerate(table["id"].to_pylist()) for _ in range(i % 4)])

    monkeypatch.setattr(groups, "_MIN_GROUP_BYTES", 3000)
    convert(source, tmp_path / "expected", shuffle=9, transform=uneven, **options)
    convert(source, tmp_path / "found", shuffle=9, transform=uneven, engine=engine, **options)
    assert tree(tmp_path / "found") == tree(tmp_path / "expected")


def test_a_bad_row_is_an_error_or_is_set_aside_and_moves_no_other(engine, source, tmp_path):
    out, options = tmp_path / "out", {"shuffle": 2, "doubles": "float32", "engine": engine, "shards": 2}
    with pytest.raises(Error, match=r"^\S+in.parquet, row (7|41), column x: 1e\+300 does not fit float32[^\n]*$"):
        convert(source, out, **options)
    assert not out.exists()
    convert(source, out, bad_rows=tmp_path / "bad", **options)
    assert ids(out) == [i for i in in_order(range(60), 2) if i not in (7, 41)]
    assert pq.read_table(tmp_path / "bad")["_row"].to_pylist() == [7, 41]
    assert not (out / "_work").exists()


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.slow)], indirect=True)
def test_the_driver_does_not_hold_the_counts_of_every_part(engine, tmp_path, small_parts):
    """For this many shards, the counts of each of the 60 parts take 2 MB."""
    source = parquet(tmp_path / "in.parquet", rows(0, 60), row_group_size=1)
    convert(rows(0, 1), tmp_path / "imports", shuffle=0, engine=engine)
    tracemalloc.start()
    try:
        convert(source, tmp_path / "out", shuffle=0, shards=20_000, engine=engine, workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ids(tmp_path / "out") == in_order(range(60), 0)
    assert peak < 60_000_000


def test_bad_rows_of_a_stream_move_no_other(source, tmp_path):
    batches = iter(pq.read_table(source).to_batches(1))
    convert(batches, tmp_path / "out", shuffle=2, doubles="float32", bad_rows=tmp_path / "bad")
    assert ids(tmp_path / "out") == [i for i in in_order(range(60), 2) if i not in (7, 41)]


def test_a_dataframe_is_computed_once_and_mixed_across_its_partitions(spark, tmp_path):
    computed = spark.sparkContext.accumulator(0)

    def count(batches):
        for batch in batches:
            computed.add(len(batch))
            yield batch

    frame = spark.range(0, 601, 1, 3).mapInArrow(count, "id long").selectExpr("id", "IF(id = 600, 1e300, rand()) AS x")
    options = {"shuffle": 1, "shards": 4, "doubles": "float32", "bad_rows": tmp_path / "bad"}
    spec = seqrecords.spark.write(frame, tmp_path / "out", **options)
    assert [shard.rows for shard in spec.shards] == [150] * 4
    assert sorted(ids(tmp_path / "out")) == list(range(600))
    assert is_mixed(ids(tmp_path / "out"))
    assert pq.read_table(tmp_path / "bad")["id"].to_pylist() == [600]
    assert computed.value == 601
    assert not spark.sparkContext._jsc.getPersistentRDDs()


@pytest.mark.slow
def test_the_data_source_names_the_way_that_works(spark, tmp_path):
    seqrecords.spark.register(spark)
    with pytest.raises(Exception, match=r"no option shuffle; use seqrecords\.spark\.write"):
        spark.range(3).write.format("tfrecord").option("shuffle", 1).mode("append").save(str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_a_pcollection_is_mixed_across_its_bundles(tmp_path):
    def write(**options):
        pipeline = new_pipeline()
        tables = [pa.table({"id": range(n, n + 500), "x": [0.5] * 500}) for n in range(0, 2000, 500)]
        tables.append(pa.table({"id": [-1], "x": [1e300]}))
        options |= {"shuffle": 1, "shards": 4, "doubles": "float32", "bad_rows": tmp_path / "bad"}
        pipeline | beam.Create(tables) | WriteRecords(tmp_path / "out", **options)
        return counters(pipeline.run())

    assert write()["rows_written"] == 2000
    found = ids(tmp_path / "out")
    assert sorted(found) == list(range(2000))
    assert is_mixed(found)
    assert [shard.rows for shard in seqrecords.load(tmp_path / "out").spec.shards] == [500] * 4
    assert pq.read_table(tmp_path / "bad")["id"].to_pylist() == [-1]
    write(mode="ignore")
    assert ids(tmp_path / "out") == found


def test_an_empty_pcollection_gives_an_empty_dataset(tmp_path):
    with pytest.warns(UserWarning, match="an empty dataset"), new_pipeline() as pipeline:
        pipeline | beam.Create([]) | WriteRecords(tmp_path / "out", pa.schema({"id": pa.int64()}), shuffle=0)
    assert ids(tmp_path / "out") == []


def test_an_empty_dataframe_gives_an_empty_dataset(spark, tmp_path):
    with pytest.warns(UserWarning, match="an empty dataset"):
        assert not seqrecords.spark.write(spark.range(3).where("false"), tmp_path / "out", shuffle=0).shards


def test_an_exchange_that_brings_other_records_commits_nothing(source, tmp_path, monkeypatch):
    sort = Run.sort

    def repeat_one(runs):
        run = sort(runs)
        return Run(run.destination, run.keys, run.frames[np.maximum(np.arange(len(run)), 1)])

    monkeypatch.setattr(Run, "sort", repeat_one)
    with pytest.raises(Error, match=r"not those that were encoded.*Nothing is committed"):
        convert(source, tmp_path / "out", shuffle=0)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("as_stream", [False, True])
def test_a_full_disk_keeps_the_old_data_and_leaves_nothing(source, tmp_path, monkeypatch, small_runs, as_stream):
    out = tmp_path / "out"
    convert(rows(100, 103), out)
    before = tree(out)
    monkeypatch.setattr(spill, "open", lambda path, mode: open("/dev/full", mode), raising=False)  # noqa: SIM115
    with pytest.raises(Error, match=rf"{os.strerror(errno.ENOSPC)}.*Nothing is committed"):
        convert(pq.read_table(source).to_reader() if as_stream else source, out, shuffle=0, mode="overwrite")
    assert tree(out) == before


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_old_data_or_the_new_and_the_next_run_leaves_nothing(kill, source, tmp_path):
    options = {"mode": "overwrite", "shuffle": 3, "shards": 2}
    convert(source, tmp_path / "expected", **options)
    for step in itertools.count():
        out = tmp_path / str(step)
        convert(rows(100, 103), out)
        if kill(step, source, str(out), options) is None:
            break
        assert ids(out) in ([100, 101, 102], in_order(range(60), 3))
        convert(source, out, **options)
        assert contents(out) == contents(tmp_path / "expected")
    assert step > 8


def test_a_stopped_plain_run_gives_no_shard_to_a_shuffled_one(source, tmp_path):
    with mock.patch("seqrecords.conversion.commit", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "out")
    convert(source, tmp_path / "out", shuffle=0)
    assert ids(tmp_path / "out") == in_order(range(60), 0)


def test_the_spill_has_no_name_on_any_store(store, source, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    read, left = spill.Spill.read, []

    def look_and_read(*arguments):
        left.append([*Path(tmp_path / "tmp").iterdir(), *(path for path in store.files() if path.endswith(".tmp"))])
        return read(*arguments)

    monkeypatch.setattr(spill.Spill, "read", look_and_read)
    convert(source, store, shuffle=0)
    assert left == [[]]
    assert ids(store) == in_order(range(60), 0)
