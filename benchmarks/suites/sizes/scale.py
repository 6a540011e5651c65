"""How the memory and time of seqrecords grow with the rows, the row groups, the columns and the size of a row."""

from collections.abc import Iterator
from pathlib import Path
from shutil import rmtree

from benchmarks import workloads
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

BASE_MB, WORKER_MB = 250, 150
TIME_PER_ROW = 1.15
MANY = 10
HUGE = 4  # At scale 1 the row group is then twice the memory that one worker may use.

# The number of columns, and the length of each column's lists of doubles.
GRIDS = {
    "10 columns": (10, 10),
    "100 columns": (100, 10),
    "1000 columns": (1000, 10),
    "rows of 8 kB": (1, 1_000),
    "rows of 800 kB": (1, 100_000),
    "rows of 16 MB": (1, 2_000_000),
}
COLUMNS = ("cpu", "wall", "peak_mb")
METHOD = "exact doubles, one worker unless stated. Peak is the resident memory of the whole process."


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        yield _more_rows(workload, settings)
        for folder in settings.scratch.iterdir():
            rmtree(folder)  # Gigabytes at scale 1.
    yield _other_shapes(settings)


def _more_rows(workload: str, settings: Settings) -> Section:
    few, many = settings.table(workload), settings.table(workload, times=MANY)
    huge = settings.table(workload, times=HUGE, one_row_group=True)
    conversions = {
        "convert": (few, 1),
        f"convert, {MANY}x rows": (many, 1),
        f"convert, {MANY}x rows, two workers": (many, 2),
        f"convert, {HUGE}x rows in one row group": (huge, 1),
    }
    contenders = [_convert(name, *conversion, settings) for name, conversion in conversions.items()]
    for name, source in [("read", few), (f"read, {MANY}x rows", many)]:
        folder, _ = converted(source, "exact", settings)
        options = {"source": source, "folder": folder, "batch_size": 256, "float32": False}
        contenders.append(Contender(name, "ours:numpy_batches", options))
    outcomes = measure(f"scale {workload}", contenders, settings)

    # Peak memory only rises over the repeats, so check the last value against the goal.
    figures = [
        Figure(f"{name}: peak", outcomes[name].values("peak_mb")[-1:], "MB", at_most=BASE_MB + WORKER_MB * workers)
        for name, (_, workers) in conversions.items()
    ]
    growth = workloads.row_count(many) / workloads.row_count(few)
    for job in ("convert", "read"):
        pair = (f"{job}, {MANY}x rows", job)
        per_row = [ratio / growth for ratio in ratios(outcomes, *pair)]
        figures.append(Figure(f"{job}, {MANY}x rows: growth of CPU per row", per_row, at_most=TIME_PER_ROW))
        figures.append(Figure(f"{job}, {MANY}x rows: growth of peak", ratios(outcomes, *pair, "peak_mb")[-1:]))
    return Section("scale", workload, METHOD, outcomes, figures, COLUMNS)


def _other_shapes(settings: Settings) -> Section:
    contenders = []
    for name, (columns, length) in GRIDS.items():
        rows = max(8, int(200e6 * settings.scale) // (8 * columns * length))  # As large as the workloads.
        source = workloads.grid(settings.cache, rows=rows, columns=columns, length=length)
        contenders.append(_convert(f"convert, {name}", source, 1, settings))
    return Section("scale", "lists of doubles", METHOD, measure("scale grid", contenders, settings), [], COLUMNS)


def _convert(name: str, source: Path, workers: int, settings: Settings) -> Contender:
    output = settings.scratch / f"{source.name}-by-{workers}"
    return Contender(name, "ours:convert", {"source": source, "output": output, "doubles": "exact", "workers": workers})
