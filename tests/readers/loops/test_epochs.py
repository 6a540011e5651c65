"""`reshuffle` and `set_epoch` in each framework."""

from itertools import islice

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import ids_of, joined, plain

TABLE = pa.table({"id": range(80), "items": [[i] * (i % 3) for i in range(80)]})
DATA = seqrecords.load(TABLE).shuffle(0)
STEPS = 10
ALL = ids_of(DATA.batches(8, epochs=6))
EPOCHS = [ALL[i : i + STEPS] for i in range(0, len(ALL), STEPS)]


def convert(framework, batches, **options):
    pytest.importorskip(framework)
    return getattr(batches, f"to_{framework}")(**options)


frameworks = pytest.mark.parametrize("framework", ["tensorflow", "torch", "jax"])
loaders = pytest.mark.parametrize("framework", ["torch", "jax"])


@frameworks
@pytest.mark.parametrize("pad", [False, True])
def test_the_next_epoch_comes_once_a_loop_has_taken_its_last_batch(framework, pad):
    loops = convert(framework, DATA.batches(8, pad=pad), reshuffle=True)
    assert len(loops) == STEPS
    peeked = STEPS - 1 if framework == "tensorflow" else 2
    assert ids_of(islice(loops, peeked)) == EPOCHS[0][:peeked]
    assert ids_of(islice(loops, STEPS)) == EPOCHS[0]
    assert [ids_of(loops), ids_of(loops)] == EPOCHS[1:3]


@frameworks
def test_only_the_first_loop_begins_at_start(framework):
    loops = convert(framework, DATA.batches(8, start=DATA.batches(4).state(14)), reshuffle=True)
    assert [ids_of(loops), ids_of(loops)] == [EPOCHS[0][7:], EPOCHS[1]]
    loops = convert(framework, DATA.batches(8, start=STEPS), reshuffle=True)
    assert [ids_of(loops), ids_of(loops)] == [[], EPOCHS[1]]


@frameworks
def test_an_epoch_of_one_step(framework):
    loops = convert(framework, DATA.batches(80), reshuffle=True)
    assert [ids_of(loops), ids_of(loops)] == [[joined(epoch)] for epoch in EPOCHS[:2]]


@frameworks
def test_reshuffle_needs_one_epoch(framework):
    with pytest.raises(Error, match=r"needs batches\(..., epochs=1\)"):
        convert(framework, DATA.batches(8, epochs=2), reshuffle=True)


@loaders
@pytest.mark.parametrize("reshuffle", [False, True])
def test_set_epoch_chooses_the_next_loop(framework, reshuffle):
    loops = convert(framework, DATA.batches(8, start=4), reshuffle=reshuffle)
    loops.set_epoch(3)
    assert (len(loops), ids_of(loops)) == (STEPS, EPOCHS[3][4:])
    assert ids_of(loops) == (EPOCHS[4] if reshuffle else EPOCHS[3][4:])
    loops.set_epoch(1)
    assert ids_of(loops) == EPOCHS[1]


@loaders
def test_start_is_for_one_epoch_even_if_its_loop_breaks_off(framework):
    loops = convert(framework, DATA.batches(8, start=4))
    assert ids_of(islice(loops, 1)) == EPOCHS[0][4:5]  # A peek before the epoch is chosen changes nothing.
    loops.set_epoch(3)
    assert ids_of(islice(loops, 2)) == EPOCHS[3][4:6]
    loops.set_epoch(4)
    assert ids_of(loops) == EPOCHS[4]


@pytest.mark.parametrize(
    "options",
    [{}, {"persistent_workers": True}, pytest.param({"multiprocessing_context": "spawn"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_workers_of_a_data_loader_share_the_count(options):
    torch = pytest.importorskip("torch")
    loops = DATA.batches(8).to_torch(reshuffle=True)
    loader = torch.utils.data.DataLoader(loops, batch_size=None, num_workers=2, **options)
    if "multiprocessing_context" in options:  # Starting these workers is slow.
        assert [ids_of(loader), ids_of(loops)] == EPOCHS[:2]
        return
    assert ids_of(islice(loader, 1)) == EPOCHS[0][:1]
    assert [ids_of(loader), ids_of(islice(loader, STEPS)), ids_of(loader)] == EPOCHS[:3]
    loops.set_epoch(5)
    assert ids_of(loader) == EPOCHS[5]


@loaders
def test_a_loop_that_is_left_after_more_than_two_batches_counts(framework):
    loader = convert(framework, DATA.batches(8))
    assert [ids_of(islice(loader, count)) for count in (1, 2, 3, 3)] == [
        EPOCHS[0][:1],
        EPOCHS[0][:2],
        EPOCHS[0][:3],
        EPOCHS[1][:3],
    ]
    share = convert(framework, DATA.shard(0, 2).batches(8))  # Another rank might not have left its loop.
    assert ids_of(islice(share, 3)) == ids_of(islice(share, 3))


@frameworks
def test_by_default_loops_differ_if_epochs_do(framework):
    plain_data = seqrecords.load(TABLE)

    def two_loops(batches, **options):
        loader = convert(framework, batches, **options)
        return plain(loader) + plain(loader)

    crop = seqrecords.Pad(sizes={"items": 1}, truncate="random")
    counted = seqrecords.load(pa.table({"items": [[i, i + 1] for i in range(80)]}))
    seeded = plain_data.map(lambda table, seeds: {"id": seeds % 1000}, seed=0)
    mixed = seqrecords.mix([plain_data[:50], plain_data[50:]], rows=8)
    for data, options in [(DATA, {}), (counted, {"pad": crop}), (seeded, {}), (mixed, {})]:
        assert two_loops(data.batches(40, **options)) == plain(data.batches(40, epochs=2, **options))
    assert two_loops(DATA.batches(8), reshuffle=False) == 2 * plain(DATA.batches(8))
    assert two_loops(DATA.batches(8, epochs=2)) == 2 * plain(DATA.batches(8, epochs=2))
    assert two_loops(plain_data.batches(8, start=4)) == plain(plain_data.batches(8, epochs=2, start=4))


@loaders
def test_set_epoch_is_accepted_whatever_epochs_is(framework):
    loader = convert(framework, DATA.batches(8, epochs=2, start=13))
    for epoch, batches in [(1, ALL[13:20]), (0, ALL[13:20]), (2, ALL[40:60]), (0, ALL[:20])]:
        loader.sampler.set_epoch(epoch)
        assert (len(loader), ids_of(loader)) == (20, batches)
    endless = convert(framework, DATA.batches(8, epochs=None))
    endless.set_epoch(2)
    assert ids_of(islice(endless, 15)) == ALL[20:35]
