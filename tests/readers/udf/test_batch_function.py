"""`Batches.map` gives the same results in every framework, and refuses results that are not alike."""

import itertools
import pickle
import threading

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import as_list, plain
from tests.readers.derived.packing_rules import documents

DATA = seqrecords.load(documents([i * 7 % 11 for i in range(60)]))
FRAMEWORKS = ["to_torch", "to_jax", "to_tensorflow"]
BATCHES = {
    "plain": lambda **options: DATA.shuffle(0).batches(7, pad=True, **options),
    "packs": lambda **options: DATA.pack("tokens", 16).shuffle(0).batches(3, pad=True, **options),
    "budget": lambda **options: DATA.shuffle(0).batches(
        8, pad=True, bucket_by="tokens", max_elements=32, remainder="drop", **options
    ),
}


def shift(batch):
    tokens = batch["tokens"]
    return {
        "id": batch["id"],
        "reversed": tokens[:, ::-1],
        "next": np.where(batch["tokens.mask"], tokens + 1, -100),
        "count": batch["tokens.mask"].sum(),
        "ragged": seqrecords.Ragged(
            tokens[batch["tokens.mask"]], (np.append(0, batch["tokens.mask"].sum(1).cumsum()),)
        ),
    }


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_framework_gives_the_results_and_takes_its_label_from_them(kind, framework):
    two_epochs = list(BATCHES[kind](epochs=2))
    steps = len(two_epochs) // 2
    assert plain(getattr(BATCHES[kind](), framework)()) == plain(two_epochs[:steps])
    expected = plain(map(shift, two_epochs))
    assert plain(BATCHES[kind](epochs=2).map(shift)) == expected
    loader = getattr(BATCHES[kind](start=2).map(shift), framework)(label="next")
    assert plain(features | {"next": label} for _ in range(2) for features, label in loader) == expected[2:]


def test_torch_copies_the_results_to_a_device_and_from_workers():
    import torch

    batches = BATCHES["budget"]().map(shift)
    assert plain(batches.to_torch(device="cpu")) == plain(batches)
    assert plain(torch.utils.data.DataLoader(batches.to_torch(), batch_size=None, num_workers=2)) == plain(batches)


def test_tensorflow_prefetches_the_results_to_a_device():
    batches = BATCHES["plain"]().map(shift)
    assert plain(batches.to_tensorflow(device="CPU:0")) == plain(batches)


def test_tensorflow_knows_the_ranks_and_the_sizes_of_what_is_unchanged():
    batches = seqrecords.load(pa.table({"x": [[1, 2]] * 3, "s": ["a"] * 3})).batches(2)
    dataset = batches.map(lambda batch: batch | {"y": batch["x"] * 2, "z": batch["x"], "n": 1.5}).to_tensorflow()
    shapes = {key: spec.shape.as_list() for key, spec in dataset.element_spec.items()}
    assert shapes == {"x": [None, 2], "s": [None], "y": [None, None], "z": [None, 2], "n": []}
    assert len(dataset) == 2
    assert as_list(next(iter(dataset))["s"]) == [b"a", b"a"]
    with pytest.raises(Error, match="map the tf"):
        batches.map(dict).to_tensorflow(decoder="graph")


def test_the_rows_that_pad_a_ragged_batch_stay_empty_in_tensorflow():
    batches = seqrecords.load(pa.table({"pairs": [[[1], [2, 3]], [[], [4]]]})).batches(3, remainder="pad").map(dict)
    (batch,) = batches.to_tensorflow()
    assert batch["pairs"].to_list() == [[[1], [2, 3]], [[], [4]], []]


def test_it_runs_in_the_background_and_keeps_the_length_and_the_state():
    threads = []
    batches = BATCHES["plain"]()
    mapped = batches.map(lambda batch: threads.append(threading.current_thread()) or batch).map(shift)
    threads.clear()
    assert plain(mapped) == plain(map(shift, batches))
    assert len(threads) == len(mapped) == len(batches)
    assert threading.current_thread() not in threads
    assert mapped.state(3) == batches.state(3)
    assert plain(pickle.loads(pickle.dumps(batches.map(shift)))) == plain(mapped)
    assert list(DATA[:0].batches(3, pad=True).map(shift).to_torch(label="next")) == []


@pytest.mark.parametrize("key", ["y", "labels"])
def test_a_null_in_a_label_is_still_noticed(key):
    batches = seqrecords.load(pa.table({"x": [1, 2], "y": [1, None]})).batches(2)
    batches = batches.map(lambda batch: {"sum": batch["x"] + batch["y"], key: batch["y"]}).map(dict)
    with pytest.raises(Error, match="row 1, column y: the label is null"):
        list(batches.to_torch(label=key))
    assert [label.tolist() for _, label in batches.to_torch(label=key, null_label=-1)] == [[1, -1]]
    with pytest.raises(Error, match="cannot fill a label that map computes"):
        batches.to_torch(label="sum", null_label=-1)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ({"a": np.zeros(2)}, {"b": np.zeros(2)}, r"returned the keys \['b'\], and \['a'\] at first"),
        ({"a": np.zeros(2)}, {"a": np.zeros(2, np.int8)}, "int8 of rank 1 for a, and float64 of rank 1 at first"),
        ({"a": np.zeros(2)}, {"a": np.zeros((2, 1))}, "float64 of rank 2 for a"),
        ({"a": [1]}, None, "returned a list for a"),
        ({"a": np.array(["x"])}, None, "bytes with dtype=object"),
        (None, None, "must return a dict"),
    ],
)
def test_results_that_are_not_alike_are_refused(first, later, message):
    results = itertools.chain([first], itertools.repeat(later))
    with pytest.raises(Error, match=message):
        list(DATA.batches(4).map(lambda batch: next(results)))


def test_a_label_must_be_a_key_of_the_results():
    with pytest.raises(Error, match="no key 'tokens'; their keys are id, reversed"):
        BATCHES["plain"]().map(shift).to_torch(label="tokens")
