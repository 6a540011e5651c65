"""Compares converting a stream with converting one Table, and measures the memory for a long stream."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings
from benchmarks.suites.sizes.scale import BASE_MB, COLUMNS, WORKER_MB

TIMES_A_TABLE = 1.2
BATCH_ROWS = 1024
GIGABYTES = 10  # At scale 1. The scratch folder needs this much space.
WORKERS = 2

METHOD = f"exact doubles, one worker unless stated. The stream is a generator of batches of {BATCH_ROWS} rows."


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        yield _stream_and_table(workload, settings)
    yield _long_stream(settings)


def _stream_and_table(workload: str, settings: Settings) -> Section:
    source = settings.table(workload)
    cases = {"table": (None, 1), "stream": (BATCH_ROWS, 1), "stream, two workers": (BATCH_ROWS, WORKERS)}
    contenders = []
    for name, (batch_rows, workers) in cases.items():
        output = settings.scratch / f"{workload}-{name}"
        options = {"source": source, "output": output, "batch_rows": batch_rows, "workers": workers}
        contenders.append(Contender(name, "ours:convert_rows", options))
    outcomes = measure(f"stream {workload}", contenders, replace(settings, repeats=min(settings.repeats, 3)))
    figures = [
        Figure("a stream, times a Table", ratios(outcomes, "stream", "table"), at_most=TIMES_A_TABLE),
        Figure("two workers, as fast as one (wall)", ratios(outcomes, "stream", "stream, two workers", "wall")),
    ]
    return Section("stream", workload, METHOD, outcomes, figures)


def _long_stream(settings: Settings) -> Section:
    gigabytes = GIGABYTES * settings.scale
    name = f"a generator of {gigabytes:g} GB, two workers"
    options = {"output": settings.scratch / "long", "gigabytes": gigabytes, "workers": WORKERS}
    contenders = [Contender(name, "ours:convert_generator", options)]
    outcomes = measure("stream long", contenders, replace(settings, repeats=1), warmups=0)
    peak = Figure(f"{name}: peak", outcomes[name].values("peak_mb"), "MB", at_most=BASE_MB + WORKER_MB * WORKERS)
    method = "dicts of NumPy arrays, 4 MB each, in one pass. Peak is the resident memory of the whole process."
    return Section("stream", "embeddings", method, outcomes, [peak], COLUMNS)
