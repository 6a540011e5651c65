"""A loader's `state_dict`: by itself, in torchdata's StatefulDataLoader, and in torch.distributed.checkpoint."""

import json
import pickle
from itertools import islice

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from seqcodecs import Error
from tests.helpers.training import ids_of, joined
from tests.services.ranks import run_ranks
from tests.services.trainers import checkpoint_with_torch, resume_workers

torch = pytest.importorskip("torch")

PLAIN = seqrecords.load(pa.table({"id": range(100)}))
DATA = PLAIN.shuffle(0)
STEPS = 13
ALL = ids_of(DATA.batches(8, epochs=4))
ROWS = list(range(100))


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("method", ["to_torch", "to_jax"])
@pytest.mark.parametrize("data", [DATA, PLAIN], ids=["shuffled", "in order"])
def test_it_resumes_from_every_step(method, data):
    make = getattr(data.batches(16), method)
    loader, expected = make(), ids_of(data.batches(16, epochs=4))
    saved = [(0, 0, loader.state_dict())]
    for epoch in range(2):
        saved += [(epoch, 7 * epoch + taken, loader.state_dict()) for taken, _ in enumerate(loader, 1)]
        saved.append((epoch + 1, 7 * (epoch + 1), loader.state_dict()))
    assert {tuple(state) for _, _, state in saved} == {tuple(saved[0][2])}
    for epoch, step, state in saved:
        loader = resumed(make(), state)
        assert len(loader) == 7
        assert ids_of(loader) + ids_of(loader) == expected[step : 7 * (epoch + 2)]


def test_naming_the_epoch_of_a_state_keeps_its_position():
    loader = DATA.batches(8).to_torch()
    loader.set_epoch(2)
    list(islice(loader, 5))
    state = loader.state_dict()
    for epoch, batches in [(2, ALL[31:39]), (3, ALL[39:])]:
        resumed(loader, state).set_epoch(epoch)
        assert ids_of(loader) == batches


def test_a_peek_inside_a_loop_does_not_change_the_state():
    loader = DATA.batches(8).to_torch()
    batches = iter(loader)
    list(islice(batches, 5))
    next(iter(loader))
    assert loader.state_dict()["step"] == 5


@settings(max_examples=40)
@given(
    st.sampled_from([1, 2, None]),
    st.lists(st.tuples(st.integers(1, 3), st.integers(5, 20), st.integers(0, 12)), min_size=2, max_size=4),
)
def test_no_row_is_lost_or_repeated_over_any_changes_of_the_ranks_and_the_size(epochs, runs):
    state, counts = None, []
    for number, (ranks, size, steps) in enumerate(runs, 1):
        batches = (DATA.shard(rank, ranks).batches(size, epochs=epochs, remainder="pad") for rank in range(ranks))
        loaders = [resumed(each.to_torch(), state) if state else each.to_torch() for each in batches]
        for loader in loaders:
            loader.set_epoch(1)
        rounds = zip(*loaders, strict=True)
        for step in islice(rounds, None if epochs and number == len(runs) else steps):
            counts += joined(batch["id"][batch["row.mask"]].tolist() for batch in step)
        state, *others = (loader.state_dict() for loader in loaders)
        assert others == [state] * (ranks - 1)
    assert epochs is None or len(counts) == 100 * epochs
    assert all(len(set(epoch := counts[start : start + 100])) == len(epoch) for start in range(0, len(counts), 100))


def test_a_state_of_something_else_is_refused():
    loader = DATA.batches(8).to_torch()
    with pytest.raises(Error, match="the seed has changed"):
        loader.load_state_dict(PLAIN.shuffle(1).batches(8).to_torch().state_dict())
    assert ids_of(loader) == ALL[:STEPS]
    with pytest.raises(Error, match="takes what state_dict returned"):
        loader.load_state_dict(DATA.batches(8).state(3))
    list(loader)
    with pytest.raises(Error, match="to load_state_dict"):
        DATA.batches(8, start=loader.state_dict())


def test_behind_the_workers_of_a_plain_data_loader_a_state_loads_but_cannot_be_saved():
    first = DATA.batches(8).to_torch()
    list(islice(first, 5))
    loader = resumed(DATA.batches(8).to_torch(), first.state_dict())
    wrapper = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2, persistent_workers=True)
    assert ids_of(wrapper) + ids_of(wrapper) == ALL[5 : 2 * STEPS]
    with pytest.raises(Error, match=r"cannot know how many were used; .* StatefulDataLoader"):
        loader.state_dict()
    loader.load_state_dict(first.state_dict())
    with pytest.raises(Error, match="make a new DataLoader"):
        list(wrapper)
    wrapper._iterator._shutdown_workers()  # The garbage collector would take ten seconds for it.


def test_a_copy_counts_by_itself():
    loader = DATA.batches(8).to_torch()
    list(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert ids_of(copy) == ids_of(loader) == ALL[STEPS : 2 * STEPS]


def stateful(batches, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(batches.to_torch(), batch_size=None, **options)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_stateful_data_loader_resumes_in_its_second_epoch(options):
    loader = stateful(DATA.batches(8), **options)
    assert ids_of(loader) == ALL[:STEPS]
    states = [pickle.dumps(loader.state_dict()) for _ in loader]
    after_the_loop = pickle.dumps(loader.state_dict())
    for state, step, end in [(states[0], 14, 39), (states[11], 25, 39), (states[12], 26, 39), (after_the_loop, 26, 52)]:
        loader = stateful(DATA.batches(8), **options)
        loader.load_state_dict(pickle.loads(state))
        assert ids_of(loader) + ids_of(loader) == ALL[step:end]


def test_the_states_of_workers_do_not_load_on_other_ranks():
    with pytest.raises(Error, match="num_workers=0"):
        run_ranks(1, resume_workers, DATA.shard(0, 2).batches(8), DATA.shard(0, 3).batches(8))


@pytest.mark.slow
def test_a_distributed_checkpoint_loads_on_another_number_of_ranks(tmp_path):
    batches = DATA.shard().batches(8)
    before = run_ranks(2, checkpoint_with_torch, batches, tmp_path, 3)
    after = run_ranks(3, checkpoint_with_torch, batches, tmp_path, None)
    assert sorted(joined(joined(before + after))) == ROWS
