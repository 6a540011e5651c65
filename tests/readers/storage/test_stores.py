"""Object stores: S3 against a real server, and the URLs of the others without any connection."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import fs

import seqrecords
from readers.storage.locations import locate
from seqcodecs import Error
from seqrecords.commands.convert import main
from tests.helpers.converting import convert, ids, parquet, rows, tree, upload
from tests.services.s3_server import (
    KEY,
    SECRET,
    s3,  # noqa: F401
)

# ruff: noqa: F811 (fixtures)


def test_s3_serves_as_input_and_output_with_the_same_bytes(s3, tmp_path, capsys):
    for name, table in {"a": rows(0, 30), "b c%20": rows(30, 40)}.items():
        upload(f"{s3}/table/{name}.parquet", table, row_group_size=10)
        parquet(tmp_path / f"table/{name}.parquet", table, row_group_size=10)
    s3a = s3.replace("s3:", "s3a:")
    assert main(["--input", f"{s3a}/table/", "--output", f"{s3}/out", "--shards", "3", "--compression", "gzip"]) == 0
    assert f"Wrote 40 rows to {s3}/out in 3 shards" in capsys.readouterr().out
    convert(tmp_path / "table", tmp_path / "out", shards=3, compression="gzip")
    assert tree(f"{s3}/out") == tree(tmp_path / "out")
    assert ids(f"{s3a}/out") == ids(f"{s3}/table") == ids(f"{s3}/out/part-*") == list(range(40))
    assert ids(f"{s3}/t*/b*") == list(range(30, 40))
    shuffled = pickle.loads(pickle.dumps(seqrecords.load(f"{s3}/out").shuffle(1)))
    assert sorted(np.concatenate([batch["id"] for batch in shuffled.batches(16)])) == list(range(40))
    with pytest.raises(Error, match="holds the input"):
        convert(f"{s3a}/table", s3, mode="overwrite")


@pytest.mark.integration
def test_modes_splits_and_partitions_on_s3_are_as_on_disk(s3, tmp_path):
    split = {"split": {"a": 0.5, "b": 0.5}, "split_by": "id"}
    for output in (s3, tmp_path):
        convert(rows(0, 12, days=["a/b", "c d"]), output, partition_by="day", **split)
        convert(rows(12, 20, days=["a/b", "e"]), output, mode="overwrite-partitions", **split)
    assert tree(s3) == tree(tmp_path)
    assert sorted(ids(s3, where=pc.field("day") == "a/b")) == [12, 14, 16, 18]
    convert(rows(0, 3), s3, mode="overwrite")
    convert(rows(3, 5), s3, mode="append")
    assert ids(s3) == list(range(5))
    assert [path for path, data in tree(s3).items() if data is None] == ["_index"]


def test_a_multipart_upload_gives_a_complete_shard(s3):
    table = pa.table({"id": range(12), "noise": [np.random.default_rng(i).bytes(1_000_000) for i in range(12)]})
    convert(table, s3, shards=1)
    assert seqrecords.load(s3).to_arrow().equals(table)


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(Error, match="the bucket of s3://missing/out does not exist"):
        convert(rows(0, 3), "s3://missing/out")
    with pytest.raises(Error, match="s3://missing/out does not exist"):
        seqrecords.load("s3://missing/out")


def test_wrong_keys_in_the_environment_are_explained(s3, monkeypatch, capsys):
    upload(f"{s3}/a.parquet", rows(0, 3))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert main(["--input", s3, "--output", f"{s3}-out"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: cannot read {s3}: access was denied; check AWS_ACCESS_KEY_ID")
    assert "hunter2" not in line


@pytest.mark.parametrize(
    ("secret", "query", "message"),
    [
        ("hunter2", "", "access was denied"),
        ("hunter/2", "", "write / as %2F"),
        ("hunter 2", "", "access was denied"),
        ("hunter2", "?colour=hunter2", "'colour' is not a setting for S3"),
    ],
)
def test_no_message_shows_a_secret_from_the_url(s3, secret, query, message):
    with pytest.raises(Error, match=message) as caught:
        seqrecords.load(s3.replace("//", f"//{KEY}:{secret}@") + query)
    assert "hunter" not in str(caught.value)


def test_a_url_may_carry_its_keys_and_settings(s3, monkeypatch, capsys):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    url = s3.replace("//", f"//{KEY}:{SECRET.replace('/', '%2F')}@") + "?region=us-east-1"
    convert(rows(0, 3), url, quiet=False)
    assert f"to {s3} in" in capsys.readouterr().out
    assert ids(url) == [0, 1, 2]


# Creating these clients opens no connection, and with these credentials no client asks for a token.
@pytest.mark.parametrize(
    ("url", "kind", "shown"),
    [
        ("gs://anonymous@data/a b/?scheme=http&endpoint_override=127.0.0.1:1", "gcs", "gs://anonymous@data/a b"),
        ("abfs://me@127.0.0.1:1/data/a b?enable_tls=false&sig=hunter/2", "abfs", "abfs://me@127.0.0.1:1/data/a b"),
    ],
)
def test_urls_of_other_stores_give_their_clients_and_paths(url, kind, shown):
    (place,) = locate([url])
    assert (place.store.kind, place.path, str(place)) == (kind, "data/a b", shown)
    assert str(place / "_spec.json") == f"{shown}/_spec.json"


def test_a_given_file_system_takes_the_path_of_a_url(tmp_path):
    convert(rows(0, 3), tmp_path / "data/out")
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    for url in ("data/out", "gs://data/out", "abfs://data@account.dfs.core.windows.net/out"):
        assert ids(url, filesystem=store) == [0, 1, 2]


def test_an_unknown_scheme_is_named():
    with pytest.raises(Error, match="cannot open nothing://data/out"):
        seqrecords.load("nothing://data/out")
