"""Property tests: the records of any table match the reference layout, and decode to the same bits."""

import json
import math
import re
import struct
import tempfile
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from seqcodecs import Error, Spec, decode, encode
from tests.helpers import reference
from tests.helpers.comparing import Bits, assert_same_table, plain_rows, plain_values, stored_type
from tests.helpers.specs import spec_of
from tests.helpers.strategies import DECIMALS, DICTIONARIES, FLOATS, LEAVES, make_table, tables

few = settings(max_examples=settings().max_examples // 2)


@st.composite
def with_layout_options(draw, source):
    table = draw(source)
    moved = [draw(st.sampled_from(table.column_names))]
    return table, draw(st.sampled_from([{}, {"record": "example"}, {"sequence": moved}]))


def nodes(table):
    """Yields each node's name, depth, type and entries."""

    def walk(name, type_, depth, nest):
        yield name, depth, stored_type(type_), [e for row in nest for e in reference.entries(row, depth)]
        for child, child_type, key in reference.children(name, type_):
            yield from walk(child, child_type, depth + (key is None), reference.child_values(nest, depth + 1, key))

    for field, column in zip(table.schema, table.columns, strict=True):
        yield from walk(field.name, field.type, 0, plain_values(column))


def with_plain_nans(found, expected):
    """Returns `found` with the NaN bits that the reference writes. Float32 and float16 NaNs may have any bits."""
    found = bytearray(found)
    for match in re.finditer(struct.pack("<f", math.nan), expected) if len(found) == len(expected) else ():
        if math.isnan(*struct.unpack_from("<f", found, match.start())):
            found[match.start() : match.end()] = match[0]
    return bytes(found)


def assert_matches_reference(table, **options):
    spec = spec_of(table, **options)
    records = encode(table, spec)
    for found, expected in zip(records, reference.records(table, **options), strict=True):
        assert with_plain_nans(found, expected) == expected, (
            f"{reference.parse(found)}\nis not\n{reference.parse(expected)}"
        )
    return records, spec


@given(with_layout_options(tables()))
def test_records_match_the_reference_and_decode_to_the_source(kernels, case):
    table, options = case
    records, spec = assert_matches_reference(table, **options)
    assert_same_table(decode(records, Spec.from_json(spec.to_json())), table)


@pytest.mark.parametrize("leaf", LEAVES, ids=str)
def test_every_leaf_type_works_at_every_depth(leaf):
    deep = pa.list_(pa.list_(pa.list_(leaf)))
    types = {"0": leaf, "1": pa.list_(leaf), "2": pa.list_(pa.list_(leaf, 2)), "3": deep, "s": pa.struct({"x": leaf})}
    table = make_table(pa.schema(types), 8, seed=LEAVES.index(leaf))
    records, spec = assert_matches_reference(table)
    assert_same_table(decode(records, Spec.from_json(spec.to_json())), table)


@pytest.mark.parametrize("leaf", [pa.string_view(), pa.binary_view()], ids=str)
def test_views_of_short_strings_can_be_exported_to_another_library(leaf):
    values = pa.array(["a", "b"], leaf)
    plain, ordered = (pa.DictionaryArray.from_arrays([1, 0], values, ordered=flag) for flag in (False, True))
    table = pa.table({"values": values, "plain": plain, "ordered": ordered})
    decoded = decode(encode(table, spec_of(table)), spec_of(table))
    assert_same_table(pa.RecordBatchReader.from_stream(decoded).read_all(), table)


@pytest.mark.parametrize("leaf", [pa.int64(), pa.uint8(), pa.float64(), pa.float32(), pa.string()], ids=str)
def test_lists_of_every_length_round_trip_through_the_vector_loops(kernels, leaf):
    lengths = [*range(70), 127, 128, 129, 131, 255, 256, 260, 5000]
    values = make_table(pa.schema([pa.field("x", leaf, False)]), sum(lengths))["x"].combine_chunks()
    lists = pa.ListArray.from_arrays([sum(lengths[:at]) for at in range(len(lengths) + 1)], values)
    steps = pa.ListArray.from_arrays([min(3 * at, len(lists)) for at in range(len(lists) + 1)], lists)
    table = pa.table({"flat": lists, "steps": steps})
    assert_same_table(decode(*assert_matches_reference(table)), table)


@pytest.mark.parametrize("most_bits", [7, 14, 28, 29, 35, 63])
def test_varints_of_mixed_sizes_across_the_vector_loops(kernels, most_bits):
    random = np.random.default_rng(most_bits)
    bits = np.where(random.random(20_000) < 0.01, most_bits, random.integers(0, min(most_bits, 28) + 1, 20_000))
    values = random.integers(0, 2**63, len(bits)) >> (63 - bits)
    lists = pa.ListArray.from_arrays(np.sort(np.r_[0, random.integers(0, len(bits), 999), len(bits)]), values)
    table = pa.table({"lists": lists, "one": values[:1000], "some": pa.array(values[:1000], mask=bits[:1000] == 3)})
    assert decode(encode(table, spec_of(table)), spec_of(table)) == table


@pytest.mark.parametrize("seed", range(4))
def test_many_rows_with_different_sets_of_keys_round_trip(kernels, seed):
    event = pa.struct({"n": pa.int64(), "word": pa.string(), "scores": pa.list_(pa.float64())})
    types = {
        "a": pa.int32(),
        "b": pa.list_(pa.int64()),
        "c": pa.list_(event),
        "d": pa.list_(pa.list_(pa.list_(pa.int8()))),
    }
    table = make_table(pa.schema(types), 2500, seed).combine_chunks()
    assert_same_table(decode(encode(table, spec_of(table)), spec_of(table)), table)


def narrowed(value, type_):
    if value is None or not (type_ == pa.float64() or pa.types.is_decimal(type_)):
        return value, False
    wide = value if type_ == pa.float64() else reference.double(float(value / Fraction(10) ** type_.scale))
    narrow = reference.f(wide)
    overflows = math.isinf(float(narrow)) and math.isfinite(float(wide))
    return Bits(0x7FC00000, 32) if math.isnan(float(narrow)) else narrow, overflows


@few
@given(with_layout_options(tables([*FLOATS, *DECIMALS[:6], *DICTIONARIES[10:12]], levels=3, columns=2, max_rows=4)))
def test_float32_mode_narrows_or_refuses_an_overflow(kernels, case):
    table, options = case
    expected = [[narrowed(e, type_) for e in entries] for *_, type_, entries in nodes(table) if not type_.num_fields]
    if any(overflows for leaf in expected for _, overflows in leaf):
        with pytest.raises(Error, match=r"row \d+, column .*does not fit float32; use --doubles exact"):
            encode(table, spec_of(table, doubles="float32", **options))
        return
    found = decode(*assert_matches_reference(table, doubles="float32", **options))
    leaves = [entries for *_, type_, entries in nodes(found) if not type_.num_fields]
    assert leaves == [[value for value, _ in leaf] for leaf in expected]


def described(column, name, depth):
    yield (name, depth), column
    for child in column.get("fields", ()):
        struct = column["type"] == "struct"
        yield from described(child, f"{name}.{child['name']}" if struct else name, depth + (not struct))


@few
@given(tables(), st.sampled_from([None, 2]))
def test_a_conversion_reads_back_equal_and_its_spec_has_the_exact_nulls_and_lengths(table, shards):
    with tempfile.TemporaryDirectory() as folder:
        text = seqrecords.to_records(table, folder, shards=shards, workers=1, quiet=True).to_json()
        assert_same_table(seqrecords.load(folder).to_arrow(), table)
    assert Spec.from_json(text).to_json() == text
    said = dict(pair for column in json.loads(text)["columns"] for pair in described(column, column["name"], 0))
    for name, depth, type_, entries in nodes(table):
        assert said[name, depth]["nulls"] == (None in entries)
        if type_.num_fields and not pa.types.is_struct(type_) and entries:
            lengths = {len(entry or []) for entry in entries}
            assert said[name, depth]["length"] == (max(lengths) or None if len(lengths) == 1 else None)


@few
@given(tables(min_rows=1), st.integers(0, 99))
def test_a_table_in_memory_loads_and_shuffles_without_change(table, seed):
    data = seqrecords.load(table.append_column("row", pa.array(range(table.num_rows))))
    assert_same_table(data.to_arrow().drop_columns("row"), table)
    shuffled = sorted(plain_rows(data.shuffle(seed).to_arrow()), key=lambda row: row["row"])
    assert shuffled == [{**row, "row": at} for at, row in enumerate(plain_rows(table))]
