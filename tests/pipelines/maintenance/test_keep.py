"""With --keep, open readers, pins and pinned resume states go on after a write has replaced their shards."""

import time
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from readers.storage.locations import locate
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqrecords import compact_shards, drop_partitions
from seqrecords.commands import verify
from seqrecords.commit.state import read_snapshot
from tests.helpers.converting import assert_globs_are_right, contents, convert, files, history, ids, rows
from tests.helpers.training import ids_of
from tests.services.stores.marks import quick_stores

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}
OTHER_SPLIT = {"split": {"train": 0.75, "test": 0.25}, "split_by": "id"}
DAY_SECONDS = 86400


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kept(folder="out"):
    return sorted(Path(folder).rglob("_kept/*"))


def start_training(folder, written_spec):
    """Returns a function that checks that everything that a training has opened or saved still gives the same rows."""

    def batches(data, **options):
        return data.shuffle(1).batches(4, **options)

    expected = ids_of(batches(seqrecords.load(folder, split="all")))
    unread, begun = seqrecords.load(folder, split="all"), seqrecords.load(folder, split="all")
    state = batches(begun).state(2)
    pins = [begun.spec.to_json(), written_spec]

    def check():
        assert ids_of(batches(begun)) == expected
        for pin in pins:
            assert ids_of(batches(seqrecords.load(folder, split="all", spec=pin), start=state)) == expected[2:]
        assert ids_of(batches(unread)) == expected
        assert_globs_are_right(folder)

    return check


@quick_stores("local", "gcs")
def test_a_training_goes_on_after_compact_drop_and_overwrite(store):
    check = start_training(store, convert(rows(0, 16), store, partition_by="day", shards=2, keep="1d"))
    compact_shards(store)
    check()
    drop_partitions(store, where="day=a")
    convert(pa.table({"id": ["other"], "lists": [[1.5]]}), store, mode="overwrite", record="example")
    check()
    assert ids(store) == ["other"]
    compact_shards(store, keep=0)
    assert len(files(store)) == 5  # The spec, its parser, _SUCCESS, a shard and its index.


@pytest.mark.parametrize("before", [{}, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("after", [{}, SPLIT, OTHER_SPLIT], ids=["whole", "split", "other splits"])
def test_a_training_goes_on_after_the_splits_have_changed(before, after):
    check = start_training("out", convert(rows(0, 24), "out", partition_by="day", compression="gzip", **before))
    for start in (100, 200):
        convert(rows(start, start + 20), "out", mode="overwrite", keep="1d", **after)
        check()
        assert sorted(ids("out")) == list(range(start, start + 20))
        assert verify.main(["out"]) == 0
    convert(rows(200, 220), "out", mode="overwrite", keep=0, **after)
    convert(rows(200, 220), "fresh", **after)
    assert contents("out") == contents("fresh")


def test_a_training_goes_on_after_its_first_split_has_become_empty():
    check = start_training("out", convert(rows(0, 24), "out", **SPLIT))
    train_id = ids("out/train")[0]
    with pytest.warns(UserWarning, match="eval is an empty dataset"):
        convert(rows(train_id, train_id + 1), "out", mode="overwrite", keep="1d", **SPLIT)
    check()


def test_the_pin_of_one_split_never_gives_the_rows_of_another():
    convert(rows(0, 24), "out", **SPLIT)
    pins = {split: seqrecords.load(f"out/{split}").spec for split in SPLIT["split"]}
    before = {split: ids(f"out/{split}") for split in pins}
    convert(rows(100, 124), "out", mode="overwrite", keep="1d", **OTHER_SPLIT)
    assert ids("out/train", spec=pins["train"]) == before["train"]
    assert ids("out", spec=pins["eval"]) == before["eval"]
    with pytest.raises(Error, match="another dataset's spec"):
        seqrecords.load("out/train", spec=pins["eval"])


def test_a_shard_that_is_kept_in_two_splits_is_read_once():
    def overwrite(table, *names):
        return convert(table, "out", mode="overwrite", keep="1d", split=dict.fromkeys(names, 0.5), split_by="id")

    pin = overwrite(rows(0, 20), "a", "b")
    overwrite(rows(0, 20), "b", "c")  # The shard of b is now in c.
    overwrite(rows(20, 40), "b", "c")
    assert sorted(ids("out", spec=pin)) == list(range(20))


def test_a_pin_reads_some_columns_and_partitions_of_kept_shards():
    convert(rows(0, 8), "out", partition_by="day")
    pin, narrow_pin = seqrecords.load("out").spec, seqrecords.load("out", columns=["id"]).spec
    convert(rows(8, 12), "out", mode="overwrite-partitions", keep="1d")
    assert ids("out/day=b", spec=pin) == ids("out", spec=pin, where=pc.field("day") == "b") == [1, 3, 5, 7]
    assert seqrecords.load("out", spec=narrow_pin).to_arrow().to_pydict() == {"id": [0, 2, 4, 6, 1, 3, 5, 7]}


def test_where_on_a_pin_uses_the_keys_that_the_pin_has():
    days = [date(2026, 1, 1), date(2026, 1, 2)] * 2
    pin = convert(pa.table({"id": range(4), "day": days}), "out", partition_by="day")
    convert(rows(4, 8), "out", mode="overwrite", partition_by="id", keep="1d")
    assert ids("out", spec=pin, where=pc.field("day") > date(2026, 1, 1)) == [1, 3]


def test_the_setting_persists_and_each_shard_expires_at_its_own_time(monkeypatch):
    def overwrite(day):
        monkeypatch.setattr(time, "time", lambda: start + day * DAY_SECONDS)
        return convert(rows(day, day + 2), "out", mode="overwrite")

    start = time.time()
    pins = [convert(rows(100, 102), "out", keep=timedelta(days=7)), overwrite(0), overwrite(5)]
    assert len(kept()) == 2
    overwrite(8)
    assert [ids("out", spec=pin) for pin in pins[1:]] == [[0, 1], [5, 6]]
    with pytest.raises(Error, match="Writes with --keep leave"):
        seqrecords.load("out", spec=pins[0])
    overwrite(8), overwrite(8)
    assert (len(kept()), len(history("out"))) == (2, 4)
    monkeypatch.setattr(time, "time", lambda: start + 20 * DAY_SECONDS)
    compact_shards("out")  # Even a write that changes nothing removes what has expired.
    assert (kept(), len(list(Path("out/_index").iterdir())), len(history("out"))) == ([], 1, 4)


def test_zero_removes_what_was_kept_and_keeps_no_more():
    convert(rows(0, 4), "out", keep="1w")
    data = seqrecords.load("out")
    convert(rows(4, 8), "out", mode="overwrite")
    convert(rows(8, 12), "out", mode="append", keep="0")
    convert(rows(12, 16), "out", mode="overwrite")
    assert not Path("out/_kept").exists()
    with pytest.raises(Error, match="writes with --keep let running readers go on"):
        data.to_arrow()


def test_rows_that_are_written_again_do_not_expire_with_their_kept_shard():
    pin = convert(rows(0, 4), "out", keep="1d")
    convert(rows(4, 8), "out", mode="overwrite")
    convert(rows(0, 4), "out", mode="overwrite")
    assert ids("out", spec=pin) == [0, 1, 2, 3]
    compact_shards("out", keep=0)
    assert (ids("out"), kept()) == ([0, 1, 2, 3], [])


def test_a_stopped_upload_of_a_kept_shard_does_not_replace_it():
    pin = convert(rows(0, 4), "out", keep="1d")
    convert(rows(4, 8), "out", mode="overwrite")
    Path("out", pin.shards[0].path).touch()  # A mounted store may make an empty file before it uploads.
    convert(rows(8, 12), "out", mode="append")
    assert ids("out", spec=pin) == [0, 1, 2, 3]


@pytest.mark.parametrize(("keep", "seconds"), [("90s", 90), ("30m", 1800), ("1.5h", 5400), ("2w", 14 * DAY_SECONDS)])
def test_durations(keep, seconds):
    convert(rows(0, 4), "out", keep=keep)
    assert read_snapshot(*locate(["out"])).keep_seconds == seconds


def test_the_longest_timedelta_is_a_duration():
    convert(rows(0, 4), "out", keep=timedelta.max)
    convert(rows(4, 8), "out", mode="overwrite")
    assert len(kept()) == 1


@pytest.mark.parametrize("keep", [7, "7", "-1d", "7 days", "", True, timedelta(-1), "9" * 20 + "w"], ids=repr)
def test_anything_else_is_not_a_duration(keep):
    with pytest.raises(UsageError, match="--keep"):
        convert(rows(0, 4), "out", keep=keep)
