"""Numbers are encoded and decoded in pieces whose edges must not show."""

import numpy as np
import pyarrow as pa
import pytest

from seqcodecs import Error, decode, encode
from seqcodecs.columns import Column, offsets_of
from tests.helpers.specs import spec_of
from tests.helpers.tfrecords import example, sequence_example

pytestmark = pytest.mark.usefixtures("kernels")

NARROW = [pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16(), pa.uint32()]


def lists_of(values, rng, longest):
    ends = np.cumsum(rng.integers(0, longest, len(values)))
    return pa.ListArray.from_arrays([0, *ends[ends < len(values)], len(values)], values)


def assert_round_trip(table):
    spec = spec_of(table)
    assert decode(encode(table, spec), spec).equals(table)


@pytest.mark.parametrize("bits", [7, 14, 28, 29, 56, 57, 63, 64])
def test_varints_of_every_size_side_by_side(bits):
    rng = np.random.default_rng(bits)
    values = rng.integers(0, 2**bits, 40_000, np.uint64) >> rng.integers(0, bits, 40_000, np.uint64)
    values[::1009] = 2**64 - 1
    assert_round_trip(pa.table({"x": lists_of(pa.array(values.view(np.int64)), rng, 40)}))


@pytest.mark.parametrize("type_", [pa.int32(), pa.int64()], ids=str)
def test_small_integers_have_the_bytes_of_protobuf_in_lists_of_any_length(type_):
    rng = np.random.default_rng(0)
    edges = [0, *(2**bits - less for bits in (7, 14, 21) for less in (1, 0)), 2**28 - 1]
    values = rng.choice(edges, 6000)
    values[::151] = rng.choice([2**28, 2**31 - 1, -1], 40)
    table = pa.table({"x": lists_of(pa.array(values, type_), rng, 30)})
    for record, row in zip(encode(table, spec_of(table)), table["x"].to_pylist(), strict=True):
        assert not row or record.removesuffix(b"\x12\0") == example(x=row)


@pytest.mark.parametrize("type_", NARROW, ids=str)
def test_narrow_integers_in_scalars_with_nulls_and_in_long_lists(type_):
    rng = np.random.default_rng(0)
    limits = np.iinfo(str(type_))
    values = np.append(rng.integers(limits.min, limits.max, 30_000), [limits.min, limits.max])
    assert_round_trip(pa.table({"x": lists_of(pa.array(values, type_), rng, 3000)}))
    assert_round_trip(pa.table({"x": pa.array(values[-3000:], type_, mask=rng.random(3000) < 0.2)}))


@pytest.mark.parametrize("type_", [*NARROW, pa.bool_(), pa.date32()], ids=str)
def test_an_integer_just_outside_its_type_is_refused_with_its_record(type_):
    spec = spec_of(pa.table({"x": pa.array([[], None], pa.list_(type_))}))
    low = -(2 ** (type_.bit_width - 1)) if pa.types.is_signed_integer(type_) or type_ == pa.date32() else 0
    for value in low - 1, low + 2**type_.bit_width:
        records = [sequence_example({"x": [1] * 700 + [value] * (row == 20) + [0]}) for row in range(30)]
        with pytest.raises(Error, match=f"record 20, column x: {value} does not fit the type") as error:
            decode(records, spec)
        assert str(type_) in str(error.value)


@pytest.mark.parametrize("without_exact", [(), (0,), (17, 150, 151, 299), range(300)])
def test_doubles_are_exact_except_in_the_records_that_omit_the_key(without_exact):
    rng = np.random.default_rng(0)
    rows = [rng.standard_normal(rng.integers(0, 400)) for _ in range(300)]
    table = pa.table({"x": rows})
    spec = spec_of(table)
    records = encode(table, spec)
    for row in without_exact:
        rows[row] = rows[row].astype(np.float32).astype(np.float64)
        records[row] = example(x=[*rows[row].tolist(), 0.5])
        rows[row] = np.append(rows[row], 0.5)
    assert decode(records, spec).equals(pa.table({"x": rows}))


def test_residuals_that_add_up_but_belong_to_other_rows_are_refused():
    spec = spec_of(pa.table({"x": [[0.1], [0.1, 0.2]]}))
    records = [example(**{"x": [0.5], "x#exact": [1, 2]}), example(**{"x": [0.5, 1.5], "x#exact": [3]})]
    with pytest.raises(Error, match="record 0, column x#exact: it does not have one value for each entry"):
        decode(records, spec)


@pytest.mark.parametrize("vocabulary", [1, 3000, 100_000])
def test_strings_are_right_and_equal_short_ones_share_an_object(vocabulary):
    rng = np.random.default_rng(0)
    odd = [b"", b"\0", b"\0\0", b"a" * 32, b"a" * 32 + b"b", b"a" * 32 + b"c", *(rng.bytes(3000) for _ in range(20))]
    strings = odd * 2 + [b"%d" % n * (1 + n % 5) for n in rng.integers(0, vocabulary, 150_000).tolist()]
    offsets = offsets_of(np.array(list(map(len, strings))))
    found = Column(offsets=offsets, text=np.frombuffer(b"".join(strings), np.uint8)).strings()
    assert found.tolist() == strings
    assert len(set(map(id, found))) < 1.2 * len(set(strings)) + len(odd)
