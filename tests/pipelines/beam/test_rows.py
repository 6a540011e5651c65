"""Python values become Arrow values with nothing lost, or are refused with an error that names the column."""

import datetime as dt
from decimal import Decimal
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.utils.timestamp import Timestamp

from seqcodecs import Error
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.plan import make_plan
from seqrecords.beam.rows import CONVERTER
from seqrecords.beam.schema import check_batch, unify_schemas

NOON = dt.datetime(2024, 5, 1, 12, 30)
TOKYO = dt.timezone(dt.timedelta(hours=9))


class Point(NamedTuple):
    x: int


def written(values, type_=None, *, each=False):
    """Returns the column that WriteRecords would encode. With `each`, every value is in a separate batch."""
    given = pa.schema([]) if type_ is None else pa.schema([type_ if isinstance(type_, pa.Field) else ("c", type_)])
    rows = [{"c": value} for value in values]
    batches = [CONVERTER.to_batch(some, given) for some in ([[row] for row in rows] if each else [rows])]
    schema = given or unify_schemas(batch.schema for batch in batches)
    for batch in batches:
        check_batch(batch, schema, columns_selected=False)
    return pa.Table.from_batches([cast_batch(batch, make_plan(schema)) for batch in batches])["c"]


@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize(
    ("values", "type_", "expected"),
    [
        ([None, 0, 7], pa.int64(), None),
        ([1, 2.5], pa.float64(), None),
        (["a", b"\xff"], pa.binary(), [b"a", b"\xff"]),
        ([[[1]], [[0.1], None], [], [[]], None], pa.list_(pa.list_(pa.float64())), None),
        ([1, 2**63 + 1], pa.uint64(), None),
        ([np.float32(0.5), 0.1], pa.float64(), None),
        ([Decimal("1.25"), Decimal("100.5")], pa.decimal128(5, 2), None),
        (
            [{}, {"a": 1}, None, {"b": [""]}],
            pa.struct({"a": pa.int64(), "b": pa.list_(pa.string())}),
            [{"a": None, "b": None}, {"a": 1, "b": None}, None, {"a": None, "b": [""]}],
        ),
        ([Point(1), beam.Row(x=2), {"x": 3}], pa.struct({"x": pa.int64()}), [{"x": 1}, {"x": 2}, {"x": 3}]),
        ([np.eye(2, dtype="f4"), None], pa.list_(pa.list_(pa.float32())), [[[1, 0], [0, 1]], None]),
        ([np.array([1], "i1"), (300,)], pa.list_(pa.int64()), [[1], [300]]),
        ([np.ma.array([1, 2], mask=[0, 1]), {4, 3}], pa.list_(pa.int64()), [[1, None], [3, 4]]),
        ([NOON, pd.Timestamp(1)], pa.timestamp("ns"), None),
        ([dt.timedelta(1), pd.Timedelta(1)], pa.duration("ns"), None),
        (
            [np.datetime64(1, "s"), None, np.datetime64(1, "ns")],
            pa.timestamp("ns"),
            [pd.Timestamp(10**9), None, pd.Timestamp(1)],
        ),
        (
            [NOON.replace(tzinfo=TOKYO), Timestamp(micros=5)],
            pa.timestamp("us", "UTC"),
            [NOON.replace(tzinfo=TOKYO), dt.datetime(1970, 1, 1, 0, 0, 0, 5, dt.UTC)],
        ),
    ],
)
def test_inference_does_not_depend_on_where_batches_end(values, type_, expected, each):
    column = written(values, each=each)
    assert column.type == type_
    assert column.to_pylist() == (expected or values)


@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [1, "1"],
        [0.5, True],
        [2**53 + 1, 0.5],
        [-1, 2**63],
        [2**64],
        [NOON.date(), NOON],
        [NOON, 5],
        [NOON, NOON.replace(tzinfo=TOKYO)],
        [dt.time(1, tzinfo=TOKYO)],
        [["a"], "abc"],
        [Decimal("0.1"), 0.1],
        [{1: "a"}],
        [object()],
    ],
)
def test_values_without_a_common_type_are_refused(values, each):
    with pytest.raises(Error, match=r"(column|key) c\b"):
        written(values, each=each)


@pytest.mark.parametrize(
    ("value", "type_"),
    [
        (1.5, pa.int64()),
        (300, pa.int8()),
        (5, pa.bool_()),
        (1e300, pa.float32()),
        (1e6, pa.float16()),
        ("abc", pa.list_(pa.string())),
        (b"\xff", pa.string()),
        (NOON, pa.date32()),
        (NOON.replace(microsecond=1), pa.timestamp("ms")),
        (0.125, pa.decimal128(5, 2)),
        ([{"a": 1, "b": 2}], pa.list_(pa.struct({"a": pa.int64()}))),
        ({"k": {"a": 1, "b": 2}}, pa.map_(pa.string(), pa.struct({"a": pa.int64()}))),
        (None, pa.field("c", pa.int32(), nullable=False)),
        ({}, pa.struct([pa.field("a", pa.int64(), nullable=False)])),
    ],
    ids=str,
)
def test_a_given_schema_loses_no_key_and_no_value(value, type_):
    with pytest.raises(Error, match=r"(column|has) c\b"):
        written([value], type_)


def test_a_given_schema_makes_maps_and_narrower_types():
    type_ = pa.map_(pa.int16(), pa.list_(pa.float32(), 2))
    column = written([{1: [0.5, 2]}, None, {}, [(2, None)]], type_)
    assert column.type == type_
    assert column.to_pylist() == [[(1, [0.5, 2.0])], None, [], [(2, None)]]


@pytest.mark.parametrize("each", [False, True])
def test_keys_that_differ_only_in_case_are_refused_unless_one_dict_has_both(each):
    with pytest.raises(Error, match=r"has c\.userId, and .* has c\.userid; these names differ only in case"):
        written([{"userId": 1}, {"userid": 2}], each=each)
    assert written([{"x": 1, "X": 2}, {"x": 3}], each=each).to_pylist() == [{"x": 1, "X": 2}, {"x": 3, "X": None}]
