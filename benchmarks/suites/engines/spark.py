"""The overhead of the Spark engine over the local engine, and of spark.write over only sending rows to Python."""

import os
from collections.abc import Iterator

from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

OVERHEAD = 1.3
CORES = min(4, os.cpu_count() or 1)  # A table has four files to distribute.
WARMUPS = 3  # The JVM takes several passes to compile its hot loops.

LOCAL, ENGINE, NOTHING, WRITE = "local engine", "--engine spark", "mapInArrow that does nothing", "spark.write"
METHOD = (
    f"Parquet to records with {CORES} workers, local[{CORES}] for Spark. "
    "Wall seconds after start-up, since the work is spread over the JVM and its Python workers."
)


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        outcomes = measure(f"spark {workload}", _contenders(workload, settings), settings, warmups=WARMUPS)
        figures = [
            Figure(f"{ours}, times the {other}", ratios(outcomes, ours, other, "wall"), at_most=OVERHEAD)
            for ours, other in ((ENGINE, LOCAL), (WRITE, NOTHING))
        ]
        yield Section("spark", workload, METHOD, outcomes, figures, ("wall",))


def _contenders(workload: str, settings: Settings) -> list[Contender]:
    source, output = settings.table(workload), settings.scratch / workload

    def in_spark(name: str, function: str, **more: object) -> Contender:
        options = {"source": source, "jar": "", "cores": CORES, **more}
        return Contender(name, f"engines.spark:{function}", options, process="spark")

    local = {"source": source, "output": f"{output}-local", "doubles": "exact", "workers": CORES}
    return [
        Contender(LOCAL, "ours:convert", local),
        in_spark(ENGINE, "engine", output=f"{output}-engine", doubles="exact"),
        in_spark(NOTHING, "nothing"),
        in_spark(WRITE, "dataframe", output=f"{output}-write", doubles="exact"),
    ]
