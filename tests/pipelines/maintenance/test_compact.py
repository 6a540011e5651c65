"""`compact` joins small shards, and keeps every record and its order."""

import os
import threading
import warnings
from pathlib import Path

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords import compact_shards
from seqrecords.commands import compact, verify
from tests.helpers.converting import assert_globs_are_right, convert, history, ids, rows, tree
from tests.helpers.training import heavy
from tests.services.stores.proxy import Proxy
from tests.services.stores.servers import new_place

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}

compressions = pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@compressions
def test_stock_tensorflow_reads_the_same_records_from_one_shard(compression):
    tf = pytest.importorskip("tensorflow")

    def records(spec):
        paths = [f"out/{shard.path}" for shard in spec.shards]
        (batch,) = tf.data.TFRecordDataset(paths, compression.upper().replace("NONE", "")).batch(len(table) + 1)
        return batch.numpy().tolist()

    table = heavy(7000)  # Each shard has several blocks.
    before = records(convert(table, "out", shards=3, compression=compression))
    spec = compact_shards("out")
    assert len(spec.shards) == 1
    assert records(spec) == before
    assert seqrecords.load("out").to_arrow().equals(table)
    assert verify.main(["out"]) == 0


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_small_remote_shards_are_read_together_and_keep_their_order(compression):
    table, place = heavy(2400), new_place("gcs")
    convert(table[:8], place, shards=4, compression=compression)
    convert(table[8:], place, mode="append", shards=1, compression=compression)  # This one is not small.
    small = {shard.path for shard in seqrecords.load(place).spec.shards[:4]}
    together = threading.Barrier(len(small), timeout=60)

    def wait_for_the_others(request):
        for path in [path for path in list(small) if path in request.target]:
            small.remove(path)
            together.wait()

    with Proxy(place.server.port, fault=wait_for_the_others) as proxy:
        assert len(compact_shards(place.through(proxy)).shards) == 1
    assert not small
    assert seqrecords.load(place).to_arrow().equals(table)


def test_rows_keep_their_order_in_each_partition_and_split():
    for start in (0, 20):
        convert(rows(start, start + 20), "out", mode="append", partition_by="day", **SPLIT)
    folders = [f"out/{split}/day={day}" for split in SPLIT["split"] for day in "ab"]
    before = [ids(folder) for folder in folders]
    assert len(compact_shards("out").shards) == 4
    assert [ids(folder) for folder in folders] == before
    assert_globs_are_right("out")


@compressions
def test_large_shards_stay_and_a_second_run_changes_nothing(compression, capsys):
    start = 0
    for count in (10, 10, 60, 10, 30, 30, 30, 30, 10, 200, 10):
        table = pa.table({"id": range(start, start + count), "text": ["x" * 1000] * count})
        before = convert(table, "out", mode="append", compression=compression)
        start += count
    assert compact.main(["out", "--shard-size", "110kB"]) == 0
    assert capsys.readouterr().out == "Joined 8 shards of out into 3; removed 0 rows.\n"
    shards = seqrecords.load("out").spec.shards
    assert [shard.rows for shard in shards] == [20, 60, 100, 40, 200, 10]
    assert [shard.rows for shard in shards if shard in before.shards] == [60, 200, 10]
    assert ids("out") == list(range(start))
    after = tree("out"), history("out")
    assert compact.main(["out", "--shard-size", "110kB"]) == 0
    assert capsys.readouterr().out == "out has no shards to join.\n"
    assert (tree("out"), history("out")) == after


def test_only_neighbours_with_one_compression_are_joined():
    for number, compression in enumerate(["none", "none", "gzip", "gzip", "none"]):
        convert(rows(3 * number, 3 * number + 3), "out", mode="append", compression=compression)
    shards = compact_shards("out").shards
    assert [(shard.rows, Path(shard.path).suffix) for shard in shards] == [
        (6, ".tfrecord"),
        (6, ".gz"),
        (3, ".tfrecord"),
    ]
    assert ids("out") == list(range(15))


def test_groups_with_equal_records_stay_two_shards():
    convert(pa.table({"id": [7] * 40, "text": ["x" * 1000] * 40}), "out", shard_size="5500")
    assert len(compact_shards("out", shard_size="11000").shards) == 4
    assert ids("out") == [7] * 40


def test_shards_from_before_and_after_a_widening_are_joined():
    convert(pa.table({"id": [0], "x": pa.array([0.5], pa.float32())}), "out")
    convert(pa.table({"id": [1], "x": [0.1], "extra": ["new"]}), "out", mode="append", widen=True)
    before = seqrecords.load("out").to_arrow()
    assert len(compact_shards("out").shards) == 1
    assert seqrecords.load("out").to_arrow().equals(before)


DAMAGE = {
    "a flipped bit": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
    "cut short": lambda data: data[:-5],
    "emptied": lambda data: b"",
    "grown": lambda data: data + data,
    "missing": None,
}


@compressions
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_refused_and_nothing_changes(damage, compression):
    shard = Path(
        "out", convert(rows(0, 20), "out", shards=2, partition_by="day", compression=compression).shards[-1].path
    )
    if DAMAGE[damage]:
        shard.write_bytes(DAMAGE[damage](shard.read_bytes()))
    else:
        os.remove(shard)
    before = tree("out"), history("out")
    with pytest.raises(Error, match=shard.name), warnings.catch_warnings(record=True) as caught:
        compact_shards("out")
    if damage == "missing" and compression == "none":  # The other shards are missed before a write begins.
        assert f"out has no _SUCCESS, because its shard day=b/{shard.name} is missing" in str(caught[0].message)
        del before[0]["_SUCCESS"]
    assert (tree("out"), history("out")) == before
