"""The seeds that `map` gets, and random crops, depend only on the seed, the epoch and the row's position."""

import pyarrow as pa
import pytest

import seqrecords
from tests.helpers.training import draw

TABLE = pa.table({"id": range(40)})


def with_seeds(table, seeds):
    return table.append_column(f"seed{table.num_columns}", pa.array(seeds))


def seeds_by_id(data, epoch=0):
    batch = list(data.batches(100, epochs=epoch + 1))[-1]
    return dict(zip(batch["id"].tolist(), batch["seed1"].tolist(), strict=True))


@pytest.mark.parametrize("seed", [0, -5, 2**70 + 1])
def test_the_formula_is_that_of_the_manual(seed):
    data = seqrecords.load(TABLE).map(with_seeds, seed=seed).map(with_seeds, seed=seed)
    assert data[7] == {"id": 7, "seed1": draw(seed, 1, 0, 7), "seed2": draw(seed, 2, 0, 7)}
    assert seeds_by_id(data, epoch=2)[7] == draw(seed, 1, 2, 7)


@pytest.mark.parametrize(
    "fixed",
    [lambda data: data, lambda data: data[10:30], lambda data: data.shuffle(1)[:30], lambda data: data[[9, 3, 30, 4]]],
)
def test_the_position_is_the_one_before_any_shard_or_unfixed_shuffle(fixed):
    data = fixed(seqrecords.load(TABLE))
    expected = {row["id"]: draw(3, 1, 1, position) for position, row in enumerate(data)}
    for later in (lambda data: data, lambda data: data.shuffle(2).shard(1, 2), lambda data: data.shuffle(2)[[2, 0]]):
        assert seeds_by_id(later(data.map(with_seeds, seed=3)), 1).items() <= expected.items()
    assert seeds_by_id(data.shuffle(2).shard(1, 2).map(with_seeds, seed=3), 1).items() <= expected.items()


def test_repeated_rows_get_their_own_seeds():
    data = seqrecords.load(TABLE)
    repeats = [data[[7, 7, 7]].map(with_seeds, seed=0), seqrecords.mix([data[:1].map(with_seeds, seed=0)], rows=3)]
    assert [len({row["seed1"] for row in repeated}) for repeated in repeats] == [3, 3]


def test_pandas_functions_get_seeds_too():
    data = seqrecords.load(TABLE).map(lambda frame, seeds: frame.assign(seed1=seeds), format="pandas", seed=1)
    assert data[2]["seed1"] == draw(1, 1, 0, 2)


LISTS = pa.table({"id": range(40), "a": [list(range(i)) for i in range(40)], "b": [list(range(i)) for i in range(40)]})


def crops_by_id(batches):
    return {id_: crop for batch in batches for id_, crop in zip(batch["id"].tolist(), batch["a"].tolist(), strict=True)}


@pytest.mark.parametrize("options", [{}, {"bucket_by": "a"}])
def test_crops_follow_the_manual_whatever_the_order_the_workers_and_the_batch_size(options):
    pad = seqrecords.Pad(sizes={"a": 4, "b": 4}, truncate="random", seed=9)
    for data, size in [(seqrecords.load(LISTS), 7), (seqrecords.load(LISTS).shuffle(1).shard(1, 2), 3)]:
        batches = list(data.batches(size, pad=pad, epochs=2, **options))
        assert all((batch["a"] == batch["b"]).all() for batch in batches)
        for epoch, half in enumerate([batches[: len(batches) // 2], batches[len(batches) // 2 :]]):
            starts = {id_: crop[0] for id_, crop in crops_by_id(half).items() if id_ >= 4}
            assert starts == {id_: draw(9, 0, epoch, id_) % (id_ - 3) for id_ in starts}
            assert len(starts) >= 16


def test_left_padding_puts_the_elements_last():
    pad = seqrecords.Pad(sizes={"a": 3}, fill={"a": -1}, truncate="keep_last", side="left")
    [batch] = seqrecords.load(LISTS)[[0, 2, 5]].batches(3, pad=pad)
    assert batch["a"].tolist() == [[-1, -1, -1], [-1, 0, 1], [2, 3, 4]]
    assert batch["a.mask"].tolist() == [[False] * 3, [False, True, True], [True] * 3]


@pytest.mark.parametrize("options", [{"side": "front"}, {"seed": 0.5}, {"seed": None}, {"truncate": "middle"}])
def test_a_wrong_option_of_pad_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} is"):
        seqrecords.Pad(**options)
