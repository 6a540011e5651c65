"""A slow, simple implementation of the documented record layout. It uses protobuf, and nothing from seqrecords."""

import math
import struct
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import pyarrow as pa

from tests.helpers.comparing import Bits, plain_rows, stored_type
from tests.helpers.messages import Example, Feature, FeatureList, FeatureLists, Features, SequenceExample


def records(table, *, doubles="exact", sequence=(), record="sequence-example"):
    """Returns the serialized record of each row."""
    found = []
    for row in plain_rows(table):
        writer = _Writer(doubles == "exact", record == "example")
        for column in table.schema:
            writer.node(column.name, column.type, 0, row[column.name], 1 if column.name in sequence else 2)
        found.append(writer.serialized())
    return found


def children(name, type_):
    """Returns (name, type, field name) for each child of a node. The field name is None for a list's element."""
    type_ = stored_type(type_)
    if pa.types.is_struct(type_):
        return [(f"{name}.{child.name}", child.type, child.name) for child in type_]
    if pa.types.is_map(type_):
        return [(name, pa.struct({"key": type_.key_type, "value": type_.item_type}), None)]
    return [(name, type_.value_type, None)] if type_.num_fields else []


def entries(nest, depth):
    """Flattens `depth` levels of lists into one list of entries."""
    return [entry for inner in nest for entry in entries(inner, depth - 1)] if depth else [nest]


def child_values(nest, depth, key):
    """Returns a child's values, given its parent's. A null list is empty, and the fields of a null struct are null."""
    if depth:
        return [child_values(inner, depth - 1, key) for inner in nest]
    if key is None:
        return nest or []
    return None if nest is None else nest[key]


@dataclass
class _Writer:
    exact: bool
    example: bool
    context: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)

    def node(self, name, type_, depth, nest, stepped_from, absent=False):
        inner = children(name, type_)
        nulls = [position for position, entry in enumerate(entries(nest, depth)) if entry is None]
        if nulls and (depth or inner):
            self.context[f"{name}#null{depth}"] = _ints(nulls)
        absent = absent or (not depth and nest is None)
        for child, child_type, key in inner:
            self.node(child, child_type, depth + (key is None), child_values(nest, depth, key), stepped_from, absent)
        if not inner and not absent:
            self.leaf(name, stored_type(type_), depth, nest, depth >= stepped_from and not self.example)

    def leaf(self, name, type_, depth, nest, in_feature_lists):
        if in_feature_lists:
            self.steps[name] = [_values(type_, entries(step, depth - 1)) for step in nest]
            for level in range(2, depth):
                self.steps[f"{name}#len{level}"] = [_ints(map(len, entries(step, level - 1))) for step in nest]
        else:
            self.context[name] = _values(type_, entries(nest, depth))
            for level in range(1, depth):
                self.context[f"{name}#len{level}"] = _ints(map(len, entries(nest, level)))
        if self.exact and type_ == pa.float64():
            doubles = [Bits(0, 64) if x is None else x for x in entries(nest, depth)]
            self.context[f"{name}#exact"] = _ints(x.pattern ^ widened(f(x)).pattern for x in doubles)
        if self.exact and pa.types.is_decimal(type_):
            digits = [_digits(unscaled or 0, type_.scale) for unscaled in entries(nest, depth)]
            self.context[f"{name}#exact"] = {"bytes_list": {"value": digits}}

    def serialized(self):
        """Returns the record. Each key is serialized separately, because protobuf may write a map in any order."""
        context = [
            Features(feature={key: Feature(**self.context[key])}) for key in sorted(self.context, key=str.encode)
        ]
        steps = [
            FeatureLists(feature_list={key: FeatureList(feature=self.steps[key])})
            for key in sorted(self.steps, key=str.encode)
        ]
        return _embedded(1, context) + (b"" if self.example else _embedded(2, steps))


def _embedded(number, messages):
    body = b"".join(message.SerializeToString() for message in messages)
    head, size = [number << 3 | 2], len(body)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + body


def parse(serialized, record="sequence-example"):
    return (Example if record == "example" else SequenceExample).FromString(serialized)


def _ints(values):
    return {"int64_list": {"value": [(int(value or 0) + 2**63) % 2**64 - 2**63 for value in values]}}


def _values(type_, values):
    if pa.types.is_decimal(type_):
        floats = [f(double(float((unscaled or 0) / Fraction(10) ** type_.scale))) for unscaled in values]
    elif pa.types.is_floating(type_):
        floats = [0.0 if x is None else f(x) if x.width == 64 else x for x in values]
    elif pa.types.is_integer(type_) or pa.types.is_temporal(type_) or type_ in (pa.bool_(), pa.null()):
        return _ints(values)
    else:
        return {"bytes_list": {"value": [value or b"" for value in values]}}
    return {"float_list": {"value": list(map(float, floats))}}


def double(value):
    return Bits(int.from_bytes(struct.pack("<d", value), "little"), 64)


def f(x):
    """Rounds to the nearest float32, and flushes denormals to a signed zero."""
    sign = x.pattern >> 63 << 31
    if math.isnan(float(x)):
        return Bits(sign | 0x7FC00000 | x.pattern >> 29 & 0x7FFFFF, 32)
    with np.errstate(all="ignore"):
        pattern = int(np.float32(float(x)).view(np.uint32))
    return Bits(pattern if pattern & 0x7F800000 else sign, 32)


def widened(x):
    if math.isnan(float(x)):
        return Bits(x.pattern >> 31 << 63 | 0x7FF << 52 | (x.pattern & 0x7FFFFF) << 29, 64)
    return double(float(x))


def _digits(unscaled, scale):
    if scale <= 0:
        return str(unscaled * 10**-scale).encode()
    whole, fraction = divmod(abs(unscaled), 10**scale)
    return f"{'-' * (unscaled < 0)}{whole}.{fraction:0{scale}}".encode()


def crc32c(data):
    """Yields the CRC-32C of every prefix of `data`, starting with the empty prefix. It is computed bit by bit."""
    state = 0xFFFFFFFF
    yield 0
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)
        yield state ^ 0xFFFFFFFF


def masked(crc):
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(record):
    def checksum(data):
        return struct.pack("<I", masked(list(crc32c(data))[-1]))

    length = struct.pack("<Q", len(record))
    return length + checksum(length) + record + checksum(record)
