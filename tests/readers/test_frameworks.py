"""Tests that run on every framework: it must give the same batches, labels, weights and lengths as NumPy."""

import importlib.util
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from readers import Pad
from readers.jax import enable_x64
from seqcodecs import Error
from tests.helpers.training import as_list, plain, reader_threads, sequences, store

TABLE = sequences(53)
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="Torch is not installed")
WAYS = {
    "tensorflow": ("to_tensorflow", {}),
    "torch": ("to_torch", {}),
    "torch-copied": ("to_torch", {"device": "cpu"}),
    "jax": ("to_jax", {}),
}


@pytest.fixture(params=[pytest.param(way, marks=[needs_torch] * ("torch" in way)) for way in WAYS])
def adapt(request):
    method, device = WAYS[request.param]
    with enable_x64(True):
        yield lambda batches, **options: getattr(batches, method)(**device | options)


@pytest.fixture(scope="module", params=["gzip", "parquet"])
def data(request, tmp_path_factory):
    return seqrecords.load(store(TABLE, request.param, tmp_path_factory.mktemp("frameworks"), 3))


def type_of(value):
    name = getattr(value.dtype, "name", None) or str(value.dtype).removeprefix("torch.")
    return "object" if name == "string" else name


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 2, "start": 1},
        {"pad": True, "bucket_by": "ids", "floats": "float32"},
        {"pad": Pad(sizes={"frames": (2, 3)}, fill={"ids": -1}, truncate="keep_last"), "remainder": "pad"},
    ],
    ids=["ragged", "bucketed", "fixed"],
)
def test_every_framework_gives_the_batches_of_numpy(data, adapt, options):
    batches = data.shuffle(0, buffer_bytes=9000).shard(1, 2).batches(8, **options)
    expected, adapted = list(batches), adapt(batches)
    found = list(adapted)
    assert plain(found) == plain(expected)
    is_loader = hasattr(adapted, "state_dict")  # Its length is that of a whole loop.
    assert len(adapted) == len(expected) + (options.get("start", 0) if is_loader else 0)
    assert {key: type_of(value) for key, value in found[0].items()} == {k: type_of(v) for k, v in expected[0].items()}


def test_every_framework_keeps_every_type_to_its_extremes(adapt):
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    columns = {name: np.array([np.iinfo(name).min, np.iinfo(name).max], name) for name in integers}
    columns |= {name: np.array([0.1, np.finfo(name).max], name) for name in ("float16", "float32", "float64")}
    columns["bool"] = np.array([True, False])
    [batch] = adapt(seqrecords.load(pa.table(columns)).batches(2))
    assert {key: (type_of(v), as_list(v)) for key, v in batch.items()} == {
        k: (k, v.tolist()) for k, v in columns.items()
    }


def test_every_framework_accepts_batches_whose_lists_are_all_empty(adapt):
    data = seqrecords.load(pa.table({"cube": [[], [[]], [[1.5]]], "words": [[], [], ["a"]]}))
    for pad in (False, True):
        assert plain(adapt(data.batches(1, pad=pad))) == plain(data.batches(1, pad=pad))


def test_label_and_weight_are_taken_out_of_the_features(adapt):
    batches = seqrecords.load(TABLE, columns=["id", "ids", "score", "weight"]).batches(60, remainder="pad")
    [whole] = plain(batches)

    def without(*keys):
        return {key: values for key, values in whole.items() if key not in keys}

    [(features, label)] = adapt(batches, label="ids")
    assert (plain([features]), as_list(label)) == ([without("ids")], whole["ids"])
    [(features, labels, weight)] = adapt(batches, label=["id", "score"], weight="row.mask", null_label=0)
    assert plain([features, labels]) == [without("id", "score", "row.mask"), {k: whole[k] for k in ("id", "score")}]
    assert as_list(weight) == whole["row.mask"]


@pytest.mark.parametrize(
    ("roles", "complaint"),
    [
        ({"label": "nope"}, "no key 'nope'; their keys are id, "),
        ({"label": "id", "weight": "row.mask"}, "no key 'row.mask'"),
        ({"weight": "weight"}, "needs a label"),
        ({"null_label": 0}, "needs a label"),
        ({"label": 0}, "label is a key"),
        ({"label": []}, "label is a key"),
        ({"label": "id", "weight": ["weight"]}, "weight is one key"),
    ],
)
def test_a_wrong_label_or_weight_is_refused_immediately(adapt, roles, complaint):
    with pytest.raises(Error, match=complaint):
        adapt(seqrecords.load(TABLE).batches(4), **roles)


NULLS = pa.table(
    {
        "id": [0, 1, 2, 3],
        "class": [1, 2, None, 0],
        "word": ["a", None, None, "b"],
        "tags": [[1], [], [2], [3, None]],
        "list": [[1], None, [], [2]],
        "point": [{"x": 0.5}, {"x": 1.5}, {"x": 2.5}, None],
    }
)


@pytest.mark.parametrize(("label", "row"), [("class", 2), ("word", 1), ("tags", 3), ("list", 1), ("point.x", 3)])
def test_a_null_label_is_an_error_that_names_its_row(adapt, label, row):
    batches = seqrecords.load(NULLS).shuffle(0).batches(4)
    with pytest.raises(Exception, match=f"row {row}, column {label}: the label is null; .* null_label"):
        list(adapt(batches, label=["id", label]))
    assert len(list(adapt(seqrecords.load(NULLS)[:row].batches(4), label=label))) == 1


def test_null_label_takes_the_place_of_nulls(adapt):
    batches = seqrecords.load(NULLS).batches(4)
    [(features, labels)] = adapt(batches, label=["class", "tags", "list", "point.x"], null_label=-100)
    assert plain([labels]) == [
        {
            "class": [1, 2, -100, 0],
            "tags": [[1], [], [2], [3, -100]],
            "list": [[1], [], [], [2]],
            "point.x": [0.5, 1.5, 2.5, -100],
        }
    ]
    assert as_list(features["word"]) == [b"a", b"", b"", b"b"]
    [(_, words)] = adapt(batches, label="word", null_label="none")
    assert as_list(words) == [b"a", b"none", b"none", b"b"]
    with pytest.raises(Error, match=r"null_label is 0\.5, which class cannot hold"):
        adapt(batches, label="class", null_label=0.5)


def test_the_graph_decoder_treats_null_labels_alike(tmp_path):
    batches = seqrecords.load(store(NULLS, "records", tmp_path, 1)).batches(4)
    for label, row in [("tags", 3), ("list", 1)]:
        with pytest.raises(Exception, match=f"record {row}, column {label}: the label is null"):
            list(batches.to_tensorflow(label=label, decoder="graph"))
    [(_, labels)] = batches.to_tensorflow(label=["class", "tags"], null_label=-1, decoder="graph")
    assert plain([labels]) == [{"class": [1, 2, -1, 0], "tags": [[1], [], [2], [3, -1]]}]


def test_an_error_in_the_background_reaches_the_loop_with_its_message(adapt):
    with pytest.raises(Exception, match=r"row \d+, column ids: a list has \d+ elements"):
        list(adapt(seqrecords.load(TABLE).batches(4, pad=Pad(sizes={"ids": 2}))))


def test_break_ends_the_threads(adapt):
    before = reader_threads()
    for _ in adapt(seqrecords.load(TABLE).shuffle(0).batches(4, epochs=None)):
        assert reader_threads() - before
        break
    assert not reader_threads() - before


@pytest.mark.parametrize("framework", [pytest.param("torch", marks=needs_torch), "jax"])
def test_a_framework_needs_no_other_and_exits_cleanly_in_mid_epoch(framework):
    script = f"""
import sys, pyarrow, seqcodecs, seqrecords
others = {{"tensorflow", "torch", "jax"}} - {{"{framework}"}}
sys.modules |= dict.fromkeys(others)  # As if they were not installed.
batches = seqrecords.load(pyarrow.table({{"ids": [[1], [2, 3]]}})).batches(2, epochs=None)
live = iter(batches.to_{framework}(device="cpu"))
assert next(live)["ids"].to_list() == [[1], [2, 3]]
for other in others:
    try:
        getattr(batches, "to_" + other)()
    except seqcodecs.Error as error:
        assert f"[{{other}}]" in str(error)
        print("refused")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "refused\n" * 2), result.stderr
