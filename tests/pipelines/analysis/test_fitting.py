"""`fit_preprocessor` counts exactly and measures stably, on every kind of source."""

import math
import statistics
from collections import Counter
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from seqcodecs import Error, Preprocessor
from seqcodecs.errors import UsageError
from seqrecords.tally import counts, moments
from tests.helpers.converting import convert, parquet
from tests.helpers.tfrecords import example, framed

GOLDEN = Path(__file__).parents[2] / "golden/preprocessor"


def fit(source, **options):
    return seqrecords.fit_preprocessor(source, **{"quiet": True} | options)


def chunked(rows, **columns):
    """Returns a table whose blocks have this many rows."""
    table = pa.table(columns)
    return pa.Table.from_batches(table.to_batches(rows), table.schema)


def flat(value):
    if isinstance(value, list):
        return [leaf for item in value for leaf in flat(item)]
    return [] if value is None else [value]


def ranked(values):
    found = Counter(flat(values))
    return sorted(found, key=lambda value: (-found[value], value.encode() if isinstance(value, str) else value))


def nested(leaves):
    return st.lists(st.none() | st.lists(st.none() | st.lists(st.none() | leaves, max_size=4), max_size=3), max_size=8)


TYPES = {
    pa.string(): st.text("aé\n\uffff😀", max_size=2),
    pa.binary(): st.sampled_from([b"", b"\0", b"a", b"a\0", b"\xff"]),
    pa.int8(): st.sampled_from([-128, -1, 0, 127]),
    pa.int64(): st.sampled_from([-(2**63), 2**63 - 1]) | st.integers(-2, 2),
    pa.uint64(): st.sampled_from([2**64 - 1, 2**64 - 2, 2**63]) | st.integers(0, 2),
}


@settings(max_examples=80)
@given(st.sampled_from(list(TYPES)), st.none() | st.integers(1, 4), st.integers(1, 3), st.data())
def test_a_vocabulary_has_the_most_frequent_values_with_ties_by_bytes_or_number(type_, cap, workers, data):
    values = data.draw(nested(TYPES[type_]))
    others = data.draw(st.lists(st.none() | TYPES[type_], min_size=len(values), max_size=len(values)))
    table = chunked(2, a=pa.array(values, pa.list_(pa.list_(type_))), b=pa.array(others, type_))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counts, "_MIN_PENDING_BYTES", data.draw(st.sampled_from([1, 1000])))
        p = fit(table, vocabulary={("a", "b"): cap}, workers=workers)
    assert p.vocabulary("a") == p.vocabulary("b") == ranked([values, others])[:cap]
    assert p.size("a") == 2 + len(p.vocabulary("a"))


@pytest.mark.filterwarnings("ignore:column x has no finite number")
@settings(max_examples=80)
@given(st.sampled_from([0, 1e9, -1e15]), st.sampled_from([1, 1e-250, 1e250]), st.data())
def test_the_figures_are_those_of_the_finite_numbers_at_any_magnitude(shift, scale, data):
    numbers = st.integers(-1000, 1000).map(lambda number: (shift + number / 7) * scale)
    values = data.draw(nested(numbers | st.sampled_from([math.nan, math.inf, -math.inf])))
    column = pa.array([*values, [[]]], pa.list_(pa.list_(pa.float64())))  # The empty list leaves the width open.
    p = fit(chunked(2, x=column), standardize="x")
    finite = [number for number in flat(values) if math.isfinite(number)] or [0]
    std = statistics.pstdev(finite)
    assert p.mean("x") == pytest.approx(statistics.mean(finite), rel=1e-15, abs=std * 1e-14)
    assert p.std("x") == pytest.approx(std or 1, rel=1e-13, abs=0)


def test_a_billion_plus_noise_keeps_its_deviation_and_a_constant_has_1():
    noise = np.random.default_rng(0).normal(0, 1e-3, 300_000)
    p = fit(chunked(70_001, x=1e9 + noise, c=np.full(len(noise), 0.1)), standardize=["x", "c"])
    stored_noise = (1e9 + noise) - 1e9
    assert p.std("x") == pytest.approx(stored_noise.std(), rel=1e-13)
    assert (p.mean("x"), p.mean("c"), p.std("c")) == (1e9 + stored_noise.mean(), 0.1, 1)


@given(st.lists(st.integers(0, 100), max_size=5), st.integers(1, 11).flatmap(lambda n: st.permutations(range(n))))
def test_the_bits_depend_neither_on_the_chunks_nor_on_the_order_of_the_parts(cuts, order):
    numbers = np.random.default_rng(0).normal(3, 1, 200)

    def bits(cuts, order):
        trees = [moments.MomentsTree(), moments.MomentsTree()]
        for place, part in enumerate(order):
            builder = moments.MomentsBuilder(2)
            for chunk in np.split(numbers * (part + 1), [2 * cut for cut in sorted(cuts)]):
                builder.add(chunk)
            trees[place % 2].add(part, builder.finish())
        trees[0].update(trees[1])
        return [array.tobytes() for array in vars(trees[0].total(2)).values()]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moments, "_RUN_VALUES", 1)
        assert bits(cuts, order) == bits([], sorted(order))


def test_a_fixed_innermost_length_gets_figures_for_each_position():
    frames = [[[1.0, None, math.nan], [3.0, 10.0, None]], None, [[5.0, 30.0, math.inf]]]
    p = fit(chunked(1, frames=frames, outer=[[[1], [2, 3]], [[4], []], [[5], [6]]]), standardize=["frames", "outer"])
    assert p.mean("frames").tolist() == [3, 20, 0]
    assert p.std("frames").tolist() == pytest.approx([math.sqrt(8 / 3), 10, 1])
    assert p.mean("outer") == 3.5


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_null_frames_do_not_cost_the_figures_of_each_channel(tmp_path, converted, workers):
    frames = [None] * 3 + [[i % 2, 1000.0 + 100 * (i % 2)] for i in range(20)]
    columns = {"flat": frames, "deep": [[frame, None] for frame in frames], "ragged": [*frames[:-1], [7.0]]}
    source = chunked(2, **columns)
    if converted:
        convert(source, tmp_path, shards=5)
    data = seqrecords.load(tmp_path if converted else source)
    p = fit(data, standardize=list(columns), workers=workers)
    for name in ("flat", "deep"):
        assert (p.mean(name), p.std(name)) == (pytest.approx([0.5, 1050]), pytest.approx([0.5, 50]))
    assert p.mean("ragged") == pytest.approx(statistics.mean(flat(columns["ragged"])))
    (batch,) = data[2:5].batches(3, preprocess=p)
    assert batch["flat"].to_list() == [[], [-1, -1], [1, 1]]
    assert batch["deep"].to_list() == [[[], []], [[-1, -1], []], [[1, 1], []]]
    with pytest.raises(Error, match="row 22, column flat: a list does not have the 2 elements"):
        list(seqrecords.load(columns | {"flat": columns["ragged"]}).batches(30, preprocess=p))


def test_every_rank_fits_the_same_preprocessor(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert fit(seqrecords.load({"x": [1, 2, 3, 4]}).shard(), vocabulary="x").vocabulary("x") == [1, 2, 3, 4]


@pytest.mark.parametrize("converted", [False, True])
def test_leaves_of_structs_maps_dictionaries_and_other_numbers(tmp_path, converted):
    table = pa.table(
        {
            "events": [[{"kind": "b", "n": 1}, None, {"kind": "a", "n": 3}], None, [{"kind": "b", "n": None}]],
            "attrs": pa.array([{"k": 1.5}, {"j": 2.5, "k": None}, None], pa.map_(pa.string(), pa.float32())),
            "color": pa.array(["red", None, "blue"]).dictionary_encode(),
            "code": pa.array([b"zz", None, b"aa"], pa.binary(2)),
            "price": [Decimal("1.10"), Decimal("3.10"), None],
            "half": pa.array(np.float16([60000, -60000, 0])),
        }
    )
    if converted:
        convert(table, tmp_path)
    p = fit(
        tmp_path if converted else table,
        vocabulary=["events.kind", "attrs.key", ("color", "code")],
        standardize=["events.n", "attrs.value", "price", "half"],
    )
    assert (p.vocabulary("events.kind"), p.vocabulary("attrs.key")) == (["b", "a"], ["k", "j"])
    assert p.vocabulary("color") == [b"aa", b"blue", b"red", b"zz"]
    assert [p.mean(name) for name in ("events.n", "attrs.value", "price", "half")] == pytest.approx([2, 2, 2.1, 0])
    assert p.std("half") == pytest.approx(60000 * math.sqrt(2 / 3))


def test_another_tools_records(tmp_path):
    (tmp_path / "a").write_bytes(framed(*(example(id=n, ids=[7] * n + [n]) for n in range(3))))
    p = fit(tmp_path, vocabulary="ids", standardize="id")
    assert (p.vocabulary("ids"), p.mean("id")) == ([7, 0, 1, 2], 1)


def seeded(table, seeds):
    return {"items": table["items"], "x": seeds % 100}


@pytest.mark.parametrize(
    "derive",
    [
        lambda data: data[7:43],
        lambda data: data[:0],
        lambda data: data.shuffle(1),
        lambda data: data.shuffle(1, buffer_bytes=300)[:25].shuffle(2),
        lambda data: data.shuffle(1).shard(1, 3),
        lambda data: data[[40, 3, 40, 9]],
        lambda data: data[[40, 3, 40, 9]][1:].shuffle(0),
        lambda data: data.filter(pc.field("x") > 20).shard(0, 2),
        lambda data: data.windows("items", 2, stride=1)[5:],
        lambda data: data.shuffle(3).map(seeded, seed=1)[4:30],
        lambda data: data[[9, 2, 30]].map(seeded, seed=1),
        lambda data: seqrecords.mix([data[:5].shuffle(0), data[20:].map(seeded, seed=2)], weights=[1, 1]).shard(1, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:column x has no finite number")
def test_a_dataset_is_fitted_on_the_rows_that_it_gives(tmp_path, derive):
    items = [[i % 7, i, 3][: i % 4] for i in range(50)]
    table = pa.table({"other": ["?"] * 50, "items": items, "x": pa.array(range(50), pa.uint8())})
    data = derive(seqrecords.load(parquet(tmp_path / "t", table, row_group_size=6)))
    p = fit(data, vocabulary="items", standardize="x", workers=2)
    rows = data.to_arrow()
    assert p.vocabulary("items") == ranked(rows["items"].to_pylist())
    assert p.mean("x") == pytest.approx(pc.mean(rows["x"]).as_py() or 0)


def test_only_the_named_columns_of_parquet_are_read(tmp_path):
    path = Path(parquet(tmp_path / "t", pa.table({"broken": range(1000), "tag": ["a"] * 1000})))
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 100 + data[104:])
    with pytest.raises(Error, match=path.name):
        fit(path, vocabulary="broken")
    assert fit(path, vocabulary="tag") == fit(seqrecords.load(path), vocabulary="tag")


def test_only_the_width_is_checked_against_the_spec():
    table = pa.table({"x": [[1.0, 2.0], [3.0]]})
    with pytest.raises(Error, match="row 1, column x: a list has 1 elements, where the shape says 2"):
        fit(seqrecords.load(table, shapes={"x": [2]}), standardize="x")
    assert fit(seqrecords.load(pa.table({"x": [[1, 2], [2]]}), shapes={"x": [2]}), vocabulary="x").size("x") == 4


def test_extend_keeps_ids_and_figures_and_appends_up_to_the_cap(capsys):
    first = pa.table({"a": ["x", "y", "y"], "b": ["y"] * 3, "n": [1, 2, 3], "k": [5, 5, 6]})
    later = pa.table({"a": ["q", "z", "z", "x", "r"], "c": ["r"] * 5, "n": [9] * 5, "m": [4.0] * 5})
    old = fit(first, vocabulary=[("a", "b"), "k"], standardize="n")
    new = fit(later, vocabulary={("c", "a"): 4}, standardize=["m", "n"], extend=old, quiet=False)
    assert new.vocabulary("a") == new.vocabulary("b") == new.vocabulary("c") == ["y", "x", "r", "z"]
    assert (new.vocabulary("k"), new.mean("n"), new.mean("m")) == ([5, 6], 2, 4)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["a", "5", "4", "4", "(2", "new)", "80.0%"] in lines
    assert ["c", "5", "1", "4", "(2", "new)", "100%"] in lines
    assert fit(later, standardize="n", extend=old) == fit(first, vocabulary=["k", "a"], extend=old) == old
    with pytest.warns(UserWarning, match="keeps its 2 values, although its cap is 1"):
        assert fit(later, vocabulary={"a": 1}, extend=old) == old


def test_extend_takes_another_size_of_the_same_kind_of_type():
    old = fit({"x": [1.0, 3.0], "i": [7, 7]}, vocabulary="i", standardize="x")
    new = fit({"x": np.float32([9]), "i": np.uint8([5])}, vocabulary="i", standardize="x", extend=old)
    assert (new.mean("x"), new.vocabulary("i")) == (2, [7, 5])


def test_a_warning_points_at_the_caller():
    with pytest.warns(UserWarning, match="no finite number") as caught:
        fit({"x": [math.nan]}, standardize="x")
    assert caught[0].filename == __file__


def test_the_values_that_wait_to_be_counted_do_not_grow_with_the_columns(monkeypatch):
    sizes, count_values = [], counts.count_values
    monkeypatch.setattr(counts, "_MIN_PENDING_BYTES_IN_ALL", 10 * 800)
    monkeypatch.setattr(counts, "count_values", lambda chunks: sizes.append(len(chunks)) or count_values(chunks))
    columns = {f"c{number}": [1, 2, 2, 3] * 250 for number in range(10)}
    assert fit(chunked(100, **columns), vocabulary=list(columns), workers=1).vocabulary("c9") == [2, 1, 3]
    assert set(sizes) == {1}


TABLE = pa.table(
    {
        "s": ["a", "b"],
        "t": ["a", "c"],
        "i": [1, 2],
        "u": pa.array([1, 2], pa.uint64()),
        "f": [1.7e308, -1.7e308],
        "e": [{"x": 1, "y": 2}] * 2,
        "w": [[1.0, 2.0]] * 2,
    }
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name at least one column"),
        ({"vocabulary": "absent"}, "no column 'absent'"),
        ({"vocabulary": "f"}, "column f is double, and a vocabulary needs"),
        ({"vocabulary": "e"}, "column e has fields; name one of e.x, e.y"),
        ({"vocabulary": [("s", "i")]}, "s is string, i is int64"),
        ({"vocabulary": [("i", "u")]}, "i is int64, u is uint64"),
        ({"vocabulary": {"s": 0}}, "the cap of s is a whole number of at least 1"),
        ({"vocabulary": [()]}, "at least one column"),
        ({"vocabulary": 5}, "names of columns"),
        ({"vocabulary": "i", "standardize": "i"}, "column i is named twice"),
        ({"standardize": "s"}, "column s is string, and standardize needs"),
        ({"standardize": "f"}, "column f has numbers so far apart"),
        ({"standardize": "i", "engine": "ray"}, "one of local, spark, beam"),
        ({"standardize": "i", "beam_options": ["--x"]}, "unrecognized arguments: --x"),
        ({"standardize": "i", "extend": {}}, "extend is a Preprocessor"),
    ],
)
def test_a_wrong_request_is_refused_by_name(options, message):
    with pytest.raises(Error, match=message):
        fit(TABLE, **options)


@pytest.mark.parametrize(
    ("old", "columns", "options", "message"),
    [
        ({"vocabulary": ["s", "t"]}, {}, {"vocabulary": [("s", "t")]}, "s,t cannot share ids"),
        ({"vocabulary": [("s", "t")]}, {}, {"vocabulary": ["s", "t"]}, "name them together"),
        ({"vocabulary": "i"}, {}, {"standardize": "i"}, "column i has a vocabulary"),
        ({"standardize": "i"}, {}, {"vocabulary": "i"}, "column i is standardized"),
        ({"vocabulary": "s"}, {"s": [1]}, {"vocabulary": "s"}, "s is int64, the vocabulary to extend is string"),
        ({"standardize": "w"}, {"w": [[1.0]]}, {"standardize": "w"}, "column w .* width 2"),
    ],
)
def test_a_preprocessor_that_cannot_be_extended_so_is_refused(old, columns, options, message):
    with pytest.raises(Error, match=message):
        fit(pa.table(columns) if columns else TABLE, extend=fit(TABLE, **old), **options)


@pytest.mark.parametrize("workers", [1, 3])
def test_more_distinct_values_than_the_limit_are_refused_by_name(monkeypatch, workers):
    monkeypatch.setattr(counts, "MAX_DISTINCT_VALUES", 10)
    monkeypatch.setattr(counts, "MAX_DISTINCT_BYTES", 100)
    table = chunked(2, ten=[*range(10), 0], eleven=range(11), one=[99] * 11, long=[f"{i % 9:20}" for i in range(11)])
    assert fit(table, vocabulary="ten", workers=workers).size("ten") == 12
    for names in (("eleven",), ("ten", "one")):
        with pytest.raises(Error, match=f"column {','.join(names)} has more distinct values than the limit of 10;"):
            fit(table, vocabulary={names: 2}, workers=workers)
    with pytest.raises(Error, match="values of column long are over the limit of 100 bytes") as raised:
        fit(table, vocabulary="long", workers=workers)
    assert not isinstance(raised.value, UsageError)


def test_the_golden_input_gives_the_golden_file():
    vocabulary = [("history", "target"), "raw", "small", "big"]
    p = fit(GOLDEN / "input.parquet", vocabulary=vocabulary, standardize=["weight", "pair"])
    assert p == Preprocessor.from_json((GOLDEN / "version-1.json").read_text())
