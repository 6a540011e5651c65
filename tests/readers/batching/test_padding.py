"""Native padding, against a plain reference, and the memory that padded batches have."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from readers.batching import padded
from readers.batching.batch_spec import make_batch_spec
from seqcodecs import Error
from tests.helpers.strategies import tables
from tests.helpers.training import draw, plain, random_pad_options, sequences


def reference_batches(data, size, *, pad, remainder="keep", floats=None):
    """Returns what `data.batches` must give, computed from its batches without any padding."""
    rows = size if remainder == "pad" else None
    fields = make_batch_spec(data.spec, pad, floats, rows).fields
    return [
        _pad_batch(batch, fields, pad, rows, step * size)
        for step, batch in enumerate(data.batches(size, floats=floats))
    ]


def _pad_batch(batch, fields, pad, rows, first_row):
    result = {}
    for field in fields:
        value = batch[field.key]
        real_rows = len(value)
        if isinstance(value, seqrecords.Ragged) and not pad:
            outer, *inner = value.nested_row_splits
            outer = np.array([*outer, *[outer[-1]] * ((rows or real_rows) - real_rows)])
            result[field.key] = seqrecords.Ragged(value.flat_values, (outer, *inner))
            continue
        options = pad if isinstance(pad, seqrecords.Pad) else seqrecords.Pad()
        result[field.key], mask = _pad_value(value, rows or real_rows, field, options, first_row)
        if field.mask:
            result[field.mask] = mask
    if rows:
        result["row.mask"] = np.arange(rows) < real_rows
    return result


def _pad_value(value, rows, field, pad, first_row):
    """Returns a Ragged or an array as a dense array, and its mask."""
    flat, nested_splits = value, []
    if isinstance(value, seqrecords.Ragged):
        flat, nested_splits = value.flat_values, list(value.nested_row_splits)
    while len(nested_splits) < field.ragged_rank:  # A list of fixed length is padded to another size.
        count, length, *inner_shape = flat.shape
        nested_splits.append(np.arange(count + 1) * length)
        flat = flat.reshape(count * length, *inner_shape)
    shape = [rows]
    entries = {(row,): row for row in range(len(value))}  # Maps a place in the result to an entry of the current level.
    for splits, size, multiple in zip(nested_splits, field.shape, field.multiples, strict=False):
        lists = {place: range(splits[entry], splits[entry + 1]) for place, entry in entries.items()}
        size = size or math.ceil(max(map(len, lists.values()), default=0) / multiple) * multiple
        shape.append(size)
        entries = {}
        for place, elements in lists.items():
            excess = max(len(elements) - size, 0)
            random_start = draw(pad.seed, 0, 0, first_row + place[0]) % (excess + 1)
            start = {"keep_last": excess, "random": random_start}.get(pad.truncate, 0)
            kept = elements[start : start + size]
            for index, element in enumerate(kept, size - len(kept) if pad.side == "left" else 0):
                entries[*place, index] = element
    dense = np.full((*shape, *flat.shape[1:]), np.array(field.fill, flat.dtype))
    mask = np.zeros(shape, bool)
    for place, entry in entries.items():
        dense[place] = flat[entry]
        mask[place] = True
    return dense, mask


def assert_identical(batches, expected):
    assert len(batches) == len(expected)
    for batch, wanted in zip(batches, expected, strict=True):
        assert list(batch) == list(wanted)
        for key, value in batch.items():
            for array, wanted_array in zip(arrays_of(value), arrays_of(wanted[key]), strict=True):
                assert (array.dtype, array.shape) == (wanted_array.dtype, wanted_array.shape), key
                assert contents(array) == contents(wanted_array), key
                assert array.flags.writeable


def arrays_of(value):
    return [value.flat_values, *value.nested_row_splits] if isinstance(value, seqrecords.Ragged) else [value]


def contents(array):
    """Numbers are compared by their bits, which tells NaNs and zeros apart."""
    return array.tolist() if array.dtype == object else array.tobytes()


@settings(derandomize=True, max_examples=120, deadline=None)
@given(tables(min_rows=1, max_rows=12, trainable=True), st.integers(0, 2**32))
def test_any_table_is_padded_as_the_reference_pads_it(table, seed):
    rng = random.Random(seed)
    data = seqrecords.load(table)
    size, options = random_pad_options(data, rng)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(padded, "_MAX_PADDED_BYTES", rng.choice([1, 300, 1 << 20]))
        assert_identical(list(data.batches(size, **options)), reference_batches(data, size, **options))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64"])
@pytest.mark.parametrize("longest", [2, 17, 700])
def test_lists_of_any_length_leave_the_padding_around_them_intact(dtype, longest):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, longest + 1, 150)
    values = rng.integers(0, 100, lengths.sum()).astype(dtype)
    data = seqrecords.load(pa.table({"x": pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], values)}))
    for pad in (seqrecords.Pad(), seqrecords.Pad(fill={"x": 1})):
        assert_identical(list(data.batches(64, pad=pad)), reference_batches(data, 64, pad=pad))


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"multiple_of": 4}, [(4, 8), (4, 2), (4,), (4, 4), (0,)]),
        ({"multiple_of": np.int8(4), "sizes": {"grid": 3}}, [(3, 8), (4, 2), (4,), (4, 4), (0,)]),
        ({"multiple_of": {"grid": 2, "events": 3}}, [(2, 6), (1, 2), (3,), (3, 3), (0,)]),
        ({"multiple_of": {"events.n": 4, "events.tags": 6}}, [(2, 5), (1, 2), (12,), (12, 6), (0,)]),
    ],
)
def test_multiple_of_rounds_each_size_that_is_not_fixed(options, shapes):
    columns = {
        "grid": [[[1] * 5, [2]], []],
        "pairs": [[[1, 2]], []],
        "events": [[{"n": 1, "tags": ["a", "b"]}, {"n": 2, "tags": []}], []],
        "empty": pa.array([[], []], pa.list_(pa.int8())),
    }
    (batch,) = seqrecords.load(pa.table(columns)).batches(2, pad=seqrecords.Pad(**options))
    assert [batch[key].shape[1:] for key in ("grid", "pairs", "events.n", "events.tags", "empty")] == shapes
    assert batch["grid"][batch["grid.mask"]].tolist() == [1, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("multiple", [0, 2**31, True, 2.0, (2, 2), {"x": 0}, {"x": None}, {0: 2}, {"y": 2}, {"n": 2}])
def test_a_wrong_multiple_is_refused(multiple):
    with pytest.raises(Error, match=r"multiple_of|\by\b"):
        seqrecords.load(pa.table({"x": [[1], []], "n": [1, 2]})).batches(2, pad=seqrecords.Pad(multiple_of=multiple))


def test_the_first_batch_with_a_long_list_is_named_then_its_first_field_then_its_outer_list():
    short, long = [[1]], [[1], [2], [3]]
    table = pa.table({"a": [short, short, short, short, long], "b": [short, short, [[1, 2, 3]], long, short]})
    with pytest.raises(Error, match=r"^row 3, column b: a list has 3 elements, and its padded size is 2; raise that"):
        list(seqrecords.load(table).batches(2, pad=seqrecords.Pad(sizes={"a": (2, 2), "b": (2, 2)})))


def test_a_size_that_no_memory_holds_is_a_memory_error():
    data = seqrecords.load(pa.table({"x": [[[1]], []]}))
    with pytest.raises(MemoryError):
        list(data.batches(2, pad=seqrecords.Pad(sizes={"x": (2**40, 2**40)})))


def test_padded_batches_that_are_kept_or_overwritten_disturb_no_other():
    # These sizes make the arrays large enough for their memory to be recycled.
    pad = seqrecords.Pad(sizes={"frames": (16, 16)})
    batches = seqrecords.load(sequences(45)).batches(10, epochs=6, pad=pad, remainder="pad")
    expected = plain(batches)
    kept = {}
    for step, batch in enumerate(batches):
        if step % 7 == 0:
            kept[step] = batch
            continue
        for key, array in batch.items():
            assert array.tolist() == expected[step][key]
            array[...] = 1
    assert plain(kept.values()) == [expected[step] for step in kept]


def test_a_kept_batch_holds_little_memory_of_other_batches():
    data = seqrecords.load(pa.table({"x": [[1], []] * 8}))
    batch = next(iter(data.batches(2, pad=seqrecords.Pad(sizes={"x": 1 << 19}))))
    assert batch["x"].base.nbytes == batch["x"].nbytes == 8 << 20
