"""The local cache: records are fetched once, and whatever happens to the cache costs only a new fetch."""

import errno
import os
import shutil
from collections import Counter

import pytest

import seqrecords
from readers.storage import cache as cache_module
from seqcodecs import Error
from tests.helpers.converting import convert, ids, rows
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import finish, noise, parquet_bytes, start_python, tfrecord_bytes, wait_until
from tests.services.stores.servers import new_place

TABLE = noise(60, 100_000)  # Two shards of three blocks.
BLOCKS = 6

READER = """
import sys
import readers
import seqrecords

data = seqrecords.load(sys.argv[1], cache=sys.argv[2], cache_bytes=int(sys.argv[3]))
print("ready", flush=True)
sys.stdin.readline()
print(sorted(data.shuffle(0).to_arrow()["id"].to_pylist()) == list(range(60)))
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def dataset():
    place = new_place("gcs")
    convert(TABLE, place, shards=2)
    return place


@pytest.fixture
def proxy(dataset):
    with Proxy(dataset.server.port) as proxy:
        yield proxy


def shard_requests(proxy):
    return [request for request in proxy.requests if ".tfrecord" in request.target]


def count_fetches(dataset, proxy, cache, **options):
    """Reads the dataset in a new run, and returns how many requests that sent for shards."""
    proxy.clear()
    assert seqrecords.load(dataset.through(proxy), cache=cache, **options).to_arrow() == TABLE
    return len(shard_requests(proxy))


def block_entries(cache):
    return sorted(path for path in cache.rglob("*.entry") if path.stat().st_size > 1000)


def bytes_in(cache):
    return sum(path.stat().st_size for path in cache.glob("seqrecords-??/*"))


def run_readers(count, *arguments):
    processes = [start_python(READER, *arguments) for _ in range(count)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)
    return processes


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
def test_later_epochs_and_runs_ask_for_no_shard(remote_store, cache, compression):
    table = TABLE[:25]
    convert(table, remote_store, compression=compression)
    with Proxy(remote_store.server.port) as proxy:
        first_run = seqrecords.load(remote_store.through(proxy), cache=cache)
        assert first_run.to_arrow() == table
        proxy.clear()
        assert sum(len(batch["id"]) for batch in first_run.shuffle(1).batches(7, epochs=2)) == 50
        assert not proxy.requests
        second_run = seqrecords.load(remote_store.through(proxy), cache=cache, columns=["id"])
        assert second_run[13] == {"id": 13}
        assert second_run.shard(1, 2).to_arrow().num_rows == 12
    assert not [request for request in proxy.requests if ".tfrecord" in request.target or ".index" in request.target]


@pytest.mark.integration
def test_processes_share_the_cache_and_fetch_each_block_once(dataset, proxy, cache):
    proxy.latency = 0.1
    assert [finish(process) for process in run_readers(3, dataset.through(proxy), cache, 10**9)] == ["True\n"] * 3
    assert list(Counter((request.target, request.range) for request in shard_requests(proxy)).values()) == [1] * BLOCKS


def test_the_bound_holds_and_what_fits_stays(dataset, proxy, cache):
    data = seqrecords.load(dataset.through(proxy), cache=cache, cache_bytes=2_500_000)
    for seed, fetches in enumerate([BLOCKS, BLOCKS - 2, BLOCKS - 2]):
        proxy.clear()
        assert data.shuffle(seed).to_arrow().sort_by("id") == TABLE
        assert len(shard_requests(proxy)) == fetches
        assert bytes_in(cache) <= 2_500_000
    assert count_fetches(dataset, proxy, cache, cache_bytes=0) == BLOCKS
    assert bytes_in(cache) == 0


def test_an_older_dataset_makes_room_and_foreign_files_stay(dataset, proxy, cache):
    other = new_place("gcs")
    convert(noise(60, 100_000, seed=1), other)
    seqrecords.load(other, cache=cache).to_arrow()
    foreign = [cache / "notes.txt", cache / f"{'0' * 32}.entry", block_entries(cache)[0].parent / "mine.entry"]
    for path in foreign:
        path.write_bytes(b"mine")
    assert [count_fetches(dataset, proxy, cache, cache_bytes=6_500_000) for _ in range(2)] == [BLOCKS, 0]
    assert bytes_in(cache) <= 6_500_000
    seqrecords.load(other, cache=cache, cache_bytes=0)
    assert [path.read_bytes() for path in foreign] == [b"mine"] * 3


def test_a_killed_process_costs_only_its_fetches(dataset, proxy, cache):
    proxy.fault = lambda request: "stall" if ".tfrecord" in request.target else None
    (process,) = run_readers(1, dataset.through(proxy), cache, 6_500_000)
    wait_until(lambda: shard_requests(proxy))
    process.kill()
    finish(process)
    proxy.fault = None
    partial_entries = list(cache.rglob("*.partial"))
    assert partial_entries
    partial_entries[0].write_bytes(bytes(1_500_000))
    assert [count_fetches(dataset, proxy, cache, cache_bytes=6_500_000) for _ in range(2)] == [BLOCKS, 0]
    assert not list(cache.rglob("*.partial"))


@pytest.mark.parametrize("call", ["open", "pwrite", "ftruncate", "replace"])
def test_a_full_disk_costs_only_fetches(dataset, proxy, cache, call):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class FullDisk:
        def __getattr__(self, name):
            return fail if name == call else getattr(os, name)

    data = seqrecords.load(dataset.through(proxy), cache=cache, cache_bytes=6_500_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_module, "os", FullDisk())
        for _ in range(2):
            assert data.to_arrow() == TABLE
    assert bytes_in(cache) == 0
    # There is room again, also for the run that saw the full disk.
    assert data.to_arrow() == TABLE
    assert count_fetches(dataset, proxy, cache) == 0


def test_damaged_and_swapped_entries_are_fetched_again(dataset, proxy, cache):
    count_fetches(dataset, proxy, cache)
    flipped, cut, emptied, first, second, _ = block_entries(cache)
    data = bytearray(flipped.read_bytes())
    data[500] ^= 1
    flipped.write_bytes(data)
    os.truncate(cut, 5000)
    os.truncate(emptied, 0)
    first_data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(first_data)
    assert [count_fetches(dataset, proxy, cache, cache_bytes=6_500_000) for _ in range(2)] == [5, 0]
    (cache / "seqrecords-usage").write_bytes(b"nonsense")
    assert count_fetches(dataset, proxy, cache, cache_bytes=6_500_000) == 0


def test_the_folder_may_be_removed_during_a_run(dataset, proxy, cache):
    data = seqrecords.load(dataset.through(proxy), cache=cache, cache_bytes=6_500_000)
    data.to_arrow()
    shutil.rmtree(cache)
    assert data.to_arrow() == TABLE
    assert count_fetches(dataset, proxy, cache) == 0


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_damage_in_the_store_is_not_cached(cache, compression):
    place = new_place("gcs")
    shard = place / convert(noise(10, 1000), place, compression=compression).shards[0].path
    intact = shard.read()
    shard.write(intact[:5000] + bytes(4) + intact[5004:])
    with pytest.raises(Error, match="get the file again"):
        ids(place, cache=cache)
    with pytest.warns(UserWarning, match="skipped"):
        assert len(ids(place, cache=cache, on_error="skip")) < 10
    shard.write(intact)
    assert ids(place, cache=cache) == list(range(10))


def test_an_overwritten_dataset_is_never_served_stale(cache):
    place = new_place("gcs")
    for seed in range(2):
        convert(noise(10, 1000, seed), place, mode="overwrite")
        assert seqrecords.load(place, cache=cache).to_arrow() == noise(10, 1000, seed)


def test_sources_whose_names_do_not_identify_their_bytes_are_refused(tmp_path, cache):
    (tmp_path / "a.parquet").write_bytes(parquet_bytes(rows(0, 3)))
    (tmp_path / "b.tfrecord").write_bytes(tfrecord_bytes(range(3)))
    for source in (tmp_path / "a.parquet", tmp_path / "b.tfrecord", rows(0, 3), tfrecord_bytes(range(3))):
        with pytest.raises(ValueError, match="cache is only for converted datasets"):
            seqrecords.load(source, cache=cache)


def test_wrong_options_are_named(dataset, cache, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"cache_bytes": 5}, "needs cache"),
        ({"cache": cache, "cache_bytes": -1}, "cache_bytes is a whole number"),
        ({"cache": dataset}, "a folder on this machine"),
        ({"cache": tmp_path / "file"}, "cannot make the cache"),
    ]:
        with pytest.raises(Error, match=message):
            seqrecords.load(dataset, **options)
