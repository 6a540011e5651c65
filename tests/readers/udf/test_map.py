"""Dataset.map: what a function may return, what is inferred from it, and what pandas must not change."""

import datetime
import datetime as dt
import re
import threading
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.comparing import assert_same_table

ROWS = 3000
VALUES = np.arange(ROWS * 10, dtype=np.float32).reshape(ROWS, 10)
TABLE = pa.table({"id": np.arange(ROWS), "v": pa.array(list(VALUES))})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("map")
    (folder / "table").mkdir()
    pq.write_table(TABLE[:1000], folder / "table/a.parquet", row_group_size=300)
    pq.write_table(TABLE[1000:], folder / "table/b.parquet")
    seqrecords.to_records(folder / "table", folder / "records", quiet=True)
    return folder


@pytest.fixture(params=["table", "records"])
def data(request, folder):
    return seqrecords.load(folder / request.param)


def joined(data, key):
    return np.concatenate([batch[key] for batch in data.batches(64)])


def reshape(frame):
    frame["v"] = frame["v"].map(lambda v: v.reshape(2, 5))
    frame["id"] += 10000
    return frame


def test_a_pandas_function_reshapes_rows_with_nothing_declared(data):
    mapped = data.map(reshape, format="pandas")
    assert next(iter(mapped.batches(4)))["v"].shape == (4, 2, 5)
    np.testing.assert_array_equal(joined(mapped, "v"), VALUES.reshape(-1, 2, 5), strict=True)
    np.testing.assert_array_equal(joined(mapped, "id"), np.arange(ROWS) + 10000)


def test_the_same_function_works_as_a_transform(folder, tmp_path):
    seqrecords.to_records(folder / "table", tmp_path, transform=reshape, transform_format="pandas", quiet=True)
    np.testing.assert_array_equal(joined(seqrecords.load(tmp_path), "v"), VALUES.reshape(-1, 2, 5), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda table: pa.table({"half": pc.divide(table["id"], 2.0)}),
        lambda table: pa.record_batch({"half": table["id"].to_numpy() / 2}),
        lambda table: pd.DataFrame({"half": table["id"].to_numpy() / 2}),
        lambda table: {"half": table["id"].to_numpy() / 2},
        lambda table: {"half": [i / 2 for i in table["id"].to_pylist()]},
    ],
    ids=["Table", "RecordBatch", "DataFrame", "arrays", "lists"],
)
def test_any_kind_of_result_may_add_drop_and_retype(data, function):
    assert data.map(function).to_arrow() == pa.table({"half": np.arange(ROWS) / 2})


def test_arrays_of_many_dimensions_as_a_whole_or_by_row():
    def function(table):
        ids = table["id"].to_numpy()
        return {
            "whole": np.tile(ids.astype(np.uint8), (3, 2, 1)).T,
            "by_row": [np.full((i % 3 + 1, 2), i) for i in ids],
            "some": [np.ones((1, 2), bool) if i % 2 else None for i in ids],
        }

    batch = next(iter(seqrecords.load(TABLE).map(function).batches(3)))
    np.testing.assert_array_equal(batch["whole"], np.uint8([np.full((2, 3), i) for i in range(3)]), strict=True)
    assert batch["by_row"].flat_values.shape == (6, 2)
    assert batch["by_row"].to_list() == [[[0, 0]], [[1, 1]] * 2, [[2, 2]] * 3]
    assert batch["some"].to_list() == [[], [[True, True]], []]
    assert batch["some.null0"].tolist() == [True, False, True]


def test_maps_chain_and_commute_with_order(data):
    def both(data):
        return data.map(reshape, format="pandas").map(lambda table: {"next": pc.add(table["id"], 1)})

    expected = joined(data.shuffle(1).shard(1, 3), "id") + 10001
    np.testing.assert_array_equal(joined(both(data).shuffle(1).shard(1, 3), "next"), expected)
    np.testing.assert_array_equal(joined(both(data.shuffle(1).shard(1, 3)), "next"), expected)
    assert (len(both(data)), both(data)[1234]) == (ROWS, {"next": 11235})


def test_the_function_runs_in_the_background_on_many_rows(data):
    calls = []
    mapped = data.map(lambda table: calls.append((threading.current_thread(), len(table))) or table)
    calls.clear()
    joined(mapped, "id")
    assert threading.current_thread() not in {thread for thread, _ in calls}
    assert sum(rows for _, rows in calls) == ROWS > 100 * len(calls)


def test_a_schema_overrides_the_columns_that_it_names(data):
    mapped = data.map(lambda table: table, schema=pa.schema({"id": pa.int16()}))
    batch = next(iter(mapped.batches(2)))
    assert (batch["id"].dtype, batch["v"].shape) == (np.int16, (2, 10))
    whole = pa.schema({"v": pa.list_(pa.float64(), 10), "id": pa.int64()})
    assert data.map(lambda table: table, schema=whole).to_arrow() == TABLE.select(["v", "id"]).cast(whole)
    with pytest.raises(Error, match="the schema has a column 'w'"):
        data.map(lambda table: table, schema=pa.schema({"w": pa.int8()}))


@pytest.mark.parametrize(
    ("early", "late", "message", "remedy"),
    [
        ([1], [1, 2], r"b.parquet, row 1900, column x: .*schema=pa.schema\(.\"x\": pa.list_\(pa.int64\(\)\)", "schema"),
        (1, None, r'b.parquet, row 1900, column x: .*map\(\.\.\., nullable=\["x"\]\)', "nullable"),
        (1, 0.5, r"column x cannot be read as int64.*map\(\.\.\., schema=", "schema"),
        (None, "a", r"column x cannot be read as null.*map\(\.\.\., schema=", "schema"),
    ],
)
def test_a_mismatch_outside_the_sample_names_a_fix_that_works(folder, early, late, message, remedy):
    def function(table):
        return {"x": [late if i == 2900 else early for i in table["id"].to_pylist()]}

    data = seqrecords.load(folder / "table")
    with pytest.raises(Error, match=message):
        list(data.map(function).batches(64))
    declared = {"schema": pa.schema({"x": pa.array([late]).type})} if remedy == "schema" else {"nullable": ["x"]}
    mended = data.map(function, **declared)
    assert len(list(mended.batches(100))) == 30
    assert mended[2900] == {"x": late}


def test_unchanged_columns_keep_the_inputs_shapes_and_nullability():
    table = pa.table({"v": [[1]] * 999 + [[1, 2]], "x": [1] * 999 + [None]})
    last = list(seqrecords.load(table).map(lambda table: table).batches(999))[-1]
    assert (last["v"].to_list(), last["x.null0"].tolist()) == ([[1, 2]], [True])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda table: table[1:], "must keep the rows.*--transform"),
        (lambda table: None, "must return a Table, a DataFrame or a dict of arrays, not NoneType"),
        (lambda table: table.to_pandas()["id"], "not Series"),
        (lambda table: {"a": table["id"], "b": [1]}, "columns of different lengths"),
        (lambda table: {"a": 1}, "column a .* one value for each row"),
        (lambda table: {"a": [object()] * len(table)}, "column a that Arrow cannot hold"),
        (lambda table: table.to_pandas()[["id", "id"]], "two columns called 'id'"),
        (lambda table: {f"from{table['id'][0]}": table["id"]}, r"returned the columns \['from"),
    ],
)
def test_a_wrong_result_is_explained(function, message):
    with pytest.raises(Error, match=message):
        list(seqrecords.load(TABLE).map(function, per_batch=True).batches(64))


def test_the_functions_own_error_reaches_the_caller(data):
    def function(table):
        return {"x": [1 // (i - 2900) for i in table["id"].to_pylist()]}

    with pytest.raises(ZeroDivisionError):
        list(data.map(function).batches(64))


NAN = float("nan")
FRAGILE = pa.table(
    {
        "row": range(4),
        "big": [2**60 + 1, None, 0, -1],
        "small": pa.array([1, None, 3, 4], pa.int8()),
        "unsigned": pa.array([2**64 - 1, None, 0, 1], pa.uint64()),
        "x": [NAN, None, -0.0, 0.1],
        "flag": [True, None, False, True],
        "text": ["a", None, "", "é"],
        "view": pa.array(["a", None, "", "é"], pa.string_view()),
        "price": pa.array([Decimal("1.50"), None, 0, 2], pa.decimal128(10, 2)),
        "day": [dt.date(1, 1, 1), None, dt.date(9999, 1, 1), dt.date(2024, 5, 1)],
        "when": pa.array([1, None, 2, 3], pa.timestamp("s", "Asia/Tokyo")),
        "kind": pa.array(["b", None, "a", "b"]).dictionary_encode(),
        "ids": [[2**60 + 1, None], None, [], [1]],
        "xs": [[NAN, None], None, [], [1.0]],
        "pair": pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.int16(), 2)),
        "struct": pa.array(
            [{"b": 1, "a": 0.5}, None, {"b": None, "a": None}, {"b": 2, "a": NAN}],
            pa.struct({"b": pa.int8(), "a": pa.float32()}),
        ),
        "map": pa.array([[("k", 1)], None, [], [("k", None)]], pa.map_(pa.string(), pa.int32())),
        "uuid": pa.array([b"0" * 16, None, b"1" * 16, b"2" * 16], pa.uuid()),
        "nothing": [None] * 4,
    }
)


def through_pandas(function, table=FRAGILE):
    return seqrecords.load(table).map(function, format="pandas").to_arrow()


@pytest.mark.parametrize("function", [lambda frame: frame, lambda frame: frame.copy(), dict])
def test_pandas_changes_nothing_that_passes_through(function):
    assert_same_table(through_pandas(function), FRAGILE)


def test_pandas_changes_nothing_that_is_renamed():
    found = through_pandas(lambda frame: frame[["x", "ids", "small"]].add_prefix("new "))
    assert_same_table(found, FRAGILE.select(["x", "ids", "small"]).rename_columns(found.column_names))


def test_pandas_changes_nothing_in_the_rows_that_a_transform_keeps(tmp_path):
    seqrecords.to_records(FRAGILE, tmp_path, transform=lambda f: f[f.row < 3], transform_format="pandas", quiet=True)
    assert_same_table(seqrecords.load(tmp_path).to_arrow(), FRAGILE[:3])


def test_what_a_function_writes_into_rows_is_kept():
    def function(frame):
        frame.loc[3, "x"] = 7.0
        frame.loc[0, "text"] = "b"
        frame["struct"][0]["b"] = 9
        frame["map"][2].append(("new", 5))
        return frame

    found = through_pandas(function)
    assert found.schema == FRAGILE.schema
    assert str(found["x"].to_pylist()) == "[nan, None, -0.0, 7.0]"
    assert found["text"].to_pylist() == ["b", None, "", "é"]
    assert (found["struct"][0].as_py(), found["map"][2].as_py()) == ({"b": 9, "a": 0.5}, [("new", 5)])


def test_integers_with_nulls_are_not_rounded_on_the_way_to_the_function():
    found = through_pandas(lambda frame: {"big": frame["big"].map(lambda n: str(n), na_action="ignore")})
    assert found["big"].to_pylist() == [str(2**60 + 1), None, "0", "-1"]


def test_a_column_that_pandas_cannot_hold_is_named():
    with pytest.raises(Error, match=r'pandas cannot hold the column t .*"arrow"'):
        through_pandas(lambda frame: frame, pa.table({"t": pa.array([1], pa.time64("ns"))}))


@pytest.mark.parametrize(
    "result",
    [
        lambda lengths: [[[0.5] * length] * 2 for length in lengths],
        lambda lengths: np.zeros((len(lengths), 2, max(lengths)), np.float32),
        lambda lengths: [{"at": datetime.date(2026, 1, 1), "tags": ["a"] * length} for length in lengths],
    ],
)
def test_the_error_for_a_later_length_gives_the_schema_to_paste(result):
    def function(table):
        return {"x": result([1 + (row >= 300) for row in table["id"].to_pylist()])}

    data = seqrecords.load(pa.table({"id": range(400)}))
    with pytest.raises(Error, match="for any length, pass") as raised:
        list(data.map(function).batches(100))
    schema = eval(re.search(r"schema=(.*)\)$", str(raised.value))[1])
    assert len(list(data.map(function, schema=schema).batches(100))) == 4
