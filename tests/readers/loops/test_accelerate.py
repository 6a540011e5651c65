"""The ids that a model receives under accelerate and Hugging Face's Trainer."""

import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import ids_of, joined
from tests.services.ranks import run_ranks
from tests.services.trainers import (
    DATA,
    divide_without_a_data_loader,
    gather_with_accelerate,
    load_rows,
    loop_over_own_dataset,
    loop_with_accelerate,
    run_trainer,
)

SHUFFLED = DATA.shuffle(0)
FIXED = seqrecords.Pad(sizes={"input_ids": 7})
ROWS = list(range(100))


def expected(ranks, epochs=2):
    return [ids_of(SHUFFLED.shard(rank, ranks).batches(8, epochs=epochs)) for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.integration)])
def test_trainer_trains_evaluates_predicts_and_resumes(tmp_path, ranks):
    train, test = SHUFFLED.shard().batches(8, pad=True), DATA.batches(8, pad=True)
    results = run_ranks(ranks, run_trainer, tmp_path, train, test)
    assert results == [(run, ROWS, pytest.approx(49.5)) for run in expected(ranks)]
    steps = len(results[0][0]) // 2
    for step in (steps, steps + 3):
        assert run_ranks(ranks, run_trainer, tmp_path, train, resume=step) == [run[step:] for run in expected(ranks)]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("rows", "size", "options"),
    [(100, 20, {}), pytest.param(107, 8, {"dataloader_num_workers": 2}, marks=pytest.mark.slow), (3, 8, {})],
    ids=["odd batches", "workers", "few rows"],
)
def test_trainer_predicts_each_row_once_and_in_order(tmp_path, rows, size, options):
    test = load_rows(rows).shard().batches(size, pad=True, bucket_by="input_ids")
    for _, predictions, loss in run_ranks(2, run_trainer, tmp_path, None, test, size=size, **options):
        assert predictions == list(range(rows))
        assert loss == pytest.approx((rows - 1) / 2, abs=0.2)  # The last batch repeats some rows.


@pytest.mark.slow
def test_trainer_divides_a_loader_that_has_no_shard_also_behind_workers(tmp_path):
    train = SHUFFLED.batches(8, pad=True)
    assert run_ranks(2, run_trainer, tmp_path, train, dataloader_num_workers=2, save_strategy="no") == expected(2)


@pytest.mark.integration
def test_trainer_may_dispatch_batches_of_one_shape(tmp_path):
    train, test = SHUFFLED.shard().batches(8, pad=FIXED), DATA.batches(8, pad=FIXED)
    results = run_ranks(2, run_trainer, tmp_path, train, test, dispatch=None, save_strategy="no")
    for steps in (slice(7), slice(7, None)):
        assert sorted(joined(joined(seen[steps]) for seen, _, _ in results)) == ROWS
    assert [predictions for _, predictions, _ in results] == [ROWS, ROWS]


@pytest.mark.integration
@pytest.mark.parametrize(("epochs", "options"), [(3, {"num_train_epochs": 1}), (None, {"max_steps": 21})])
def test_trainer_takes_and_resumes_several_epochs_in_one_loop(tmp_path, epochs, options):
    train = SHUFFLED.batches(8, pad=True, epochs=epochs)
    assert run_ranks(2, run_trainer, tmp_path, train, save_steps=10, **options) == expected(2, 3)
    assert run_ranks(2, run_trainer, tmp_path, train, resume=10, **options) == [run[10:] for run in expected(2, 3)]


@pytest.mark.integration
def test_trainer_refuses_what_would_lose_rows(tmp_path):
    with pytest.raises(Error, match="skipped twice; leave out start"):
        run_ranks(1, run_trainer, tmp_path, SHUFFLED.batches(8, pad=True, start=4))
    with pytest.raises(Error, match=r"8 batches of 20 rows together; set .* to 20"):
        run_ranks(1, run_trainer, tmp_path, SHUFFLED.batches(20, pad=True))
    for dispatch, train, test in [(None, SHUFFLED.shard(0, 2), None), (False, None, DATA.shard(0, 2))]:
        train, test = (data and data.batches(8, pad=FIXED) for data in (train, test))
        with pytest.raises(Error, match=r"divide it twice; use shard\(\) without arguments"):
            run_ranks(2, run_trainer, tmp_path, train, test, dispatch=dispatch)


@pytest.mark.integration
@pytest.mark.parametrize(("ranks", "size"), [(2, 8), pytest.param(1, 16, marks=pytest.mark.slow)])
def test_trainer_refuses_to_skip_batches_of_another_kind(tmp_path, ranks, size):
    run_ranks(1, run_trainer, tmp_path, SHUFFLED.batches(8, pad=True), max_steps=3, save_steps=3)
    train, options = SHUFFLED.batches(size, pad=True), {"resume": 3, "size": size, "save_strategy": "no"}
    with pytest.raises(Error, match="would skip the wrong rows"):
        run_ranks(ranks, run_trainer, tmp_path, train, **options)
    runs = run_ranks(ranks, run_trainer, tmp_path, train, ignore_data_skip=True, **options)
    assert sorted(joined(joined(run[:7] for run in runs))) == ROWS


@pytest.mark.integration
def test_trainer_resumes_only_with_the_same_gradient_accumulation(tmp_path):
    train = SHUFFLED.batches(8, pad=True)
    run_ranks(1, run_trainer, tmp_path, train, gradient_accumulation_steps=4)
    for resume, step in [(2, 8), (4, 13), (5, 17)]:
        options = {"resume": resume, "gradient_accumulation_steps": 4, "save_strategy": "no"}
        assert run_ranks(1, run_trainer, tmp_path, train, **options) == [expected(1)[0][step:]]
    with pytest.raises(Error, match="would skip the wrong rows"):
        run_ranks(1, run_trainer, tmp_path, train, resume=2)


@pytest.mark.integration
@pytest.mark.parametrize("epochs", [1, 2], ids=["repeated", "lost"])
def test_dispatching_is_refused_if_the_ranks_do_not_divide_the_rows(epochs):
    with pytest.raises(Error, match="would lose or repeat rows; set dispatch_batches=False"):
        run_ranks(2, loop_with_accelerate, load_rows(101).shuffle(0).batches(8, pad=FIXED, epochs=epochs))


@pytest.mark.integration
def test_the_batches_of_a_budget_are_shared_among_the_ranks_but_not_dispatched():
    options = {"pad": True, "bucket_by": "input_ids", "max_elements": 24}
    with pytest.raises(Error, match="max_elements evenly; set dispatch_batches=False"):
        run_ranks(2, loop_with_accelerate, SHUFFLED.batches(8, **options))
    results = run_ranks(2, loop_with_accelerate, SHUFFLED.batches(8, **options), dispatch=False)
    shares = [ids_of(SHUFFLED.shard(rank, 2).batches(8, epochs=2, **options)) for rank in range(2)]
    assert [seen for seen, _ in results] == shares


@pytest.mark.integration
def test_trainer_evaluates_after_it_has_deleted_the_checkpoint_that_it_resumed(tmp_path):
    train, test = SHUFFLED.batches(8, pad=True), DATA[:8].batches(8, pad=True)
    run_ranks(1, run_trainer, tmp_path, train, max_steps=1)
    options = {"resume": 1, "max_steps": 4, "save_total_limit": 1, "eval_strategy": "steps", "eval_steps": 1}
    ((seen, _, _),) = run_ranks(1, run_trainer, tmp_path, train, test, **options)
    assert seen == expected(1)[0][1:4]


@pytest.mark.integration
def test_a_share_is_refused_if_accelerate_divides_it_in_an_unknown_way():
    with pytest.raises(Error, match=r"divide this rank's share again; .*shard\(0, 1\)"):
        run_ranks(2, divide_without_a_data_loader, SHUFFLED.shard().batches(10))
    whole = ids_of(SHUFFLED.batches(10))
    assert run_ranks(2, divide_without_a_data_loader, SHUFFLED.shard(0, 1).batches(10)) == [whole[::2], whole[1::2]]


@pytest.mark.integration
def test_trainer_refuses_to_weight_batches_as_rows(tmp_path):
    with pytest.raises(Error, match="per_device_eval_batch_size to 16"):
        run_ranks(1, run_trainer, tmp_path, None, DATA.batches(16, pad=True), size=1)


@pytest.mark.integration
def test_only_the_prepared_loader_is_divided_by_accelerate():
    results = run_ranks(2, loop_with_accelerate, SHUFFLED.batches(10, pad=FIXED), unprepared=SHUFFLED)
    whole = ids_of(SHUFFLED.batches(10, epochs=2))
    assert results == [(whole[rank::2], expected(2, 1)[rank]) for rank in range(2)]


def test_accelerate_without_dispatch_gives_shares_and_gathers_each_row_once():
    results = run_ranks(2, loop_with_accelerate, SHUFFLED.shard().batches(8), dispatch=False)
    assert [seen for seen, _ in results] == expected(2)
    assert run_ranks(2, gather_with_accelerate, DATA.batches(8)) == [ROWS, ROWS]


def test_accelerate_refuses_two_ways_to_resume():
    with pytest.raises(Error, match="skipped twice"):
        run_ranks(1, loop_with_accelerate, SHUFFLED.batches(8, start=2), dispatch=False, skip=2)
    with pytest.raises(Error, match="accelerate takes batches ahead"):
        run_ranks(1, loop_with_accelerate, SHUFFLED.batches(8), dispatch=False, save_state=True)


@pytest.mark.integration
@pytest.mark.parametrize("data", [SHUFFLED, SHUFFLED.shard()], ids=["whole", "shard"])
def test_accelerate_divides_batches_inside_a_users_dataset_once(data):
    whole = ids_of(SHUFFLED.batches(10))
    assert run_ranks(2, loop_over_own_dataset, data.batches(10)) == [whole[::2], whole[1::2]]
