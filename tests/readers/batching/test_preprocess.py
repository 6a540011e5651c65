"""Batches with `preprocess` equal the batches of a table that plain Python has preprocessed."""

import gc
import pickle
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from readers import Pad
from seqcodecs import Error, _native
from seqcodecs.columns import Column
from tests.helpers.preprocess.plain import plain_id, plain_standardized, preprocessor, scaling, vocabulary
from tests.helpers.training import KINDS, ids_of, plain, random_pad_options, sequences, store

TABLE = sequences(41)
WORDS, NUMBERS = ["k", "n3", *(f"t{number}" for number in range(0, 100, 2))], list(range(99, 0, -3))
FIGURES = {"frames": (0.4, 0.3), "score": (50.0, 7.0), "pairs": ([0.1, 0.7], [3.0, 0.2])}
P = preprocessor(
    vocabulary("name,tags,events.kind", WORDS, "string"),
    vocabulary("ids,events.n", NUMBERS),
    *(scaling(name, *figures, "int64" if name == "score" else "double") for name, figures in FIGURES.items()),
)


def by_hand(value, name, position=0):
    if isinstance(value, list):
        return [by_hand(item, name, position) for position, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: by_hand(item, f"{name}.{key}") for key, item in value.items()}
    if value is None or name in ("id", "weight", "point"):
        return value
    if name in FIGURES:
        return plain_standardized(value, *(each[position] if name == "pairs" else each for each in FIGURES[name]))
    return plain_id(value, WORDS if isinstance(value, str) else NUMBERS)


def preprocessed(table):
    columns = {name: by_hand(values, name) for name, values in table.to_pydict().items()}
    types = dict.fromkeys(("frames", "pairs"), pa.list_(pa.list_(pa.float32()))) | {"score": pa.float32()}
    return pa.table({name: pa.array(values, types.get(name)) for name, values in columns.items()})


def assert_same(found, expected):
    found, expected = list(found), list(expected)
    assert repr(plain(found)) == repr(plain(expected))  # As text, a NaN equals itself.
    assert [value.dtype for value in found[0].values()] == [value.dtype for value in expected[0].values()]


@pytest.fixture(scope="module", params=KINDS)
def source(request, tmp_path_factory):
    return store(TABLE, request.param, tmp_path_factory.mktemp("preprocess"), 3)


def test_any_padding_of_any_source_has_the_plain_values(source, monkeypatch):
    monkeypatch.delattr(Column, "strings")  # No string may become a Python object.
    expected, rng = seqrecords.load(preprocessed(TABLE)), random.Random(0)
    for _ in range(6):
        size, options = random_pad_options(expected, rng)
        assert_same(seqrecords.load(source).batches(size, preprocess=P, **options), expected.batches(size, **options))


def test_it_comes_after_maps_filters_windows_and_mixes(source):
    def shaped(data):
        reversed_ids = data.map(lambda rows: rows.drop_columns("ids").append_column("ids", rows["point"]))
        return seqrecords.mix([reversed_ids.filter(pc.field("id") > 9).windows("tags", 2).shuffle(0), data[[7, 1]]])

    data = shaped(seqrecords.load(source))
    assert_same(data.batches(8, preprocess=P), seqrecords.load(preprocessed(data.to_arrow())).batches(8))


@pytest.mark.parametrize("bucket_by", ["name", "tags"])
def test_the_order_and_the_state_do_not_depend_on_it(source, bucket_by):
    data = seqrecords.load(source).shuffle(0).shard(1, 2)
    options = {"epochs": 2, "bucket_by": bucket_by, "pad": True}
    raw, batches = data.batches(4, **options), data.batches(4, preprocess=P, **options)
    assert ids_of(batches) == ids_of(raw)
    assert plain(data.batches(4, preprocess=P, start=raw.state(3), **options)) == plain(batches)[3:]


SAVED = vocabulary("name", ["n1", "n2"], "string"), vocabulary("ids", [1, 2]), scaling("frames", 0.5, 2.0)


@pytest.mark.parametrize(
    ("parts", "column"),
    [
        ([vocabulary("name", ["n2", "n1"]), *SAVED[1:]], "name"),
        ([vocabulary("name", ["n", "1n2"]), *SAVED[1:]], "name"),
        ([SAVED[0], vocabulary("ids", [1]), SAVED[2]], "ids"),
        ([*SAVED[:2], scaling("frames", 0.5, 3.0)], "frames"),
        (SAVED[1:], "name"),
        ([], "frames"),
    ],
)
def test_a_state_is_refused_with_another_preprocessor(parts, column):
    data = seqrecords.load(TABLE)
    saved, other = (data.batches(4, preprocess=preprocessor(*each)) for each in (SAVED, parts))
    with pytest.raises(Error, match=f"the preprocessor has changed, and the column {column} "):
        data.batches(4, preprocess=preprocessor(*parts), start=saved.state(3))
    with pytest.raises(Error, match="the preprocessor has changed"):
        other.to_jax().load_state_dict(saved.to_jax().state_dict())


def test_a_state_resumes_with_an_extended_preprocessor():
    data = seqrecords.load(TABLE)
    state = data.batches(4, preprocess=preprocessor(*SAVED)).state(3)
    extended = preprocessor(vocabulary("name,tags", ["n1", "n2", "t1"]), vocabulary("ids", [1, 2, 0]), SAVED[2])
    resumed = data.batches(4, preprocess=extended, start=state)
    assert plain(resumed) == plain(data.batches(4, preprocess=extended))[3:]


def test_the_table_is_built_once_and_again_after_pickling(monkeypatch):
    built, make_table = [], _native.make_table
    monkeypatch.setattr(_native, "make_table", lambda *values: built.append(1) or make_table(*values))
    fresh = preprocessor(vocabulary("name,tags", ["n1", "t1"]))
    batches = seqrecords.load(TABLE).batches(4, epochs=2, preprocess=fresh)
    expected = plain(batches)
    assert plain(seqrecords.load(TABLE).batches(4, epochs=2, preprocess=fresh)) == expected
    assert len(built) == 1
    pickled = pickle.dumps(batches)
    del batches, fresh
    gc.collect()
    assert plain(pickle.loads(pickled)) == expected
    assert len(built) == 2


def test_tensorflow_and_jax_get_the_ids():
    batches = seqrecords.load(TABLE).batches(16, preprocess=P, floats="float32", pad=True, remainder="pad")
    assert plain(batches.to_tensorflow()) == plain(batches.to_jax()) == plain(batches)


def test_denormals_keep_their_value_in_the_threads_of_tf_data():
    data = seqrecords.load({"x": np.float32([1e-40, 2e-40, 5e-40])})
    batches = data.batches(3, preprocess=seqrecords.fit_preprocessor(data, standardize="x", quiet=True))
    assert plain(batches.to_tensorflow().map(lambda batch: batch).prefetch(1)) == plain(batches)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_torch_gets_the_ids_also_from_workers():
    torch = pytest.importorskip("torch")
    batches = seqrecords.load(TABLE).batches(8, preprocess=P)
    loader = torch.utils.data.DataLoader(batches.to_torch(), batch_size=None, num_workers=2)
    assert plain(loader) == plain(batches.to_torch(device="cpu")) == plain(batches)
    assert next(iter(loader))["tags"].flat_values.dtype == torch.int64


@pytest.mark.parametrize("kind", KINDS)
def test_dictionaries_nulls_and_empty_strings(kind, tmp_path):
    words = pa.array(["b", None, "", "z"]).dictionary_encode()
    table = pa.table({"word": words, "n": pa.array([0, None, -1, 5], pa.int8()).dictionary_encode()})
    p = preprocessor(vocabulary("word", ["", "b"]), vocabulary("n", [-1, 0]))
    (batch,) = plain(seqrecords.load(store(table, kind, tmp_path, 2)).batches(4, preprocess=p))
    assert (batch["word"], batch["n"]) == ([3, 0, 2, 1], [3, 0, 2, 1])
    assert batch["word.null0"] == [False, True, False, False]


@pytest.mark.parametrize("kind", KINDS)
def test_float32_does_not_round_before_standardizing(kind, tmp_path):
    table = pa.table({"s": [[{"x": 1e9 + 1, "y": 0.1, "d": Decimal("1000000003.5")}]]})
    p = preprocessor(scaling("s.x", 1e9, 2.0), scaling("s.d", 1e9, 2.0))
    (batch,) = seqrecords.load(store(table, kind, tmp_path, 1)).batches(1, preprocess=p, floats="float32")
    assert plain([batch]) == [{"s.x": [[0.5]], "s.y": [[float(np.float32(0.1))]], "s.d": [[1.75]]}]
    assert {str(value.dtype) for value in batch.values()} == {"float32"}


def test_figures_for_doubles_fit_float32_records_and_windows(tmp_path):
    seqrecords.to_records(pa.table({"x": [[1.0, 2.0, 3.0], [5.0]]}), tmp_path / "r", doubles="float32", quiet=True)
    windows = seqrecords.load(tmp_path / "r").windows("x", 2, stride=1, short="drop")
    assert plain(windows.batches(2, preprocess=preprocessor(scaling("x", 1.0, 2.0)))) == [{"x": [[0, 0.5], [0.5, 1]]}]


def test_a_fill_is_an_id():
    data, p = seqrecords.load(pa.table({"x": [["a"], []]})), preprocessor(vocabulary("x", ["a"]))
    assert plain(data.batches(2, preprocess=p, pad=Pad(fill={"x": -100})))[0]["x"] == [[2], [-100]]
    with pytest.raises(Error, match="fill gives x the value 'a', which its type after preprocess, int64, cannot"):
        data.batches(2, preprocess=p, pad=Pad(fill={"x": "a"}))


def test_columns_may_leave_out_some_of_the_preprocessors(source):
    columns = ["tags", "events.n", "id"]
    data = seqrecords.load(source, columns=columns)
    expected = seqrecords.load(preprocessed(TABLE), columns=columns)
    assert_same(
        seqrecords.mix([data[:9], data[:9]]).batches(9, preprocess=P), seqrecords.mix([expected[:9]] * 2).batches(9)
    )
    with pytest.raises(Error, match="lacks: there is no column 'tags'"):
        data.map(lambda rows: rows.rename_columns({"tags": "words"})).batches(9, preprocess=P)
    with pytest.raises(Error, match="none of the preprocessor's columns: there is no column 'name'"):
        seqrecords.load(source, columns=["id"]).batches(9, preprocess=P)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (vocabulary("tags,tag", ["a"]), "lacks: there is no column 'tag'; the columns are id, weight"),
        (scaling("events.at", 0.0, 1.0), "there is no column 'events.at'"),
        (vocabulary("ids", ["a"]), "column ids has the type int64, and the preprocessor has a vocabulary of strings"),
        (vocabulary("tags", [1]), "column tags has the type string, and the preprocessor has a vocabulary of integers"),
        (vocabulary("weight", [1]), "column weight has the type double"),
        (vocabulary("events", [1]), "column events has the type struct"),
        (scaling("name", 0.0, 1.0), "column name has the type string, and the preprocessor has figures for double"),
        (scaling("ids", 0.0, 1.0), "column ids has the type int64"),
        (scaling("pairs", [0.0] * 3, [1.0] * 3), "column pairs has lists of length 2, and .* the width 3"),
        (scaling("frames", [0.0] * 2, [1.0] * 2), "column frames has lists of varying length"),
        (scaling("weight", [0.0], [1.0]), "column weight has no lists"),
    ],
)
def test_a_preprocessor_for_other_data_is_refused_by_name(part, message):
    with pytest.raises(Error, match=message):
        seqrecords.load(TABLE).batches(4, preprocess=preprocessor(part))


def test_a_path_is_not_a_preprocessor():
    with pytest.raises(Error, match=r"not a str; Preprocessor\.from_json"):
        seqrecords.load(TABLE).batches(4, preprocess="preprocess.json")
