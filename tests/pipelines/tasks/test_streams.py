"""Frames, Arrow streams, datasets and iterables as the source of a conversion."""

import pickle
import sys
import threading
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqcodecs.wire import batches
from seqrecords.tasks import stream
from seqrecords.tasks.inputs import TableFragment
from tests.helpers.converting import convert, files, history, ids, parquet, rows, tree

TABLE = rows(0, 60)


def pieces(table, size=7):
    return (table[start : start + size] for start in range(0, len(table), size))


@pytest.fixture
def tiny_batches(monkeypatch):
    """Only the first item gives the schema, and each item is encoded by itself."""
    monkeypatch.setattr(stream, "_HEAD_ITEMS", 1)
    monkeypatch.setattr(batches, "_MAX_GROUP_BATCHES", 1)


class OnlyAStream:
    def __arrow_c_stream__(self, requested_schema=None):
        return TABLE.__arrow_c_stream__(requested_schema)


SOURCES = {
    "pandas": lambda path: TABLE.to_pandas()[::-1][::-1],
    "polars": lambda path: pl.from_arrow(TABLE),
    "lazy polars": pl.scan_parquet,
    "dict": lambda path: TABLE.to_pydict(),
    "duckdb": lambda path: duckdb.connect().read_parquet(path),
    "dataset": ds.dataset,
    "scanner": lambda path: ds.dataset(path).scanner(),
    "reader": lambda path: TABLE.to_reader(7),
    "protocol": lambda path: OnlyAStream(),
    "Dataset": seqrecords.load,
    "list of batches": lambda path: TABLE.to_batches(7),
    "tables": lambda path: pieces(TABLE),
    "dicts": lambda path: (piece.to_pydict() | {"id": piece["id"].to_numpy()} for piece in pieces(TABLE, 1)),
    "list of rows": lambda path: TABLE.to_pylist(),
    "rows": lambda path: iter(TABLE.to_pylist()),
    "frames": lambda path: map(pl.from_arrow, pieces(TABLE)),
    "Batches": lambda path: ({**batch, "day": batch["day"].astype(str)} for batch in seqrecords.load(path).batches(7)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_source_gives_the_rows(kind, tmp_path):
    convert(SOURCES[kind](parquet(tmp_path / "in.parquet", TABLE)), tmp_path / "out")
    assert seqrecords.load(tmp_path / "out").to_arrow().to_pylist() == TABLE.to_pylist()


@pytest.mark.parametrize("wrap", [list, iter])
def test_items_of_only_lists_are_refused_with_two_spellings_that_work(wrap, tmp_path):
    items = [{"ids": [5, 6, 7]}, {"ids": [8, 9]}]
    with pytest.raises(UsageError, match=r"Table.from_pylist\(rows\).*map\(pyarrow.table, batches\)"):
        convert(wrap(items), tmp_path / "out")
    assert convert(pa.Table.from_pylist(items), tmp_path / "rows").rows == 2
    assert convert(map(pa.table, items), tmp_path / "batches").rows == 5
    assert convert(items[0], tmp_path / "columns").rows == 3


def test_rows_get_one_schema_however_they_are_divided(tmp_path):
    items = [{"id": i, "x": 1} for i in range(20)] + [{"ids": [8, 9]}, {"x": 0.5, "point": {"a": 1}}]
    convert(items + items[:20] * 10, tmp_path / "a")
    assert seqrecords.load(tmp_path / "a")[20] == {"id": None, "x": None, "ids": [8, 9], "point": None}
    assert seqrecords.load(tmp_path / "a").to_arrow()["x"].to_pylist() == [1] * 20 + [None, 0.5] + [1] * 200
    convert([{"id": 1, "odd": object()}], tmp_path / "b", columns="id")
    assert ids(tmp_path / "b") == [1]


@pytest.mark.parametrize(
    ("later", "message"),
    [({"id": "a"}, "from row 0 on: .* column id: it has int and str"), (TABLE, "dicts that are rows.* Table")],
    ids=["type", "table"],
)
def test_a_wrong_row_is_refused(later, message, tmp_path):
    with pytest.raises(Error, match=message):
        convert([{"id": 1}, later], tmp_path)


def test_a_generator_may_fill_one_row_again_and_again(tmp_path):
    def reusing():
        row = {"id": 0, "array": np.zeros(1, np.int64), "nested": {"list": [[0]]}}
        for value in range(3):
            row["id"] = row["array"][0] = row["nested"]["list"][0][0] = value
            yield row

    convert(reusing(), tmp_path)
    assert list(seqrecords.load(tmp_path)) == [{"id": i, "array": [i], "nested": {"list": [[i]]}} for i in range(3)]


def test_a_pandas_index_is_a_column_only_if_it_has_a_name(tmp_path):
    frame = pd.DataFrame({0: [1.5, 2.5, 3.5]})
    assert convert(frame.iloc[[2, 0, 1]], tmp_path / "a").schema.names == ["0"]
    convert(frame.rename_axis("id"), tmp_path / "b")
    assert ids(tmp_path / "b") == [0, 1, 2]


def test_a_frame_may_have_matrices_and_unselected_columns_that_arrow_cannot_hold(tmp_path):
    frame = pd.DataFrame({"m": [np.ones((2, 1)), None], "x": [0.5, np.nan], "odd": [1, "a"]})
    convert(frame, tmp_path, columns=["m", "x"])
    expected = [{"m": [[1.0], [1.0]], "x": 0.5}, {"m": None, "x": None}]
    assert list(seqrecords.load(tmp_path)) == list(seqrecords.load(frame, columns=["m", "x"])) == expected


def test_a_dataset_of_hugging_face_is_not_taken_for_dicts_of_columns(tmp_path, monkeypatch):
    class Dataset(list):
        """Like the real one, it gives a dict for each row."""

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=Dataset))
    with pytest.raises(UsageError, match="with_format"):
        convert(Dataset([{"tokens": [1, 2], "mask": [1, 1]}]), tmp_path)


@settings(max_examples=12)
@given(
    cuts=st.lists(st.integers(0, 60), max_size=8),
    workers=st.integers(1, 4),
    options=st.sampled_from(
        [
            {"shard_size": 700, "compression": "gzip"},
            {"shards": 7},
            {"partition_by": "day", "split": {"train": 0.5, "eval": 0.5}, "split_by": "id", "shard_size": 900},
            {"columns": ["frames", "id"], "transform": lambda table: table.filter(pc.field("id") > 20)},
        ]
    ),
)
def test_neither_the_batches_nor_the_workers_change_the_bytes(cuts, workers, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    edges = [0, *sorted(cuts), 60]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "_MAX_GROUP_BATCHES", 1)
        convert([TABLE[a:b] for a, b in pairwise(edges)], folder / "a", workers=workers, **options)
    convert(TABLE, folder / "b", **options)
    assert tree(folder / "a") == tree(folder / "b")


def test_every_mode(tmp_path):
    steps = [
        ("error", rows(0, 4), [0, 1, 2, 3]),
        ("ignore", rows(50, 52), [0, 1, 2, 3]),
        ("append", rows(4, 6, days=["b", "c"]), [0, 1, 2, 3, 4, 5]),
        ("overwrite-partitions", rows(6, 8, days=["b"]), [0, 2, 5, 6, 7]),
        ("overwrite", rows(8, 10, days=["d"]), [8, 9]),
    ]
    for mode, table, expected in steps:
        convert(pieces(table, 1), tmp_path, mode=mode, partition_by="day", shards=1 if mode == "append" else None)
        assert sorted(ids(tmp_path)) == expected
    assert not any("_work" in path for path in files(tmp_path))
    with pytest.raises(Error, match="already holds a dataset"):
        convert(pieces(TABLE), tmp_path)


@pytest.mark.parametrize("options", [{"shards": 2}, {"shard_size": 3000}], ids=str)
def test_every_store_takes_a_stream(options, remote_store, tiny_batches):
    assert len(convert(pieces(TABLE), remote_store, **options).shards) > 1
    assert ids(remote_store) == list(range(60))


def test_the_same_rows_from_memory_or_a_stream_are_refused(tmp_path):
    narrow = pa.table({"id": [1, 2, 3], "x": pa.array([0.1, 0.2, 0.3], pa.float32())})
    convert(narrow, tmp_path, mode="append")
    convert([{"id": [4], "x": np.array([0.1], "f4")}], tmp_path, mode="append", widen=True)
    before = tree(tmp_path)
    with pytest.raises(Error, match=r"the same rows.*--append-id"):
        convert(pieces(narrow, 2), tmp_path, mode="append")
    assert tree(tmp_path) == before
    convert(pieces(narrow[:2], 1), tmp_path, mode="append")
    assert ids(tmp_path) == [1, 2, 3, 4, 1, 2]
    assert "a stream" in str(history(tmp_path))


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize("failure", [KeyError("mine"), OSError("mine"), KeyboardInterrupt("mine")], ids=repr)
def test_if_the_source_raises_the_old_data_stays(failure, shards, tmp_path, tiny_batches):
    def failing():
        yield from pieces(TABLE)
        raise failure

    convert(rows(100, 103), tmp_path / "old")
    before = tree(tmp_path / "old")
    for name in ("old", "new"):
        with pytest.raises(type(failure)) as raised:
            convert(failing(), tmp_path / name, mode="overwrite", shards=shards, shard_size=None if shards else 300)
        assert raised.value is failure
    assert tree(tmp_path / "old") == before
    assert not (tmp_path / "new").exists()


def test_an_error_names_the_first_wrong_row_and_stops_reading(tmp_path, tiny_batches):
    items = iter([{"x": np.ones((1, 1 if row < 5 else 2))} for row in range(100)])
    with pytest.raises(Error, match="the stream, row 5, column x: a list has 2 elements"):
        convert(items, tmp_path / "out", shape={"x": (1,)}, workers=3)
    assert len(list(items)) > 50
    assert not (tmp_path / "out").exists()


def test_later_nulls_lengths_and_narrower_types_are_taken(tmp_path, tiny_batches):
    later = [{"n": np.array([2], "i1"), "x": [[1.0]]}, {"n": np.array([]), "x": []}, {"x": [None]}, {"n": [None]}]
    convert([{"n": np.array([1]), "x": [[1.0, 2.0]]}, *later], tmp_path)
    assert seqrecords.load(tmp_path).to_arrow().to_pydict() == {"n": [1, 2, None, None], "x": [[1, 2], [1], None, None]}


def test_the_first_items_give_the_schema_together(tmp_path):
    items = [{"n": np.array([])}, {"n": np.array([1], "i1"), "s": [None]}, {"n": [2**40], "s": ["a"], "new": [True]}]
    assert convert(items, tmp_path).schema == pa.schema({"n": pa.int64(), "s": pa.string(), "new": pa.bool_()})


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ([1], {"x": [1.5]}, r"two types(.|\n)*its batch from row 1"),
        ([1], {"x": pa.array([1], pa.timestamp("s"))}, "two types"),
        (np.ones(1, "f4"), {"x": [0.1]}, "row 1: .* x as double, which float would round"),
        (np.ones(1, "i1"), {"x": [300]}, "rows 1 to 1: .*300.* types="),
        ([None], {"x": ["a"]}, "rows 1 to 1: .* types="),
        (["a"], {"x": [b"b", b"\xff"]}, r"row 2, column x: b'\\xff' \(binary\) cannot be cast to string"),
        ([1], {"x": [1], "y": [2]}, "row 1: .* a column y"),
        ([{"a": 1}], {"x": [{"a": 1, "b": 2}]}, "row 1: .* a field x.b"),
        ([1], {"x": 1}, "row 1: .* one value for each row"),
        ([1], {"x": [1], "y": [1, 2]}, "row 1: .* different lengths"),
        ([1], (1, 2), "row 1: .* not tuple"),
    ],
)
def test_a_later_batch_never_loses_a_value(first, later, message, tmp_path, tiny_batches):
    with pytest.raises(Error, match=message):
        convert(iter([pa.table({"x": first}), later]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("values", [[b"\0a", b"b\0c"], ["\0a", "b\0c"]])
def test_numpys_strings_keep_their_zero_bytes(values):
    array = np.array(values)
    data = seqrecords.load({"x": array, "matrix": np.stack([array, array]), "rows": [array[:1], array]})
    assert data.to_arrow().to_pydict() == {"x": values, "matrix": [values, values], "rows": [values[:1], values]}


def test_numpys_masks_and_multiplied_units_are_kept():
    matrix = np.ma.array([[1, 2]], mask=[[False, True]])
    data = seqrecords.load({"rows": [matrix, np.array([[3]])], "wait": np.array([1, 2], "timedelta64[10s]")})
    assert data.to_arrow()["rows"].to_pylist() == [[[1, None]], [[3]]]
    assert [wait.total_seconds() for wait in data.to_arrow()["wait"].to_pylist()] == [10, 20]


def test_columns_that_are_not_selected_may_change(tmp_path, tiny_batches):
    convert([{"id": np.array([1]), "x": [1]}, {"id": [2], "x": ["a"], "y": [3]}], tmp_path, columns="id")
    assert ids(tmp_path) == [1, 2]


@pytest.mark.parametrize("wrap", [dict, pa.table])
def test_a_generator_may_fill_one_array_again_and_again(wrap, tmp_path):
    def reusing():
        buffer = np.zeros(2, np.int64)
        for value in range(3):
            buffer[:] = value
            yield wrap({"id": buffer})

    convert(reusing(), tmp_path)
    assert ids(tmp_path) == [0, 0, 1, 1, 2, 2]


def test_the_caller_reads_a_bounded_way_ahead_of_all_workers(tmp_path, tiny_batches):
    all_workers = threading.Barrier(3, timeout=30)
    done = []

    def meet(table):
        if threading.current_thread() is not threading.main_thread():
            all_workers.wait()
            done.append(len(table))
        return table

    def generate():
        for row in range(30):
            assert threading.current_thread() is threading.main_thread()
            assert row - len(done) <= 4
            yield {"id": np.array([row])}

    convert(generate(), tmp_path, workers=3, transform=meet)
    assert ids(tmp_path) == list(range(30))


def test_memory_does_not_grow_with_the_stream(tmp_path, tiny_batches):
    before = pa.total_allocated_bytes()

    def generate():
        for _ in range(40):
            assert pa.total_allocated_bytes() - before < 8 * 100_000
            yield pa.table({"x": [bytes(100_000)]})

    assert convert(generate(), tmp_path, workers=2).rows == 40


def test_a_dataset_may_replace_the_records_that_it_reads(tmp_path):
    convert(TABLE, tmp_path, shards=3)
    data = seqrecords.load(tmp_path).filter(pc.field("id") < 9).shuffle(0)
    expected = data.to_arrow()
    convert(data, tmp_path, mode="overwrite")
    assert seqrecords.load(tmp_path).to_arrow() == expected


@pytest.mark.parametrize("shards", [None, 2])
def test_categories_keep_their_order(shards, tmp_path):
    sizes = pa.DictionaryArray.from_arrays(pa.array([2, 0, 1], pa.int8()), ["s", "m", "l"], ordered=True)
    convert(pieces(pa.table({"size": sizes}), 1), tmp_path, shards=shards)
    assert seqrecords.load(tmp_path).to_arrow()["size"].combine_chunks() == sizes


@pytest.mark.parametrize("shards", [None, 2])
def test_a_stream_without_rows_gives_an_empty_dataset(shards, tmp_path):
    with pytest.warns(UserWarning, match="empty dataset"):
        assert convert(TABLE[:0].to_reader(), tmp_path, shards=shards).schema == TABLE.schema


@pytest.mark.parametrize("engine", ["spark", "beam"])
def test_a_cluster_refuses_a_stream_before_reading_it(engine, tmp_path):
    items = pieces(TABLE, 30)
    with pytest.raises(UsageError, match=f"the engine {engine} cannot"):
        convert(items, tmp_path, engine=engine)
    assert len(list(items)) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter([]), "is empty, so it has no schema"),
        (iter([Path("a.parquet")]), "pass paths in a list"),
        (pa.chunked_array([[1]]), "does not give a stream of tables"),
        (pd.DataFrame({"x": [1, "a"]}), "cannot hold the column x"),
        (pl.DataFrame({"x": pl.Series([object()], dtype=pl.Object)}), "column x: it has Python objects"),
        (pl.LazyFrame({"x": pl.Series([1], dtype=pl.Int128)}), "column x: it has the type Int128"),
        (7, "not int"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_table_is_refused(source, message, tmp_path):
    with pytest.raises(Error, match=message):
        convert(source, tmp_path / "out")


@pytest.mark.parametrize("shards", [None, 2])
def test_types_cast_each_batch(shards, tmp_path, tiny_batches):
    items = [{"x": [None], "y": np.array(["a"])}, {"x": [4]}, pd.DataFrame({"x": [9.0, None]}), {"x": ["7"]}]
    convert(items, tmp_path / "out", types={"x": "int16"}, shards=shards)
    assert seqrecords.load(tmp_path / "out").to_arrow()["x"] == pa.chunked_array([[None, 4, 9, None, 7]], pa.int16())
    with pytest.raises(Error, match=r"the stream, row 6, column x: 1\.5"):
        convert([*items, {"x": [1.0, 1.5]}], tmp_path / "lossy", types={"x": "int16"}, shards=shards)


@pytest.mark.parametrize("kind", ["polars", "duckdb", "Dataset", "dicts"])
def test_types_and_shapes_apply_and_a_split_does_not(kind, tmp_path):
    path = parquet(tmp_path / "in.parquet", TABLE)
    spec = convert(SOURCES[kind](path), tmp_path / "out", types={"id": "string"}, shape={"frames": (None, 2, 1)})
    assert seqrecords.load(tmp_path / "out")[1] == {"id": "1", "day": "b", "frames": [[[1 / 3], [0.5]]]}
    assert spec.rows == 60
    with pytest.raises(Error, match="has no splits"):
        convert(SOURCES[kind](path), tmp_path / "other", input_split="train")
    with pytest.raises(Error, match="types: "):
        convert(SOURCES[kind](path), tmp_path / "other", types={"ids": "string"})


@pytest.mark.parametrize(
    ("log", "library"), [("_delta_log/0.json", "deltalake"), ("metadata/1.metadata.json", "pyiceberg")]
)
def test_the_refusal_of_a_table_format_points_to_its_recipe(log, library, tmp_path):
    parquet(tmp_path / "in" / log, TABLE)
    with pytest.raises(Error, match=rf"{library} .*docs/inputs.md"):
        convert(tmp_path / "in", tmp_path / "out")
    assert f"from {library}" in (Path(__file__).parents[3] / "docs/inputs.md").read_text()


def test_lists_whose_offsets_do_not_start_at_0_survive_saving_and_pickling(tmp_path):
    batch = pa.record_batch({"x": pa.ListArray.from_arrays([2, 3, 5], pa.array(range(5)))})
    convert([batch], tmp_path, shards=1)
    assert seqrecords.load(tmp_path).to_arrow().to_pydict() == {"x": [[2], [3, 4]]}
    unpickled = pickle.loads(pickle.dumps(TableFragment(batch))).batch
    unpickled.validate(full=True)
    assert unpickled == batch
