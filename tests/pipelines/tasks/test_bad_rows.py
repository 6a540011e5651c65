"""With --bad-rows, each input row is either in the dataset or in the folder of bad rows, exactly once."""

import tempfile
from decimal import Decimal
from pathlib import Path
from unittest import mock

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

import seqrecords
from seqcodecs import Error
from seqrecords.job import misfits
from seqrecords.tasks import run
from tests.helpers.converting import convert, history, ids, parquet, parts_written
from tests.services.beam_pipelines import new_pipeline
from tests.services.killing import kill  # noqa: F401
from tests.services.spark_sessions import spark  # noqa: F401

# ruff: noqa: F811 (fixtures)

OPTIONS = {"types": {"user": "int8"}, "shape": {"xy": (2,)}, "doubles": "float32"}
FAULTS = {"user": "300", "xy": [1.0], "big": 1e300}
BAD = {3: "user", 4: "xy", 17: "big", 39: "xy"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_table(count=40, bad=BAD):
    rows = [{"id": i, "user": str(i % 9), "xy": [0.5, float(i)], "big": 1.0} for i in range(count)]
    for row, column in bad.items():
        rows[row][column] = FAULTS[column]
    return pa.Table.from_pylist(rows)


def assert_divided(output="out", folder="bad", bad=BAD, count=40):
    assert sorted(ids(output)) == [i for i in range(count) if i not in bad]
    rejected = pq.read_table(folder).sort_by("id")
    assert (
        rejected.select(make_table().column_names).to_pylist() == make_table(count, bad).take(sorted(bad)).to_pylist()
    )
    assert [error.partition(":")[0] for error in rejected["_error"].to_pylist()] == [
        f"column {bad[i]}" for i in sorted(bad)
    ]
    assert history(output)[-1]["bad_rows"] == len(bad)
    return rejected


@pytest.mark.parametrize("kind", ["table", "parquet", "arrow", "records", "stream"])
def test_every_kind_of_input_is_divided(kind, capsys):
    source = table = make_table()
    if kind == "parquet":
        source = parquet("in.parquet", table, row_group_size=7)
    elif kind == "arrow":
        feather.write_feather(table, source := "in.arrow")
    elif kind == "records":
        convert(table, source := "in")
    elif kind == "stream":
        source = iter(table.to_batches(6))
    convert(source, "out", bad_rows="bad", quiet=False, **OPTIONS)
    rejected = assert_divided()
    assert rejected["_row"].to_pylist() == sorted(BAD)
    assert kind != "parquet" or set(rejected["_source"].to_pylist()) == {"in.parquet"}
    assert "Set aside 4 bad rows in" in capsys.readouterr().out


@pytest.mark.parametrize("way", ["spark", "beam", "frame", "data source", "collection"])
def test_every_engine_divides_the_rows(way, request, tmp_path):
    source = parquet(tmp_path / "in.parquet", make_table(), row_group_size=7)
    output, options = tmp_path / "out", OPTIONS | {"bad_rows": "bad"}
    session = None if way in ("beam", "collection") else request.getfixturevalue("spark")
    if way == "frame":
        seqrecords.spark.write(session.read.parquet(source), output, shards=3, transform=lambda table: table, **options)
    elif way == "data source":
        seqrecords.spark.register(session)
        flags = {"types": "user=int8", "shape": "xy=2", "doubles": "float32", "bad_rows": str(tmp_path / "bad")}
        session.read.parquet(source).write.format("tfrecord").options(**flags).mode("append").save(str(output))
    elif way == "collection":
        with new_pipeline() as pipeline:
            pipeline | beam.Create(make_table().to_pylist()) | seqrecords.beam.WriteRecords(output, **options)
    else:
        convert(source, output, engine=way, shards=3, **options)
    if way == "frame":  # What the transform returned has its types.
        assert sorted(pq.read_table("bad")["id"].to_pylist()) == [*BAD]
        assert len(ids("out")) == 36
    else:
        assert_divided()


@settings(max_examples=40)
@given(st.dictionaries(st.integers(0, 59), st.sampled_from(list(FAULTS)), min_size=1, max_size=59), st.integers(1, 3))
def test_any_rows_may_be_bad(bad, shards):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(misfits, "_MAX_PROBED_ROWS", 8):
        convert(make_table(60, bad), f"{folder}/out", bad_rows=f"{folder}/bad", shards=shards, **OPTIONS)
        assert assert_divided(f"{folder}/out", f"{folder}/bad", bad, 60)["_row"].to_pylist() == sorted(bad)


def test_rows_that_do_not_fit_the_spec_of_a_dataset_are_set_aside_in_any_type():
    def table(values):
        count = len(values)
        others = {
            "kind": pa.array(["a"] * count).dictionary_encode(),
            "view": pa.array(["v"] * count, pa.string_view()),
            "views": pa.array([[1]] * count, pa.list_view(pa.int8())),
            "pair": pa.array([[1, 2]] * count, pa.list_(pa.int8(), 2)),
            "attrs": pa.array([[("k", 1)]] * count, pa.map_(pa.string(), pa.int8())),
        }
        return pa.table({"id": range(count), "steps": values, **others})

    convert(table([[[1, 2]], [[3, 4], [5, 6]]]), "out")
    appended = table([[[1, 2], [None, 3]], [[7, 8]], None, [[1], [2]]])
    convert(appended, "out", mode="append", bad_rows="bad")
    assert list(seqrecords.load("out"))[-1] == appended.to_pylist()[1]
    assert pq.read_table("bad", columns=appended.column_names).to_pylist() == [
        appended.to_pylist()[i] for i in (0, 2, 3)
    ]


def test_a_transformed_row_has_no_number():
    def shorten(table):
        return table.filter(pc.field("id") > 3)

    convert(make_table(bad={2: "user", 4: "xy"}), "out", transform=shorten, bad_rows="bad", **OPTIONS)
    rejected = pq.read_table("bad", columns=["id", "_row", "user", "_input_user"]).sort_by("id")
    assert rejected.to_pydict() == {"id": [2, 4], "_row": [2, None], "user": [None, 4], "_input_user": ["300", None]}
    assert len(seqrecords.load("bad").to_arrow()) == 2
    assert ids("out") == list(range(5, 40))


def test_past_the_limit_of_the_whole_job_nothing_is_committed():
    convert(make_table(bad={}), "out", **OPTIONS)
    for engine in ("local", "beam"):
        with pytest.raises(Error, match=r"more than 3 rows do not fit.*nothing is committed.*row \d+, column"):
            convert(
                make_table(),
                "out",
                mode="overwrite",
                shards=4,
                engine=engine,
                bad_rows="bad",
                max_bad_rows=3,
                **OPTIONS,
            )
        assert (len(ids("out")), Path("bad").exists(), Path("out/_work").exists()) == (40, False, False)
    convert(make_table(), "out", mode="overwrite", shards=4, bad_rows="bad", max_bad_rows=4, **OPTIONS)
    assert_divided()
    convert(make_table(bad={}), "out", mode="overwrite", bad_rows="bad", **OPTIONS)
    assert not list(Path("bad").iterdir())


@pytest.mark.parametrize("column", FAULTS)
@pytest.mark.parametrize("as_source", [lambda table: parquet("in.parquet", table), lambda table: iter([table])])
def test_without_the_option_the_error_mentions_it(column, as_source):
    with pytest.raises(Error, match=f"row 5, column {column}: .*--bad-rows DIR"):
        convert(as_source(make_table(bad={5: column})), "out", **OPTIONS)


def test_a_resumed_run_has_the_bad_rows_of_the_finished_parts():
    source = parquet("in.parquet", make_table(), row_group_size=10)
    options = OPTIONS | {"shards": 4, "workers": 1, "bad_rows": "bad"}
    close = run.PartWriter.close
    with mock.patch.object(run.PartWriter, "close", autospec=True) as closing:
        closing.side_effect = lambda writer: close(writer) if closing.call_count < 4 else 1 / 0
        with pytest.raises(ZeroDivisionError):
            convert(source, "out", **options)
    with parts_written() as numbers:
        convert(source, "out", **options)
    assert numbers == [3]
    assert_divided()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_kill_at_any_step_loses_and_repeats_no_bad_row(kill, tmp_path):
    source = parquet(tmp_path / "in.parquet", make_table())
    for step in range(0, 200, 3):
        options = OPTIONS | {"shards": 2, "mode": "append", "bad_rows": str(tmp_path / f"bad{step}")}
        if kill(step, source, tmp_path / f"out{step}", options) is None:
            break
        convert(source, f"out{step}", **options)
        assert_divided(f"out{step}", f"bad{step}")
    assert 9 < step < 198


def test_bad_rows_go_to_any_store(store):
    convert(make_table(), "out", bad_rows=store, **OPTIONS)
    assert ids(store) == list(BAD)


@pytest.mark.parametrize("folder", ["out/bad", "in/bad", "in"])
def test_a_folder_that_would_be_read_as_data_is_refused(folder):
    parquet("in/a.parquet", make_table())
    with pytest.raises(Error, match=r"is in the (in|out)put"):
        convert("in", "out", bad_rows=folder, **OPTIONS)
    convert("in", "out", bad_rows="in/_bad", **OPTIONS)


def rejected_ids():
    return sorted(pq.read_table("bad")["id"].to_pylist())


def test_a_file_with_only_bad_rows_is_set_aside_once_and_counted():
    table = make_table(3, {1: "xy"})
    for row in range(3):
        parquet(f"in/{row}.parquet", table.slice(row, 1))
        convert("in", "out", mode="append", bad_rows="bad", **OPTIONS)
    assert (ids("out"), rejected_ids()) == ([0, 2], [1])
    assert [entry["bad_rows"] for entry in history("out")] == [0, 1, 0]
    with pytest.warns(UserWarning, match="already appended"):
        convert("in/1.parquet", "out", mode="append", bad_rows="bad", **OPTIONS)


def test_appends_whose_rows_are_all_bad_in_the_same_way_keep_their_own():
    table = make_table(3, {1: "xy", 2: "xy"})
    for row in range(3):
        convert(table.slice(row, 1), "out", mode="append", bad_rows="bad", **OPTIONS)
    assert (ids("out"), rejected_ids()) == ([0], [1, 2])


def test_replacing_a_partition_replaces_its_bad_rows():
    def write(day, bad, mode="overwrite-partitions"):
        table = make_table(6, bad).append_column("day", [[day] * 6])
        convert(table, "out", mode=mode, partition_by="day", bad_rows="bad", **OPTIONS)
        return rejected_ids()

    assert [write("a", {0: "xy"}), write("b", {1: "xy", 2: "xy"}, "append")] == [[0], [0, 1, 2]]
    assert [write("b", {2: "xy"}), write("b", {})] == [[0, 2], [0]]


def test_a_column_of_the_input_with_one_of_the_added_names_is_kept():
    convert(make_table(2, {1: "xy"}).append_column("_source", [["a", "b"]]), "out", bad_rows="bad", **OPTIONS)
    assert pq.read_table("bad")["_input__source"].to_pylist() == ["b"]
    with pytest.warns(UserWarning, match="empty dataset"):
        convert("bad", "again", bad_rows="worse", **OPTIONS)
    assert pq.read_table("worse").column_names == pq.read_table("bad").column_names


@pytest.mark.parametrize("in_list", [False, True])
@pytest.mark.parametrize(
    ("raw", "type_"),
    [
        (pa.array([b"a", b"b", b"\xff"]), pa.string()),
        (pa.array(map(Decimal, [1, 2, 10**12]), pa.decimal128(20, 0)), pa.decimal128(3, 0)),
        (pa.array([1, 2, -1], pa.int32()), pa.time32("ms")),
    ],
)
def test_a_value_that_its_type_does_not_allow_is_kept_and_can_be_read(raw, type_, in_list):
    column = raw.view(type_)
    if in_list:
        raw, column = (pa.ListArray.from_arrays([0, 1, 2, 3], array) for array in (raw, column))
    convert(make_table(3, {1: "xy"}).append_column("odd", column), "out", bad_rows="bad", shape={"xy": (2,)})
    rejected = pq.read_table("bad", columns=["odd", "_input_odd"]).to_pydict()
    assert rejected == {"odd": [column[1].as_py(), None], "_input_odd": [None, raw[2].as_py()]}
    assert len(seqrecords.load("bad").to_arrow()) == 2


def test_a_column_of_only_nulls_gets_the_type_of_the_dataset():
    convert(pa.table({"id": [0], "xy": [[0.5, 1.0]]}), "out")
    convert(pa.table({"id": [1], "xy": [None]}), "out", mode="append", bad_rows="bad")
    assert pq.read_table("bad")["xy"].type == pa.list_(pa.float64())
