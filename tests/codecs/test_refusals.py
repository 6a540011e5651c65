"""Schemas that records cannot hold, and rows and records that contradict their spec."""

import json
import re
from dataclasses import replace
from decimal import Decimal
from functools import reduce

import pyarrow as pa
import pytest

from seqcodecs import Error, Spec, decode, encode
from seqcodecs.arrow.rebuild import cast_table
from seqcodecs.plan import MAX_LEAVES, make_plan
from seqcodecs.schema.arrow_types import MAX_LEVELS
from tests.helpers import reference
from tests.helpers.specs import spec_of

INT, INTS = pa.int64(), pa.list_(pa.int64())


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ([("a", INT), ("a", INT)], "a"),
        ([("a", pa.struct({"b": INT})), ("a.b", INT)], "a.b"),
        ([("a", pa.struct({"b": INT})), ("a.b", pa.list_(INTS))], "a.b"),
        ([("a", pa.struct({"b": pa.struct({"c": INT})})), ("a.b", INT)], "a.b"),
        ([("a", pa.struct([("b", INT), ("b", INT)]))], "a.b"),
        ([("m", pa.map_(INT, INT)), ("m.key", INT)], "m.key"),
        ([("x", pa.float64()), ("x#exact", INT)], "x#exact"),
        ([("x", INTS), ("x#null1", pa.list_(INTS))], "x#null1"),
        ([("x", pa.list_(pa.list_(INTS))), ("x#len2", INT)], "x#len2"),
    ],
)
def test_conflicting_names_are_refused(fields, name):
    with pytest.raises(Error, match=f"clash: both need the name '{re.escape(name)}'.*rename one"):
        make_plan(pa.schema(fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no columns"),
        ({"a": pa.list_(pa.struct({"b": pa.struct([])}))}, "column a.b is a struct with no fields"),
        ({"a": pa.struct({"b": pa.month_day_nano_interval()})}, "column a.b has the type month_day_nano_interval"),
        ({"a": pa.dense_union([pa.field("b", INT)])}, "column a has the type dense_union"),
        ({"a": pa.run_end_encoded(pa.int32(), INT)}, "column a has the type run_end_encoded"),
    ],
)
def test_schemas_that_records_cannot_hold(fields, message):
    with pytest.raises(Error, match=message):
        make_plan(pa.schema(fields))


def test_nesting_works_up_to_its_limit():
    table = pa.table({"a": [reduce(lambda inner, _: [inner], range(MAX_LEVELS - 1), 0.1)]})
    spec = Spec.from_json(spec_of(table).to_json())
    assert decode(encode(table, spec), spec) == table
    with pytest.raises(Error, match=f"column a nests deeper than the limit of {MAX_LEVELS}"):
        make_plan(pa.schema({"a": pa.list_(table["a"].type)}))


def test_too_many_leaves():
    with pytest.raises(Error, match=f"the limit of {MAX_LEAVES:,}"):
        make_plan(pa.schema([pa.field("a", INT)] * (MAX_LEAVES + 1)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 2], [3]], "row 1, column x: a list has 1 elements, where the shape says 2"),
        ([[1, 2], [3, None]], "row 1, column x: an entry in its lists is null"),
        ([[0.5, 1]], "column x cannot be read as int64"),
        ([["a", "b"]], "column x cannot be read as int64"),
        ([1], "column x cannot be read as list<int64>"),
    ],
)
def test_rows_that_do_not_fit_the_spec(rows, message):
    with pytest.raises(Error, match=message):
        encode(pa.table({"x": rows}), spec_of(pa.table({"x": [[1, 2]]})))


TABLE = pa.table(
    {
        "id": pa.array([1], pa.int8()),
        "xs": [[0.1, 0.2]],
        "cube": [[[[1, 2], [3]], [[4]]]],
        "events": [[{"a": 1, "b": 2}]],
        "price": [Decimal("1.50")],
        "code": pa.array([b"ab"], pa.binary(2)),
        "pair": pa.array([[1, 2]], pa.list_(INT, 2)),
        "size": pa.DictionaryArray.from_arrays([0], ["S", "M"], ordered=True),
    }
)
KINDS = {int: "int64_list", float: "float_list", bytes: "bytes_list"}


def edited(key, values):
    def feature(held):
        return {KINDS[type(held[0])]: {"value": held}}

    message = reference.parse(reference.records(TABLE)[0])
    if isinstance(values[0], list):
        target, held = message.feature_lists.feature_list[key], {"feature": map(feature, values)}
    else:
        target, held = message.context.feature[key], feature(values)
    target.CopyFrom(type(target)(**held))
    return message.SerializeToString()


@pytest.mark.parametrize(
    ("key", "values"),
    [
        *[
            ("cube#len2", lengths)
            for lengths in ([[2, 2], [1]], [[1, 1], [2]], [[4, -1], [1]], [[2, 1]], [[2**62] * 4])
        ],
        *[("xs#null1", positions) for positions in ([2], [-1], [2**40])],
        ("xs#null0", [1]),
        ("xs#exact", [0]),
        ("xs#exact", [0, 0, 0]),
        ("xs#exact", [0.5, 0.5]),
        ("events.b", [2, 3]),
        ("id", [1, 2]),
        ("id", [128]),
        ("id", [b"1"]),
        ("stranger", [1]),
        ("price#exact", [b"1.5x"]),
        ("price#exact", [b"100.00"]),
        ("price#exact", [b"1.505"]),
        ("code", [b"abc"]),
        ("pair", [1, 2, 3]),
        ("size", [b"XL"]),
    ],
    ids=str,
)
def test_a_record_that_contradicts_itself_or_the_spec(kernels, key, values):
    column = re.split("[#.]", key)[0]
    with pytest.raises(Error, match=f"record 1, column {column}"):
        decode([edited("id", [1]), edited(key, values)], spec_of(TABLE))


def test_a_required_field_never_turns_a_null_into_a_zero():
    schema = pa.schema([pa.field("label", INT, False), ("xs", pa.list_(pa.field("item", INT, False)))])
    spec = spec_of(pa.table({"label": [1], "xs": [[1]]}, schema))
    assert decode(reference.records(pa.table({"xs": [[1]]})), spec).to_pylist() == [{"label": None, "xs": [1]}]
    with pytest.raises(Error, match="record 0, column xs: it is null"):
        decode(reference.records(pa.table({"xs": [[1, None]]})), spec)


def test_keys_may_come_in_any_order():
    message = reference.parse(reference.records(TABLE)[0])
    alone = [type(message)(context={"feature": {key: held}}) for key, held in sorted(message.context.feature.items())]
    parts = [type(message)(feature_lists=message.feature_lists), *reversed(alone)]
    assert decode([b"".join(part.SerializeToString() for part in parts)], spec_of(TABLE)) == TABLE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade seqrecords"),
        ({"format_version": "1"}, "not a valid spec"),
        ({"record": "other"}, "not a valid spec"),
        ({"doubles": "other"}, "not a valid spec"),
        ({"sequence": "xs"}, "not a valid spec"),
        ({"columns": [{"name": "a", "type": "__import__('os')", "nulls": False}]}, "not a valid spec"),
        (
            {"columns": [{"name": "a", "type": "int8", "nulls": False, "extension": {"arrow_ipc": "AAAA"}}]},
            "not a valid",
        ),
        ({"shards": [{"path": "a", "rows": 2, "bytes": 1}]}, "do not add up"),
        *[
            ({"shards": [{"path": p, "rows": 1, "bytes": 1}]}, "leaves the")
            for p in ("../a", "/a", "a/../../b", "s3://a")
        ],
    ],
)
def test_an_invalid_spec_is_refused(change, message):
    with pytest.raises(Error, match=message):
        Spec.from_json(json.dumps(json.loads(spec_of(TABLE).to_json()) | change))


def test_an_error_in_the_second_half_of_a_halved_batch_names_its_own_row():
    """There are too many categories for one batch, so it is halved before the null is found."""
    required = pa.list_(pa.field("item", pa.int64(), nullable=False))
    plan = make_plan(pa.schema({"name": pa.dictionary(pa.int8(), pa.string()), "x": required}))
    table = pa.table({"name": [str(i) for i in range(200)], "x": [[None if i == 150 else i] for i in range(200)]})
    with pytest.raises(Error, match="row 150, column x"):
        cast_table(*table.to_batches(), plan)
    loose = spec_of(table)
    with pytest.raises(Error, match="record 150, column x"):
        decode(encode(table, loose), replace(loose, schema=plan.schema))
