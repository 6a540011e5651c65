"""`shard()` without arguments, and the refusal of a shuffled dataset that nobody divides."""

import pickle

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import ids_of
from tests.services.ranks import run_ranks
from tests.services.trainers import loop_with_workers

PLAIN = seqrecords.load(pa.table({"id": range(100)}))
DATA = PLAIN.shuffle(0)


@pytest.fixture
def join_group(monkeypatch):
    def join(rank=1, world_size=3):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return join


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_share_is_found_when_it_is_needed(join_group, framework):
    pytest.importorskip(framework)
    data = DATA.shard()
    batches = data.batches(8)
    loader = getattr(batches, f"to_{framework}")()
    assert (len(data), len(batches), len(loader), data[0]) == (100, 13, 13, DATA[0])
    join_group()
    share = DATA.shard(1, 3)
    assert (len(data), len(batches), len(loader), data[0]) == (33, 5, 5, share[0])
    assert (list(data), data.to_arrow()) == (list(share), share.to_arrow())
    assert ids_of(loader) == ids_of(batches) == ids_of(batches.to_tensorflow()) == ids_of(share.batches(8))
    assert batches.state(2) == share.batches(8).state(2)


def test_other_operations_may_follow(join_group):
    later = PLAIN.shard().map(lambda table: table).shuffle(1)
    mixed = seqrecords.mix([DATA[:10], DATA[10:]])
    join_group()
    assert list(later) == list(PLAIN.shard(1, 3).shuffle(1))
    assert ids_of(mixed.shard().batches(8, epochs=2)) == ids_of(mixed.shard(1, 3).batches(8, epochs=2))


def test_a_pickle_takes_the_share_to_a_process_outside_the_group(join_group, monkeypatch):
    join_group()
    pickled = pickle.dumps(DATA.shard().batches(8))
    monkeypatch.undo()
    assert ids_of(pickle.loads(pickled)) == ids_of(DATA.shard(1, 3).batches(8))


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_get_the_share_of_their_rank(context):
    runs = run_ranks(2, loop_with_workers, DATA.shard().batches(8), context)
    assert runs == [ids_of(DATA.shard(rank, 2).batches(8, epochs=2)) for rank in range(2)]


def test_shuffled_rows_that_nobody_divides_are_refused_in_a_group(join_group):
    join_group()
    for data in (DATA, DATA[:50].shuffle(1), seqrecords.mix([DATA, PLAIN])):
        batches = data.batches(8)
        for start in (batches.__iter__, batches.to_tensorflow, iter(batches.to_jax()).__next__):
            with pytest.raises(Error, match="all 3 ranks would get the same shuffled rows"):
                start()
    for data in (PLAIN, DATA[:96], DATA.shard(0, 1), PLAIN.shard(0, 1).shuffle(0)):
        assert len(list(data.batches(50))) == 2


def test_what_could_mean_two_things_is_refused(join_group, monkeypatch):
    for wrong, complaint in [
        (lambda: DATA.shard()[:10], "choose rows first"),
        (lambda: DATA.shard()[[1]], "choose rows first"),
        (lambda: DATA.shard().shard(), "only once"),
        (lambda: DATA.shard(1), "count"),
    ]:
        with pytest.raises(Error, match=complaint):
            wrong()
    monkeypatch.setenv("TF_CONFIG", '{"task": {"type": "worker", "index": 1}}')
    with pytest.raises(Error, match=r"tf.distribute; use shard\(index, count\)"):
        len(DATA.shard())
    join_group(2, 2)
    with pytest.raises(Error, match="RANK=2 and WORLD_SIZE=2 name no rank"):
        len(DATA.shard())
