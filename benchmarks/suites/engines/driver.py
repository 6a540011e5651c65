"""The time and memory that the driver needs to plan and commit many tasks."""

from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section
from benchmarks.settings import Settings

TASKS, SECONDS, MB = 10_000, 10, 500
NAME, FOOTERS = "plan and commit", "footers alone"
METHOD = (
    "a file and a shard a task, with the columns of clicks. A run that was stopped before its commit is run again: "
    "it reads the footers and each task's receipt, plans, and commits."
)


def run(settings: Settings) -> Iterator[Section]:
    tasks = max(2, round(TASKS * settings.scale))
    source = workloads.small_files(settings.cache, tasks)
    contenders = [
        Contender(NAME, "engines.driver:plan_and_commit", {"source": source, "output": settings.scratch / "driver"}),
        Contender(FOOTERS, "engines.driver:footers", {"source": source}),
    ]
    outcomes = measure("driver", contenders, settings)
    rounds = zip(outcomes[NAME].values("wall"), outcomes[FOOTERS].values("wall"), strict=False)
    figures = [
        Figure("time, footers aside", [1000 * (whole - part) for whole, part in rounds], "ms", at_most=1000 * SECONDS),
        Figure("peak", outcomes[NAME].values("peak_mb")[-1:], "MB", at_most=MB),
    ]
    yield Section("driver", f"{tasks:,} tasks", METHOD, outcomes, figures, ("cpu", "wall", "peak_mb"))
