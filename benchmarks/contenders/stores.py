"""Reads and appends through a proxy that delays each request, using only the public interface.

In each function, `source` is a local Parquet folder that has the right values, and `at` names a folder on a server.
"""

import itertools
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyarrow.parquet as pq

import seqrecords
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.ours import check_records
from tests.services.racing import Writer
from tests.services.stores.proxy import round_trips
from tests.services.stores.proxy_process import ProxyProcess
from tests.services.stores.servers import Place, Server

BATCH_SIZE = 256
TICK_SECONDS = 0.001


class _Remote:
    """A folder on a server, and a proxy to it. The proxy's process ends when this one does."""

    def __init__(self, kind: str, port: int, path: str, latency: float) -> None:
        self.place = Place(path, Server(kind, port))
        self.proxy = ProxyProcess(port, latency)
        self.url = str(self.place.through(self.proxy))

    def counts(self) -> dict[str, float]:
        requests = self.proxy.requests
        return {
            "requests": len(requests),
            "round_trips": round_trips(requests),
            "shard_requests": sum("part-" in request.target for request in requests),
        }


def _batches(url: str, *, shuffle: bool = True, **options: Any) -> Iterator[dict[str, Any]]:
    data = seqrecords.load(url, **options)
    return iter((data.shuffle(0) if shuffle else data).batches(BATCH_SIZE))


def _compare(batches: Any, source: str, *, ordered: bool = False) -> None:
    values.compare(values.from_batches(batches), values.expected(source, float32=False), ordered=ordered)


def _kept_epoch(source: str, remote: _Remote, **options: Any) -> Trial:
    """Return a trial of `load` and a shuffled epoch, which checks the batches of its last pass."""
    batches: list[dict[str, Any]] = []

    def run() -> None:
        batches[:] = _batches(remote.url, **options)

    return Trial(run, lambda: _compare(batches, source), reset=remote.proxy.clear, counts=remote.counts)


def small_epoch(source: str, at: dict[str, Any]) -> Trial:
    return _kept_epoch(source, _Remote(**at))


def cached_epoch(source: str, at: dict[str, Any], cache: str, filled: bool) -> Trial:
    """Read with an empty cache, or with one that an earlier `load` and epoch have filled."""
    remote = _Remote(**at)
    trial = _kept_epoch(source, remote, cache=cache)

    def reset() -> None:
        shutil.rmtree(cache, ignore_errors=True)
        if filled:
            trial.run()
        remote.proxy.clear()

    return replace(trial, reset=reset)


def large_epoch(source: str, at: dict[str, Any], shuffle: bool) -> Trial:
    """Drop the batches, as training does. So the check needs an epoch of its own."""
    remote = _Remote(**at)

    def run() -> None:
        for _ in _batches(remote.url, shuffle=shuffle):
            pass

    def check() -> None:
        _compare(_batches(remote.url, shuffle=shuffle), source, ordered=not shuffle)

    return Trial(run, check, reset=remote.proxy.clear, counts=remote.counts)


def one_row(source: str, at: dict[str, Any], index: int) -> Trial:
    remote = _Remote(**at)
    rows = []

    def check() -> None:
        (wanted,) = pq.read_table(source).slice(index, 1).to_pylist()
        if any(row != wanted for row in rows):
            raise values.Mismatch(f"row {index} differs from the source")

    return Trial(
        lambda: rows.append(seqrecords.load(remote.url)[index]), check, reset=remote.proxy.clear, counts=remote.counts
    )


def append(source: str, at: dict[str, Any], rows: int) -> Trial:
    """Append the last `rows` rows to a new dataset of the others."""
    remote = _Remote(**at)
    table = pq.read_table(source)
    places = (remote.place / str(number) for number in itertools.count())
    place = remote.place

    def reset() -> None:
        nonlocal place
        place = next(places)
        seqrecords.to_records(table[:-rows], str(place), quiet=True)
        remote.proxy.clear()

    def run() -> None:
        seqrecords.to_records(table[-rows:], str(place.through(remote.proxy)), mode="append", quiet=True)

    return Trial(run, lambda: check_records(str(place), source, float32=False), reset=reset, counts=remote.counts)


def later_append(source: str, at: dict[str, Any]) -> Trial:
    """Append all rows to a dataset that already has them some number of times."""
    remote = _Remote(**at)
    table = pq.read_table(source)
    counts = [len(seqrecords.load(str(remote.place)))]

    def run() -> None:
        seqrecords.to_records(table, remote.url, mode="append", append_id=uuid.uuid4().hex, quiet=True)
        counts.append(len(table))

    return Trial(run, lambda: _check_count(remote, sum(counts)), reset=remote.proxy.clear, counts=remote.counts)


def appends_at_once(source: str, at: dict[str, Any], count: int) -> Trial:
    """Append all rows from each of `count` processes."""
    remote = _Remote(**at)
    table = pq.read_table(source)
    seqrecords.to_records(table, str(remote.place), quiet=True)
    counts, writers, processes = [len(table)], [], ExitStack()

    def reset() -> None:
        processes.close()
        options = ({"mode": "append", "append_id": uuid.uuid4().hex} for _ in range(count))
        writers[:] = [processes.enter_context(Writer(table, remote.url, each)) for each in options]
        remote.proxy.clear()

    def run() -> None:
        if failure := next(filter(None, [writer.wait() for writer in [each.go() for each in writers]]), None):
            raise values.Mismatch(failure)
        counts.append(count * len(table))

    return Trial(run, lambda: _check_count(remote, sum(counts)), reset=reset, counts=remote.counts)


def _check_count(remote: _Remote, expected: int) -> None:
    if (found := len(seqrecords.load(str(remote.place)))) != expected:
        raise values.Mismatch(f"the dataset has {found} rows, not {expected}")


def ticked_epoch(source: str, at: dict[str, Any]) -> Trial:
    """Read beside a thread that notes the time whenever it gets Python's lock."""
    remote = _Remote(**at)
    trial = _kept_epoch(source, remote)
    latency = at["latency"]
    ticks: list[float] = []

    def tick(done: threading.Event) -> None:
        while not done.wait(TICK_SECONDS):
            ticks.append(time.monotonic())
        ticks.append(time.monotonic())

    def run() -> None:
        ticks[:] = [time.monotonic()]
        done = threading.Event()
        ticker = threading.Thread(target=tick, args=(done,))
        ticker.start()
        try:
            trial.run()
        finally:
            done.set()
            ticker.join()

    def counts() -> dict[str, float]:
        starts = [request.started for request in remote.proxy.requests]  # All processes have the same clock.
        gaps = list(itertools.pairwise(ticks))
        # Computing causes gaps too. So a gap counts only if it covers the whole delay of a request.
        held = sum(end - begin for begin, end in gaps if any(begin <= start <= end - latency for start in starts))
        return remote.counts() | {
            "longest_gap_ms": 1000 * max(end - begin for begin, end in gaps),
            "held_ms": 1000 * held,
            "held_percent": 100 * held / (ticks[-1] - ticks[0]),
        }

    return replace(trial, run=run, counts=counts)
