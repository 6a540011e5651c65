"""What a batch holds: types, ragged and padded values, masks and buckets, against plain Python."""

import datetime
import decimal
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqrecords
from readers import Pad, Ragged
from seqcodecs import Error
from tests.helpers.training import KINDS, ids_of, joined, plain, sequences, store

ROWS = 103
TABLE = sequences(ROWS)
RAGGED_RANKS = {"ids": 1, "tags": 1, "pairs": 1, "frames": 2} | {
    f"events.{key}": 1 for key in ("null1", "kind", "kind.null1", "n", "n.null1")
}


@pytest.fixture(scope="module", params=KINDS)
def source(request, tmp_path_factory):
    return store(TABLE, request.param, tmp_path_factory.mktemp("shapes"), 4)


@pytest.fixture(scope="module")
def data(source):
    return seqrecords.load(source)


def leaves(row):
    events = row["events"] or []
    return {
        **{key: row[key] for key in ("id", "weight", "point", "ids", "pairs", "frames")},
        "name": row["name"].encode(),
        "score": row["score"] or 0,
        "score.null0": row["score"] is None,
        "tags": [tag.encode() for tag in row["tags"]],
        "events.null0": row["events"] is None,
        "events.null1": [event is None for event in events],
        "events.kind": [event["kind"].encode() if event else b"" for event in events],
        "events.kind.null1": [event is None for event in events],
        "events.n": [(event and event["n"]) or 0 for event in events],
        "events.n.null1": [event is None or event["n"] is None for event in events],
    }


def expected(ids):
    rows = [leaves(row) for row in TABLE.take(list(ids)).to_pylist()]
    return {key: [row[key] for row in rows] for key in rows[0]}


def truncated(rows, sizes, keep):
    if not sizes:
        return rows
    kept = [row if sizes[0] is None else row[: sizes[0]] if keep == "keep_first" else row[-sizes[0] :] for row in rows]
    return [truncated(row, sizes[1:], keep) for row in kept]


def padded(rows, sizes, fill, keep=None):
    """Returns the rows padded to dense lists, and their mask."""
    level = rows = truncated(rows, sizes, keep)
    shape = []
    for size in sizes:
        shape.append(size or max(map(len, level), default=0))
        level = joined(level)

    def dense(item, shape, leaf):
        if not shape:
            return leaf(item)
        return [dense(item[at] if item and at < len(item) else None, shape[1:], leaf) for at in range(shape[0])]

    return (
        [dense(row, shape, lambda value: fill if value is None else value) for row in rows],
        [dense(row, shape, lambda value: value is not None) for row in rows],
    )


def test_a_batch_has_each_leaf_and_the_masks_of_its_nulls(data):
    for batch in plain(data.batches(40)):
        assert batch == expected(batch["id"])


def test_every_batch_has_the_same_keys_types_and_ranks(data):
    def batch_signature(batch):
        return [(key, type(value), value.dtype, value.shape[1:]) for key, value in batch.items()]

    first, *rest = data.batches(1)
    assert all(batch_signature(batch) == batch_signature(first) for batch in rest)
    assert {key: value.ragged_rank for key, value in first.items() if isinstance(value, Ragged)} == RAGGED_RANKS
    assert [first[key].shape for key in ("point", "pairs", "frames")] == [(1, 2), (1, None, 2), (1, None, None)]
    for batch in rest:
        outer, inner = batch["frames"].nested_row_splits
        assert (outer[0], inner[0], outer[-1], inner[-1]) == (0, 0, len(inner) - 1, len(batch["frames"].flat_values))
        assert outer.dtype == inner.dtype == np.int64


@pytest.mark.parametrize("kind", KINDS)
def test_values_have_their_source_type(kind, tmp_path):
    columns = {name: np.array([0, np.iinfo(name).max], name) for name in ("int8", "uint16", "uint32", "uint64")}
    columns |= {name: np.array([0.1, -2], name) for name in ("float16", "float32", "float64")}
    columns["bool"] = np.array([True, False])
    others = {
        "day": pa.array([datetime.date(1970, 1, 3)] * 2),
        "at": pa.array([5, 2**60], pa.timestamp("ns")),
        "price": pa.array([decimal.Decimal("12.30")] * 2),
        "word": pa.array(["é", ""]).dictionary_encode(),
    }
    [batch] = seqrecords.load(store(pa.table(columns | others), kind, tmp_path, 1)).batches(2)
    columns |= {"day": np.array([2, 2]), "at": np.array([5, 2**60]), "price": np.array([12.3, 12.3])}
    for key, values in (columns | {"word": np.array(["é".encode(), b""], object)}).items():
        np.testing.assert_array_equal(batch[key], values, strict=True)


def test_floats_narrows_doubles_and_nothing_else(data):
    [wide], [narrow] = data.batches(ROWS), data.batches(ROWS, floats="float32")
    np.testing.assert_array_equal(narrow["weight"], wide["weight"].astype(np.float32), strict=True)
    for key in ("frames", "pairs"):
        np.testing.assert_array_equal(narrow[key].flat_values, wide[key].flat_values.astype(np.float32), strict=True)
    assert narrow["id"].dtype == np.int64


def test_writing_to_a_batch_changes_no_other(data):
    before, seen = plain(data.batches(10, epochs=2)), []
    for batch in data.batches(10, epochs=2):
        seen += plain([batch])
        for array in (batch["id"], batch["frames"].flat_values, *batch["frames"].nested_row_splits):
            array[:] = 0
    assert seen == before


def test_pad_makes_everything_dense_with_masks(data):
    for batch in plain(data.batches(9, pad=True)):
        wanted = expected(batch["id"])
        for key, rank in RAGGED_RANKS.items():
            fill = {"tags": b"", "events.kind": b"", "pairs": [0, 0]}.get(key, 0)
            wanted[key], mask = padded(wanted[key], [None] * rank, fill)
            wanted |= {} if "null" in key else {f"{key}.mask": mask}
        assert batch == wanted


@pytest.mark.parametrize("keep", ["keep_first", "keep_last"])
def test_fixed_sizes_fill_and_truncate(data, keep):
    sizes = {"frames": (3, 2), "ids": 20, "events": (2,), "pairs": (None, 1), "point": 3, "tags": np.int64(1)}
    pad = Pad(sizes=sizes, fill={"ids": -1, "frames": 0.5, "tags": "<pad>", "events.n": 7}, truncate=keep)
    cases = {"frames": ([3, 2], 0.5), "ids": ([20], -1), "tags": ([1], b"<pad>"), "pairs": ([None, 1], 0)}
    cases |= {"point": ([3], 0), "events.n": ([2], 7), "events.kind": ([2], b"")}
    for batch in plain(data.batches(16, pad=pad)):
        wanted = expected(batch["id"])
        for key, (shape, fill) in cases.items():
            assert (batch[key], batch[f"{key}.mask"]) == padded(wanted[key], shape, fill, keep), key
        assert batch["events.n.null1"] == padded(wanted["events.n.null1"], [2], False, keep)[0]


@given(
    st.lists(st.lists(st.lists(st.lists(st.integers(1, 9), max_size=3), max_size=3), max_size=3), min_size=1),
    st.tuples(*[st.none() | st.integers(1, 4)] * 3),
    st.sampled_from(["keep_first", "keep_last"]),
)
def test_three_ragged_dimensions_pad_as_plain_python_does(rows, sizes, keep):
    table = pa.table({"cube": pa.array(rows, pa.list_(pa.list_(pa.list_(pa.int8()))))})
    data = seqrecords.load(table, shapes={"cube": (None, None, None)})
    [batch] = plain(data.batches(len(rows), pad=Pad(sizes={"cube": sizes}, fill={"cube": -1}, truncate=keep)))
    assert (batch["cube"], batch["cube.mask"]) == padded(rows, sizes, -1, keep)


@pytest.mark.parametrize("kind", KINDS)
def test_without_truncate_a_longer_list_is_an_error_that_names_its_row(kind, tmp_path):
    frames = [[[1.0], []]] * 37 + [[[], [1.0, 2.0, 3.0]]] + [[[2.0]]] * 5
    data = seqrecords.load(store(pa.table({"frames": frames}), kind, tmp_path, 1)).shuffle(0)
    with pytest.raises(Error, match=r"(row|record) 37, column frames: a list has 3 elements.* is 2.*truncate="):
        list(data.batches(4, pad=Pad(sizes={"frames": (2, 2)})))


def test_drop_leaves_only_whole_batches_and_as_many_for_each_worker(data):
    assert ids_of(data.batches(50, remainder="drop")) == [list(range(50)), list(range(50, 100))]
    assert [list(map(len, ids_of(data.shard(i, 2).batches(26, remainder="drop")))) for i in range(2)] == [[26], [26]]
    assert list(data.batches(200, remainder="drop")) == []


@pytest.mark.parametrize("pad", [False, True])
def test_remainder_pad_adds_empty_rows_and_their_mask(data, pad):
    first, last = plain(data.batches(100, remainder="pad", pad=pad))
    [short] = plain(data[100:].batches(100, pad=pad))
    assert first["row.mask"] == [True] * 100
    assert last.pop("row.mask") == [True] * 3 + [False] * 97
    assert {key: values[:3] for key, values in last.items()} == short
    for key, values in last.items():
        assert len(values) == 100
        assert not any(np.array(values[3:], object).ravel()), key


def test_the_row_mask_counts_every_row_once_over_all_workers(data):
    shares = [list(data.shuffle(0).shard(index, 6).batches(17, remainder="pad")) for index in range(6)]
    assert [[len(batch["id"]) for batch in share] for share in shares] == [[17, 17]] * 6
    assert sorted(joined(batch["id"][batch["row.mask"]] for batch in joined(shares))) == list(range(ROWS))


@pytest.mark.parametrize("key", ["ids", "frames", "events.n", "name"])
def test_buckets_hold_rows_of_similar_length(data, key):
    batches = plain(data.shuffle(0).batches(10, bucket_by=key))
    assert [len(batch["id"]) for batch in batches] == [10] * 10 + [3]
    assert sorted(joined(batch["id"] for batch in batches)) == list(range(ROWS))
    assert all(batch == expected(batch["id"]) for batch in batches)
    ranges = [(min(map(len, batch[key])), max(map(len, batch[key]))) for batch in batches]
    assert all(shorter[1] <= longer[0] for shorter, longer in pairwise(sorted(ranges)))
    assert ranges != sorted(ranges)


def test_buckets_keep_shares_disjoint_and_steps_equal(data):
    for index in range(2):
        share = data.shuffle(0).shard(index, 2)
        bucketed, usual = (ids_of(share.batches(17, bucket_by=key)) for key in ("ids", None))
        assert list(map(len, bucketed)) == list(map(len, usual))
        assert sorted(joined(bucketed)) == sorted(joined(usual))


def test_columns_chooses_columns_and_fields(source):
    [batch] = plain(seqrecords.load(source, columns=["events.n", "id"]).batches(ROWS))
    keys = ("id", "events.null0", "events.null1", "events.n", "events.n.null1")
    assert batch == {key: values for key, values in expected(range(ROWS)).items() if key in keys}


def test_the_columns_that_are_not_chosen_are_not_decoded(tmp_path):
    [shard] = Path(store(pa.table({"id": [1], "other": [7]}), "records", tmp_path, 1)).glob("part*")
    wrong = seqrecords.load(pa.table({"id": [1], "other": ["text"]})).spec
    with pytest.raises(Error, match="other"):
        list(seqrecords.load(shard.read_bytes(), spec=wrong).batches(1))
    assert ids_of(seqrecords.load(shard.read_bytes(), spec=wrong, columns=["id"]).batches(1)) == [[1]]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"floats": "float16"}, "floats"),
        ({"pad": {"ids": 3}}, "seqrecords.Pad"),
        ({"pad": Pad(sizes={"nope": 3})}, "no column 'nope'"),
        ({"pad": Pad(sizes={"ids": (3, 3)})}, "2 dimensions, and it has 1"),
        ({"pad": Pad(sizes={"ids": 0})}, "at least 1"),
        ({"pad": Pad(sizes={"ids": 2.5})}, "at least 1"),
        ({"pad": Pad(sizes={"events.n": 2, "events.kind": 3})}, "two different sizes"),
        *(({"pad": Pad(fill={"ids": fill})}, "cannot hold") for fill in (0.5, "a", None, [1], 2**63, float("nan"))),
        ({"pad": Pad(fill={"tags": 0})}, "cannot hold"),
        ({"pad": Pad(fill={"frames": None})}, "cannot hold"),
        ({"pad": Pad(fill={"frames": 1e300}), "floats": "float32"}, "cannot hold"),
        ({"bucket_by": "id"}, "a list or a string"),
        ({"bucket_by": "nope"}, "no column 'nope'"),
        ({"bucket_by": ["ids"]}, "one column"),
    ],
)
def test_a_wrong_shape_option_is_refused_before_reading(options, complaint):
    with pytest.raises(Error, match=complaint):
        seqrecords.load(TABLE).batches(4, **options)


@pytest.mark.parametrize("options", [{"truncate": True}, {"sizes": (64, 32)}, {"fill": -1}])
def test_a_wrong_pad_is_refused(options):
    with pytest.raises(Error, match=next(iter(options))):
        Pad(**options)


def test_an_infinite_fill_is_allowed():
    [batch] = seqrecords.load(pa.table({"x": [[1.0], []]})).batches(2, pad=Pad(fill={"x": -np.inf}), floats="float32")
    assert batch["x"].tolist() == [[1.0], [-np.inf]]


def test_a_column_with_the_name_of_a_mask_is_refused():
    data = seqrecords.load(pa.table({"x": [[1], []], "x.mask": [1, 2]}))
    with pytest.raises(Error, match=r"two entries called 'x\.mask'"):
        data.batches(2, pad=True)
