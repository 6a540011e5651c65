"""The overhead of the Beam engine, compared with the local engine."""

import os
from collections.abc import Iterator

from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

OVERHEAD = 1.3
WORKERS = min(4, os.cpu_count() or 1)

LOCAL, ENGINE, START_UP = "local engine", "--engine beam", "--engine beam, one row"
METHOD = (
    f"Parquet to records with {WORKERS} workers, on FnApiRunner for Beam. Wall seconds, imports aside. "
    "Start-up is the time of a pipeline that converts one row."
)


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        outcomes = measure(f"beam {workload}", _contenders(workload, settings), settings)
        rounds = zip(*(outcomes[name].values("wall") for name in (ENGINE, START_UP, LOCAL)), strict=False)
        working = [(whole - start_up) / local for whole, start_up, local in rounds]
        figures = [
            Figure(f"{ENGINE} after start-up, times the {LOCAL}", working, at_most=OVERHEAD),
            Figure(f"{ENGINE} with start-up, times the {LOCAL}", ratios(outcomes, ENGINE, LOCAL, "wall")),
        ]
        yield Section("beam", workload, METHOD, outcomes, figures)


def _contenders(workload: str, settings: Settings) -> list[Contender]:
    output = settings.scratch / workload
    shared = {"source": settings.table(workload), "workers": WORKERS}
    return [
        Contender(LOCAL, "ours:convert", shared | {"output": f"{output}-local", "doubles": "exact"}),
        Contender(ENGINE, "engines.beam:engine", shared | {"output": f"{output}-beam"}, process="beam"),
        Contender(START_UP, "engines.beam:one_row", {"output": f"{output}-one", "workers": WORKERS}, process="beam"),
    ]
