"""Python values and tensors become Arrow values with nothing lost, wherever they come from."""

import datetime as dt
import uuid
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings

import seqrecords
from readers.udf.to_arrow import to_arrow
from seqcodecs import Error
from tests.helpers.converting import convert
from tests.helpers.strategies import INTEGERS, STRINGS, tables

NOON = dt.datetime(2024, 5, 1, 12, 30)
TOKYO, BERLIN = (NOON.replace(tzinfo=ZoneInfo(name)) for name in ("Asia/Tokyo", "Europe/Berlin"))


@pytest.fixture(params=["dict", "pandas", "map", "rows"])
def column_of(request, tmp_path):
    def load(values):
        if request.param == "dict":
            return seqrecords.load({"c": values})
        if request.param == "pandas":
            return seqrecords.load(pd.DataFrame({"c": pd.Series(values, dtype=object)}))
        if request.param == "map":
            data = seqrecords.load({"id": range(len(values))})
            return data.map(lambda table: {"c": [values[i] for i in table["id"].to_pylist()]})
        convert(({"id": 0, "c": value} for value in values), tmp_path)
        return seqrecords.load(tmp_path)

    return lambda values: load(values).to_arrow()["c"]


@pytest.mark.parametrize(
    "values",
    [
        [NOON.date(), NOON],
        [NOON, TOKYO],
        [[TOKYO], [NOON]],
        [{"at": NOON.date()}, {"at": NOON}],
        [NOON, 5],
        [dt.time(1, tzinfo=dt.UTC)],
        [["a"], "abc"],
        [np.array([[2**53 + 1]]), np.array([[0.5]])],
        [np.array([[1]]), np.array([["a"]])],
        [np.datetime64("3000-01-01"), np.datetime64(1, "ns")],
    ],
)
def test_values_that_no_one_type_holds_are_refused(column_of, values):
    with pytest.raises(Error, match=r"column c\b"):
        column_of(values)


@pytest.mark.parametrize(
    ("values", "type_", "expected"),
    [
        ([TOKYO, None], pa.timestamp("us", "Asia/Tokyo"), None),
        ([TOKYO, BERLIN], pa.timestamp("us", "UTC"), None),
        ([NOON, pd.Timestamp(1), pd.NaT], pa.timestamp("ns"), [NOON, pd.Timestamp(1), None]),
        ([[1, pd.NA], {3, 2}], pa.list_(pa.int64()), [[1, None], [2, 3]]),
        ([pa.scalar(1, pa.int8()), None], pa.int8(), [1, None]),
        ([pa.array([1, None], pa.int8())], pa.list_(pa.int8()), [[1, None]]),
        ([np.array(1.5, "f4")], pa.float32(), [1.5]),
        ([np.full((1, 1), 1.5, ml_dtypes.bfloat16), None], pa.list_(pa.list_(pa.float32())), [[[1.5]], None]),
        ([ml_dtypes.bfloat16(1.5)], pa.float32(), [1.5]),
    ],
)
def test_values_keep_their_meaning(column_of, values, type_, expected):
    column = column_of(values)
    assert (column.type, column.to_pylist()) == (type_, expected or values)


def test_a_class_that_pyarrow_knows_is_left_to_it():
    values = [uuid.UUID(int=1), None]
    try:
        expected = pa.array(values)
    except pa.ArrowInvalid:  # An older pyarrow does not know it.
        with pytest.raises(pa.ArrowInvalid):
            to_arrow(values)
    else:
        assert to_arrow(values) == expected


def test_bfloat16_tensors_become_float32(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.full((2, 2), 3e38, dtype=torch.bfloat16, requires_grad=True)
    convert([{"whole": tensor, "rows": list(tensor), "numbers": list(tensor[0])}], tmp_path)
    data, value = seqrecords.load(tmp_path), tensor[0, 0].item()
    assert data.schema.types == [pa.list_(pa.float32()), pa.list_(pa.float32()), pa.float32()]
    assert list(data) == [{"whole": [value] * 2, "rows": [value] * 2, "numbers": value}] * 2


def test_the_pairs_of_a_map_keep_its_type():
    column = pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int32()))
    assert to_arrow(column.to_pylist(), column.type) == column


@settings(max_examples=40)
@given(tables(INTEGERS + STRINGS))
def test_the_python_values_of_any_column_come_back(table):
    for column in table.columns:
        if "map<" not in str(column.type):
            assert to_arrow(column.to_pylist(), column.type).to_pylist() == column.to_pylist()


def test_rows_that_spell_a_key_in_different_case_are_refused(tmp_path):
    with pytest.raises(Error, match=r"has userId, and .* has userid; these names differ only in case"):
        convert([{"userId": 1}, {"userid": 2}], tmp_path / "records")


def test_rows_whose_time_zone_changes_late_are_in_utc(tmp_path):
    times = [TOKYO] * 100 + [BERLIN]
    convert([{"at": time, "all": [time]} for time in times], tmp_path / "records")
    table = seqrecords.load(tmp_path / "records").to_arrow()
    assert table["at"].type.tz == "UTC"
    assert table.to_pylist() == [{"at": time, "all": [time]} for time in times]
