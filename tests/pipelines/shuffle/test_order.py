"""The order that --shuffle gives: what it is, what it depends on, and that it is uniform."""

import math
from collections import Counter
from itertools import permutations
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqrecords
from seqcodecs import Error
from seqrecords.commands.convert import main
from seqrecords.shuffle import groups, runs, spill
from seqrecords.shuffle.order import Positions
from seqrecords.tasks import plan
from tests.helpers.converting import contents, convert, history, ids, parquet, rows, tree
from tests.helpers.shuffle.plain import in_order, small_parts, small_runs  # noqa: F401

# ruff: noqa: F811 (fixtures)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (0, [2, 4, 6, 8, 5, 10, 1, 11, 7, 0, 9, 3]),
        (7, [9, 11, 1, 5, 6, 0, 7, 4, 8, 3, 10, 2]),
        (2**64 - 1, [3, 5, 2, 10, 11, 6, 8, 0, 1, 7, 4, 9]),
    ],
)
def test_the_order_of_a_seed_never_changes(seed, expected):
    flags = ["--input", parquet("in.parquet", rows(0, 12)), "--output", "out", "--shuffle", str(seed)]
    assert main(flags) == 0
    assert ids("out") == expected == in_order(range(12), seed)
    assert history("out")[0]["command"].endswith(f"--shuffle {seed}")


def is_uniform(counts):
    """A chi-squared test, which fails beyond four standard deviations in either direction."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(statistic - freedom) < 4 * math.sqrt(2 * freedom)


def test_all_orders_of_a_few_rows_are_equally_likely():
    counts = Counter(tuple(np.argsort(Positions().keys(seed, np.arange(5)))) for seed in range(6000))
    assert is_uniform([counts[order] for order in permutations(range(5))])


def test_neither_its_place_nor_its_neighbour_nor_another_seed_predicts_a_row(small_parts):
    count = 40_000
    source = parquet("in.parquet", pa.table({"id": range(count)}), row_group_size=4000)
    convert(source, "one", shuffle=1, shards=20)
    convert(source, "two", shuffle=2)
    one, two = np.array(ids("one")), np.array(ids("two"))

    def pairs(a, b):
        return np.bincount(a * 20 // count * 20 + b * 20 // count, minlength=400)

    assert is_uniform(pairs(one, np.arange(count)))
    assert is_uniform(pairs(one, np.roll(one, 1)))
    assert is_uniform(pairs(np.argsort(one), np.roll(np.argsort(one), 1)))
    assert is_uniform(pairs(np.argsort(one), np.argsort(two)))
    assert not is_uniform(pairs(np.sort(one.reshape(4, -1)).ravel(), np.arange(count)))


def test_equal_rows_are_not_kept_together():
    convert({"id": [0, 1] * 2000}, "out", shuffle=0)
    assert 1800 < np.count_nonzero(np.diff(ids("out"))) < 2200


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shards": 7},
        {"shard_size": 5000, "compression": "gzip"},
        {"shards": 3, "partition_by": "day", "split": {"train": 0.7, "eval": 0.3}, "split_by": "id"},
        {"transform": lambda table: table.select(["id"])},
    ],
    ids=" ".join,
)
def test_files_a_table_and_a_stream_give_the_same_folder_with_any_workers(options, small_parts, small_runs):
    files = [parquet(f"in/{n}.parquet", rows(300 * n, 300 * n + 300), row_group_size=70) for n in range(2)]
    table = pq.read_table(files).combine_chunks()
    for name, source in {"files": files, "table": table, "stream": iter(table.to_batches(45))}.items():
        for workers in (1, 3) if name == "files" else (2,):
            convert(source, f"{name}{workers}", shuffle=5, workers=workers, **options)
    assert tree("files1") == tree("files3") == tree("table2") == tree("stream2")
    convert(table, "plain", **options)
    for split in options.get("split", [""]):
        for day in "ab" if "partition_by" in options else [None]:
            where = pc.field("day") == day if day else None
            found, plain = (seqrecords.load(f"{name}/{split}", where=where).to_arrow() for name in ("files1", "plain"))
            assert found["id"].to_pylist() == in_order(plain["id"].to_pylist(), 5)
            assert found.sort_by("id") == plain


@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 12), st.integers(0, 2**64 - 1), st.sampled_from([1, 3, 1024]))
def test_shards_have_even_rows_in_the_order_of_the_seed(tmp_path_factory, count, shards, seed, fence_rows):
    out = tmp_path_factory.mktemp("out")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spill, "_FENCE_ROWS", fence_rows)
        patch.setattr(runs, "RUN_BYTES", 4000)
        patch.setattr(spill, "_MIN_READ_BYTES", 1000)
        patch.setattr(plan, "_MIN_PART_BYTES", 1)
        table = pa.Table.from_batches(rows(0, count).to_batches(20))
        spec = convert(table, out, shuffle=seed, shards=shards, workers=1)
    sizes = [shard.rows for shard in spec.shards]
    assert len(sizes) == min(count, shards)
    assert max(sizes) - min(sizes) <= 1
    assert ids(out) == in_order(range(count), seed)


def test_the_reads_of_the_spill_do_not_grow_with_the_square_of_the_rows(monkeypatch, small_parts, small_runs):
    monkeypatch.setattr(plan, "_TARGET_PART_COUNT", 1000)
    monkeypatch.setattr(groups, "_MIN_GROUP_BYTES", 3000)
    source = pa.Table.from_batches(rows(0, 2000).to_batches(20))
    with mock.patch.object(spill, "_find_rows", wraps=spill._find_rows) as find_rows:
        spec = convert(source, "out", shuffle=0, workers=2)
    assert ids("out") == in_order(range(2000), 0)
    assert len(spec.shards) > 40
    assert find_rows.call_count < 100 * len(spec.shards) / 4  # Each shard could ask each of the 100 runs.


def test_the_shards_of_a_folder_depend_on_its_own_size(monkeypatch, small_parts):
    monkeypatch.setattr(groups, "_MIN_GROUP_BYTES", 10_000)
    source = parquet("in.parquet", rows(0, 1000, days=["large"] * 49 + ["small"]), row_group_size=100)
    spec = convert(source, "out", shuffle=0, partition_by="day")
    counts = Counter(shard.path.partition("/")[0] for shard in spec.shards)
    assert counts["day=small"] == 1
    assert counts["day=large"] > 5
    assert max(shard.bytes for shard in convert(source, "sized", shuffle=0, shard_size=3000).shards) <= 3000


def test_a_transform_may_drop_and_add_rows(small_parts):
    def thrice_if_odd(table):
        return {"id": [3 * i + copy for i in table["id"].to_pylist() if i % 2 for copy in range(3)]}

    convert(parquet("in.parquet", rows(0, 40), row_group_size=20), "out", shuffle=3, transform=thrice_if_odd)
    # Each part has 20 rows and gives 30, of which the last 10 get positions after the 40 of the input.
    positions = [*range(20), *range(40, 50), *range(20, 40), *range(60, 70)]
    values = dict(zip(positions, thrice_if_odd(rows(0, 40))["id"], strict=True))
    assert ids("out") == [values[position] for position in in_order(positions, 3)]


def test_an_append_shuffles_its_own_rows_and_knows_a_repeat():
    files = [parquet(f"in/{n}.parquet", rows(30 * n, 30 * n + 30)) for n in range(2)]
    convert(files[0], "out")
    convert(files, "out", mode="append", shuffle=4)
    assert ids("out") == [*range(30), *(30 + i for i in in_order(range(30), 4))]
    before = contents("out")
    with pytest.warns(UserWarning, match="already appended"):
        convert(files, "out", mode="append", shuffle=5)
    with pytest.raises(Error, match="an earlier write had the same rows"):
        convert(rows(30, 60), "out", mode="append", shuffle=6)
    assert contents("out") == before


def test_a_dataset_is_shuffled_in_place():
    convert(rows(0, 50), "out", shards=3)
    convert("out", "out", mode="overwrite", shuffle=1)
    assert ids("out") == in_order(range(50), 1)


@pytest.mark.parametrize("as_stream", [False, True])
def test_no_rows_give_an_empty_dataset(as_stream):
    with pytest.warns(UserWarning, match="an empty dataset"):
        assert not convert(rows(0, 0).to_reader() if as_stream else rows(0, 0), "out", shuffle=0, shards=2).shards


@pytest.mark.parametrize("seed", [True, False, -1, 2**64, 0.5, "x"])
def test_a_seed_is_a_number(seed):
    with pytest.raises(Error, match=r"^--shuffle: "):
        convert(rows(0, 3), "out", shuffle=seed)
