"""`mix`: the turns, the epochs of its sources, and their schemas."""

from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqrecords
from readers.derived.mixing import Turns
from seqcodecs import Error
from tests.helpers.converting import convert, rows
from tests.helpers.training import ids_of, joined


def numbers(start, stop):
    return seqrecords.load(pa.table({"id": pa.array(range(start, stop), pa.int64())}))


def all_ids(batches):
    return joined(ids_of(batches))


def reference_turns(weights, count):
    """Follows the words of the manual."""
    scaled = [int(Fraction(weight) / sum(map(Fraction, weights)) * 2**48) for weight in weights]
    total, credits = sum(scaled), [0] * len(weights)
    margin = total // max(2 * len(weights) - 2, 1)
    for _ in range(count):
        credits = [credit + weight for credit, weight in zip(credits, scaled, strict=True)]
        ready = [i for i, credit in enumerate(credits) if credit >= margin]
        yield (chosen := min(ready, key=lambda i: Fraction(total - margin - credits[i], scaled[i])))
        credits[chosen] -= total


@given(st.lists(st.integers(0, 1000) | st.floats(1e-6, 1), min_size=1, max_size=12).filter(any))
def test_every_prefix_is_within_one_row_of_each_share(weights):
    turns = Turns(weights)
    sources = turns.take(turns.credits_at(0), 70_000)
    counts = np.cumsum(sources[:, None] == np.arange(len(weights)), axis=0)
    assert np.abs(counts - np.arange(1, 70_001)[:, None] * np.array(weights) / sum(weights)).max() < 1
    assert turns.counts_before(70_000) == counts[-1].tolist()
    assert sources[:50].tolist() == list(reference_turns(weights, 50))


@given(st.lists(st.integers(0, 9) | st.integers(0, 300), min_size=1, max_size=12).filter(any), st.integers(0, 30_000))
def test_a_jump_to_a_position_gives_the_credits_of_all_turns_before_it(weights, start):
    turns = Turns(weights)
    credits = np.zeros(len(weights), np.int64)
    turns.take(credits, start)
    for position in range(start, start + 20):
        assert turns.credits_at(position).tolist() == credits.tolist()
        turns.take(credits, 1)


def test_a_huge_mix_starts_anywhere_at_once():
    data = seqrecords.mix([numbers(0, 1000), numbers(1000, 3000)], weights=[1, 1], rows=10**14)
    batches = iter(data.shard(3, 4).batches(4, epochs=2, start=10**13 + 1))
    assert next(batches)["id"].tolist() == [2, 1002, 3, 1003]
    assert [row["id"] for row in data[[-1, 0, 10**13 + 2]]] == [2999, 0, 1]


def test_by_default_an_epoch_has_every_row_once():
    data = seqrecords.mix([numbers(0, 7).shuffle(1), numbers(100, 103), numbers(200, 290).shuffle(2)])
    first, second = np.reshape(all_ids(data.batches(16, epochs=2)), (2, -1)).tolist()
    assert sorted(first) == sorted(second) == [*range(7), *range(100, 103), *range(200, 290)]
    assert first != second


def test_a_source_goes_on_where_it_stopped_and_starts_its_own_next_epoch():
    small, large = numbers(0, 3).shuffle(0), numbers(100, 200)
    mixed = all_ids(seqrecords.mix([small, large], weights=[0.5, 0.5], rows=8).batches(5, epochs=3))
    assert mixed[::2] == all_ids(small.batches(3, epochs=4))
    assert mixed[1::2] == list(range(100, 112))


def test_a_source_with_no_rows_in_a_share_does_not_hold_up_endless_batches():
    data = seqrecords.mix([numbers(0, 3), numbers(100, 200)], weights=[1, 9], rows=10).shard(0, 5)
    batches = iter(data.batches(2, epochs=None))
    assert [next(batches)["id"].tolist() for _ in range(3)] == [[100, 101], [109, 110], [118, 119]]


def test_a_mix_may_be_a_source_of_another_and_may_be_sliced():
    inner = seqrecords.mix([numbers(0, 2), numbers(10, 20)], weights=[1, 1], rows=4)
    outer = seqrecords.mix([inner, numbers(100, 200)], weights=[1, 1], rows=6)
    assert all_ids(outer.batches(4, epochs=2))[::2] == all_ids(inner.batches(4, epochs=2))[:6]
    assert all_ids(outer[2:4].batches(4, epochs=2)) == [10, 101] * 2
    assert [row["id"] for row in outer[[3, 0, 3]]] == [101, 0, 101]


def test_schemas_merge_as_those_of_a_list_of_datasets(tmp_path):
    convert(pa.table({"id": pa.array([1], pa.int8()), "x": [[1.5]], "only": ["a"]}), tmp_path / "a")
    convert(pa.table({"id": [2**40], "x": [[2.5, 3.5]]}), tmp_path / "b")
    for columns in (None, ["id", "x"]):
        datasets = [seqrecords.load(tmp_path / name, columns=columns) for name in "ab"]
        assert seqrecords.mix(datasets).to_arrow() == seqrecords.load(tmp_path, columns=columns).to_arrow()
    assert seqrecords.mix(
        [seqrecords.load(tmp_path / "a", columns=["id"]), seqrecords.load(tmp_path / "a", columns=["only"])]
    )[0] == {"id": 1, "only": None}
    with pytest.raises(Error, match=r"source 0 of the mix\n.*source 1 of the mix"):
        seqrecords.mix([numbers(0, 1), seqrecords.load(pa.table({"id": ["a"]}))])


def test_an_error_and_a_damaged_record_keep_their_place(tmp_path):
    convert(rows(0, 3), tmp_path)
    other = seqrecords.load(rows(0, 1))
    with pytest.raises(Error, match=r"tfrecord, record 2, column frames"):
        list(
            seqrecords.mix([other, seqrecords.load(tmp_path)], rows=2).batches(
                2, epochs=3, pad=seqrecords.Pad(sizes={"frames": 1})
            )
        )
    (shard,) = tmp_path.glob("part-*")
    shard.write_bytes(shard.read_bytes()[:-5] + b"xxxxx")
    data = seqrecords.mix([seqrecords.load(tmp_path, on_error="skip"), seqrecords.load(rows(10, 13))])
    with pytest.warns(UserWarning, match="skipped 1"):
        assert ids_of(data.batches(3)) == [[0, 10, 1], [11, 12]]
    assert data.skipped == 1


def test_a_state_is_refused_for_another_mix():
    a, b = numbers(0, 5), numbers(10, 15)
    variants = [seqrecords.mix([a, b]), seqrecords.mix([b, a]), seqrecords.mix([a, b], weights=[1, 2])]
    variants += [seqrecords.mix([a, b], rows=8), seqrecords.mix([a.shuffle(0), b]), seqrecords.mix([a.shuffle(1), b])]
    for i, saved in enumerate(variants):
        for other in variants[:i]:
            with pytest.raises(Error, match=r"the data has changed, or its .* mix"):
                other.batches(2, start=saved.batches(2).state(1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: seqrecords.mix([]), "takes a list of datasets"),
        (lambda data: seqrecords.mix([data, "records/"]), "takes a list of datasets"),
        (lambda data: seqrecords.mix([data, data[:0]]), "source 1 of the mix has no rows"),
        (lambda data: seqrecords.mix([data.shard(0, 2)]), "shard the mix instead"),
        (lambda data: seqrecords.mix([data]).shuffle(0), "shuffle its sources"),
        (lambda data: seqrecords.mix([data, data], weights=[1]), "weights has 2 numbers"),
        (lambda data: seqrecords.mix([data, data], weights=[0, 0]), "not all 0"),
        (lambda data: seqrecords.mix([data, data], weights=[-1, 2]), "at least 0"),
        (lambda data: seqrecords.mix([data, data], weights=[float("nan"), 2]), "at least 0"),
        (lambda data: seqrecords.mix([data], rows=2**63), "at most 1,000,000,000,000,000 rows"),
        (lambda data: seqrecords.mix([data], rows=0), "rows is a whole number"),
    ],
)
def test_a_wrong_mix_is_explained(make, message):
    with pytest.raises(Error, match=message):
        make(numbers(0, 4))
