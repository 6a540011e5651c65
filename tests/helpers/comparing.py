"""Compares Arrow tables bit for bit, as plain Python values, without using the code under test."""

import math
import struct
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class Bits(NamedTuple):
    """A float as its bits, so that NaN equals itself and -0.0 is not 0.0."""

    pattern: int
    width: int

    def __float__(self):
        return struct.unpack({16: "<e", 32: "<f", 64: "<d"}[self.width], self.bytes())[0]

    def __repr__(self):
        return f"{float(self)}<{self.pattern:x}>"

    def bytes(self):
        return self.pattern.to_bytes(self.width // 8, "little")


def stored_type(type_):
    if isinstance(type_, pa.BaseExtensionType):
        return stored_type(type_.storage_type)
    return stored_type(type_.value_type) if pa.types.is_dictionary(type_) else type_


def plain_values(array):
    """Returns an array's values as a Python list.

    Floats become Bits, temporals and unscaled decimals become ints, and strings become bytes. A map becomes a list of
    dicts with "key" and "value".
    """
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in plain_values(chunk)]
    if isinstance(array, pa.ExtensionArray):
        return plain_values(array.storage)
    if isinstance(array, pa.DictionaryArray):
        values = plain_values(array.dictionary)
        return [None if index is None else values[index] for index in array.indices.to_pylist()]
    if array.null_count == len(array):
        return [None] * len(array)
    valid = array.is_valid().to_pylist()
    return [value if real else None for value, real in zip(_slots(array), valid, strict=True)]


def _slots(array):
    type_ = array.type
    if pa.types.is_struct(type_):
        fields = {field.name: plain_values(array.field(at)) for at, field in enumerate(type_)}
        return [{name: values[row] for name, values in fields.items()} for row in range(len(array))]
    if type_.num_fields:
        elements = plain_values(array.values)
        if pa.types.is_map(type_):
            elements = [dict(zip(("key", "value"), entry.values(), strict=True)) for entry in elements]
        if pa.types.is_fixed_size_list(type_):
            starts, sizes = (array.offset + np.arange(len(array))) * type_.list_size, [type_.list_size] * len(array)
        else:
            offsets = array.offsets.to_pylist()
            starts, sizes = (
                offsets[: len(array)],
                array.sizes.to_pylist() if "view" in type(array).__name__.lower() else np.diff(offsets),
            )
        return [elements[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    if pa.types.is_floating(type_) or pa.types.is_temporal(type_) or pa.types.is_decimal(type_):
        width, data = type_.byte_width, array.buffers()[1].to_pybytes()
        cells = [data[at * width : (at + 1) * width] for at in range(array.offset, array.offset + len(array))]
        if not pa.types.is_floating(type_):
            return [int.from_bytes(cell, "little", signed=True) for cell in cells]
        floats = [Bits(int.from_bytes(cell, "little"), 8 * width) for cell in cells]
        # The format keeps the payload of a NaN only for doubles.
        any_nan = {2: Bits(0x7E00, 16), 4: Bits(0x7FC00000, 32)}.get(width)
        return [any_nan if any_nan and math.isnan(float(bits)) else bits for bits in floats]
    is_text = type_ in (pa.string(), pa.large_string(), pa.string_view())
    return (array.cast(pa.large_binary()) if is_text else array).to_pylist()


def plain_rows(table):
    columns = [plain_values(column) for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def assert_same_table(found, expected):
    """Checks that the types and rows are equal, and that ordered dictionaries have the same order of categories."""
    found.validate(full=True)
    assert found.schema == expected.schema, f"{found.schema}\nis not\n{expected.schema}"
    assert found.num_rows == expected.num_rows, f"{found.num_rows} rows are not {expected.num_rows}"
    for name, ours, theirs in zip(found.column_names, found.columns, expected.columns, strict=True):
        for row, (a, b) in enumerate(zip(plain_values(ours), plain_values(theirs), strict=True)):
            assert a == b, f"row {row}, column {name}: {a} is not {b}"
        if getattr(ours.type, "ordered", False) and found.num_rows:
            a, b = (plain_values(next(c for c in column.chunks if len(c)).dictionary) for column in (ours, theirs))
            assert a == b, f"column {name}: the categories {a} are not {b}"
