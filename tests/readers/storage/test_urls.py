"""URLs: their secrets are never shown, and one that is not understood never becomes a local path."""

import logging
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest

import seqrecords
from readers.storage.locations import locate
from readers.storage.stores import arrow
from seqcodecs import Error
from seqrecords.__main__ import main
from tests.helpers.converting import convert, rows
from tests.services.stores.marks import with_quick
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import parquet_bytes
from tests.services.stores.servers import SAS, SECRET, new_place


def require_no_secret(text):
    for secret in (SECRET, SAS["sig"]):
        for spelling in (secret, quote(secret), quote(secret, safe="")):
            assert spelling[:12] not in text


@pytest.mark.parametrize("kind", with_quick(["s3", "azure"], "azure"))
def test_no_output_no_log_and_no_file_has_a_secret(kind, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    place = new_place(kind)
    (place / "in/a.parquet").write(parquet_bytes(rows(0, 4)))
    source, first, second = (str(place / name) for name in ("in", "first", "second"))
    commands = [
        ["convert", "--input", source, "--output", first],
        ["convert", "--input", source, "--output", second, "--like", first, "--partition-by", "day"],
        ["convert", "--input", source, "--output", second, "--mode", "append"],
        ["convert", "--input", source, "--output", second, "--mode", "append"],
        ["describe", source],
        ["describe", first, second, "--head", "1"],
        ["describe", first, "--format", "python"],
        ["describe", second, "--history"],
        ["verify", first, "--against", source],
        ["drop", second, "day=a"],
        ["compact", second],
        ["restore", "--input", first, "--output", str(place / "restored")],
    ]
    assert [main(command) for command in commands] == [0] * len(commands)
    failing = [
        ["convert", "--input", source, "--output", first, "--shards", "2"],
        ["convert", "--input", source, "--output", source],
        ["describe", str(place / "*.none")],
        ["describe", source, "--history"],
        ["verify", second, "--against", source],
    ]
    assert [main(command) for command in failing] == [1] * len(failing)
    misplaced = [["convert", "--input", source, "--output", first, second], ["drop", second, first]]
    assert [main(command) for command in misplaced] == [2] * len(misplaced)
    with pytest.raises(SystemExit):
        main(["compact", first, second])
    data = seqrecords.load(first)
    require_no_secret("".join(capsys.readouterr()))
    require_no_secret(caplog.text)
    require_no_secret(repr([data, data.spec, data.batches(2), *locate([first]), seqrecords.load(source).spec]))
    require_no_secret(b"".join(place.files().values()).decode("latin-1"))


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_no_traceback_has_a_secret(kind):
    place = new_place(kind)
    shard = convert(rows(0, 4), place / "records").shards[0].path
    with Proxy(place.server.port) as proxy:
        data = seqrecords.load(place.through(proxy) / "records")
        proxy.fault = lambda request: "deny" if ".tfrecord" in request.target else None
        url = str(place / "records")
        calls = [
            data.to_arrow,
            lambda: convert(rows(0, 4), place.through(proxy) / "out"),
            lambda: convert(rows(0, 4), place / "records" / shard),
            lambda: seqrecords.load(url.replace("tests", "missing")),
            lambda: seqrecords.load(url.replace("://", "x://")),
            lambda: seqrecords.load(url.replace("://", ":/")),
            lambda: seqrecords.load(f"{url}&colour=red x"),
            lambda: seqrecords.load(url, spec=place / "nothing"),
            lambda: seqrecords.load(url, cache=url),
            lambda: seqrecords.load(url, filesystem=url),
        ]
        for call in calls:
            with pytest.raises(Error) as caught:
                call()
            require_no_secret("".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("dbfs:/x", "write the path where it is mounted, /dbfs/x"),
        ("dbfs:/Volumes/x", "write the path where it is mounted, /Volumes/x"),
        ("s3:/x", "a URL starts with s3://"),
        (Path("gs://bucket/x"), "pass it as a string"),
        ("hdfs:/x", "cannot open hdfs:///x: no Hadoop here"),
        ("hdfs:///x", "cannot open hdfs:///x: no Hadoop here"),
    ],
)
def test_a_url_with_one_slash_is_never_a_relative_path(path, message, tmp_path, monkeypatch):
    def connect(host):
        assert host == "default"
        raise OSError("no Hadoop here")

    monkeypatch.setattr(arrow.fs, "HadoopFileSystem", connect)
    monkeypatch.chdir(tmp_path)
    for call in (lambda: seqrecords.load(path), lambda: convert(rows(0, 3), path)):
        with pytest.raises(Error, match=message):
            call()
    assert not list(tmp_path.iterdir())
