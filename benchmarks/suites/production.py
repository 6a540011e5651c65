"""What --shuffle costs: beside a plain conversion, beside Beam's shuffle, and in memory."""

from collections.abc import Iterator
from dataclasses import replace
from shutil import rmtree

from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings
from benchmarks.suites.sizes.scale import BASE_MB, COLUMNS, MANY, WORKER_MB

TIMES_PLAIN = 2
AS_FAST_AS_BEAM = 5

PLAIN, SHUFFLED, BEAM = "plain", "--shuffle", "Beam Reshuffle"
METHOD = "Parquet to default records, one worker unless stated. Ratios are of CPU seconds."
BEAM_NOTE = "less work: seqcodecs encodes for it, and its order is not uniform; includes pipeline start-up"


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        yield _speed(workload, settings)
        yield _memory(workload, settings)
        for folder in settings.scratch.iterdir():
            rmtree(folder)  # Gigabytes at scale 1.


def _speed(workload: str, settings: Settings) -> Section:
    source = settings.table(workload)
    plain, _ = converted(source, "exact", settings)
    entries: list[tuple[str, str, dict[str, object], str]] = [
        (PLAIN, "ours:convert", {"doubles": "exact", "workers": 1}, ""),
        (SHUFFLED, "shuffling:convert", {"plain": plain, "workers": 1}, ""),
        (BEAM, "shuffling:reshuffle", {"plain": plain}, BEAM_NOTE),
    ]
    contenders = [
        Contender(name, target, options | {"source": source, "output": settings.scratch / name}, note=note)
        for name, target, options, note in entries
    ]
    outcomes = measure(f"production {workload}", contenders, settings)
    figures = [
        Figure(f"{SHUFFLED}, times a plain conversion", ratios(outcomes, SHUFFLED, PLAIN), at_most=TIMES_PLAIN),
        Figure(f"{SHUFFLED}, as fast as {BEAM}", ratios(outcomes, BEAM, SHUFFLED), at_least=AS_FAST_AS_BEAM),
    ]
    return Section("production", workload, METHOD, outcomes, figures)


def _memory(workload: str, settings: Settings) -> Section:
    source = settings.table(workload, times=MANY)
    common = {"source": source, "plain": converted(source, "exact", settings)[0]}
    cases = {SHUFFLED: (1, None), f"{SHUFFLED} --shards 2, two workers": (2, 2)}
    contenders = [
        Contender(
            name,
            "shuffling:convert",
            common | {"output": settings.scratch / f"many-{n}", "workers": n, "shards": shards},
        )
        for name, (n, shards) in cases.items()
    ]
    outcomes = measure(f"production {workload} memory", contenders, replace(settings, repeats=1), warmups=0)
    figures = [
        Figure(f"{name}: peak", outcomes[name].values("peak_mb"), "MB", at_most=BASE_MB + WORKER_MB * workers)
        for name, (workers, _) in cases.items()
    ]
    return Section("production", f"{workload}, {MANY}x rows", METHOD, outcomes, figures, COLUMNS)
