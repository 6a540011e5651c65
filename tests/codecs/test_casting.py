"""A cast to a chosen type keeps every value, or names the first one that it would change."""

import datetime as dt
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.errors import RowError
from seqcodecs.plan import make_plan
from seqcodecs.schema.leaf_types import format_types, parse_type, parse_types, with_types

MIDNIGHT = dt.datetime(2026, 1, 5)
ID = 1400000000000000001


def cast(array, type_, name="x"):
    batch = pa.record_batch({"x": array})
    types = {name: type_}
    result = cast_batch(batch, make_plan(with_types(batch.schema, types), types=types))
    result.validate(full=True)
    return result["x"]


@pytest.mark.parametrize(
    ("source", "target", "value", "expected", "lost"),
    [
        ("decimal128(38, 0)", "int64", Decimal(ID), ID, [Decimal(2**63), Decimal(2**64 + 1), Decimal(10**37)]),
        ("decimal128(38, 0)", "uint64", Decimal(2**64 - 1), 2**64 - 1, [Decimal(-1)]),
        ("decimal128(38, 0)", "double", Decimal(2**60), 2.0**60, [Decimal(ID)]),
        ("decimal128(38, 18)", "double", Decimal("0.1"), 0.1, [Decimal("0.100000000000000001")]),
        ("decimal128(10, 2)", "float", Decimal("0.25"), 0.25, [Decimal("12345678.91")]),
        ("decimal128(10, 2)", "int8", Decimal("3.00"), 3, [Decimal("3.01"), Decimal(128)]),
        ("decimal128(10, 2)", "decimal128(3, 1)", Decimal("3.10"), Decimal("3.1"), [Decimal("3.11"), Decimal(100)]),
        ("decimal256(76, 0)", "decimal128(38, 30)", Decimal(7), Decimal(7), [Decimal(2**226), Decimal(2**128)]),
        ("double", "int64", 9.0, 9, [9.5, math.nan, math.inf, 2.0**63]),
        ("double", "uint8", 255.0, 255, [-1.0, 256.0]),
        ("double", "float", 0.1, float(np.float32(0.1)), [4e200]),
        ("double", "halffloat", math.inf, math.inf, [70000.0]),
        ("double", "decimal128(5, 2)", 0.1, Decimal("0.10"), [0.125, 1000.0, 1e300, 1e-300, math.nan]),
        ("double", "bool", 1.0, True, [0.5, 2.0]),
        ("int64", "double", 2**60, 2.0**60, [2**53 + 1, 2**63 - 1]),
        ("int64", "float", 2**24, 2.0**24, [2**24 + 1]),
        ("int64", "uint64", 5, 5, [-1]),
        ("int64", "bool", 0, False, [2, -1]),
        ("int64", "decimal128(4, 1)", 999, Decimal(999), [1000]),
        ("int64", "date32", 20458, MIDNIGHT.date(), [2**31]),
        ("int64", "time32[s]", 60, dt.time(0, 1), [86400]),
        ("int64", "string", ID, str(ID), []),
        ("bool", "float", True, 1.0, []),
        ("string", "int8", "08", 8, ["128", "0xFF", "8.5", "", "eight", "+-8"]),
        ("string", "double", "0.1", 0.1, ["1e999", str(ID), "x"]),
        ("string", "decimal128(38, 0)", str(ID), Decimal(ID), ["0.5", str(2**256 + 1), "1e100", "1e-100"]),
        ("string", "date32", "2026-01-05", MIDNIGHT.date(), ["2026-13-01"]),
        ("binary", "string", "é".encode(), "é", [b"\xff"]),
        ("binary", "fixed_size_binary[2]", b"ab", b"ab", [b"abc"]),
        ("timestamp[us]", "date32", MIDNIGHT, MIDNIGHT.date(), [MIDNIGHT.replace(hour=1)]),
        ("timestamp[us]", "timestamp[s]", MIDNIGHT, MIDNIGHT, [MIDNIGHT.replace(microsecond=1)]),
        ("timestamp[s]", "timestamp[ns]", MIDNIGHT, MIDNIGHT, [MIDNIGHT.replace(year=2300)]),
        ("timestamp[s, tz=America/New_York]", "date32", MIDNIGHT.replace(hour=5), MIDNIGHT.date(), [MIDNIGHT]),
        ("date32", "timestamp[ns]", MIDNIGHT.date(), MIDNIGHT, [dt.date(2300, 1, 1)]),
        ("timestamp[s]", "int64", MIDNIGHT, 1767571200, []),
        ("timestamp[s]", "time32[s]", None, None, [MIDNIGHT]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_is_kept_or_its_row_is_named(source, target, value, expected, lost):
    source, target = parse_type(source), parse_type(target)
    result = cast(pa.array([None, value], source), target)
    assert (result.type, result.to_pylist()) == (target, [None, expected])
    for bad in lost:
        with pytest.raises(RowError, match=r"^row 2, column x: .* cannot be cast to "):
            cast(pa.array([[value], None, [None, value, bad], [bad]], pa.list_(source)), target)


NUMBERS = [pa.int8(), pa.uint8(), pa.int32(), pa.int64(), pa.uint64(), pa.float32(), pa.float64()]
NEAR_POWERS_OF_TWO = st.builds(
    lambda s, p, d: s * 2**p + d, st.sampled_from([1, -1]), st.integers(0, 64), st.integers(-1, 1)
)


@settings(max_examples=400)
@given(NEAR_POWERS_OF_TWO, st.sampled_from([*NUMBERS, pa.decimal128(38, 2)]), st.sampled_from(NUMBERS))
def test_a_whole_number_is_cast_exactly_if_the_type_holds_it(number, source, target):
    def holds(type_):
        if pa.types.is_integer(type_):
            return np.iinfo(str(type_)).min <= number <= np.iinfo(str(type_)).max
        return pa.types.is_decimal(type_) or int(np.array(number, f"float{type_.bit_width}")) == number

    if not holds(source):
        source = pa.decimal128(38, 0)
    array = pa.array([float(number) if pa.types.is_floating(source) else number], source)
    if holds(target):
        assert Fraction(cast(array, target)[0].as_py()) == number
    elif not (pa.types.is_floating(source) and pa.types.is_floating(target)):
        with pytest.raises(RowError):
            cast(array, target)


def test_only_the_named_leaf_changes_and_hidden_values_do_not_count():
    entries = pa.StructArray.from_arrays(
        [pa.array([0.5, 1.0, 0.5, 2.0]), pa.array([0.5] * 4)], ["a", "b"], mask=pa.array([False, False, True, False])
    )
    lists = pa.ListArray.from_arrays([0, 1, 4], entries)[1:]
    assert cast(lists, pa.int8(), "x.a").to_pylist() == [[{"a": 1, "b": 0.5}, None, {"a": 2, "b": 0.5}]]
    maps = pa.array([[("1", 2.0)]], pa.map_(pa.string(), pa.float64()))
    assert cast(maps, pa.int8(), "x.key").to_pylist() == [[(1, 2.0)]]
    assert cast(pa.array(["7", None, "7"]).dictionary_encode(), pa.int8()).to_pylist() == [7, None, 7]


def test_types_are_spelled_as_in_a_spec():
    types = {"a=b": pa.timestamp("us", "UTC"), "c": pa.decimal128(10, 2), "d e": pa.float64(), "f=int8": pa.binary(3)}
    assert parse_types(format_types(types)) == parse_types(types) == types


@pytest.mark.parametrize(
    "wrong",
    [
        "x",
        "x=integer",
        "x=null",
        "x=decimal128(99, 0)",
        ["x=int8", "x=int16"],
        {"x": int},
        {1: "int8"},
        5,
        {"x": pa.list_(pa.string())},
        {"x": pa.dictionary(pa.int8(), pa.string())},
    ],
)
def test_anything_else_is_refused(wrong):
    with pytest.raises(ValueError, match=r"name|Arrow type"):
        parse_types(wrong)
