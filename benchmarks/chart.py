"""Draw the main ratios of a run as one chart: `python -m benchmarks.chart`."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from benchmarks.settings import CHECKOUT
from benchmarks.workloads import WORKLOADS

COLOURS = dict(zip(WORKLOADS, ["#0072b2", "#e69f00", "#009e73"], strict=True))
BAR = 0.28
FORMATS = ("Arrow file", "Lance", "Vortex", "ArrayRecord")

# For each panel, the name of each row, and the suite and label of its figure. Hugging Face datasets is left out,
# since it reads an Arrow file. So are the peers that run Python code for each value, since they are much slower.
PANELS = {
    "Converting": {
        "tfx-bsl": ("write", "convert to float32, as fast as tfx-bsl"),
        "Spark jar, against --engine spark": ("jar", "--engine spark, as fast as the jar"),
        "Spark jar, against spark.write": ("jar", "spark.write, as fast as the jar"),
    },
    "A Python loop, against stock tf.data": {
        "Padded NumPy, batches of 256": ("loop", "padded 256, NumPy, as fast as stock tf.data"),
        "Padded tensors, batches of 256": ("loop", "padded 256, to_tensorflow, as fast as stock tf.data"),
        "Padded tensors, batches of 32": ("loop", "padded 32, to_tensorflow, as fast as stock tf.data"),
        "Ragged tensors, batches of 256": ("loop", "ragged 256, to_tensorflow, as fast as stock tf.data"),
    },
    **{
        title: {peer: ("formats", f"{case}, as fast as {peer}") for peer in FORMATS}
        for title, case in {
            "A shuffled epoch": "shuffled epoch",
            "An epoch of two columns": "two columns",
            "1,000 rows by a list": "list of rows",
            "1,000 single rows": "single rows",
        }.items()
    },
}
Rows = dict[str, dict[str, list[float]]]  # The repeats of each ratio, by row and workload.


def panels(results: dict[str, Any]) -> dict[str, Rows]:
    """Return the panels and rows that the results have figures for."""
    figures: dict[tuple[str, str], dict[str, list[float]]] = {}
    for section in results["sections"]:
        for figure in section["figures"]:
            if figure["values"]:
                figures.setdefault((section["suite"], figure["label"]), {})[section["workload"]] = figure["values"]
    found = {
        title: {name: figures[key] for name, key in rows.items() if key in figures} for title, rows in PANELS.items()
    }
    return {title: rows for title, rows in found.items() if rows}


def draw(results: dict[str, Any], path: Path) -> None:
    shown = panels(results)
    lines = (len(shown) + 1) // 2
    figure = Figure(figsize=(10, 0.9 + 2.3 * lines), layout="constrained")
    ratios = [ratio for rows in shown.values() for row in rows.values() for each in row.values() for ratio in each]
    for index, (title, rows) in enumerate(shown.items()):
        axes = figure.add_subplot(lines, 2, index + 1)
        axes.set_title(title, fontsize=10)
        # All panels have the same scale, with room for the labels.
        _draw_panel(axes, rows, min(0.5, *ratios) / 5, max(2, *ratios) * 3)
    machine = results["machine"]
    figure.suptitle("How many times as fast seqrecords is. In the grey area, the other tool is faster.", fontsize=12)
    figure.legend(
        handles=[Patch(color=colour, label=workload) for workload, colour in COLOURS.items()],
        title=f"Median and range of {results['repeats']} repeats at scale {results['scale']:g}. CPU seconds, but wall"
        f" seconds in Spark. {machine['processor']}, {machine['cores']} cores.",
        loc="outside lower center",
        ncols=len(COLOURS),
        frameon=False,
        fontsize=9,
        title_fontsize=8,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    # Store text as text, not as paths, and make the file reproducible.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seqrecords"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, rows: Rows, low: float, high: float) -> None:
    axes.axvspan(low, 1, color="#f0f0f0")
    for row, by_workload in enumerate(rows.values()):
        for place, workload in enumerate(present := [each for each in WORKLOADS if each in by_workload]):
            ratios = by_workload[workload]
            y, middle = row + BAR * (place - (len(present) - 1) / 2), median(ratios)
            # Bars start at 1, so a bar that points left means that the peer is faster.
            axes.barh(y, middle - 1, BAR * 0.9, left=1, color=COLOURS[workload])
            axes.hlines(y, min(ratios), max(ratios), color="black", linewidth=0.8)
            end, gap, side = (max(ratios), 3, "left") if middle >= 1 else (min(ratios), -3, "right")
            label = f"{middle:.1f}x" if middle >= 1 else f"{middle:.2g}x"
            axes.annotate(label, (end, y), (gap, 0), textcoords="offset points", ha=side, va="center", fontsize=8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.001, 0.01, 0.1, 1, 10, 100) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], fontsize=8)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), [name.replace(", ", ",\n") for name in rows], fontsize=9)
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.5, -0.5))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("--results", type=Path, default=CHECKOUT / ".cache" / "results.json", metavar="FILE")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "docs" / "speed.svg", metavar="FILE")
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"{arguments.results} does not exist; run `python -m benchmarks` first")
    results = json.loads(arguments.results.read_text())
    if not panels(results):
        parser.error(f"{arguments.results} has no ratio against a peer; run the write, jar, loop or formats suite")
    draw(results, arguments.output)


if __name__ == "__main__":
    main()
