"""What the client for Azure does by itself: names, folders, blocks and encodings."""

import gzip
import os
import re
from dataclasses import replace
from urllib.parse import quote, urlencode

import pyarrow.compute as pc
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import fs

import seqrecords
from readers.storage.delete import remove, remove_if_empty
from readers.storage.locations import locate
from readers.storage.stores import azure, rest
from readers.storage.upload import publish_bytes
from seqcodecs import Error
from tests.helpers.converting import convert, ids, rows
from tests.services.dataflow import loopback_only
from tests.services.killing import run_command
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import parquet_bytes, tfrecord_bytes
from tests.services.stores.scripted import scripted_server
from tests.services.stores.servers import ACCOUNT, BUCKET, HOST, SAS, azure_with_key, new_place

FOLDER = {"x-ms-meta-hdi_isfolder": "true"}


@pytest.fixture(autouse=True)
def _loopback_only():
    with loopback_only():
        yield


@pytest.fixture
def place():
    return new_place("azure")


def blob_url(place):
    return f"http://{HOST}:{place.server.port}/{ACCOUNT}/{BUCKET}/{quote(place.path)}?{urlencode(SAS)}"


def put(place, headers, data=b""):
    requests.put(blob_url(place), data, headers={"x-ms-blob-type": "BlockBlob", **headers}).raise_for_status()


def is_blob(place):
    return requests.head(blob_url(place)).ok


def test_a_download_that_is_always_cut_is_an_error(place):
    """pyarrow's client would repeat it until the process crashes."""
    convert(rows(0, 4), place)
    with Proxy(place.server.port) as proxy:
        data = seqrecords.load(place.through(proxy), retry_seconds=0)
        proxy.fault = lambda request: "cut" if ".tfrecord" in request.target else None
        with pytest.raises(Error, match=r"cannot read \S+\.tfrecord: .*IncompleteRead"):
            data.to_arrow()
        assert sum(".tfrecord" in request.target for request in proxy.requests) == 1


@pytest.mark.parametrize("credentials", ["SAS", "key"])
def test_any_name_is_stored_listed_and_removed_as_it_is_written(credentials):
    @settings(max_examples=25)
    @given(st.lists(st.text("a =%2F+&#?;:~'<é字", min_size=1, max_size=6), min_size=2, max_size=2))
    def check(names):
        place = new_place("azure")
        filesystem = azure_with_key(place.server.port) if credentials == "key" else None
        (root,) = locate([f"{BUCKET}/{place.path}" if filesystem else place], filesystem)
        folder, name = (f"{name}-" for name in names)
        publish_bytes(b"0123", root / folder / name, root)
        assert place.files() == {f"{folder}/{name}": b"0123"}
        assert list((root / folder).list()) == [name]
        assert list(root.list(recursive=False)) == [folder]
        assert (root / folder / name).read_range(1, 9)[0] == b"123"
        remove(root, [f"{folder}/{name}"])
        assert not root.exists()

    check()


@pytest.mark.parametrize("path", ["a/../b", "./a", "a//b"])
def test_a_path_that_a_url_would_change_is_refused(place, path):
    with pytest.raises(Error, match=r"a path on Azure .* cannot have // or the names \. and \.\."):
        convert(rows(0, 4), place / path)
    assert not place.files()


def test_a_name_that_ends_with_a_dot_is_never_written(place, tmp_path):
    """Azure would remove the dot, although Azurite does not."""
    with pytest.raises(Error, match="Azure removes the dot at the end of a name"):
        convert(rows(0, 4), place / "v1.")
    assert not place.files()
    table = rows(0, 4, days=["Inc.", "Inc", "..", "a.b"])
    spec = convert(table, place, partition_by="day")
    assert {shard.path.split("/")[0] for shard in spec.shards} == {"day=Inc%2E", "day=Inc", "day=.%2E", "day=a.b"}
    assert ids(place, where=pc.field("day") == "Inc.") == [0]

    # On another store the dot is not escaped, and both spellings are the same partition.
    for path, data in place.files().items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(data)
    convert(rows(4, 5, days=["Inc."]), tmp_path, mode="overwrite-partitions")
    assert sorted(ids(tmp_path)) == [1, 2, 3, 4]


def test_the_folders_of_a_hierarchical_namespace_are_not_files_and_are_removed_when_empty(place):
    """Azurite has no such namespace, so the test writes the blobs by which it shows its folders."""
    convert(rows(0, 4), place, partition_by="day")
    names = ("day=a", "day=b", "_index", "_work/0123456789ab", "empty")
    for folder in (place, *(place / name for name in names)):
        put(folder, FOLDER)
    (root,) = locate([place])
    assert root.info().type == (root / "empty").info().type == fs.FileType.Directory
    for recursive in (True, False):
        assert {root.list(recursive=recursive)[name].type for name in ("day=a", "empty")} == {fs.FileType.Directory}
    assert sorted(ids(place / "day=*")) == [0, 1, 2, 3]
    run_command("drop", place, {"where": "day=a"})
    assert [name for name in names if is_blob(place / name)] == ["day=b", "_index", "empty"]


def test_the_markers_of_pyarrow_are_removed_only_if_no_file_is_below_them(place):
    for name in ("a/", "a/b/", "c/"):
        put(place / name, {"x-ms-meta-is_directory": "true"})
    (place / "c/file").write(b"")
    (place / "empty").write(b"")
    (root,) = locate([place])
    for name in ("a", "c", "empty"):
        remove_if_empty(root, name)
    assert list(root.list()) == ["c", "c/file", "empty"]
    assert is_blob(place / "c/")


def test_a_container_is_read_without_asking_for_another_one(place):
    """In a folder with these names, the reader would look for a table's metadata or a journal in the parent."""
    pin = convert(rows(0, 4), place, split={"train": 1}, split_by="id")
    filesystem = azure_with_key(place.server.port)
    files = {f"train/{path}": data for path, data in (place / "train").files().items()}
    for path, data in (files | {"data/a.parquet": parquet_bytes(rows(0, 4))}).items():
        filesystem.create_dir(path.partition("/")[0])
        with filesystem.open_output_stream(path, compression=None) as file:
            file.write(data)
    with Proxy(place.server.port) as proxy:
        for source in ("data", "data/*.parquet", "train"):
            assert ids(source, filesystem=azure_with_key(proxy.port)) == [0, 1, 2, 3]
        filesystem.delete_file("train/_spec.json")
        pin = replace(pin, shards=())
        assert ids("train", spec=pin, filesystem=azure_with_key(proxy.port)) == [0, 1, 2, 3]
        assert {re.split("[/?]", request.target)[2] for request in proxy.requests} == {"data", "train"}


def test_an_upload_in_blocks_changes_the_blob_only_at_its_end_and_survives_a_rival(place, monkeypatch):
    monkeypatch.setattr(rest, "PART_BYTES", 100)
    monkeypatch.setattr(azure, "_MAX_BLOCKS", 7)
    data = os.urandom(1000)
    place.write(b"old")
    seen = []

    def upload_a_rival(request):
        if "comp=blocklist" in request.target:
            seen.append(place.read())
            if len(seen) == 1:
                place.write(b"rival")  # This discards the blocks that are not committed.

    with Proxy(place.server.port, fault=upload_a_rival) as proxy:
        (file,) = locate([place.through(proxy)])
        publish_bytes(data, file, file.parent)
        assert sum("blockid=" in request.target for request in proxy.requests) == 2 * 7
    assert seen == [b"old", b"rival"]
    assert place.read() == data


def test_an_upload_goes_on_from_the_blocks_that_are_stored(place, monkeypatch):
    monkeypatch.setattr(rest, "PART_BYTES", 100)
    data = os.urandom(2000)
    with Proxy(place.server.port, fault=lambda request: "refuse" if request.number in (5, 17) else None) as proxy:
        (file,) = locate([place.through(proxy)])
        publish_bytes(data, file, file.parent)
        assert sum("blockid=" in request.target for request in proxy.requests) == 20 + 2
    assert place.read() == data


def test_an_upload_that_arrived_damaged_is_sent_again():
    replies = [(400, {"x-ms-error-code": "Md5Mismatch"}, b""), (201, {}, b"")]
    with scripted_server(lambda request: replies.pop(0)) as server:
        (file,) = locate([f"abfs://me@{server.address}/data/a?enable_tls=false&sig=1"])
        publish_bytes(b"0123", file, file.parent)
    assert [request.body for request in server.requests] == [b"0123"] * 2


def test_a_refusal_that_will_not_pass_is_not_tried_again(place):
    shard = convert(rows(0, 4), place).shards[0].path
    requests.put(f"{blob_url(place / shard)}&comp=snapshot").raise_for_status()
    with Proxy(place.server.port) as proxy:
        with pytest.raises(Error, match=r"(?s)SnapshotsPresent.*The new data is committed"):
            convert(rows(4, 8), place.through(proxy), mode="overwrite", retry_seconds=5)
        assert sum(request.method == "DELETE" and shard in request.target for request in proxy.requests) == 1


def test_an_overwrite_mends_a_damaged_shard_of_the_same_size(place):
    shard = place / convert(rows(0, 4), place).shards[0].path
    shard.write(bytes(len(shard.read())))
    convert(rows(0, 4), place, mode="overwrite")
    assert ids(place) == [0, 1, 2, 3]


def test_a_blob_with_the_content_encoding_gzip_is_read_as_it_is_stored(place):
    stored = gzip.compress(tfrecord_bytes(range(50)))
    put(place / "data.gz", {"x-ms-blob-content-encoding": "gzip"}, stored)
    (file,) = locate([place / "data.gz"])
    assert file.read() == stored
    assert file.read_range(5, 10)[0] == stored[5:15]
    assert file.read_range(len(stored), 10) == (b"", file.stamp())
    assert ids(place) == list(range(50))
