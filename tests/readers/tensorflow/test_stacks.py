"""Padded batches in stacks, and the iterator that an eager loop gets."""

import random

import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from readers.batching import padded
from readers.tensorflow import adapter, stacks
from tests.helpers.strategies import tables
from tests.helpers.tensors import assert_same_batch, assert_same_batches
from tests.helpers.training import plain, random_pad_options


@settings(derandomize=True, max_examples=20, deadline=None)
@given(tables(min_rows=1, max_rows=12, trainable=True), st.integers(0, 2**32))
def test_any_table_gives_numpys_padded_batches(table, seed):
    rng = random.Random(seed)
    data = seqrecords.load(table)
    size, options = random_pad_options(data, rng)
    batches = data.batches(size, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(padded, "_MAX_PADDED_BYTES", rng.choice([1, 300, 1 << 20]))
        assert_same_batches(batches.to_tensorflow(), batches)


@settings(derandomize=True, max_examples=6, deadline=None)
@given(tables(min_rows=1, max_rows=12, trainable=True), st.integers(0, 2**32))
def test_any_table_gives_numpys_ragged_batches_in_each_format_of_stacks(table, seed):
    rng = random.Random(seed)
    batches = seqrecords.load(table).shuffle(0).batches(rng.randint(1, 5), remainder=rng.choice(["keep", "pad"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacks, "_MAX_ROW_BYTES", rng.choice([0, 1 << 20]))
        assert_same_batches(batches.to_tensorflow(), batches)
        for max_small_batch in 0, 64:
            patch.setattr(adapter, "_MAX_SMALL_BATCH", max_small_batch)
            assert_same_batches(batches.to_tensorflow().skip(0), batches)


@pytest.mark.parametrize("pad", [False, True])
def test_the_eager_iterator_gives_what_tensorflows_own_gives(data, pad):
    dataset = data.batches(5, pad=pad, remainder="pad").to_tensorflow(label=["weight", "ids"], weight="row.mask")
    assert iter(dataset).element_spec == dataset.element_spec
    for ours, theirs in zip(dataset, dataset.skip(0), strict=True):
        assert [list(ours[0]), list(ours[1])] == [list(theirs[0]), list(theirs[1])]
        for one, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
            assert tf.type_spec_from_value(one) == tf.type_spec_from_value(other)
        flat = [tf.nest.flatten(each, expand_composites=True) for each in (ours, theirs)]
        assert [tensor.numpy().tolist() for tensor in flat[0]] == [tensor.numpy().tolist() for tensor in flat[1]]


@pytest.mark.parametrize("pad", [False, True])
def test_an_eager_iterator_goes_on_inside_a_function(data, pad):
    batches = data.batches(5, pad=pad)
    dataset = batches.to_tensorflow()
    iterator = iter(dataset)
    step = tf.function(lambda it: next(it), input_signature=[tf.data.IteratorSpec(dataset.element_spec)])
    found = [next(iterator), step(iterator), iterator.get_next_as_optional().get_value(), next(iterator)]
    for batch, expected in zip(found, batches, strict=False):
        assert_same_batch(batch, expected)
    assert len(found) + len(list(iterator)) == len(batches)


def test_padded_batches_work_in_a_session(data):
    batches = data.batches(5, pad=True)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        iterator = tf.compat.v1.data.make_initializable_iterator(batches.to_tensorflow())
        session.run(iterator.initializer)
        assert session.run(iterator.get_next())["frames"].tolist() == next(iter(batches))["frames"].tolist()


@pytest.mark.parametrize("options", [{}, {"pad": True, "remainder": "pad"}])
@pytest.mark.parametrize("small_rows", [0, 12])
def test_large_strings_arrive_whether_or_not_the_first_records_have_them(tmp_path, options, small_rows):
    blobs = [bytes([n]) * (n if n < small_rows else 9000 + n) for n in range(23)]
    columns = {"one": [*blobs[:-1], None], "many": [[blob] * (n % 3) for n, blob in enumerate(blobs)]}
    table = pa.table(columns | {"pair": [[blob, b""] for blob in blobs], "word": ["a"] * len(blobs)})
    seqrecords.to_records(table, tmp_path / "out", quiet=True)
    batches = seqrecords.load(tmp_path / "out")[12:].batches(3, **options)
    assert adapter._find_large_strings(batches._config) == (set() if small_rows else {"one", "many", "pair"})
    assert plain(batches) == plain(seqrecords.load(table)[12:].batches(3, **options))
    dataset = batches.to_tensorflow()
    assert_same_batches(dataset, batches)
    assert_same_batches(dataset.skip(0), batches)
