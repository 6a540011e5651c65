"""Compares converting Parquet to float32 records with the floor, and two workers with one."""

from collections.abc import Iterator

from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings
from benchmarks.suites.headline import TIMES_THE_FLOOR

TWO_WORKERS = 1.7
METHOD = "Parquet to float32 records. The floor decodes the Parquet, and writes as many bytes as we do."


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        source = settings.table(workload)
        entries: dict[str, tuple[str, dict[str, object]]] = {
            "floor": ("floors:convert", {"like": converted(source, "float32", settings)[1]}),
            "one worker": ("ours:convert", {"doubles": "float32", "workers": 1}),
            "two workers": ("ours:convert", {"doubles": "float32", "workers": 2}),
        }
        contenders = [
            Contender(name, target, options | {"source": source, "output": settings.scratch / name})
            for name, (target, options) in entries.items()
        ]
        outcomes = measure(f"write {workload}", contenders, settings)
        speed_up = ratios(outcomes, "one worker", "two workers", "wall")
        figures = [
            Figure("CPU, times the floor", ratios(outcomes, "one worker", "floor"), at_most=TIMES_THE_FLOOR[workload]),
            Figure("two workers, as fast as one (wall)", speed_up, at_least=TWO_WORKERS),
        ]
        yield Section("write", workload, METHOD, outcomes, figures)
