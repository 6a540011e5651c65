"""Show a run's results as text and as Markdown."""

import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from statistics import median

from benchmarks.results import Figure, Outcome, Section
from benchmarks.settings import Settings

COLUMNS = {
    "cpu": ("CPU s", ".3f"),
    "wall": ("wall s", ".3f"),
    "peak_mb": ("peak MB", ".0f"),
    "waiting": ("next s", ".4f"),
    "next_cpu": ("its CPU", ".4f"),
    "requests": ("requests", ".0f"),
    "round_trips": ("in a row", ".0f"),
}
LIBRARIES = ("pyarrow", "numpy", "tensorflow")


def text(section: Section) -> str:
    figures = [figure for figure in section.figures if figure.values]
    width = max(map(len, [*section.outcomes, *(figure.label for figure in figures)]), default=0)
    lines = [f"{section.suite}, {section.workload}: {section.method}"]
    lines.append(" " * (width + 2) + "".join(f"{COLUMNS[key][0]:>9}" for key in section.columns))
    lines += [f"  {name:<{width}}{_outcome(outcome, section.columns)}" for name, outcome in section.outcomes.items()]
    lines.append("")
    lines += [f"  {figure.label:<{width}}{_figure(figure)}" for figure in figures]
    return "\n".join(line.rstrip() for line in lines).rstrip() + "\n"


def _outcome(outcome: Outcome, columns: tuple[str, ...]) -> str:
    if outcome.error:
        return f"  FAILED: {outcome.error}"
    if outcome.cannot:
        return f"  cannot: {outcome.cannot}"
    if not outcome.samples:
        return f"  equal values  {outcome.note}"
    return "".join(f"{median(outcome.values(key)):9{COLUMNS[key][1]}}" for key in columns) + f"  {outcome.note}"


def _figure(figure: Figure) -> str:
    digits = {"x": 2, "%": 1}.get(figure.unit, 0)
    line = f"{median(figure.values):9.{digits}f} {figure.unit:<2}"
    spread = f"({min(figure.values):.{digits}f} to {max(figure.values):.{digits}f})" if len(figure.values) > 1 else ""
    if figure.met is None:
        return f"{line} {spread}"
    goal = f"at least {figure.at_least:g}" if figure.at_least is not None else f"at most {figure.at_most:g}"
    return f"{line} {spread:<18} goal {goal}: {'met' if figure.met else 'MISSED'}"


def markdown(sections: Sequence[Section], settings: Settings) -> str:
    """Return the medians as a table with a column for each section, and then the conditions of the run."""
    rows = [["", *(f"`{section.workload}`" for section in sections)], ["---", *["---:"] * len(sections)]]
    for figures in zip(*(section.figures for section in sections), strict=True):
        rows.append([figures[0].label, *(rounded(median(each.values)) if each.values else "-" for each in figures)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{conditions(settings)}\n"


def rounded(value: float) -> str:
    return f"{value:,.{2 if value < 3 else 1 if value < 20 else 0}f}"


def conditions(settings: Settings) -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in LIBRARIES)
    return (
        f"Medians of {settings.repeats} rounds at scale {settings.scale:g}, on {os.cpu_count()} cores of"
        f" {_processor()}. Python {platform.python_version()}, {versions}."
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\s*: (.+)", info.read_text() if info.exists() else ""))
    # In a virtual machine, the name alone often does not tell the generation.
    return f"{fields['model name']} (family {fields['cpu family']})" if "model name" in fields else platform.machine()
