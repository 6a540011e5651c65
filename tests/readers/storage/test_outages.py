"""A run survives an outage of its store, and a request that cannot succeed fails at once."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

import seqrecords
from readers.sources import parquet as parquet_source
from readers.storage import locations
from readers.storage.locations import locate
from readers.storage.stores import arrow, retry
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqrecords.commands import describe, restore, verify
from tests.helpers.converting import convert, ids, rows
from tests.services.stores.marks import with_quick
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import batch_ids, noise, parquet_bytes, tfrecord_bytes, wait_until
from tests.services.stores.servers import BUCKET, REMOTE_KINDS, azure_with_key, new_place

TABLE = noise(48, 20_000)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(retry, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(retry, "_MAX_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(retry, "BRIEF_SECONDS", 0.2)
    monkeypatch.setattr(locations, "_SLOW_BYTES_PER_SECOND", float("inf"))


@contextmanager
def sources_behind_proxy(kind):
    """Yields a proxy, and the places of records, Parquet and another tool's file behind it."""
    place = new_place(kind)
    convert(TABLE, place / "records", shards=3)
    (place / "a.parquet").write(parquet_bytes(TABLE, row_group_size=12))
    (place / "other").write(tfrecord_bytes(range(48)))
    with Proxy(place.server.port) as proxy:
        yield proxy, [place.through(proxy) / name for name in ("records", "a.parquet", "other")]


@contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        yield caught


def fail_until_warned(proxy, fault, caught, functions, matches=lambda request: True):
    """Runs the functions together, in an outage that outlasts its warning. Returns their results, and its warnings.

    A failure that a slow thread notices only after the outage counts as a new one, so later warnings are left out.
    """
    failed_after_warning = []

    def fail(request):
        if not matches(request):
            return None
        if caught:
            failed_after_warning.append(request)
        return fault

    proxy.fault = fail
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(function) for function in functions]
        try:
            wait_until(lambda: len(failed_after_warning) >= 4 or any(result.done() for result in results))
            messages = [str(warning.message) for warning in caught]
        finally:
            proxy.fault = None
        return [result.result() for result in results], messages


@pytest.mark.parametrize(
    ("fault", "kind"),
    with_quick(
        [(fault, kind) for fault in ("refuse", "cut", "stall") for kind in REMOTE_KINDS],
        *zip(("refuse", "stall", "cut"), REMOTE_KINDS, strict=True),
    ),
)
def test_an_outage_gives_one_warning_and_the_same_batches(kind, fault, monkeypatch):
    with sources_behind_proxy(kind) as (proxy, places), recorded_warnings() as caught:
        loops = [seqrecords.load(place, on_error="skip").shuffle(1).batches(5) for place in places]
        expected = [batch_ids(loop) for loop in loops]
        if fault == "stall":
            monkeypatch.setattr(retry, "STALL_SECONDS", 0.1)
        functions = [lambda loop=loop: batch_ids(loop) for loop in loops]
        results, (warning,) = fail_until_warned(proxy, fault, caught, functions)
    assert results == expected
    assert warning.startswith(f"cannot read {places[0].shown.removesuffix('records')}")
    assert warning.endswith("; trying again for up to 300 s")
    assert "sig=" not in warning


@pytest.mark.parametrize("kind", with_quick(REMOTE_KINDS, "gcs"))
@pytest.mark.parametrize("methods", [("GET",), ("PUT", "POST")], ids=["reading", "writing"])
def test_the_tasks_of_a_conversion_try_again(kind, methods, tmp_path):
    def is_of_a_task(request):
        if methods == ("GET",):
            return request.range and "_work" in "".join(earlier.target for earlier in proxy.requests)
        return request.method in methods and ".tfrecord" in request.target

    with sources_behind_proxy(kind) as (proxy, (records, parquet, _)), recorded_warnings() as caught:
        output = replace(records, path=f"{records.path}2")
        functions = [lambda: convert(parquet, output, shards=2)]
        (spec,), messages = fail_until_warned(proxy, "cut", caught, functions, is_of_a_task)
        assert spec.shards == convert(parquet, tmp_path, shards=2).shards
        assert seqrecords.load(output).to_arrow() == TABLE
    assert len(messages) == 1


def test_the_limit_counts_anew_for_each_outage(monkeypatch):
    """Each outage takes two thirds of the limit, by a clock that the proxy moves."""

    class Clock:
        skipped = 0

        def monotonic(self):
            return time.monotonic() + self.skipped

    def fail_three_times(request):
        if request.number % 4 == 3:
            return None
        clock.skipped += 100
        return "refuse"

    clock = Clock()
    monkeypatch.setattr(retry, "time", clock)
    with sources_behind_proxy("gcs") as (proxy, places), recorded_warnings() as caught:
        data = seqrecords.load(places[0])
        data[0]
        proxy.clear()
        proxy.fault = fail_three_times
        assert [data[number]["id"] for number in range(3)] == [0, 1, 2]
    assert len(caught) == 3


@pytest.mark.parametrize(
    ("kind", "fault", "seconds"),
    [("s3", "refuse", 0), ("s3", "cut", 0.3), ("gcs", "cut", 0), ("gcs", "refuse", 0.3), ("gcs", "stall", 0.3)],
)
def test_giving_up_is_never_taken_for_damage(kind, fault, seconds, monkeypatch):
    with sources_behind_proxy(kind) as (proxy, places), recorded_warnings() as caught:
        sources = [seqrecords.load(place, on_error="skip", retry_seconds=seconds) for place in places]
        for data in sources:
            data.to_arrow()
        proxy.fault = lambda request: fault
        monkeypatch.setattr(retry, "STALL_SECONDS", 0.1)
        for data in sources:
            proxy.clear()
            with pytest.raises(TransientError, match=r"^cannot read ") as error:
                data[0]
            assert not any(word in str(error.value) for word in ("damage", "valid Parquet", "missing"))
            assert data.skipped == 0
            if not seconds and kind == "gcs" and data is sources[0]:
                assert len(proxy.requests) == 1
    assert not [warning for warning in caught if "trying again" not in str(warning.message)]


def test_denied_access_and_wrong_paths_fail_at_once(remote_store):
    """With these limits, a request that was tried again would warn, and then outlast the test."""
    convert(rows(0, 3), remote_store)
    with Proxy(remote_store.server.port) as proxy, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        place = remote_store.through(proxy)
        data = seqrecords.load(place)
        with pytest.raises(Error, match="nothing does not exist"):
            seqrecords.load(place / "nothing")
        proxy.fault = lambda request: "deny"
        for call in (data.to_arrow, lambda: ids(place), lambda: convert(rows(0, 3), place / "out")):
            proxy.clear()
            with pytest.raises(Error, match="access was denied; check"):
                call()
            assert len(proxy.requests) < 10


@pytest.mark.parametrize("kind", REMOTE_KINDS)
def test_an_address_that_never_answered_is_tried_only_briefly(kind):
    place = new_place(kind)
    with (
        Proxy(place.server.port, fault=lambda request: "cut") as proxy,
        recorded_warnings() as caught,
        pytest.raises(TransientError, match=f"cannot read {place.through(proxy).shown}"),
    ):
        seqrecords.load(place.through(proxy))
    assert not caught


def test_the_threads_stop_trying_when_a_loop_is_closed(monkeypatch):
    monkeypatch.setattr(parquet_source, "cpu_count", lambda: 8)  # Then pyarrow's own threads read Parquet.
    threads_before = set(threading.enumerate())

    def our_threads():
        return [thread for thread in set(threading.enumerate()) - threads_before if thread.name == "seqrecords"]

    with sources_behind_proxy("gcs") as (proxy, places), recorded_warnings() as caught:
        for place in places:
            proxy.fault = None
            batches = seqrecords.load(place).batches(48, epochs=None)
            caught.clear()
            # The threads run ahead of the loop, so they meet the outage while the loop has its first batch.
            loop = iter(batches)
            first_batch = threading.Event()
            proxy.fault = lambda request, started=first_batch: "refuse" if started.is_set() else None
            proxy.latency = 0.05
            next(loop)
            first_batch.set()
            wait_until(lambda: caught)
            loop.close()
            wait_until(lambda: not our_threads())


@pytest.mark.parametrize("value", [-1, "soon", None, True, float("nan")])
def test_a_wrong_limit_is_refused(value):
    with pytest.raises(ValueError, match="retry_seconds: it is a number of seconds"):
        seqrecords.load(rows(0, 3), retry_seconds=value)


def test_verify_stops_in_an_outage_and_blames_no_shard(monkeypatch, capsys):
    with sources_behind_proxy("gcs") as (proxy, (records, *_)):
        monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: 1000 * time.monotonic()))
        proxy.fault = lambda request: "refuse" if "part-" in request.target else None
        assert verify.main([str(records)]) != 0
    output = capsys.readouterr()
    assert "503" in output.err
    assert "unreadable" not in output.out


def test_every_command_takes_its_limit(tmp_path, capsys):
    """With the default limit, each command would outlast the test."""
    with sources_behind_proxy("gcs") as (proxy, (records, source, _)):
        for main, failing, arguments in (
            (describe.main, "part-", [records]),
            (describe.main, "_log", [records, "--history"]),
            (verify.main, "part-", [records]),
            (verify.main, "a.parquet?alt=media", [records, "--against", source]),
            (restore.main, "part-", ["--input", records, "--output", tmp_path / "out"]),
        ):
            proxy.fault = lambda request, failing=failing: "refuse" if failing in request.target else None
            assert main([*map(str, arguments), "--retry-seconds", "0"]) == 1
            assert "503" in capsys.readouterr().err


def test_pyarrows_own_client_reads_ranges_and_notices_a_change(monkeypatch):
    monkeypatch.setattr(arrow, "hides_settings", lambda filesystem: True)
    place = new_place("azure") / "a"
    place.write(b"01234567")
    (file,) = locate([f"{BUCKET}/{place.path}"], azure_with_key(place.server.port))
    stamp = file.stamp()
    assert file.read_range(6, 4, stamp) == (b"67", stamp)
    place.write(b"76543210")
    with pytest.raises(Error, match="has changed since it was opened"):
        file.read_range(6, 4, stamp)


def test_pyarrows_own_client_does_not_try_again_when_access_is_denied(monkeypatch):
    monkeypatch.setattr(arrow, "hides_settings", lambda filesystem: True)
    with pytest.raises(Error, match="access was denied; check the SAS token"):
        seqrecords.load(f"{BUCKET}/a", filesystem=azure_with_key(new_place("azure").server.port, b"wrong"))


def test_requests_reuse_their_threads_until_those_have_been_idle(monkeypatch):
    """A thread that ends during a fork can leave OpenSSL locked in the child."""
    monkeypatch.setattr(retry, "_idle_threads", [])
    thread = retry.run(threading.current_thread, 0, None, str)
    wait_until(lambda: retry._idle_threads)
    monkeypatch.setattr(retry, "_IDLE_SECONDS", 0.01)
    assert retry.run(threading.current_thread, 0, None, str) is thread
    wait_until(lambda: not thread.is_alive())
    assert retry.run(threading.current_thread, 0, None, str) is not thread
