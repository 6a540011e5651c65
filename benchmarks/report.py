"""Show a run's results as text, and store them as JSON."""

import json
import os
import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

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
LIBRARIES = {"seqrecords", "pyarrow", "numpy", "tensorflow", "tensorflow_cpu", "tensorflow-cpu"}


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


def earlier_sections(path: Path, scale: float, repeats: int) -> list[dict[str, Any]]:
    """Return the sections in a file of results. Raise ValueError if they were measured under other conditions."""
    if not path.exists():
        return []
    document = json.loads(path.read_text())
    for key, value in _conditions(scale, repeats).items():
        if document.get(key) != value:
            raise ValueError(f"it has {key} {document.get(key)}, and this run has {value}")
    return document["sections"]


def save(path: Path, section: Section, settings: Settings) -> None:
    """Add a section to the file of results. It replaces an earlier one of the same suite and workload."""
    sections = [*earlier_sections(path, settings.scale, settings.repeats), asdict(section)]
    latest = {(each["suite"], each["workload"]): each for each in sections}
    document = _conditions(settings.scale, settings.repeats) | {"sections": list(latest.values())}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")  # An interrupted write must not damage the earlier results.
    draft.write_text(json.dumps(document, indent=1) + "\n")
    draft.replace(path)


def _conditions(scale: float, repeats: int) -> dict[str, Any]:
    return {
        "machine": {"processor": _processor(), "cores": os.cpu_count(), "system": platform.system()},
        "versions": {"python": platform.python_version()}
        | {each.name: each.version for each in metadata.distributions() if each.name in LIBRARIES},
        "scale": scale,
        "repeats": repeats,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
