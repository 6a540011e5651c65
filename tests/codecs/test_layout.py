"""Checks the record layout, and the reference implementation too, against records that are written out in full."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from seqcodecs import decode, encode
from tests.helpers import reference
from tests.helpers.comparing import assert_same_table
from tests.helpers.specs import spec_of

EXAMPLE = {
    "id": 7,
    "tags": ["a", None],
    "frames": [[0.5, 0.1], None, [2.0]],
    "cube": [[[1, 2], [3]], [[4]]],
    "events": [{"kind": "x", "n": 1}, None],
}
CONTEXT = {
    **{"id": [7], "tags": [b"a", b""], "tags#null1": [1], "frames#null1": [1], "frames#exact": [0, 966367642, 0]},
    **{"events#null1": [1], "events.kind": [b"x", b""], "events.kind#null1": [1]},
    **{"events.n": [1, 0], "events.n#null1": [1]},
}
TENTH = float(np.float32(0.1))
STEPS = {"frames": [[0.5, TENTH], [], [2.0]], "cube": [[1, 2, 3], [4]], "cube#len2": [[2, 1], [1]]}


def values(feature):
    return list(getattr(feature, feature.WhichOneof("kind")).value)


def written(table, **options):
    """Checks that the table round-trips, and returns the context and the feature lists of its first record."""
    spec = spec_of(table, **options)
    records = encode(table, spec)
    assert records == reference.records(table, **options)
    assert_same_table(decode(records, spec), table)
    message = reference.parse(records[0])
    steps = {key: list(map(values, held.feature)) for key, held in message.feature_lists.feature_list.items()}
    return {key: values(feature) for key, feature in message.context.feature.items()}, steps


def test_a_row_of_every_depth():
    assert written(pa.Table.from_pylist([EXAMPLE])) == (CONTEXT, STEPS)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_long_lists_of_narrow_integers_keep_their_signs(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    rows = [rng.integers(limits.min, limits.max, length, dtype, endpoint=True) for length in (0, 1, 63, 64, 65, 300)]
    written(pa.table({"x": [np.array([limits.min, limits.max], dtype), *rows]}))


def test_sequence_makes_each_value_of_a_flat_list_a_time_step():
    context, steps = written(pa.Table.from_pylist([EXAMPLE]), sequence=["events"])
    assert steps == {**STEPS, "events.kind": [[b"x"], [b""]], "events.n": [[1], [0]]}
    assert context == {key: held for key, held in CONTEXT.items() if key not in steps}


def test_an_example_stores_nested_lists_as_flat_values_and_lengths():
    joined = {"frames": [0.5, TENTH, 2.0], "frames#len1": [2, 0, 1], "cube": [1, 2, 3, 4]}
    lengths = {"cube#len1": [2, 1], "cube#len2": [2, 1, 1]}
    assert written(pa.Table.from_pylist([EXAMPLE]), record="example") == (CONTEXT | joined | lengths, {})


def test_nulls_at_the_top_leave_values_out():
    rows = [{"x": None, "s": None}, {"x": 0.5, "s": {"a": 1.0, "t": {"cube": [[[1.0]]]}}}]
    assert written(pa.Table.from_pylist(rows)) == ({"s#null0": [0], "s.t#null0": [0], "s.t.cube#null0": [0]}, {})


def test_empty_lists_keep_their_keys():
    rows = [{"a": [], "b": []}, {"a": [1.0], "b": [[[1]]]}]
    assert written(pa.Table.from_pylist(rows)) == ({"a": [], "a#exact": []}, {"b": [], "b#len2": []})


@pytest.mark.parametrize(
    ("digits", "scale", "zero"), [("12.30", 2, "0.00"), ("-7", 0, "0"), ("1200", -2, "0"), ("-0.005", 3, "0.000")]
)
def test_decimals_are_exact_in_plain_digits(digits, scale, zero):
    context, _ = written(pa.table({"d": pa.array([[Decimal(digits), None]], pa.list_(pa.decimal128(9, scale)))}))
    assert context == {"d": [np.float32(digits), 0], "d#exact": [digits.encode(), zero.encode()], "d#null1": [1]}


def test_doubles_round_to_even_flush_denormals_and_overflow():
    context, _ = written(pa.table({"x": [[1 + 2**-24, 1 + 3 * 2**-24, -1e-40, 1e300]]}))
    assert str(context["x"]) == str([1.0, 1 + 2**-22, -0.0, float("inf")])


def test_a_serving_client_need_not_send_exact_values_or_the_label():
    table = pa.table({"x": [[0.1]], "price": [Decimal("12.30")], "label": [1]})
    record = reference.records(table.drop_columns("label"), doubles="float32")
    assert decode(record, spec_of(table)).to_pylist() == [{"x": [TENTH], "price": Decimal("12.30"), "label": None}]


def test_a_maps_fields_are_key_and_value_whatever_arrow_calls_them():
    type_ = pa.map_(pa.field("k", pa.string(), False), pa.field("v", pa.int8()))
    assert written(pa.table({"m": pa.array([[("a", 1)]], type_)})) == ({"m.key": [b"a"], "m.value": [1]}, {})
