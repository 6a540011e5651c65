"""Converts Columns to the Python values that pyarrow's `to_pylist` gives. For a few rows, this is much faster."""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa

from seqcodecs.arrow.rebuild import build_array
from seqcodecs.columns import Columns
from seqcodecs.plan import Node, NodeId, Plan

_Converter = Callable[[Columns], list[Any]]  # Returns all entries of one node.

_NUMBERS = (pa.bool_(), pa.float32(), pa.float64())
_TIME_UNITS = {"s": timedelta(seconds=1), "ms": timedelta(milliseconds=1), "us": timedelta(microseconds=1)}


def make_row_converter(plan: Plan, categories: Mapping[NodeId, pa.Array]) -> Callable[[Columns], dict[str, Any]]:
    """Returns a function that gives the first row as a dict. It raises UnicodeDecodeError for a string not in UTF-8."""
    converters = [(node.field.name, _make_converter(plan, node, categories)) for node in plan.children[-1]]
    return lambda columns: {name: convert(columns)[0] for name, convert in converters}


def _make_converter(plan: Plan, node: Node, categories: Mapping[NodeId, pa.Array]) -> _Converter:
    index, type_ = node.index, node.field.type
    children = plan.children.get(index, [])

    def through_arrow(columns: Columns) -> list[Any]:
        return build_array(columns, node, categories).to_pylist()

    convert: _Converter
    if pa.types.is_integer(type_) or type_ in _NUMBERS:
        convert = partial(_numbers, index)
    elif type_ in (pa.string(), pa.large_string()):
        convert = partial(_strings, index)
    elif isinstance(type_, pa.TimestampType) and type_.tz in (None, "UTC") and type_.unit in _TIME_UNITS:
        convert = partial(_timestamps, index, pa.scalar(0, type_).as_py(), _TIME_UNITS[type_.unit])
    elif isinstance(type_, pa.MapType):
        keys, items = (_make_converter(plan, child, categories) for child in plan.children[children[0].index])
        convert = partial(_lists, index, lambda columns: list(zip(keys(columns), items(columns), strict=True)))
    elif isinstance(type_, pa.ListType | pa.LargeListType):
        convert = partial(_lists, index, _make_converter(plan, children[0], categories))
    elif isinstance(type_, pa.StructType) and children:
        fields = [_make_converter(plan, child, categories) for child in children]
        convert = partial(_structs, [child.field.name for child in children], fields)
    else:
        return through_arrow

    def with_nulls(columns: Columns) -> list[Any]:
        nulls = columns.nodes[index].nulls
        if nulls is None:
            return convert(columns)
        if not node.field.nullable:
            return through_arrow(columns)
        entries: list[Any] = convert(columns)
        for position in nulls.nonzero()[0].tolist():
            entries[position] = None
        return entries

    return with_nulls


def _numbers(index: int, columns: Columns) -> list[Any]:
    return columns.nodes[index].values.tolist()


def _timestamps(index: int, epoch: datetime, unit: timedelta, columns: Columns) -> list[datetime]:
    return [epoch + value * unit for value in columns.nodes[index].values.tolist()]


def _strings(index: int, columns: Columns) -> list[str]:
    column = columns.nodes[index]
    text = column.text.tobytes()
    return [text[start:stop].decode() for start, stop in pairwise(column.offsets.tolist())]


def _lists(index: int, convert_elements: _Converter, columns: Columns) -> list[list[Any]]:
    elements, offsets = convert_elements(columns), columns.nodes[index].offsets
    if len(offsets) == 2:
        return [elements]
    return [elements[start:stop] for start, stop in pairwise(offsets.tolist())]


def _structs(names: list[str], fields: list[_Converter], columns: Columns) -> list[dict[str, Any]]:
    entries = zip(*[convert(columns) for convert in fields], strict=True)
    return [dict(zip(names, values, strict=True)) for values in entries]
