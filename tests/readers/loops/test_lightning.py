"""The ids that a model receives under Lightning, with no hook."""

import functools

import pytest

from seqcodecs import Error
from tests.helpers.training import ids_of, joined
from tests.services.ranks import run_ranks
from tests.services.trainers import DATA, fit_lightning

SHUFFLED = DATA.shuffle(0)
BATCHES = SHUFFLED.shard().batches(8)
STEPS = {1: 13, 2: 7}  # In an epoch, by the number of ranks.
RANKS = [1, pytest.param(2, marks=pytest.mark.integration)]
ROWS = list(range(100))


def expected(ranks, epochs=3):
    """Returns each rank's epoch and ids for each step."""
    runs = [ids_of(SHUFFLED.shard(rank, ranks).batches(8, epochs=epochs)) for rank in range(ranks)]
    return [[(step // STEPS[ranks], ids) for step, ids in enumerate(run)] for run in runs]


def without_epochs(runs):
    return [[ids for _, ids in run] for run in runs]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For a number of ranks, returns the folder with all checkpoints of a run, and what its ranks received."""

    @functools.cache
    def run(ranks):
        folder = tmp_path_factory.mktemp("lightning")
        return folder, run_ranks(ranks, fit_lightning, BATCHES, save=folder, max_epochs=3)

    return run


@pytest.mark.parametrize("ranks", RANKS)
def test_it_shards_and_reshuffles(saved, ranks):
    assert saved(ranks)[1] == expected(ranks)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("place", ["middle", "last step", "after the epoch"])
def test_it_resumes_exactly(saved, ranks, place):
    step = STEPS[ranks] + 3 if place == "middle" else 2 * STEPS[ranks]
    resume = saved(ranks)[0] / ("epoch-1.ckpt" if place == "after the epoch" else f"step-{step}.ckpt")
    assert run_ranks(ranks, fit_lightning, BATCHES, resume=resume, max_epochs=3) == [
        run[step:] for run in expected(ranks)
    ]


@pytest.mark.integration
def test_it_resumes_a_model_that_asks_for_the_number_of_steps(saved):
    options = {"resume": saved(1)[0] / "step-16.ckpt", "estimate": True, "max_epochs": 3}
    assert run_ranks(1, fit_lightning, BATCHES, **options) == [expected(1)[0][16:]]


@pytest.mark.integration
@pytest.mark.parametrize(("before", "after", "taken"), [(1, 2, 5), (1, 2, 9), (1, 2, 13), (2, 1, 3), (2, 1, 7)])
def test_it_resumes_on_another_number_of_ranks(saved, before, after, taken):
    step = STEPS[before] + taken
    resume = saved(before)[0] / f"step-{step}.ckpt"
    runs = run_ranks(after, fit_lightning, BATCHES, resume=resume, max_epochs=3, validation=DATA[:1].batches(1))
    steps = joined(run[:step] for run in saved(before)[1]) + joined(runs)
    assert sorted(joined(ids for epoch, ids in steps if epoch == 1)) == ROWS
    for run, fresh in zip(runs, expected(after), strict=True):
        assert run[-STEPS[after] - 1 :] == [*fresh[2 * STEPS[after] :], ("validation", [0])]
        assert run.count(("validation", [0])) == (1 if taken == STEPS[before] else 2)


@pytest.mark.integration
@pytest.mark.parametrize("epochs", [1, None])
@pytest.mark.parametrize(("stop", "name"), [(17, "end"), (17, "step-15"), (13, "end"), (17, "epoch-0")])
def test_it_resumes_a_run_that_counts_steps(tmp_path, epochs, stop, name):
    if epochs is None and name == "epoch-0":  # An endless loader has one epoch, which ends with the run.
        stop = 13
    batches = SHUFFLED.shard().batches(8, epochs=epochs)
    run_ranks(1, fit_lightning, batches, save=tmp_path, max_steps=stop)
    runs = run_ranks(1, fit_lightning, batches, resume=tmp_path / f"{name}.ckpt", max_steps=39)
    step = {"end": stop, "step-15": 15, "epoch-0": 13}[name]
    assert without_epochs(runs) == [run[step:] for run in without_epochs(expected(1))]


@pytest.mark.integration
def test_ranks_that_would_get_the_same_rows_are_refused_unless_they_ask_for_that():
    with pytest.raises(Error, match=r"all 2 ranks would get the same shuffled rows; .*shard\(\).*shard\(0, 1\)"):
        run_ranks(2, fit_lightning, SHUFFLED.batches(8), max_epochs=1)
    with pytest.raises(Error, match=r"all 2 ranks would train on the same rows; .*shard\(\).*shard\(0, 1\)"):
        run_ranks(2, fit_lightning, DATA.batches(8), max_epochs=1)
    assert run_ranks(2, fit_lightning, SHUFFLED.shard(0, 1).batches(8), max_epochs=1) == 2 * expected(1, epochs=1)


@pytest.mark.integration
@pytest.mark.parametrize(
    "wrap", [None, {}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_each_limited_epoch_has_other_rows(wrap):
    runs = run_ranks(2, fit_lightning, BATCHES, wrap=wrap, max_epochs=3, limit_train_batches=2)
    assert runs == [[run[step] for step in (0, 1, 7, 8, 14, 15)] for run in expected(2)]


@pytest.mark.integration
@pytest.mark.parametrize("wrap", [None, {}], ids=str)
def test_a_loader_that_is_made_again_for_each_epoch_gets_that_epoch(wrap):
    assert run_ranks(
        1, fit_lightning, BATCHES, wrap=wrap, max_epochs=3, reload_dataloaders_every_n_epochs=1
    ) == expected(1)


def test_start_shortens_only_the_first_epoch():
    runs = run_ranks(1, fit_lightning, SHUFFLED.batches(8, start=5), epoch=0, max_epochs=3)
    assert runs == [expected(1)[0][5:]]


@pytest.mark.integration
def test_it_resumes_a_stateful_data_loader_with_workers(tmp_path):
    options = {"wrap": {"stateful": True, "num_workers": 2}, "max_epochs": 3}
    assert run_ranks(1, fit_lightning, BATCHES, save=tmp_path, **options) == expected(1)
    for name, step in [("step-16", 16), ("step-26", 26), ("epoch-1", 26)]:
        assert run_ranks(1, fit_lightning, BATCHES, resume=tmp_path / f"{name}.ckpt", **options) == [
            expected(1)[0][step:]
        ]


@pytest.mark.integration
@pytest.mark.parametrize(
    "wrap", [{}, {"stateful": True}, pytest.param({"num_workers": 2}, marks=pytest.mark.slow)], ids=str
)
def test_it_resumes_behind_a_data_loader(tmp_path, wrap):
    run_ranks(1, fit_lightning, BATCHES, save=tmp_path, wrap=wrap, max_steps=17)
    # Once `fit` has returned, a StatefulDataLoader has lost its position.
    for name, step in [("step-5", 5), ("step-13", 13), ("step-17" if "stateful" in wrap else "end", 17)]:
        runs = run_ranks(1, fit_lightning, BATCHES, resume=tmp_path / f"{name}.ckpt", wrap=wrap, max_steps=26)
        assert without_epochs(runs) == [without_epochs(expected(1))[0][step:26]]


def test_a_hook_may_load_the_state_itself(saved):
    loader = BATCHES.to_torch()
    list(loader)
    options = {"resume": saved(1)[0] / "epoch-0.ckpt", "state": loader.state_dict(), "max_epochs": 3}
    assert run_ranks(1, fit_lightning, BATCHES, **options) == [expected(1)[0][13:]]
