"""Formats the table of leaves, and the values of rows, as text for a terminal."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

import numpy as np
import pyarrow as pa

from seqcodecs import Spec
from seqcodecs.plan import Node, Plan, Role, Type
from seqcodecs.schema import arrow_types
from seqcodecs.schema.folding import format_shape
from seqrecords.inspection.stats import Stats
from seqrecords.inspection.values import MAX_COUNTED_BYTES, NumberStats, StringStats

_HEADINGS = ("column", "type", "shape", "nulls", "in record", "bytes", "lengths")
_BARS = "▁▂▃▄▅▆▇█"
_MAX_BINS = 10  # The maximum number of bars in a histogram.

# Limits on how much of a value is shown.
_MAX_LIST_ITEMS = 8
_MAX_STRING_LENGTH = 60
_MAX_VALUES = 12  # Counts the values in all lists and structs of one column of a row.
_MAX_FREQUENT_VALUES = 3


def format_leaf_table(spec: Spec, stats: Stats) -> list[str]:
    """Returns a table with a line for each leaf, and one more for each further level that is ragged or has nulls."""
    plan = spec.plan
    rows: list[Sequence[str]] = [_HEADINGS]
    leaf_bytes = _count_leaf_bytes(spec.without_casts().plan, stats)
    total_bytes = leaf_bytes.total()
    in_feature_lists = {key.node for key in plan.keys if key.role is Role.VALUES and key.in_feature_lists}
    for leaf in plan.leaves:
        shape = spec.shape(leaf)
        ragged_lists = [index for index, length in zip(leaf.lists, shape, strict=True) if length is None]
        if spec.layout.example:
            record_field = "features"
        elif leaf.index in in_feature_lists:
            record_field = "feature_lists"
        else:
            record_field = "context"
        cells = (  # For each heading, the lines of its cell.
            [printable(leaf.name)],
            [str(leaf.arrow)],
            [format_shape(shape) if shape else "scalar", *_format_tensor_shapes(leaf, plan)],
            list(_format_nulls(leaf, spec, stats)) or ["-"],
            [record_field],
            [format_percent(leaf_bytes[leaf.index], total_bytes) if total_bytes else "-"],
            [_format_histogram(stats.lengths[index]) for index in ragged_lists],
        )
        rows += zip_longest(*cells, fillvalue="")
    return align_columns(rows, right_aligned=_HEADINGS.index("bytes"))


def _format_tensor_shapes(leaf: Node, plan: Plan) -> Iterator[str]:
    """Yields the shape that a tensor type declares. Its values are a flat list, unless a user folds it."""
    type_ = plan.nodes[leaf.parent].field.type if leaf.lists else None
    if isinstance(type_, pa.FixedShapeTensorType):
        yield f"tensor {format_shape(type_.shape)}"


def _count_leaf_bytes(plan: Plan, stats: Stats) -> Counter[int]:
    """Returns the bytes of all keys of each leaf. The null positions of a list or struct count for its first leaf."""
    leaf_bytes: Counter[int] = Counter()
    for name, placement in plan.placements.items():
        sizes = [stats.survey.keys[key].bytes for key in placement.keys if key in stats.survey.keys]
        leaf_bytes[plan.by_name[name][-1].index] = sum(sizes)
    placed_nodes = {plan.by_name[name][-1].index for name, placement in plan.placements.items() if placement.keys}
    for key in plan.keys:
        if key.node in placed_nodes:
            continue
        if key_stats := stats.survey.keys.get(key.name):
            first_leaf = next(node for node in plan.subtree(plan.nodes[key.node]) if node.is_leaf)
            leaf_bytes[first_leaf.index] += key_stats.bytes
    return leaf_bytes


def _format_nulls(leaf: Node, spec: Spec, stats: Stats) -> Iterator[str]:
    """Yields a line for each level that has or allows nulls, from the outermost list to the leaf."""
    lists = [spec.plan.nodes[index] for index in leaf.lists]
    for node in (*lists, leaf):
        if not node.depth:
            level = "rows"
        elif node.type is Type.LIST:
            level = "lists"
        else:
            level = "values"
        if null_count := stats.nulls[node.index]:
            yield f"{format_percent(null_count, stats.entries[node.index])} of {level}"
        elif node.id in spec.profile.nulls:
            yield f"allowed in {level}"


def _format_histogram(lengths: Counter[int]) -> str:
    """Returns a one-line histogram of list lengths, from the shortest to the longest. An empty bin is a dot."""
    if len(lengths) < 2:
        return f"all {min(lengths):,}" if lengths else "none seen"
    shortest, longest = min(lengths), max(lengths)
    # The width is rounded up to an integer, because bins of unequal width would show a pattern that is not in the data.
    bin_width = (longest - shortest) // _MAX_BINS + 1
    bins = [0] * ((longest - shortest) // bin_width + 1)
    for length, count in lengths.items():
        bins[(length - shortest) // bin_width] += count
    bars = "".join(_BARS[(len(_BARS) * count - 1) // max(bins)] if count else "·" for count in bins)
    mean = sum(length * count for length, count in lengths.items()) / lengths.total()
    return f"{shortest:,} {bars} {longest:,}  mean {mean:,.1f}"


def format_value_table(spec: Spec, stats: Stats) -> list[str]:
    """Returns a table with the range and the mean of each leaf, or its most frequent values."""
    rows = [("column", "values")]
    for leaf in spec.plan.leaves:
        values = stats.values[leaf.index]
        facts = _format_strings(leaf, values) if isinstance(values, StringStats) else _format_numbers(leaf, values)
        rows.append((printable(leaf.name), ", ".join(facts) or "none seen"))
    return align_columns(rows)


def _format_strings(leaf: Node, stats: StringStats) -> Iterator[str]:
    values, counts = stats.most_frequent(_MAX_FREQUENT_VALUES)
    if leaf.arrow in arrow_types.STRINGS:
        values = values.view(pa.large_string())
    length = 0
    for value, count in zip(values, counts.tolist(), strict=True):
        text = format_value(value)
        yield f"{text} {format_percent(count, stats.count)}"
        length += len(text)
        if length > _MAX_STRING_LENGTH:  # More would make the line too long.
            break
    if stats.too_long:
        yield f"{format_percent(stats.too_long, stats.count)} are longer than {MAX_COUNTED_BYTES} bytes"
    elif stats.count and not len(values):
        yield "no value is frequent"


def _format_numbers(leaf: Node, stats: NumberStats) -> Iterator[str]:
    if stats.count and leaf.arrow == pa.bool_():
        true_count = round(stats.mean * stats.count)
        yield f"true {format_percent(true_count, stats.count)}"
        yield f"false {format_percent(stats.count - true_count, stats.count)}"
    elif stats.count:
        digits = _digits_for_range(float(stats.minimum), float(stats.maximum))
        for label, number in {"min": stats.minimum, "mean": stats.mean, "max": stats.maximum}.items():
            if pa.types.is_temporal(leaf.arrow):
                ticks = min(max(round(number), int(stats.minimum)), int(stats.maximum))
                value = pa.array(np.array([ticks], f"int{leaf.arrow.bit_width}")).view(leaf.arrow)[0]
                yield f"{label} {format_value(value)}"
            elif isinstance(number, np.integer):
                yield f"{label} {number}"
            else:
                yield f"{label} {number:.{digits}g}"
    if stats.not_finite:
        yield f"{format_percent(stats.not_finite, stats.count + stats.not_finite)} are NaN or infinite"


def _digits_for_range(lowest: float, highest: float) -> int:
    """Returns 6 significant digits, or more if the first ones are the same in the whole range, as in 1e9 plus noise."""
    for digits in range(4, 16):
        if f"{lowest:.{digits}g}" != f"{highest:.{digits}g}":
            return digits + 2
    return 6


def format_percent(count: int, total: int) -> str:
    """Returns `count` as a percentage of `total`. It never rounds to 0% or 100%."""
    if count in (0, total):
        return "100%" if count else "0%"
    ratio = count / total
    if ratio < 0.001:
        return "<0.1%"
    if ratio > 0.999:
        return ">99.9%"
    return f"{ratio:.1%}"


def format_row(table: pa.Table, row: int) -> list[str]:
    """Returns an indented line for each column, with its name and its value in this row."""
    cells = [(printable(name), format_value(table[name][row])) for name in table.schema.names]
    return [f"  {line}" for line in align_columns(cells)]


def format_value(value: pa.Scalar, max_values: int = _MAX_VALUES) -> str:
    """Returns a value as one line. Long strings are shortened, and lists are cut to about `max_values` in total."""
    if not value.is_valid:
        return "null"
    if isinstance(value, pa.ExtensionScalar | pa.DictionaryScalar):
        return format_value(value.value, max_values)
    if isinstance(value, pa.StructScalar):
        values_per_field = max(max_values // len(value), 1)
        fields = [f"{printable(name)}: {format_value(child, values_per_field)}" for name, child in value.items()]
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, pa.ListScalar):
        return _format_list(value, max_values)
    if pa.types.is_temporal(value.type):  # Arrow formats these, since Python's types have no nanoseconds or far years.
        unit = value.type.unit if pa.types.is_duration(value.type) else ""
        try:
            return value.cast(pa.string()).as_py() + unit
        except pa.ArrowException:  # This machine does not know the time zone.
            return f"{value.value} ({value.type})"
    try:
        python_value = value.as_py()
    except UnicodeDecodeError:
        python_value = value.as_buffer().to_pybytes()
    if isinstance(python_value, str | bytes):
        return _format_string(python_value)
    if value.type == pa.float32():
        return value.cast(pa.string()).as_py()  # Arrow prints the fewest digits that identify this float32.
    return str(python_value).lower() if isinstance(python_value, bool) else str(python_value)


def _format_list(value: pa.ListScalar, max_values: int) -> str:
    is_nested = value.values.type.num_fields > 0
    max_items = _MAX_LIST_ITEMS // 2 if is_nested else _MAX_LIST_ITEMS
    max_items = max(min(max_items, max_values), 2)  # Two items are shown even if that exceeds `max_values`.
    count = min(len(value), max_items)
    items = [format_value(item, max_values // count) for item in islice(value.values, count)]
    if count < len(value):
        items.append(f"... {len(value) - count:,} more")
    return f"[{', '.join(items)}]"


def _format_string(value: str | bytes) -> str:
    prefix = value[:_MAX_STRING_LENGTH]
    text = json.dumps(prefix, ensure_ascii=not prefix.isprintable()) if isinstance(prefix, str) else repr(prefix)
    if len(prefix) < len(value):
        text += f"... {len(value) - len(prefix):,} more"
    return text


def printable(name: str) -> str:
    """Returns the name, or its `repr` if it is empty, has unprintable characters, or starts or ends with a space."""
    return name if name and name.isprintable() and name == name.strip() else repr(name)


def align_columns(rows: Sequence[Sequence[str]], right_aligned: int | None = None) -> list[str]:
    """Returns a line for each row, with the columns aligned. `right_aligned` is the index of a column, if any."""
    widths = [max(map(_display_width, column)) for column in zip(*rows, strict=True)]

    def pad(index: int, cell: str) -> str:
        padding = " " * (widths[index] - _display_width(cell))
        return padding + cell if index == right_aligned else cell + padding

    return ["  ".join(pad(index, cell) for index, cell in enumerate(row)).rstrip() for row in rows]


def _display_width(text: str) -> int:
    """Returns the width of a text in a terminal, where a wide character takes two cells and a combining one none."""
    if text.isascii():
        return len(text)
    width = 0
    for character in text:
        if unicodedata.east_asian_width(character) in ("W", "F"):
            width += 2
        elif not unicodedata.combining(character):
            width += 1
    return width
