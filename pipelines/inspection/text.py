"""The text that `describe` prints: a table of leaves, and rows' values."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

import pyarrow as pa

from seqcodecs import Spec
from seqcodecs.plan import Node, Plan, Role, Type

from .stats import Stats

_HEADINGS = ("column", "type", "shape", "nulls", "in record", "bytes", "lengths")
_BARS = "▁▂▃▄▅▆▇█"
_BINS = 10
_MAX_ITEMS, _MAX_LETTERS, _MAX_VALUES = 8, 60, 12


def printable(name: str) -> str:
    return name if name.isprintable() and name == name.strip() and name else repr(name)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def aligned(rows: Sequence[Sequence[str]], right: int | None = None) -> list[str]:
    """Columns of text, of which the one at `right` is set flush right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        return (cell.rjust if at == right else cell.ljust)(widths[at] + len(cell) - _width(cell))

    return ["  ".join(padded(at, cell) for at, cell in enumerate(row)).rstrip() for row in rows]


def percent(part: int, whole: int) -> str:
    """It never rounds to none or to all."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return "<0.1%" if part / whole < 0.001 else ">99.9%" if part / whole > 0.999 else f"{part / whole:.1%}"


def histogram(lengths: Counter[int]) -> str:
    """From the shortest to the longest. A bin that holds nothing is a dot."""
    if len(lengths) < 2:
        return f"all {min(lengths):,}" if lengths else "none seen"
    least, most = min(lengths), max(lengths)
    each = -(-(most - least + 1) // _BINS)  # Bins of unequal width would show a pattern that is not there.
    bins = [0] * ((most - least) // each + 1)
    for length, count in lengths.items():
        bins[(length - least) // each] += count
    bars = "".join(_BARS[(len(_BARS) * count - 1) // max(bins)] if count else "·" for count in bins)
    mean = sum(length * count for length, count in lengths.items()) / lengths.total()
    return f"{least:,} {bars} {most:,}  mean {mean:,.1f}"


def _leaf_bytes(plan: Plan, stats: Stats) -> Counter[int]:
    """A leaf is charged with all its keys, and the first leaf of a list or struct with that one's null positions."""
    sizes: Counter[int] = Counter()
    for key in plan.keys:
        if seen := stats.survey.keys.get(key.name):
            sizes[next(node.index for node in plan.subtree(plan.nodes[key.node]) if node.is_leaf)] += seen.bytes
    return sizes


def _nulls(leaf: Node, spec: Spec, stats: Stats) -> Iterator[str]:
    for node in (*(spec.plan.nodes[index] for index in leaf.lists), leaf):
        kind = "rows" if not node.depth else "lists" if node.type is Type.LIST else "values"
        if count := stats.nulls[node.index]:
            yield f"{percent(count, stats.entries[node.index])} of {kind}"
        elif node.id in spec.profile.nulls:
            yield f"allowed in {kind}"


def leaf_table(spec: Spec, stats: Stats) -> list[str]:
    """A line for each leaf, and one more for each further level that is ragged or has nulls."""
    plan, rows = spec.plan, list[Sequence[str]]([_HEADINGS])
    sizes = _leaf_bytes(plan, stats)
    total = sizes.total()
    in_feature_lists = {key.node for key in plan.keys if key.role is Role.VALUES and key.in_feature_lists}
    for leaf in plan.leaves:
        shape = spec.shape(leaf)
        ragged = [index for index, length in zip(leaf.lists, shape, strict=True) if length is None]
        cells = (
            [printable(leaf.name)],
            [str(leaf.arrow)],
            [f"[{', '.join(str(length or 'N') for length in shape)}]" if shape else "scalar"],
            list(_nulls(leaf, spec, stats)) or ["-"],
            ["features" if spec.layout.example else "feature_lists" if leaf.index in in_feature_lists else "context"],
            [percent(sizes[leaf.index], total) if total else "-"],
            [histogram(stats.lengths[index]) for index in ragged],
        )
        rows += zip_longest(*cells, fillvalue="")
    return aligned(rows, right=_HEADINGS.index("bytes"))


def show_value(value: pa.Scalar, room: int = _MAX_VALUES) -> str:
    """On one line, with long lists and strings shortened to about `room` values in all."""
    if not value.is_valid:
        return "null"
    if isinstance(value, pa.ExtensionScalar | pa.DictionaryScalar):
        return show_value(value.value, room)
    if isinstance(value, pa.StructScalar):
        each = max(room // len(value), 1)
        return "{" + ", ".join(f"{printable(name)}: {show_value(held, each)}" for name, held in value.items()) + "}"
    if isinstance(value, pa.ListScalar):
        nested = value.values.type.num_fields
        count = min(len(value), max(min(_MAX_ITEMS // (2 if nested else 1), room), 2))
        items = [show_value(item, room // count) for item in islice(value.values, count)]
        return f"[{', '.join(items + [f'... {len(value) - count:,} more'] * (count < len(value)))}]"
    if pa.types.is_temporal(value.type):  # Python's own types lack nanoseconds and far years.
        unit = value.type.unit if pa.types.is_duration(value.type) else ""
        try:
            return value.cast(pa.string()).as_py() + unit
        except pa.ArrowException:  # This machine does not know the time zone.
            return f"{value.value} ({value.type})"
    try:
        held = value.as_py()
    except UnicodeDecodeError:
        held = value.as_buffer().to_pybytes()
    if isinstance(held, str | bytes):
        start = held[:_MAX_LETTERS]
        text = json.dumps(start, ensure_ascii=not start.isprintable()) if isinstance(start, str) else repr(start)
        return text + (f"... {len(held) - len(start):,} more" if len(start) < len(held) else "")
    if value.type == pa.float32():
        return value.cast(pa.string()).as_py()  # The shortest digits that give this float32.
    return str(held).lower() if isinstance(held, bool) else str(held)


def show_row(table: pa.Table, row: int) -> list[str]:
    cells = [
        (printable(name), show_value(column[row]))
        for name, column in zip(table.schema.names, table.columns, strict=True)
    ]
    return [f"  {line}" for line in aligned(cells)]
