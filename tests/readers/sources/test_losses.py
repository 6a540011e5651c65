"""Batches warn when a float loses more than the last bits of its value."""

import math
import warnings
from decimal import Decimal

import pyarrow as pa
import pytest

import pipelines
import readers
from tests.helpers.converting import convert, parquet

IDS = [1400000000000000001, 1400000000000000002]


def decimals(values, precision=38, scale=0):
    return pa.array([value and Decimal(value) for value in values], pa.decimal128(precision, scale))


@pytest.fixture(params=["parquet", "records", "map"])
def warnings_of(request, tmp_path):
    def run(column, **options):
        source = parquet(tmp_path / "in.parquet", pa.table({"other": [0.5] * len(column), "x": column}))
        if request.param == "records":
            convert(source, source := tmp_path / "out")
        data = readers.load(source)
        if request.param == "map":
            data = data.map(lambda table: table)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(data.batches(1, epochs=2, **options))
        return [str(warning.message) for warning in caught]

    return run


@pytest.mark.parametrize(
    ("column", "floats", "words"),
    [
        (decimals([None, *IDS]), None, ["column x: ", str(IDS[0]), 'types={"x": "int64"}']),
        (decimals([2**24 + 1], 9), "float32", ["column x: ", "16777217"]),
        (decimals(["0.100000000000000001"], 38, 18), None, ["column x: ", 'types={"x": "string"}']),
        (pa.ListArray.from_arrays([0, 0, 2], decimals(IDS)), "float32", ["column x: ", str(IDS[0])]),
        (pa.array([math.inf, 4e200, 4e200]), "float32", ["column x: 4e+200 does not fit float32"]),
        (pa.array([[{"a": None}], [{"a": -4e200}]]), "float32", ["column x.a: -4e+200 does not fit float32"]),
        (pa.array([Decimal(10**40)], pa.decimal256(50, 1)), "float32", ["column x: 1e+40 does not fit float32"]),
    ],
)
def test_a_loss_gives_one_warning_that_names_its_column(warnings_of, column, floats, words):
    (message,) = warnings_of(column, floats=floats)
    assert all(word in message for word in words)


@pytest.mark.parametrize(
    ("column", "floats"),
    [
        (decimals([7, None, 2**53, 2**60, 10**30]), None),
        (decimals(["19.99", "1234567.125"], 38, 18), None),
        (decimals(["12345678.91"], 10, 2), "float32"),
        (pa.array([math.inf, -math.inf, math.nan, 1e-300, 0.1]), "float32"),
        (pa.array([4e200]), None),
    ],
)
def test_other_values_give_none(warnings_of, column, floats):
    assert warnings_of(column, floats=floats) == []


def test_a_standardized_column_is_not_warned_of(warnings_of):
    p = pipelines.fit_preprocessor(pa.table({"x": decimals(IDS)}), standardize=["x"], quiet=True)
    assert warnings_of(decimals(IDS), preprocess=p) == []
