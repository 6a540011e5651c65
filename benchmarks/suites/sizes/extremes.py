"""Whether time grows linearly with the number of columns, the number of files, and the size of one row."""

from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

GROWTH = 10
METHOD = f"exact doubles and one worker, on the table and on one that is {GROWTH} times smaller in that respect."


def run(settings: Settings) -> Iterator[Section]:
    cache = settings.cache
    extremes = {
        "columns": (5000, lambda count: workloads.grid(cache, rows=200, columns=count, length=10)),
        "files": (10_000, lambda count: workloads.small_files(cache, count)),
        "MB in one row": (500, lambda count: workloads.grid(cache, rows=1, columns=1, length=count * 125_000)),
    }
    for what, (max_count, make) in extremes.items():
        small = max(1, round(max_count * settings.scale / GROWTH))
        contenders = []
        for count in (small, small * GROWTH):
            source = make(count)
            writing = {"source": source, "output": settings.scratch / source.name, "doubles": "exact", "workers": 1}
            # Each turn reads the records that the turn before it wrote.
            reading = {"source": source, "folder": writing["output"], "batch_size": 256}
            contenders.append(Contender(f"convert {count:,}", "ours:convert", writing))
            contenders.append(Contender(f"read {count:,}", "ours:numpy_batches", reading | {"float32": False}))
        outcomes = measure(f"extremes {what}", contenders, settings)
        figures = [
            Figure(f"{job}: growth of CPU", ratios(outcomes, f"{job} {small * GROWTH:,}", f"{job} {small:,}"))
            for job in ("convert", "read")
        ]
        yield Section("extremes", f"{small * GROWTH:,} {what}", METHOD, outcomes, figures, ("cpu", "wall", "peak_mb"))
