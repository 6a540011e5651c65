"""Compares reading records with the formats that people would pick instead, each read by its own library."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import environments
from benchmarks.contenders.formats.cases import BATCH_SIZE, SCATTERED_ROWS
from benchmarks.environments import Environment
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Outcome, Section, ratios
from benchmarks.settings import Settings


class Tool(NamedTuple):
    module: str  # In benchmarks.contenders.formats.
    environment: Environment | None
    note: str = ""


OURS, DATASETS = "ours", "Hugging Face datasets"
NO_CHECKSUMS = "less work: checks no checksums"
TOOLS = {
    OURS: Tool("records", None),
    "Arrow file": Tool("arrow_file", None, NO_CHECKSUMS),
    DATASETS: Tool("hugging_face", environments.DATASETS, NO_CHECKSUMS),
    "Lance": Tool("lance_dataset", environments.LANCE, NO_CHECKSUMS),
}
CASES = {"shuffled": "shuffled epoch", "row": "single rows", "listed": "list of rows", "columns": "two columns"}
FIRST_ROWS = f"first single rows after load, {OURS}"

MAX_ROW_MICROSECONDS = 200
TABLE_SHARE = 0.5
SAMPLE_SECONDS = 0.6
METHOD = (
    f"half the rows, with exact doubles, already open and in the page cache. An epoch and a list of {SCATTERED_ROWS:,}"
    f" random rows give NumPy batches of {BATCH_SIZE}. As many single rows give Python values."
    " Ratios are of CPU seconds."
)


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        # The other tables have few columns.
        cases = {case: label for case, label in CASES.items() if case != "columns" or workload == "clicks"}
        contenders = _contenders(workload, cases, settings)
        outcomes = measure(f"formats {workload}", contenders, settings, seconds=SAMPLE_SECONDS)
        yield Section("formats", workload, METHOD, outcomes, _figures(outcomes))


def _contenders(workload: str, cases: dict[str, str], settings: Settings) -> list[Contender]:
    source = settings.table(workload, times=TABLE_SHARE)
    folders: dict[str, Path] = {name: settings.scratch / f"{workload}-{tool.module}" for name, tool in TOOLS.items()}
    folders[OURS], _ = converted(source, "exact", settings)
    first_rows = Contender(
        FIRST_ROWS, "formats.records:first_rows", {"source": source, "folder": folders[OURS]}, process=OURS
    )
    return [first_rows] + [
        Contender(
            f"{label}, {name}",
            f"formats.{tool.module}:trial",
            {"source": source, "folder": folders[name], "case": case},
            tool.environment,
            tool.note,
            cannot="has no type for maps" if (name, workload) == (DATASETS, "deep") else "",
            process=name,
        )
        for case, label in cases.items()
        for name, tool in TOOLS.items()
    ]


def _figures(outcomes: dict[str, Outcome]) -> list[Figure]:
    figures = [
        Figure(f"{label}, as fast as {name}", ratios(outcomes, f"{label}, {name}", f"{label}, {OURS}"))
        for label in CASES.values()
        for name in TOOLS
        if name != OURS
    ]
    for label, name in {"CPU for data[i]": f"{CASES['row']}, {OURS}", "the same, just after load": FIRST_ROWS}.items():
        microseconds = [1e6 * each["cpu"] / each["rows"] for each in outcomes[name].samples]
        figures.append(Figure(label, microseconds, "us", at_most=MAX_ROW_MICROSECONDS))
    for name in TOOLS:
        if outcome := outcomes.get(f"{CASES['shuffled']}, {name}"):
            figures.append(Figure(f"on disk, {name}", outcome.values("disk_mb")[:1], "MB"))
    return figures
