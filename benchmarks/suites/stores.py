"""How well reads and appends hide the latency of an object store. The servers are those of the tests."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import seqrecords
from benchmarks import workloads
from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Outcome, Section, ratios
from benchmarks.settings import Settings
from tests.services.stores import servers

LATENCY = 0.04
SHARDS, ROWS_PER_SHARD, MANY_SHARDS = 300, 20, 10_000
ROW_GROUPS, ROWS_PER_GROUP, PARQUET_FILES = 96, 100, 12
LARGE_SHARDS, LARGE_TIMES = 8, 2.5  # The table is this many times as large as the workload frames.
ROW, APPENDED_ROWS = 5, 100
COMMITS, WRITERS = (10, 2000), 16
LOCK_BLOCKS = 24

# The goals. The first three count requests in a row.
MAX_FOR_SHARDS, MAX_FOR_ROW_GROUPS, MAX_FOR_APPEND = 60, 30, 25
MAX_REQUESTS_FOR_ROW = 12
MAX_SLOWDOWN, MAX_FOR_WRITERS = 1.25, 5

COLUMNS = ("cpu", "wall", "requests", "round_trips")


def run(settings: Settings) -> Iterator[Section]:
    cases = {
        "shards": _shards,
        "parquet": _parquet,
        "row": lambda store: _row(store, SHARDS),
        "row-10000": lambda store: _row(store, MANY_SHARDS),
        "large": _large,
        "append": _append,
        "commits": _commits,
        "writers": _writers,
        "lock": _lock,
        "cache": _cache,
    }
    for kind in settings.stores:
        if not servers.find_program(kind):
            print(f"stores, {kind}: left out, as its server is not installed. .ci/run installs it.\n")
            continue
        with servers.running:
            for case in settings.cases:
                # The number of requests should not depend on the store, and the other servers fill too slowly.
                if case in ("row-10000", "commits") and kind != "s3":
                    print(f"stores, {kind}: {case} is left out, as it runs only on s3.\n")
                    continue
                yield cases[case](_Store(kind, case, settings))


class _Store:
    """Prepares and measures one case on one server."""

    def __init__(self, kind: str, case: str, settings: Settings) -> None:
        self.kind, self.case, self.settings = kind, case, settings

    def scaled(self, count: int) -> int:
        return max(2, round(count * min(self.settings.scale, 1)))

    def clicks(self, *, files: int = 1, row_groups: int = 1, rows: int) -> Path:
        return workloads.small_groups(self.settings.cache, files=files, row_groups=row_groups, rows=rows)

    def convert(self, source: Path, shards: int, compression: str = "none") -> Path:
        """Return a local folder of records, which all stores and cases share."""
        folder = self.settings.scratch / f"{source.name}-{shards}-{compression}"
        if not folder.exists():
            seqrecords.to_records(str(source), str(folder), shards=shards, compression=compression, quiet=True)
        return folder

    def upload(self, folder: Path | None) -> dict[str, Any]:
        """Copy a folder to a new place, and return the option `at` of a contender."""
        place = servers.new_place(self.kind)
        paths = [path for path in folder.rglob("*") if path.is_file()] if folder else []
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda path: (place / str(path.relative_to(folder))).write(path.read_bytes()), paths))
        return {"kind": self.kind, "port": place.server.port, "path": place.path, "latency": LATENCY}

    def small_shards(self, shards: int, compression: str = "none", rows: int = ROWS_PER_SHARD) -> dict[str, Any]:
        """Return the options `source` and `at` for a dataset with `rows` rows in each shard."""
        source = self.clicks(rows=shards * rows)
        return {"source": source, "at": self.upload(self.convert(source, shards, compression))}

    def parquet(self, files: int, row_groups: int) -> dict[str, Any]:
        """Return the options `source` and `at` for Parquet files that have `row_groups` row groups each."""
        source = self.clicks(files=files, row_groups=row_groups, rows=ROWS_PER_GROUP)
        return {"source": source, "at": self.upload(source)}

    def measure(self, function: str, options: Mapping[str, Mapping[str, Any]], warmups: int = 0) -> dict[str, Outcome]:
        """Run a function with each set of options. Counting requests needs no warm-up."""
        contenders = [Contender(name, f"stores:{function}", each) for name, each in options.items()]
        return measure(f"stores {self.kind} {self.case}", contenders, self.settings, warmups=warmups)

    def section(self, method: str, outcomes: Mapping[str, Outcome], figures: list[Figure]) -> Section:
        method += f" Each request is delayed by {LATENCY * 1000:g} ms."
        return Section("stores", f"{self.case} on {self.kind}", method, outcomes, figures, COLUMNS)


def _figures(
    outcomes: Mapping[str, Outcome], key: str, label: str, unit: str = "", at_most: float | None = None
) -> list[Figure]:
    return [Figure(f"{name}: {label}", each.values(key), unit, at_most=at_most) for name, each in outcomes.items()]


def _shards(store: _Store) -> Section:
    shards = store.scaled(SHARDS)
    options = {"plain": store.small_shards(shards), "gzip": store.small_shards(shards, "gzip")}
    outcomes = store.measure("small_epoch", options)
    figures = _figures(outcomes, "round_trips", "requests in a row", at_most=MAX_FOR_SHARDS)
    return store.section(f"load, and a shuffled epoch of {shards} shards of {ROWS_PER_SHARD} rows.", outcomes, figures)


def _parquet(store: _Store) -> Section:
    files, per_file = store.scaled(PARQUET_FILES), ROW_GROUPS // PARQUET_FILES
    options = {"1 file": store.parquet(1, files * per_file), f"{files} files": store.parquet(files, per_file)}
    outcomes = store.measure("small_epoch", options)
    figures = _figures(outcomes, "round_trips", "requests in a row", at_most=MAX_FOR_ROW_GROUPS)
    method = f"load, and a shuffled epoch of {files * per_file} row groups of {ROWS_PER_GROUP} rows."
    return store.section(method, outcomes, figures)


def _row(store: _Store, count: int) -> Section:
    shards = store.scaled(count)
    options = {f"{shards:,} shards": store.small_shards(shards, rows=4) | {"index": ROW}}
    outcomes = store.measure("one_row", options)
    figures = _figures(outcomes, "requests", "requests in all", at_most=MAX_REQUESTS_FOR_ROW)
    return store.section(f"load(...)[{ROW}].", outcomes, figures)


def _large(store: _Store) -> Section:
    source = store.settings.table("frames", times=LARGE_TIMES)
    folder = store.convert(source, LARGE_SHARDS)
    at = store.upload(folder)
    orders = {"in order": False, "shuffled": True}
    options = {}
    for name, shuffle in orders.items():
        options[name] = {"source": source, "at": at, "shuffle": shuffle}
        options[f"{name}, no latency"] = options[name] | {"at": at | {"latency": 0}}
    outcomes = store.measure("large_epoch", options, warmups=1)
    figures = [
        Figure(
            f"{name}: against no latency", ratios(outcomes, name, f"{name}, no latency", "wall"), at_most=MAX_SLOWDOWN
        )
        for name in orders
    ]
    megabytes = sum(path.stat().st_size for path in folder.glob("part-*")) / 1e6
    method = f"load, and an epoch of {megabytes:.0f} MB of frames in {LARGE_SHARDS} shards."
    return store.section(method, outcomes, figures)


def _append(store: _Store) -> Section:
    options = {"source": store.clicks(rows=10 * APPENDED_ROWS), "at": store.upload(None), "rows": APPENDED_ROWS}
    outcomes = store.measure("append", {"append": options})
    figures = _figures(outcomes, "round_trips", "requests in a row", at_most=MAX_FOR_APPEND)
    return store.section(f"an append of a Table of {APPENDED_ROWS} rows.", outcomes, figures)


def _commits(store: _Store) -> Section:
    folder, counts = store.settings.scratch / "commits", [store.scaled(count) for count in COMMITS]
    source = store.clicks(rows=APPENDED_ROWS)
    table, options = pq.read_table(source), {}
    for number in range(1, counts[-1] + 1):
        seqrecords.to_records(table, folder, mode="append", append_id=number, quiet=True)
        if number in counts:
            options[f"after {number:,} commits"] = {"source": source, "at": store.upload(folder)}
    rows = store.measure("one_row", {f"a row {name}": each | {"index": ROW} for name, each in options.items()})
    appends = store.measure("later_append", {f"an append {name}": each for name, each in options.items()})
    figures = [
        *_figures(rows, "requests", "requests in all", at_most=MAX_REQUESTS_FOR_ROW),
        *_figures(appends, "round_trips", "requests in a row", at_most=MAX_FOR_APPEND),
    ]
    method = f"load(...)[{ROW}], and an append of {APPENDED_ROWS} rows. Each earlier commit has added one shard."
    return store.section(method, rows | appends, figures)


def _writers(store: _Store) -> Section:
    common = {"source": store.clicks(rows=APPENDED_ROWS)}
    one, many = "1 append", f"{WRITERS} appends"
    options = {name: common | {"at": store.upload(None), "count": n} for name, n in {one: 1, many: WRITERS}.items()}
    outcomes = store.measure("appends_at_once", options)
    figure = Figure(f"{many}: against one", ratios(outcomes, many, one, "wall"), at_most=MAX_FOR_WRITERS)
    method = f"appends of {APPENDED_ROWS} rows, each in a process that has imported seqrecords. They start together."
    return store.section(method, outcomes, [figure])


def _lock(store: _Store) -> Section:
    blocks = store.scaled(LOCK_BLOCKS)
    options = {
        "plain": store.small_shards(blocks),
        "gzip": store.small_shards(blocks, "gzip"),
        "Parquet": store.parquet(2, blocks // 2),
    }
    outcomes = store.measure("ticked_epoch", options, warmups=1)  # The first pass imports modules.
    figures = [
        *_figures(outcomes, "longest_gap_ms", "longest gap", "ms"),
        *_figures(outcomes, "held_ms", "gaps that cover a request", "ms"),
        *_figures(outcomes, "held_percent", "share of time in such gaps", "%", at_most=0),
    ]
    method = (
        f"load, and a shuffled epoch of {blocks} shards or row groups, beside a thread that ticks every millisecond."
        " A gap between ticks that covers a request's delay shows that Python's lock was held meanwhile."
    )
    return store.section(method, outcomes, figures)


def _cache(store: _Store) -> Section:
    shards = store.scaled(SHARDS)
    common = store.small_shards(shards) | {"cache": store.settings.scratch / "cache"}
    first, second = "first epoch", "second epoch"
    outcomes = store.measure("cached_epoch", {first: common | {"filled": False}, second: common | {"filled": True}})
    figures = [
        Figure(f"{name}: requests for shards", outcomes[name].values("shard_requests"), "", at_most=goal)
        for name, goal in {first: None, second: 0}.items()
    ]
    method = f"load with a cache, and a shuffled epoch of {shards} shards. Each epoch has its own load."
    return store.section(method, outcomes, figures)
