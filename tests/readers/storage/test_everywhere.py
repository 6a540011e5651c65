"""The same behaviour on a local disk, S3, GCS and Azure."""

import pickle
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from readers.parquet import byte_ranges
from readers.sources import records
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqrecords.commands import describe, drop, restore, verify
from seqrecords.tasks.run import PartWriter
from tests.helpers.converting import convert, ids, parts_written, rows
from tests.helpers.tfrecords import COMPRESS
from tests.services.stores.marks import quick_stores
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import batch_ids, copy_folder, noise, parquet_bytes, tfrecord_bytes
from tests.services.stores.servers import Place

ODD_DAYS = ["a/b", "c d+%20", "é?#*[", "..", None]


@pytest.fixture
def disk(tmp_path):
    return Place(str(tmp_path / "disk"))


def data_files(place):
    """Returns the files without the log, which has the time of each commit."""
    return {path: data for path, data in place.files().items() if "_log/" not in path}


def test_every_mode_gives_the_same_files_as_on_disk(store, disk):
    steps = [
        ("error", rows(0, 4, days=["a", "b"]), [0, 1, 2, 3]),
        ("ignore", rows(50, 52), [0, 1, 2, 3]),
        ("append", rows(4, 6, days=["b", "c"]), [0, 1, 2, 3, 4, 5]),
        ("overwrite-partitions", rows(6, 8, days=["b"]), [0, 2, 5, 6, 7]),
        ("overwrite", rows(8, 10, days=["d"]), [8, 9]),
    ]
    for mode, table, expected in steps:
        for output in (store, disk):
            convert(table, output, mode=mode, partition_by="day", compression="gzip")
        assert sorted(ids(store)) == expected
        assert data_files(store) == data_files(disk)
    with pytest.raises(Error, match="--mode"):
        convert(rows(0, 3), store)


def test_splits_and_partitions_may_have_odd_characters(store, disk):
    options = {"partition_by": "day", "split": {"train": 0.5, "test": 0.5}, "split_by": "id"}
    for output in (store, disk):
        convert(rows(0, 20, days=ODD_DAYS), output / "a b+é", **options)
    dots = "day=.%2E/" if str(store).startswith("abfs:") else "day=../"  # Azure would remove a final dot.
    assert data_files(store) == {
        path.replace("day=../", dots): data.replace(b"day=../", dots.encode())
        for path, data in data_files(disk).items()
    }
    assert sorted(ids(store / "a b+é/train") + ids(store / "a b+é/test")) == list(range(20))
    assert sorted(ids(store / "a b+é", where=pc.field("day") == ODD_DAYS[2])) == [2, 7, 12, 17]
    assert sorted(ids(store / "a b+é/*/day=c%20d%2B%2520")) == [1, 6, 11, 16]


def test_globs_need_no_folder_markers(store):
    paths = ["day=1/a.parquet", "day=2/a.parquet", "day=2/hour=5/b.parquet", "day=2/_tmp/c.parquet", "dayz/d.parquet"]
    for number, path in enumerate(paths):
        (store / "table" / path).write(parquet_bytes(pa.table({"id": [number]})))
    (store / "table2/e.parquet").write(parquet_bytes(pa.table({"id": [9]})))
    assert seqrecords.load(store / "table/day=*/*.parquet").to_arrow().to_pydict() == {"id": [0, 1], "day": [1, 2]}
    assert ids(store / "table") == ids(store / "table/**") == ids(store / "table/**/*.parquet") == [0, 1, 2, 4]
    assert ids(store / "**/[be].parquet") == [2, 9]
    assert ids(store / "table/day?/*") == [4]
    with pytest.raises(Error, match="matches no files"):
        seqrecords.load(store / "table/month=*/*.parquet")
    with pytest.raises(Error, match="does not exist"):
        seqrecords.load(store / "tab")


@quick_stores("local", "gcs")
def test_a_failed_conversion_resumes(store, disk):
    for number in range(3):
        (store / f"in/{number}.parquet").write(parquet_bytes(rows(10 * number, 10 * number + 10)))
    options = {"shards": 3, "workers": 1}
    close = PartWriter.close
    closed = []

    def close_two_parts(writer):
        closed.append(writer)
        if len(closed) > 2:
            raise TransientError("the store is down")
        return close(writer)

    with mock.patch.object(PartWriter, "close", close_two_parts), pytest.raises(Error, match="the store is down"):
        convert(store / "in", store / "out", **options)
    with pytest.raises(Error, match="did not finish"):
        seqrecords.load(store / "out")
    with parts_written() as numbers:
        convert(store / "in", store / "out", **options)
    assert numbers == [2]
    convert(store / "in", disk, **options)
    assert data_files(store / "out") == data_files(disk)


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
@quick_stores("local", "gcs")
def test_records_of_several_blocks_give_the_same_batches_as_on_disk(store, disk, compression, monkeypatch):
    table = noise(70, 100_000)
    for output in (store, disk):
        convert(table, output, shards=2, compression=compression)
    data, local = seqrecords.load(store), seqrecords.load(disk)
    assert data.to_arrow() == table
    assert data[41] == local[41]
    shuffled = pickle.loads(pickle.dumps(data.shuffle(3, buffer_bytes=2_000_000).shard(1, 2)))
    assert batch_ids(shuffled.batches(8)) == batch_ids(local.shuffle(3, buffer_bytes=2_000_000).shard(1, 2).batches(8))
    monkeypatch.setattr(records, "_MAX_REQUEST_BYTES", 1)
    monkeypatch.setattr(records, "_MAX_READ_BYTES", 1)
    monkeypatch.setattr(records, "_MAX_UNSTREAMED_BYTES", 1)
    assert data[5:50].to_arrow() == table[5:50]


@pytest.mark.parametrize("row_group_size", [3, 1000])
@quick_stores("local", "gcs")
def test_parquet_gives_the_same_batches_as_on_disk(store, disk, row_group_size, monkeypatch):
    monkeypatch.setattr(byte_ranges, "_MAX_REQUEST_BYTES", 700_000)
    table = noise(120, 50_000).append_column("frames", rows(0, 120)["frames"])
    for place in (store, disk):
        for number in range(2):
            half = table[60 * number : 60 * number + 60]
            (place / f"{number}.parquet").write(parquet_bytes(half, row_group_size=row_group_size, write_batch_size=4))
    assert seqrecords.load(store).to_arrow() == table
    assert seqrecords.load(store)[50:70].to_arrow() == table[50:70]
    remote, local = (seqrecords.load(place, columns=["frames", "id"]) for place in (store, disk))
    assert remote.to_arrow() == table.select(["frames", "id"])
    assert batch_ids(remote.shuffle(2).batches(16)) == batch_ids(local.shuffle(2).batches(16))


def test_columns_that_are_left_out_are_not_fetched(remote_store):
    (remote_store / "a.parquet").write(parquet_bytes(noise(40, 100_000), row_group_size=10))
    with Proxy(remote_store.server.port) as proxy:
        assert ids(remote_store.through(proxy), columns=["id"]) == list(range(40))
    ranges = [request.range.removeprefix("bytes=").split("-") for request in proxy.requests if request.range]
    assert sum(int(last) - int(first) for first, last in ranges) < 400_000


def test_files_of_other_tools_are_read_with_any_compression(store):
    for number, compress in enumerate(COMPRESS.values()):
        (store / f"data-{number}").write(compress(tfrecord_bytes(range(5 * number, 5 * number + 5))))
    (store / "data-9").write(b"")
    assert ids(store) == list(range(15))
    assert sorted(row["id"] for row in seqrecords.load(store).shuffle(0)) == list(range(15))


@quick_stores("local", "gcs")
def test_verify_describe_and_restore_work(store, disk, capsys):
    table = rows(0, 30)
    (store / "in/a.parquet").write(parquet_bytes(table))
    spec = convert(store / "in", store / "records", shards=2)
    assert verify.main([str(store / "records"), "--against", str(store / "in")]) == 0
    assert describe.main([str(store / "records"), "--head", "1"]) == 0
    assert "30 rows" in capsys.readouterr().out
    for output in (store / "restored", disk):
        assert restore.main(["--input", str(store / "records"), "--output", str(output)]) == 0
    assert list(disk.files()) == ["_SUCCESS", "part-00000.parquet"]
    assert (store / "restored").files() == disk.files()
    assert seqrecords.load(store / "restored").to_arrow() == table

    shard = store / "records" / spec.shards[0].path
    shard.write(shard.read()[:-9])
    assert verify.main([str(store / "records")]) == 1
    assert f"cut:     {shard.shown}" in capsys.readouterr().out
    with pytest.raises(Error, match="is cut short"):
        ids(store / "records")


@quick_stores("local", "gcs")
def test_a_file_of_somebody_else_survives_every_clean_up(store):
    convert(rows(0, 4), store, partition_by="day")
    # Only hidden names let an overwrite begin.
    foreign = {"day=a/notes/.keep": b"1", "_index/deep/.keep": b"2", "_work/deep/.keep": b"3", "day=b/.empty": b""}
    for path, data in foreign.items():
        (store / path).write(data)
    with pytest.raises(Error, match="row 0"):
        convert(rows(0, 3), store, mode="overwrite", shape={"frames": (1, 2)})
    convert(rows(10, 20), store, mode="overwrite", split={"train": 0.5, "test": 0.5}, split_by="id", keep="1d")
    convert(rows(6, 8), store, mode="overwrite", partition_by="day", keep=0)
    foreign["day=a/deep/part-00000.tfrecord"] = b"4"
    (store / "day=a/deep/part-00000.tfrecord").write(b"4")
    convert(rows(8, 9), store, mode="overwrite-partitions")
    assert drop.main([str(store), "day=a"]) == 0
    files = store.files()
    assert {path: files.get(path) for path in foreign} == foreign
    assert ids(store) == [7]


def test_a_shard_that_is_uploaded_in_parts_is_complete(store, disk):
    table = noise(23, 1_000_000)
    for output in (store, disk):
        convert(table, output, shards=1)
    assert data_files(store) == data_files(disk)


def test_one_row_costs_a_few_requests_however_many_shards_there_are(remote_store, tmp_path):
    convert(rows(0, 60), tmp_path, shards=30)
    copy_folder(tmp_path, remote_store)
    with Proxy(remote_store.server.port) as proxy:
        assert seqrecords.load(remote_store.through(proxy))[5]["id"] == 5
    assert len(proxy.requests) <= 12
