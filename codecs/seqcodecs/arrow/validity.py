"""Refuses values that their own Arrow type forbids. Writers produce them, but their records would not read back."""

import shlex

import numpy as np
import pyarrow as pa

from seqcodecs.arrow.rebuild import find_long_decimal, refuse_forbidden_nulls
from seqcodecs.columns import Column, Columns
from seqcodecs.errors import RowError
from seqcodecs.plan import Node, Type
from seqcodecs.schema.arrow_types import STRINGS, UNITS_PER_SECOND

_SECONDS_PER_DAY = 86_400


def refuse_invalid(columns: Columns) -> None:
    """Raises a RowError if the columns, which came from `flatten`, could not be rebuilt as valid Arrow arrays."""
    for node, column in zip(columns.plan.nodes, columns.nodes, strict=True):
        if column.nulls is not None:
            refuse_forbidden_nulls(columns, node)
        if node.is_leaf and not node.is_number and (found := _find_invalid(node, column)):
            entry, cause, other_type = found
            remedy = f"keep it with --types {shlex.quote(f'{node.name}={other_type}')}"
            raise RowError(columns.row_of(node, entry), node.name, f"{cause}; {remedy}")


def find_invalid_text(column: Column) -> int | None:
    """Returns the first entry of a column of strings that is not UTF-8, or None."""
    if column.text[: column.offsets[-1]].max(initial=0) < 128:  # This is several times faster for short strings.
        return None
    buffers = [None, pa.py_buffer(column.offsets), pa.py_buffer(column.text)]
    try:
        pa.Array.from_buffers(pa.large_string(), len(column.offsets) - 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return next(i for i, value in enumerate(column.strings()) if value.decode(errors="replace").encode() != value)
    return None


def _find_invalid(leaf: Node, column: Column) -> tuple[int, str, str] | None:
    """Returns the first invalid entry, what is wrong with it, and a type that can hold it."""
    type_ = leaf.arrow
    if leaf.type is Type.BYTES:
        entry = find_invalid_text(column) if type_ in STRINGS else None
        return None if entry is None else (entry, "its bytes are not UTF-8 text", "binary")
    if leaf.type is Type.DECIMAL:
        # Only the digits can tell about a value that is near the limit.
        is_far_below = np.abs(column.values).max(initial=0) < 0.99 * 10.0 ** (type_.precision - type_.scale)
        if is_far_below or (entry := find_long_decimal(column, type_)) is None:
            return None
        return entry, f"{column.strings()[entry].decode()} has more digits than its type {type_} allows", "string"
    if pa.types.is_time(type_):
        invalid = (column.values < 0) | (column.values >= _SECONDS_PER_DAY * UNITS_PER_SECOND[type_.unit])
    elif pa.types.is_date64(type_):
        invalid = column.values % (_SECONDS_PER_DAY * 1000) != 0
    else:
        return None
    if not invalid.any():
        return None
    entry = int(invalid.argmax())
    return entry, f"{column.values[entry]} is not a valid {type_}", "int64"
