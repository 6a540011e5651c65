"""Resuming with another number of workers or another batch size. test_chains.py holds that no row is lost."""

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import ids_of, joined

DATA = seqrecords.load(pa.table({"id": range(100), "items": [[0] * (i * 7 % 13) for i in range(100)]}))


def test_the_rest_of_the_epoch_is_divided_and_later_epochs_are_those_of_a_fresh_run():
    state = DATA.shard(0, 2).batches(10, epochs=2).state(3)
    resumed = [DATA.shard(i, 4).batches(5, epochs=2, start=state) for i in range(4)]
    assert [joined(ids_of(batches)[:2]) for batches in resumed] == [list(range(i, i + 10)) for i in (30, 40, 80, 90)]
    shuffled = DATA.shuffle(0)
    batches = shuffled.shard(1, 4).batches(5, epochs=3, start=shuffled.batches(10).state(8))
    assert ids_of(batches)[1:] == ids_of(shuffled.shard(1, 4).batches(5, epochs=3))[5:]


def test_steps_go_on_counting_and_the_state_records_each_change():
    first = DATA.shard(0, 2).batches(5, start=DATA.batches(10).state(4))
    second = DATA.shard(0, 3).batches(5, start=first.state(7))
    assert (len(first), len(second)) == (6, 2)
    assert second.state(8)["changed"] == {"step": 7, "epoch": 0, "before": [[1, 10, "keep", 4], [2, 5, "keep", 3]]}
    with pytest.raises(Error, match="took over at step 7"):
        second.state(6)


def test_a_change_between_epochs_and_endless_batches():
    batches = DATA.shard(0, 2).batches(25, epochs=None, start=DATA.batches(10, epochs=3).state(20))
    assert next(iter(batches))["id"][0] == 0
    assert len(DATA.shard(0, 2).batches(25, epochs=3, start=batches.state(21))) == 1
    with pytest.raises(Error, match="start is step 21"):
        DATA.shard(0, 2).batches(25, epochs=1, start=batches.state(21))


def test_drop_still_drops_tails_even_if_no_step_is_left():
    state = DATA.batches(10, remainder="drop").state(9)
    assert ids_of(DATA.shard(0, 3).batches(3, remainder="drop", start=state)) == [[90, 91, 92]]
    assert ids_of(DATA.shard(0, 3).batches(30, remainder="drop", start=state, epochs=2)) == [list(range(30))]


def test_too_few_rows_for_the_new_workers_need_padding():
    state = DATA.batches(49).state(2)
    with pytest.raises(Error, match='use remainder="pad"'):
        DATA.shard(0, 3).batches(49, start=state)
    shares = [DATA.shard(i, 3).batches(49, start=state, remainder="pad") for i in range(3)]
    assert [batch["id"][batch["row.mask"]].tolist() for (batch,) in shares] == [[98], [99], []]


def test_buckets_beyond_the_first_group_lose_no_row():
    data, options = DATA.shuffle(0), {"bucket_by": "items"}
    batches = data.batches(2, **options)
    used = joined(ids_of(batches)[:37])
    rest = [ids_of(data.shard(i, 2).batches(3, start=batches.state(37), **options)) for i in range(2)]
    assert sorted(used + joined(rest[0] + rest[1])) == list(range(100))


@pytest.mark.parametrize(
    "share", [lambda count: DATA.shard(0, count).shuffle(0), lambda count: DATA.shard(0, 2).shard(0, count)]
)
def test_it_is_refused_unless_there_is_one_shard_and_it_comes_last(share):
    with pytest.raises(Error, match=r"worker count has changed.*only if there is one shard, and it comes last"):
        share(3).batches(5, start=share(2).batches(5).state(1))


def test_other_changes_are_still_refused():
    with pytest.raises(Error, match=r"the seed has changed from \[0\] to \[1\]\. To go"):
        DATA.shuffle(1).shard(0, 2).batches(5, start=DATA.shuffle(0).batches(5).state(1))


@pytest.mark.parametrize(
    "changed", [5, {"step": 9, "epoch": 0, "before": []}, {"step": 1, "epoch": 0, "before": [[0]]}]
)
def test_a_damaged_state_is_refused(changed):
    with pytest.raises(Error, match=r"what Batches\.state returned"):
        DATA.batches(5, start=DATA.batches(5).state(2) | {"changed": changed})
