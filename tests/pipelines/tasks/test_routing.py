"""--partition-by, where= and --split."""

import json
import os
import resource
import shutil
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqcodecs
import seqrecords
from seqcodecs import Error
from tests.helpers.converting import convert, ids, parquet, rows, tree
from tests.helpers.tfrecords import framed


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


HOSTILE = ["", " ", ".", "..", "../../up", "/", "a/b", "a%2Fb", "a=b", "*", "a\\b", "a\nb", "\0", "größe", "_spec.json"]
KEYS = {
    "strings": pa.array([*HOSTILE, "__HIVE_DEFAULT_PARTITION__", "null", "7", "007", None]),
    "dictionary": pa.array(["a", "b", None]).dictionary_encode(),
    "views": pa.array(["a", "b" * 20], pa.string_view()),
    "integers": pa.array([-(2**63), 0, None]),
    "unsigned": pa.array([2**64 - 1, 0], pa.uint64()),
    "booleans": pa.array([True, False, None]),
    "dates": pa.array([date(1, 1, 1), date(2024, 2, 29)]),
    "milliseconds": pa.array([date(1960, 1, 1), date(2024, 2, 29)], pa.date64()),
    "timestamps": pa.array([0, 1, -1], pa.timestamp("ns")),
    "zoned": pa.array([datetime(2024, 10, 27, h, 30, tzinfo=UTC) for h in (0, 1)], pa.timestamp("s", "Europe/Berlin")),
    "decimals": pa.array([Decimal("1.50"), Decimal("-1E-20"), Decimal(0)], pa.decimal128(30, 20)),
}


@pytest.mark.parametrize("kind", KEYS)
def test_each_value_gets_a_folder_of_its_own_and_is_found_again(kind):
    keys = KEYS[kind]
    spec = convert(pa.table({"id": range(len(keys)), "key": keys}), "top/out", partition_by="key")
    assert os.listdir("top") == ["out"]
    assert len(list(Path("top/out").glob("key=*/part-*"))) == len(keys)
    assert seqrecords.load("top/out").to_arrow()["key"].to_pylist() == [keys[at].as_py() for at in ids("top/out")]
    for at, key in enumerate(keys.cast(pa.string()) if kind in ("dictionary", "views") else keys):
        assert ids("top/out", where=pc.field("key") == key if key.is_valid else pc.field("key").is_null()) == [at]
    assert convert(pa.table({"id": [9], "key": keys[:1]}), "top/out", mode="overwrite-partitions").rows == spec.rows


@pytest.mark.parametrize("name", ["_key", ".key", "a/b", "a=b", "a b", "a.b"])
def test_any_column_may_be_a_key(name):
    convert(pa.table({"id": [0, 1], name: [5, 6]}), "out", partition_by=name)
    assert ids("out", where=pc.field(name) == 6) == [1]
    assert ids("out/*/part-*") == [0, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (pa.array(["a", "é" * 50]), "row 1, column key: its folder's name would take 304 bytes"),
        (pa.array([b"a", b"\xff"]).view(pa.string()), "row 1, column key: .* not UTF-8"),
        (pa.array([0, 2**31 - 1], pa.date32()), "column key: .* cannot name a folder"),
        (pa.array([0, 2**60], pa.timestamp("s")), "column key: .* cannot name a folder"),
    ],
)
def test_a_value_that_cannot_name_a_folder_is_refused(keys, message):
    with pytest.raises(Error, match=message):
        convert(pa.table({"key": keys}), "out", partition_by="key")
    assert os.listdir() == []


def test_thousands_of_partitions_keep_neither_files_open_nor_rows_in_memory():
    count, size, on_disk = 2000, 9000, []
    table = pa.table({"id": range(2 * count), "key": np.arange(2 * count) % count, "text": ["x" * size] * 2 * count})

    def watch(batch):
        on_disk.append((batch["id"][0].as_py(), sum(path.stat().st_size for path in Path().glob("out/_work/*/*"))))
        return batch

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 100, limits[1]))
    try:
        spec = convert(table, "out", partition_by="key", transform=watch, shards=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    rows_before, written = on_disk[-1]
    assert written > rows_before * size > count * size
    assert len(spec.shards) == count
    assert ids("out", where=pc.field("key") == 7) == [7, count + 7]


def test_where_reads_only_the_matching_folders():
    days = [date(2024, 1, 1) + timedelta(i // 2) for i in range(80)]
    convert(pa.table({"id": range(80), "day": days, "odd": [0, 1] * 40}), "out", partition_by=["day", "odd"])
    for folder in sorted(Path("out").glob("day=*"))[:10]:
        shutil.rmtree(folder)
    recent = pc.field("day") > days[-1] - timedelta(30)
    assert ids("out", where=recent) == list(range(20, 80))
    assert ids("out", where=recent & (pc.field("odd") == 1), columns=["id"]) == list(range(21, 80, 2))
    assert ids("out", where=pc.field("odd") == 2) == []
    assert ids("out/day=2024-02-09") == [78, 79]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (pc.field("id") == 1, r"keys day \(string\): it names another"),
        (pc.field("day") > 1, r"keys day \(string\): .*no kernel matching"),
        ("day", "expression"),
    ],
    ids=["another column", "another type", "text"],
)
def test_where_refuses_anything_but_a_valid_filter_on_partition_keys(where, message):
    convert(rows(0, 4), "out", partition_by="day")
    with pytest.raises(Error, match=message):
        seqrecords.load("out", where=where)


def test_where_chooses_among_datasets_and_parquet_folders_too():
    for month in (9, 10):
        convert(rows(10 * month, 10 * month + 4), f"records/month={month}", partition_by="day")
        parquet(f"table/month={month}/part.parquet", rows(month, month + 1))
    assert ids("records", where=(pc.field("month") > 9) & (pc.field("day") == "b")) == [101, 103]
    assert ids("records/*", where=pc.field("month") == 9) == [90, 92, 91, 93]
    assert ids("table", where=pc.field("month") > 9) == [10]


SHARES = {"train": 0.6, "eval": 0.3, "test": 0.1}


def splits_of(keys, **options):
    table = pa.table({"id": range(len(keys)), "key": keys})
    convert(table, "out", **{"split": SHARES, "split_by": "key", "mode": "overwrite"} | options)
    found = {at: name for name in SHARES for at in ids(f"out/{name}")}
    return [found[at] for at in range(len(keys))]


@pytest.mark.filterwarnings("ignore:.*empty dataset")
def test_the_split_of_a_key_never_changes():
    """Appends to existing datasets rely on each key keeping its split."""
    assert " ".join(splits_of(range(12))) == "eval eval train train train test eval train train eval train train"
    assert " ".join(splits_of(["ann", "bob", "", "größe", "user-17", None])) == "train train eval train train train"


def test_a_split_depends_on_the_value_alone_and_follows_the_shares():
    keys = pa.array(np.arange(20_000) % 10_000)
    found = splits_of(keys)
    assert found[:10_000] == found[10_000:]
    assert {name: found.count(name) / len(found) for name in SHARES} == pytest.approx(SHARES, abs=0.015)
    assert splits_of(keys.cast(pa.int16()), shards=3, split=dict(reversed(SHARES.items()))) == found
    assert splits_of(keys.cast(pa.string()).dictionary_encode()) == splits_of(keys.cast(pa.large_string()))


def test_all_splits_have_one_parse_spec():
    table = pa.table({"id": range(50), "v": [[1, 2]] * 49 + [[None]]})
    with pytest.warns(UserWarning, match="out/none is an empty dataset"):
        convert(table, "out", split={"a": 0.5, "b": 0.5, "none": 1e-9}, split_by="id")
    specs = [json.loads(Path(f"out/{name}/_spec.json").read_text()) for name in ("a", "b", "none")]
    assert specs[0]["features"] == specs[1]["features"] == specs[2]["features"]
    assert specs[0]["columns"] == specs[1]["columns"] == specs[2]["columns"]
    assert sorted(ids("out")) == list(range(50))


@pytest.mark.parametrize(
    "change",
    [
        {"split": {"a": 0.4, "b": 0.6}},
        {"split": {"a": 0.5, "c": 0.5}},
        {"split_by": "day"},
        {"split": None, "split_by": None},
    ],
    ids=str,
)
def test_an_append_must_split_as_the_dataset_did(change):
    options = {"split": {"a": 0.5, "b": 0.5}, "split_by": "id"}
    convert(rows(0, 20), "out", **options)
    before = tree("out")
    with pytest.raises(Error, match="give the same"):
        convert(rows(20, 40), "out", mode="append", **options | change)
    assert tree("out") == before


TENTH = {"split": {"train": 0.9, "eval": 0.1}, "split_by": "id"}


def keys(start, stop):
    return pa.table({"id": range(start, stop), "day": ["a", "b"] * ((stop - start) // 2)})


def held_out(folder):
    return set(ids(f"{folder}/eval"))


@pytest.mark.parametrize("seed", [0, 1, 2**64 - 1])
def test_the_hash_is_the_one_in_the_manual(seed):
    def fraction(key):
        (record,) = seqcodecs.encode(pa.table({"0": [key]}), seqrecords.load({"0": [key]}).spec)
        x = (int.from_bytes(framed(record)[-4:], "little") + seed * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return ((x ^ x >> 31) >> 11) / 2**53

    convert(keys(0, 100), "out", split_seed=seed, **TENTH)
    assert held_out("out") == {key for key in range(100) if fraction(key) < 0.1}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (lambda: "a/train", {}),
        (lambda: "a/train", {"split_seed": 0}),
        (lambda: "a/train", {"like": "a/train"}),
        (lambda: "a/train", {"rename": {"id": "key"}, "split_by": "key"}),
        (lambda: ["a/train", "b/train"], {}),
        (lambda: seqrecords.load("a/train").filter(pc.field("id") > 9).map(lambda table: table), {}),
    ],
)
def test_splitting_a_split_again_gives_the_shares(source, options):
    convert(keys(0, 4000), "a", partition_by="day", **TENTH)
    convert(keys(4000, 5000), "b", partition_by="day", **TENTH)
    for output in ("second", "third"):
        total = convert(source(), output, **TENTH | options).rows
        assert len(seqrecords.load(f"{output}/eval")) / total == pytest.approx(0.1, abs=0.02)
        source, options = lambda: "second/train", {"split_by": options.get("split_by", "id")}


@pytest.mark.parametrize("shares", [{"train": 0.9, "eval": 0.1}, {"train": 0.8, "eval": 0.2}, {"a": 0.5, "b": 0.5}])
@pytest.mark.parametrize("kind", ["table", "parts", "stream"])
def test_a_split_that_has_lost_its_origin_is_split_again_only_with_another_seed(shares, kind):
    convert(keys(0, 1000), "first", **TENTH)
    table = seqrecords.load("first/train").to_arrow()
    source = table.to_batches(100) if kind == "stream" else table
    options = {"split": shares, "split_by": "id", "shards": 9 if kind == "parts" else None}
    with pytest.raises(Error, match=r"would not get their shares.*--split-seed"):
        convert(source, "second", **options)
    assert not list(Path().glob("second/*/_spec.json"))
    convert(source, "second", split_seed=1, **options)
    assert {name: len(ids(f"second/{name}")) / len(table) for name in shares} == pytest.approx(shares, abs=0.05)


@pytest.mark.filterwarnings("ignore:.*empty dataset")
@pytest.mark.parametrize("values", [[1] * 5000, [1, 2, 3] * 2000, [7] * 50_000 + list(range(500))], ids=len)
def test_few_keys_or_a_frequent_one_are_split_as_they_come(values):
    assert convert(pa.table({"id": values}), "out", **TENTH).rows == len(values)


def test_a_dataset_keeps_its_seed():
    convert(keys(0, 400), "all", split_seed=5, **TENTH)
    convert(keys(0, 200), "out", split_seed=5, **TENTH)
    with pytest.raises(Error, match="--split-seed 5 --split-by id; give the same"):
        convert(keys(200, 400), "out", mode="append", split_seed=6, **TENTH)
    convert(keys(200, 400), "out", mode="append", **TENTH)
    assert held_out("out") == held_out("all")
    convert("out", "out", mode="overwrite", shards=1, **TENTH)
    convert(["out/train", "out/eval"], "copy", **TENTH)
    convert(seqrecords.load("out", split="all"), "stream", **TENTH)
    assert held_out("stream") == held_out("all")
    convert(keys(0, 400), "like", like="out/train", **TENTH)
    assert held_out("out") == held_out("copy") == held_out("like") == held_out("all")


def test_an_append_from_a_split_routes_as_the_dataset_does():
    convert(keys(0, 200), "out", **TENTH)
    convert(keys(200, 400), "other", **TENTH)
    before = held_out("out")
    convert("other/eval", "out", mode="append", **TENTH)
    assert held_out("out") == before | held_out("other")


@pytest.mark.parametrize(
    "change",
    [{"split": {"train": 0.9, "valid": 0.1}}, {"split": {"train": 0.8, "eval": 0.2}}, {"split_by": ["id", "day"]}],
)
def test_like_a_split_refuses_a_rule_that_would_hold_out_its_training_rows(change):
    convert(keys(0, 200), "old", **TENTH)
    with pytest.raises(Error, match=r"--like was written with --split eval=0\.1 train=0\.9 .*--split-seed"):
        convert(keys(0, 200), "new", like="old/train", **TENTH | change)
    assert convert(keys(0, 200), "new", like="old/train", split_seed=1, **TENTH | change).rows == 200
