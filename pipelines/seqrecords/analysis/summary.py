"""Formats the summary of an analysis: how much of each column has an id, and the figures of the others."""

from collections.abc import Mapping, Sequence

from seqcodecs import Preprocessor
from seqrecords.analysis.scan import Tally
from seqrecords.inspection.text import align_columns, format_percent, printable
from seqrecords.reporting import pluralize
from seqrecords.tally.moments import Moments


def format_summary(
    new: Preprocessor,
    old: Preprocessor,
    tally: Tally,
    covered: Mapping[str, int],
    moments: Mapping[str, Moments],
    seconds: float,
) -> str:
    """`covered` says how many values of each counted leaf have an id."""
    old_sizes = {vocabulary.leaves[0]: len(vocabulary.values) for vocabulary in old.vocabularies}
    counted = [["column", "values", "distinct", "vocabulary", "covered"]]
    for vocabulary in new.vocabularies:
        size = f"{len(vocabulary.values):,}"
        if vocabulary.leaves[0] in old_sizes:
            size += f" ({len(vocabulary.values) - old_sizes[vocabulary.leaves[0]]:,} new)"
        for name in filter(covered.__contains__, vocabulary.leaves):
            table = tally.counts[name]
            values = int(table.counts.sum())
            coverage = format_percent(covered[name], values) if values else "-"
            counted.append([printable(name), f"{values:,}", f"{len(table.values):,}", size, coverage])
    measured = [["column", "values", "left out", "width", "mean", "std"]]
    for scaling in new.scalings:
        counts = ["kept", "-"]
        if scaling.leaf in moments:
            values = int(moments[scaling.leaf].count.sum())
            counts = [f"{values:,}", f"{tally.entries[scaling.leaf] - values:,}"]
        figures = map(_format_range, (scaling.means, scaling.deviations))
        measured.append([printable(scaling.leaf), *counts, str(scaling.width or "-"), *figures])
    tables = ["\n".join(align_columns(rows)) for rows in (counted, measured) if len(rows) > 1]
    return "\n\n".join([f"Analyzed {pluralize(tally.rows, 'row')} ({seconds:.1f} s).", *tables])


def _format_range(numbers: Sequence[float]) -> str:
    lowest, highest = f"{min(numbers):.6g}", f"{max(numbers):.6g}"
    return lowest if lowest == highest else f"{lowest} to {highest}"
