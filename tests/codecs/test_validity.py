"""Whatever a conversion commits reads back, even if the input has values that its own types forbid."""

import tempfile
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from seqcodecs import Error
from seqcodecs.categories import merge_categories
from seqcodecs.plan import make_plan
from seqcodecs.profile import Profile
from seqrecords.job.job import Receipt
from tests.helpers.comparing import plain_values
from tests.helpers.converting import convert, ids, parquet
from tests.helpers.strategies import DECIMALS, TEMPORALS


def raw(type_, *values):
    """Returns an array that has these bytes, whether or not its type allows them."""
    if type_ in (pa.string(), pa.large_string()):
        return pa.array(values, pa.binary() if type_ == pa.string() else pa.large_binary()).view(type_)
    data = b"".join(value.to_bytes(type_.byte_width, "little", signed=True) for value in values)
    return pa.Array.from_buffers(type_, len(values), [None, pa.py_buffer(data)])


@st.composite
def unchecked_arrays(draw):
    type_ = draw(st.sampled_from([*DECIMALS, *TEMPORALS, *[pa.string(), pa.large_string()] * 3]))
    if type_ in (pa.string(), pa.large_string()):
        values = st.sampled_from([b"", b"a", "é".encode(), b"\xc3", b"\xa9", b"\xed\xa0\x80"])
    else:
        limit, edge = 2 ** (type_.bit_width - 1), 10 ** getattr(type_, "precision", 0)
        values = st.integers(-limit, limit - 1) | st.sampled_from([0, edge - 1, edge, -edge, 86_400, 86_400_000])
    array = raw(type_, *draw(st.lists(values, min_size=1, max_size=3)))
    for wrapper in draw(st.lists(st.sampled_from(["list", "struct", "dictionary"]), max_size=2, unique=True)):
        if wrapper == "dictionary" and not array.type.num_fields:
            indices = pa.array(draw(st.lists(st.none() | st.integers(-1, len(array)), min_size=1)), pa.int8())
            array = pa.DictionaryArray.from_arrays(indices, array, ordered=draw(st.booleans()), safe=False)
            continue
        field = pa.field("item", array.type, nullable=draw(st.booleans()))
        if wrapper == "list":
            offsets = pa.py_buffer(np.array([0, len(array)], np.int32))
            array = pa.Array.from_buffers(pa.list_(field), 1, [None, offsets], children=[array])
        else:
            array = pa.Array.from_buffers(pa.struct([field]), len(array), [None], children=[array])
    return array


@settings(max_examples=120)
@given(unchecked_arrays())
def test_whatever_commits_reads_back(array):
    with tempfile.TemporaryDirectory() as folder:
        try:
            convert(pa.table({"x": array}), folder, workers=1)
        except Error:
            with pytest.raises((pa.ArrowException, AssertionError)):  # Nothing valid is refused.
                assert_valid(array)
            return
        found = seqrecords.load(folder).to_arrow()
    found.validate(full=True)
    assert plain_values(found["x"]) == plain_values(array)


def assert_valid(array):
    array.validate(full=True)
    if array.type.num_fields:
        child = array.values if pa.types.is_list(array.type) else array.field(0)
        assert array.type.field(0).nullable or not child.null_count
        assert_valid(child)


def test_a_hugeint_leaves_the_old_data_as_it_is(tmp_path):
    convert(pa.table({"id": [1]}), tmp_path)
    query = f"select {2**127 - 1}::hugeint id"
    with pytest.raises(Error, match=rf"row 0, column id: {2**127 - 1} has more digits .* --types id=string"):
        convert(duckdb.sql(query), tmp_path, mode="overwrite")
    assert ids(tmp_path) == [1]
    convert(duckdb.sql(query), tmp_path, mode="overwrite", types={"id": "string"})
    assert ids(tmp_path) == [str(2**127 - 1)]


@pytest.mark.parametrize(
    ("array", "other_type", "expected"),
    [
        (raw(pa.decimal256(76, 38), 0, 2**255 - 1), "string", str(Decimal(f"{2**255 - 1}e-38"))),
        (raw(pa.string(), b"a", b"\xff"), "binary", b"\xff"),
        (raw(pa.time64("us"), 0, 86_400_000_000), "int64", 86_400_000_000),
    ],
)
def test_the_error_names_a_type_that_keeps_the_value(array, other_type, expected, tmp_path):
    source = parquet(tmp_path / "in.parquet", pa.table({"id": array}))
    with pytest.raises(Error, match=f"in.parquet, row 1, column id: .* --types id={other_type}"):
        convert(source, tmp_path / "out")
    convert(source, tmp_path / "out", types={"id": other_type})
    assert ids(tmp_path / "out")[1] == expected


def test_more_ordered_categories_than_their_indices_can_number(tmp_path):
    chunks = [
        pa.DictionaryArray.from_arrays(np.arange(100, dtype=np.int8), np.arange(start, start + 100), ordered=True)
        for start in (0, 99)
    ]
    with pytest.raises(Error, match="column x has 199 categories, more than int8 can number"):
        convert(pa.table({"x": pa.chunked_array(chunks)}), tmp_path)


def test_categories_are_checked_even_if_as_many_other_ones_were():
    known, other = {}, {}
    merge_categories(known, {("x", 0): pa.array(["a", "b"])})
    merge_categories(other, {("x", 0): pa.array(["b", "b"])})
    assert other["x", 0].to_pylist() == ["b"]
    with pytest.raises(Error, match="orders its categories in two ways"):
        merge_categories(known, {("x", 0): pa.array(["b", "a"])})
    with pytest.raises(Error, match="column y has a category that is not valid"):
        merge_categories(known, {("y", 0): pa.array([b"a", b"\xff"]).view(pa.string())})


@pytest.mark.parametrize("type_", [pa.string(), pa.string_view()], ids=str)
def test_a_receipt_keeps_the_order_of_its_categories(type_):
    plan = make_plan(pa.schema({"x": pa.dictionary(pa.int8(), type_, ordered=True)}))
    receipt = Receipt(profile=Profile(categories={("x", 0): pa.array(["low", "much higher than that"], type_)}))
    assert Receipt.from_json(receipt.to_json().encode(), plan) == receipt
