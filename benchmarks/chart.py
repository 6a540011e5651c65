"""Draw the speed-ups of the suite `headline` as one chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import rounded
from benchmarks.results import Section
from benchmarks.suites.headline import SPEED_UPS

FASTER, SLOWER = "#0072b2", "#d55e00"


def draw(sections: Sequence[Section], caption: str, path: Path) -> None:
    panels = {
        speed_up.label: {
            section.workload: next(each.values for each in section.figures if each.label == speed_up.label)
            for section in sections
        }
        for speed_up in SPEED_UPS
    }
    ratios = [ratio for panel in panels.values() for repeats in panel.values() for ratio in repeats]
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(2, 3, sharey=True).flat, panels.items(), strict=True):
        axes.set_title(title.replace("`", ""), fontsize=10)
        # All panels have the same scale, with room for the labels.
        _draw_panel(axes, panel, min(0.5, *ratios) / 2.5, max(2, *ratios) * 2.5)
    figure.suptitle("How many times as fast seqrecords reads, in CPU time. In the grey area, the other tool is faster.")
    figure.supxlabel(caption, fontsize=8)
    # Store text as text, not as paths, and make the file reproducible.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seqrecords"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, panel: Mapping[str, list[float]], low: float, high: float) -> None:
    axes.axvspan(low, 1, color="#f0f0f0")
    for row, ratios in enumerate(panel.values()):
        if ratios:
            middle = median(ratios)
            axes.barh(row, middle - 1, 0.7, left=1, color=FASTER if middle >= 1 else SLOWER)
            axes.hlines(row, min(ratios), max(ratios), color="black", linewidth=0.8)
            end, gap, side = (max(ratios), 3, "left") if middle >= 1 else (min(ratios), -3, "right")
            axes.annotate(rounded(middle), (end, row), (gap, 0), textcoords="offset points", ha=side, va="center")
    axes.set_xscale("log")
    axes.set_xticks([0.1, 1, 10], ["0.1x", "1x", "10x"])
    axes.set_yticks(range(len(panel)), list(panel))
    axes.set(xlim=(low, high), ylim=(len(panel) - 0.5, -0.5))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
