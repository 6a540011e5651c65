"""An upload counts only when the store has confirmed it, and works where files cannot be appended to."""

import builtins
import errno
import os
import re
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from readers.storage.locations import locate
from readers.storage.stores import rest, retry
from readers.storage.upload import new_spool, publish_bytes
from seqcodecs import Error
from seqrecords.commands import restore
from tests.helpers.converting import convert, ids, rows
from tests.services.stores.proxy import Proxy
from tests.services.stores.servers import REMOTE_KINDS, SAS, new_place


def upload_with_fault(place, data, fault, failing_number):
    """Fails every request that writes, from the one with this number on. Returns None if there is no such request."""
    writes = []

    def choose_fault(request):
        if request.method not in ("PUT", "POST"):
            return None
        writes.append(request)
        return fault if len(writes) > failing_number else None

    with Proxy(place.server.port, fault=choose_fault) as proxy:
        (file,) = locate([place.through(proxy) / "file"], retry_seconds=0)
        try:
            publish_bytes(data, file, file.parent)
        except Error as error:
            return str(error)
    assert len(writes) <= failing_number
    return None


@pytest.mark.integration
def test_a_failed_upload_is_never_a_success_and_leaves_no_partial_object():
    small, large = os.urandom(1000), os.urandom(21 << 20)
    cases = [
        (kind, data, fault, failing_number)
        for kind in REMOTE_KINDS
        for data, fault, numbers in [(small, "refuse", 3), (small, "cut", 3), (large, "deny", 5)]
        for failing_number in range(numbers if kind != "gcs" or data is large else 1)
    ]

    def check(case):
        kind, data, fault, failing_number = case
        place = new_place(kind)
        error = upload_with_fault(place, data, fault, failing_number)
        stored = place.files()
        if error is None:
            assert failing_number > 0
            assert stored == {"file": data}
            return
        assert re.match(rf"cannot write \S+/{place.path}/file: ", error)
        assert SAS["sig"][:8] not in unquote(error)
        allowed = [{}]
        if fault == "cut":  # A request without a body reaches the store.
            allowed.append({"file": data})
        assert stored in allowed, (kind, fault, failing_number)

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(check, cases))


def test_an_upload_on_a_slow_network_does_not_time_out(remote_store, monkeypatch):
    """The timeout of a socket is a deadline for each `sendall`. This network takes no real time."""
    bytes_per_second, sendall = 10_000, socket.socket.sendall

    def send_slowly(connection, data):
        if len(data) / bytes_per_second > connection.gettimeout():
            raise TimeoutError("timed out")
        sendall(connection, data)

    monkeypatch.setattr(socket.socket, "sendall", send_slowly)
    monkeypatch.setattr(rest, "PART_BYTES", 5 << 20)
    (folder,) = locate([remote_store], retry_seconds=0)
    files = {"at-once": os.urandom(1 << 20), "in-parts": os.urandom(6 << 20)}
    for name, data in files.items():
        publish_bytes(data, folder / name, folder)
    assert remote_store.files() == files


@pytest.mark.parametrize("size", [10_000, 6 << 20], ids=["at once", "in parts"])
def test_bytes_that_change_on_their_way_are_never_stored(remote_store, monkeypatch, size):
    monkeypatch.setattr(rest, "PART_BYTES", 5 << 20)
    data, once = os.urandom(size), threading.Lock()

    def damage_once(request):
        has_data = request.method == "PUT" or "uploadType=multipart" in request.target
        return "damage" if has_data and once.acquire(blocking=False) else None

    with Proxy(remote_store.server.port, fault=damage_once) as proxy:
        (file,) = locate([remote_store.through(proxy) / "file"], retry_seconds=0)
        with pytest.raises(Error, match="HTTP 400"):
            publish_bytes(data, file, file.parent)
        assert not remote_store.files()
        if remote_store.kind != "azure":  # Azurite has another code for this than the service.
            once.release()
            (file,) = locate([remote_store.through(proxy) / "file"])
            publish_bytes(data, file, file.parent)
            assert remote_store.files() == {"file": data}


@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_the_failures_of_a_long_upload_are_separate_outages(kind, monkeypatch):
    clock = SimpleNamespace(now=1)
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(retry, "_MAX_WAIT_SECONDS", 0)
    monkeypatch.setattr(rest, "PART_BYTES", 100)
    monkeypatch.setattr(rest, "UPLOAD_THREADS", 1)
    place, data = new_place(kind), os.urandom(1000)

    def take_long(request):
        clock.now += retry.DEFAULT_SECONDS
        return "refuse" if request.number in failing else None

    with Proxy(place.server.port, fault=take_long) as proxy:
        (file,) = locate([place.through(proxy)])
        failing = (3, 7, 11)
        publish_bytes(data, file, file.parent)
        assert place.read() == data
        proxy.clear()
        failing = (3, 4)
        with pytest.raises(Error, match="503"):
            publish_bytes(data, file, file.parent)


def test_a_restore_that_fails_leaves_nothing(remote_store, tmp_path, capsys):
    convert(rows(0, 3), tmp_path)
    with Proxy(remote_store.server.port) as proxy:
        proxy.fault = lambda request: "deny" if request.method != "GET" and "_SUCCESS" in request.target else None
        arguments = ["--input", str(tmp_path), "--output", str(remote_store.through(proxy))]
        assert restore.main(arguments) == 1
        assert "_SUCCESS" in capsys.readouterr().err
        assert not remote_store.files()
        proxy.fault = None
        assert restore.main(arguments) == 0


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """A folder like a Databricks Volume, where a file can only be written from start to end, and has no hard links."""
    folder = tmp_path / "Volumes"
    real_open = builtins.open

    def refuse(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    def open_without_appends(file, mode="r", *arguments, **options):
        if str(file).startswith(str(folder)) and ("a" in mode or "+" in mode):
            refuse()
        return real_open(file, mode, *arguments, **options)

    monkeypatch.setattr(builtins, "open", open_without_appends)
    monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return folder


def test_a_folder_that_refuses_appends_is_written_through_the_temporary_folder(volume):
    convert(rows(0, 4), volume, partition_by="day", compression="gzip")
    convert(rows(4, 6), volume, mode="append")
    assert sorted(ids(volume)) == list(range(6))
    (work,) = locate([volume / "_work/0123456789ab"])
    os.makedirs(work.path)
    new_spool(work)  # A killed conversion leaves this behind.
    assert os.listdir(tempfile.gettempdir())
    convert(rows(6, 8), volume, mode="overwrite", keep="1d")
    assert ids(volume) == [6, 7]
    assert not os.listdir(tempfile.gettempdir())
    assert not list(volume.rglob("*.tmp"))
