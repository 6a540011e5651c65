"""Draw the headline ratios of a run as one chart: `python -m benchmarks.chart`."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.settings import CHECKOUT
from benchmarks.workloads import WORKLOADS

COLOURS = dict(zip(WORKLOADS, ["#0072b2", "#e69f00", "#009e73"], strict=True))
BAR = 0.27


def headlines(results: dict[str, Any]) -> dict[str, dict[str, list[float]]]:
    """Return the repeats of each headline ratio, by label and workload."""
    found: dict[str, dict[str, list[float]]] = {}
    for section in results["sections"]:
        for figure in section["figures"]:
            if figure["headline"] and figure["values"]:
                found.setdefault(figure["label"], {})[section["workload"]] = figure["values"]
    return found


def draw(results: dict[str, Any], path: Path) -> None:
    rows = headlines(results)
    figure = Figure(figsize=(9, 1.3 + 0.55 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = {}
    for row, by_workload in enumerate(rows.values()):
        for place, (workload, ratios) in enumerate(by_workload.items()):
            y, middle = row + BAR * (place - (len(by_workload) - 1) / 2), median(ratios)
            # Bars start at 1, so a bar that points left means that the peer is faster.
            bars[workload] = axes.barh(y, middle - 1, BAR * 0.9, left=1, color=COLOURS[workload])
            axes.hlines(y, min(ratios), max(ratios), color="black", linewidth=0.8)
            end = (max(1, *ratios), y)
            axes.annotate(f"{middle:.1f}x", end, (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), [label.replace(", as fast as ", " vs ") for label in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    machine = results["machine"]
    axes.set_xlabel(
        f"Median and range of {results['repeats']} repeats at scale {results['scale']:g}; "
        f"CPU seconds, but wall seconds in Spark\n{machine['processor']}, {machine['cores']} cores",
        fontsize=8,
    )
    figure.suptitle("seqrecords: times as fast as each peer")
    figure.legend(
        list(bars.values()), list(bars), loc="outside upper right", ncols=len(bars), frameon=False, fontsize=8
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    # Store text as text, not as paths, and make the file reproducible.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seqrecords"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("--results", type=Path, default=CHECKOUT / ".cache" / "results.json", metavar="FILE")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "docs" / "speed.svg", metavar="FILE")
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"{arguments.results} does not exist; run `python -m benchmarks` first")
    results = json.loads(arguments.results.read_text())
    if not headlines(results):
        parser.error(f"{arguments.results} has no ratio against a peer; run the write, jar or read suite")
    draw(results, arguments.output)


if __name__ == "__main__":
    main()
