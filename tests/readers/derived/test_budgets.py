"""With max_elements, batches fit the budget and use it, and workers take equal steps."""

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from readers import Pad
from seqcodecs import Error
from tests.helpers.training import KINDS, ids_of, joined, plain, store
from tests.readers.derived.packing_rules import documents, reference_batches

LENGTHS = np.random.default_rng(0).lognormal(1.8, 0.9, 4000).astype(int).clip(0, 60).tolist()  # They make several runs.
BUDGET = {"bucket_by": "tokens", "max_elements": 64}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("multiple", [1, 4])
def test_every_source_gives_the_batches_of_the_manual(kind, multiple, tmp_path):
    data = seqrecords.load(store(documents(LENGTHS), kind, tmp_path, 9))
    options = BUDGET | {"pad": Pad(multiple_of=multiple)}
    expected = reference_batches([length + -length % multiple for length in LENGTHS], 64, 16)
    batches = data.batches(16, **options)
    assert len(batches) == len(expected)
    assert ids_of(batches) == expected
    assert max(batch["tokens"].size for batch in batches) == 64
    shuffled = ids_of(data.shuffle(0, buffer_bytes=50_000).batches(16, epochs=2, **options))
    first, second = shuffled[: len(expected)], shuffled[len(expected) :]
    assert sorted(first) == sorted(second) == sorted(expected)
    assert expected != first != second


def test_the_batches_use_the_budget():
    lengths = np.random.default_rng(0).lognormal(4, 1, 20_000).astype(int).clip(1, 1024)
    batches = seqrecords.load(documents(lengths)).batches(4096, bucket_by="tokens", max_elements=4096)
    assert lengths.sum() > 0.9 * 4096 * len(batches)


@pytest.mark.parametrize(("rows", "workers"), [(4000, 7), (8, 8), (30, 9)])
def test_workers_take_equal_steps_even_if_there_are_fewer_batches_than_workers(rows, workers):
    data = seqrecords.load(documents(LENGTHS[:rows])).shuffle(0, buffer_bytes=50_000)
    shares = [ids_of(data.shard(i, workers).batches(16, **BUDGET)) for i in range(workers)]
    assert {len(share) for share in shares} == {-(-len(data.batches(16, **BUDGET)) // workers)}
    assert all(joined(shares))
    assert sorted(joined(joined(shares))) == list(range(rows))


def test_a_resumed_run_halves_what_is_left_for_more_workers():
    data = seqrecords.load(documents([16] * 12))
    state = data.shard(0, 2).batches(9, **BUDGET).state(1)  # Three batches have become four.
    assert [ids_of(data.shard(i, 2).batches(9, **BUDGET)) for i in range(2)] == [
        [[0, 1, 2, 3], [4, 5, 6, 7]],
        [[8, 9], [10, 11]],
    ]
    rest = [ids_of(data.shard(i, 5).batches(9, start=state, **BUDGET)) for i in range(5)]
    assert rest == [[[4, 5]], [[6]], [[7]], [[10]], [[11]]]
    with pytest.raises(Error, match="too few rows for 7 workers"):
        data.shard(0, 7).batches(9, start=state, **BUDGET)


def test_drop_leaves_out_only_the_batches_of_an_incomplete_step():
    data = seqrecords.load(documents([32] * 14))
    options = BUDGET | {"remainder": "drop"}
    runs = [data.shard(i, 3).batches(9, **options) for i in range(3)]
    assert [ids_of(run) for run in runs] == [[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8, 9], [10, 11]]]
    assert ids_of(data.batches(9, start=runs[0].state(1), **options)) == [[2, 3], [6, 7], [10, 11], [12, 13]]


def test_shares_of_shares_and_the_share_of_the_process(monkeypatch):
    data = seqrecords.load(documents(LENGTHS[:500])).shuffle(0)
    expected = ids_of(data.shard(5, 6).batches(16, **BUDGET))
    assert ids_of(data.shard(1, 2).shard(2, 3).batches(16, **BUDGET)) == expected
    batches = data.shard().batches(16, **BUDGET)
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert ids_of(batches) == expected


def test_a_fixed_size_counts_for_every_row_and_crops_stay_the_same():
    data = seqrecords.load(documents([100, 3, 50, 70, 9] * 4)).shuffle(1)[2:].shuffle(2)
    pad = Pad(sizes={"tokens": 20}, truncate="random")
    batches = plain(data.batches(9, pad=pad, **BUDGET))
    assert [len(batch["id"]) for batch in batches] == [3] * 6
    (whole,) = plain(data.batches(99, pad=pad))
    assert sorted(joined(batch["tokens"] for batch in batches)) == sorted(whole["tokens"])


def test_strings_count_their_bytes():
    data = seqrecords.load(pa.table({"id": range(4), "text": ["éé", "a", "abc", None]}))
    assert ids_of(data.batches(9, bucket_by="text", max_elements=8)) == [[0, 2], [1, 3]]


def test_a_map_that_makes_rows_longer_in_a_later_epoch_is_noticed():
    def grow(table, seeds):
        return {"tokens": [[0] * (1 + int(seed % 32)) for seed in seeds]}

    data = seqrecords.load(documents([1] * 50)).map(grow, seed=0)
    assert sum(len(batch["tokens"]) for batch in data.batches(50, **BUDGET)) == 50
    with pytest.raises(Error, match=r"row \d+, column tokens: a map made it longer"):
        list(data.batches(50, epochs=2, **BUDGET))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (16, BUDGET | {"max_elements": 65}),
        (15, BUDGET),
        (16, {"bucket_by": "tokens"}),
        (16, BUDGET | {"pad": Pad(multiple_of=8)}),
    ],
)
def test_a_state_refuses_another_budget(size, options):
    data = seqrecords.load(documents(LENGTHS[:300]))
    with pytest.raises(Error, match="the budget has changed from 16 rows and 64 elements"):
        data.batches(size, start=data.batches(16, **BUDGET).state(2), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.batches(4, max_elements=9), "needs bucket_by"),
        (lambda data: data.batches(4, bucket_by="tokens", max_elements=0), "max_elements"),
        (lambda data: data[1:].batches(4, bucket_by="tokens", max_elements=59), "row 2, column tokens: it is 60 long,"),
        (lambda data: data.batches(4, pad=Pad(multiple_of=50), **BUDGET), "row 2, column tokens: it is 100 long when"),
        (lambda data: data.batches(4, remainder="pad", **BUDGET), "beyond max_elements"),
        (lambda data: seqrecords.mix([data, data]).batches(4, **BUDGET), "pack its sources"),
        (lambda data: data.shard(0, 2).shuffle(0).batches(4, **BUDGET), r"data.shuffle\(...\).shard"),
        (lambda data: data.shard(0, 2)[:1].batches(4, **BUDGET), r"data\[...\].shard"),
        (lambda data: data.shard(0, 4).batches(4, **BUDGET), 'too few rows for 4 workers.*"drop"'),
    ],
)
def test_refusals(call, message):
    with pytest.raises(Error, match=message):
        call(seqrecords.load(documents([2, 5, 60])))


def test_a_loaders_state_resumes_on_other_ranks():
    data = seqrecords.load(documents(LENGTHS[:300])).shuffle(0)
    loaders = [data.shard(i, 2).batches(16, **BUDGET).to_torch() for i in range(2)]
    loops = list(map(iter, loaders))
    seen = [next(loop)["id"].tolist() for loop in loops for _ in range(3)]
    for i in range(3):
        loader = data.shard(i, 3).batches(16, **BUDGET).to_torch()
        loader.load_state_dict(loaders[0].state_dict())
        seen += ids_of(loader)
        assert len(ids_of(loader)) == len(loader)  # The next epoch is whole.
    assert sorted(joined(seen)) == list(range(300))
