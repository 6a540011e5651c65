"""Random tables of every type that records can hold, in every memory layout that Arrow allows.

Hypothesis draws the schema and a seed. The values come from that seed, which is many times faster than drawing them.
"""

import math
import random
import struct
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from tests.helpers.comparing import assert_same_table

__all__ = ["LEAVES", "assert_same_table", "make_table", "schemas", "tables"]

INTEGERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [pa.float64(), pa.float32(), pa.float16()]
DECIMALS = [
    *(pa.decimal32(9, 2), pa.decimal32(1, 0), pa.decimal64(18, 18), pa.decimal64(12, -3), pa.decimal128(38, 10)),
    *(pa.decimal128(5, 9), pa.decimal128(20, -2), pa.decimal256(76, 0), pa.decimal256(76, 60), pa.decimal256(40, -9)),
]
TEMPORALS = [
    *(pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"), pa.timestamp("s")),
    *(pa.timestamp("ns"), pa.timestamp("us", "UTC"), pa.timestamp("ms", "+05:30"), pa.duration("s"), pa.duration("ns")),
]
STRINGS = [pa.string(), pa.large_string(), pa.string_view()]
BINARIES = [pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1), pa.binary(13)]
DICTIONARIES = [
    pa.dictionary(indices, values, ordered)
    for indices, values in [
        *((pa.int32(), pa.string()), (pa.int8(), pa.large_string()), (pa.uint32(), pa.string_view())),
        *((pa.int16(), pa.binary()), (pa.uint8(), pa.int64()), (pa.int64(), pa.float64()), (pa.int8(), pa.date32())),
        *((pa.int8(), pa.decimal32(9, 2)), (pa.int8(), pa.bool_()), (pa.int8(), pa.float16())),
    ]
    for ordered in (False, True)
]
EXTENSIONS = [pa.uuid(), pa.json_(), pa.bool8(), pa.fixed_shape_tensor(pa.float64(), [2, 2])]
FAMILIES = [FLOATS, INTEGERS, STRINGS, [pa.bool_(), pa.null()], DECIMALS, TEMPORALS, BINARIES, DICTIONARIES, EXTENSIONS]
LEAVES = [type_ for family in FAMILIES for type_ in family]

# No name starts with another name followed by "." or "#", so their keys never conflict.
_NAMES = ["a", "b", "Z", "a b", "a!", "x.y", "9", "é", "日本", "key", "w#"]
_DOUBLES = [
    *(0.0, 0.1, 1.0, 1 / 3, math.inf, math.nan, 5e-324, 1e-310, 1e-45, 1e-40, 2.0**-126, 2.0**-126 - 2.0**-150),
    *(2.0**-126 - 2.0**-149, 1 + 2.0**-24, 1 + 3 * 2.0**-24, 3.4028234663852886e38, 3.4028235677973366e38, 1.7e308),
]
_TEXTS = ["", "a", "0", "\0", "é", "日本語", "🙂", "thirteen long", "x" * 127, "y" * 128]


def _field(name, type_, required):
    return pa.field(name, type_, nullable=not required or type_ == pa.null())


def _fields(types, max_fields):
    one = st.builds(_field, st.sampled_from(_NAMES), types, st.sampled_from([False, False, False, True]))
    return st.lists(one, min_size=1, max_size=max_fields, unique_by=lambda field: field.name)


@st.composite
def _types(draw, leaves, levels):
    kinds = ["leaf", "list", "list", "struct", "map", "fixed", "large_list", "list_view", "large_list_view", "opaque"]
    kind = draw(st.sampled_from(["leaf", "leaf", *kinds])) if levels else "leaf"
    if kind == "leaf":
        return draw(leaves)
    inner = _types(leaves, levels - 1)
    if kind in ("struct", "opaque"):
        fields = pa.struct(draw(_fields(inner, 3)))
        return fields if kind == "struct" else pa.opaque(fields, "thing", "tests")
    element = _field(draw(st.sampled_from(["item", "element"])), draw(inner), draw(st.integers(0, 3)) == 3)
    if kind == "map":
        return pa.map_(draw(st.sampled_from([pa.string(), pa.int32()])), element.with_name("value"))
    if kind == "fixed":
        return pa.list_(element, draw(st.integers(1, 3)))
    return pa.list_(element) if kind == "list" else getattr(pa, kind)(element)


def schemas(leaves=None, levels=4, columns=4):
    families = st.sampled_from(FAMILIES if leaves is None else [leaves])
    return _fields(_types(families.flatmap(st.sampled_from), levels), columns).map(pa.schema)


@st.composite
def tables(draw, leaves=None, *, levels=4, columns=4, min_rows=0, max_rows=9, trainable=False):
    """Draws a sliced and chunked table with garbage under its nulls. `leaves` lists the allowed leaf types."""
    schema = draw(schemas(leaves, levels, columns))
    rows = draw(st.sampled_from(range(max_rows, min_rows - 1, -1)))
    return make_table(schema, rows, draw(st.integers(0, 2**32)), trainable)


def make_table(schema, rows, seed=0, trainable=False):
    """Returns random rows of any schema. Only some nodes have nulls or vary in length, so strict specs occur too.

    With `trainable`, all values fit their types in batches, also with floats="float32".
    """
    rng = random.Random(seed)
    columns = []
    for field in schema:
        maker = _Maker(rng, rng.random(), rng.choice([0, 0.3, 1]), trainable)
        edges = [0, *sorted(rng.randint(0, rows) for _ in range(rng.choice([0, 0, 1, 2]))), rows]
        columns.append(pa.chunked_array([maker.array(field, stop - start) for start, stop in pairwise(edges)]))
    return pa.Table.from_arrays(columns, schema=schema)


@dataclass(frozen=True)
class _Maker:
    rng: random.Random
    seed: float
    null_node_share: float  # The share of nodes that hold nulls.
    trainable: bool

    def array(self, field, count):
        """Returns a random array of `count` values, which may be a slice of a longer array."""
        before, after = self.rng.choice([(0, 0), (0, 0), (1, 1), (3, 0)])
        return self._whole(field.type, field.nullable, before + count + after).slice(before, count)

    def _whole(self, type_, nullable, count):
        if isinstance(type_, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(type_, self._whole(type_.storage_type, nullable, count))
        if type_ == pa.null():
            return pa.nulls(count)
        column_rng = random.Random(f"{self.seed} {type_}")  # The same in every chunk.
        share = column_rng.choice([0.2, 0.2, 0.5, 1]) * (column_rng.random() < self.null_node_share and nullable)
        valid = [self.rng.random() >= share for _ in range(count)]
        validity = _pack(valid) if share else None
        if pa.types.is_dictionary(type_):
            values = _categories(type_.value_type, column_rng if type_.ordered else self.rng, self.trainable)
            indices = [self.rng.randrange(len(values)) if real else None for real in valid]
            return pa.DictionaryArray.from_arrays(pa.array(indices, type_.index_type), values, ordered=type_.ordered)
        if pa.types.is_struct(type_):
            return pa.Array.from_buffers(type_, count, [validity], children=[self.array(f, count) for f in type_])
        if pa.types.is_fixed_size_list(type_):
            elements = self.array(type_.value_field, count * type_.list_size)
            return pa.Array.from_buffers(type_, count, [validity], children=[elements])
        if type_.num_fields:
            return self._lists(
                type_, count, validity, column_rng.choice([[0, 0, 1, 2, 3], [0, 1, 4], [1, 2], [2], [0]])
            )
        return _leaves(type_, [_value(type_, self.rng, self.trainable) for _ in range(count)], validity)

    def _lists(self, type_, count, validity, lengths):
        sizes = [self.rng.choice(lengths) for _ in range(count)]
        offsets = list(accumulate(sizes, initial=self.rng.choice([0, 0, 2])))
        if pa.types.is_map(type_):
            fields = [type_.key_field, type_.item_field]
            elements = pa.StructArray.from_arrays([self.array(f, offsets[-1]) for f in fields], fields=fields)
        else:
            elements = self.array(type_.value_field, offsets[-1])
        parts = [offsets]
        if isinstance(type_, pa.ListViewType | pa.LargeListViewType):  # Out of order, and overlapping.
            parts = [[self.rng.randint(0, offsets[-1] - size) for size in sizes], sizes]
        width = np.int64 if str(type_).startswith("large") else np.int32
        buffers = [pa.py_buffer(np.array(part, width)) for part in parts]
        return pa.Array.from_buffers(type_, count, [validity, *buffers], children=[elements])


def _pack(bits):
    return pa.py_buffer(np.packbits(np.array(bits, bool), bitorder="little"))


def _categories(type_, rng, trainable):
    return _leaves(type_, list(dict.fromkeys(_value(type_, rng, trainable) for _ in range(rng.randint(1, 6)))), None)


def _leaves(type_, values, validity):
    if type_ == pa.bool_():
        buffers = [_pack(values)]
    elif type_ in STRINGS or type_ in BINARIES[:3]:
        buffers = pa.array(values, type_).buffers()[1:]
    else:
        buffers = [pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(type_, len(values), [validity, *buffers])


def _value(type_, rng, trainable):
    """Returns one random value. A value of a fixed-width type, except bool, is returned as its bytes."""
    if type_ == pa.bool_():
        return rng.random() < 0.5
    if type_ in STRINGS:
        return rng.choice(_TEXTS)
    if type_ in BINARIES[:3]:
        return rng.randbytes(rng.choice([0, 1, 2, 12, 13, 130]))
    if pa.types.is_fixed_size_binary(type_):
        return rng.randbytes(type_.byte_width)
    if pa.types.is_floating(type_):
        value = _float(type_.byte_width, rng)
        overflows = type_ == pa.float64() and 3.4028235677973366e38 <= abs(struct.unpack("<d", value)[0]) < math.inf
        return bytes(8) if trainable and overflows else value
    minimum, maximum, step = _range(type_)
    if trainable and pa.types.is_decimal(type_):
        maximum = min(maximum, (2**53 - 1) * 10**type_.scale if type_.scale > 0 else (2**63 - 1) // 10**-type_.scale)
        minimum = -maximum
    power = 2 ** rng.randint(0, maximum.bit_length())
    number = rng.choice([minimum, maximum, 0, -1, power, power - 1, *(rng.randint(-power, power) for _ in range(3))])
    return (min(max(number, minimum), maximum) * step).to_bytes(type_.byte_width, "little", signed=minimum < 0)


def _range(type_):
    if pa.types.is_decimal(type_):
        return 1 - 10**type_.precision, 10**type_.precision - 1, 1
    if pa.types.is_time(type_):
        return 0, 86400 * 1000 ** ["s", "ms", "us", "ns"].index(type_.unit) - 1, 1
    if type_ == pa.date64():
        return -(2**31), 2**31 - 1, 86_400_000
    if pa.types.is_unsigned_integer(type_):
        return 0, 2**type_.bit_width - 1, 1
    return -(2 ** (type_.bit_width - 1)), 2 ** (type_.bit_width - 1) - 1, 1


def _float(width, rng):
    kind = rng.randrange(8)
    if kind == 0:
        return rng.randbytes(width)
    if kind == 1:  # NaNs with payloads, quiet or not.
        return rng.randbytes(width - 2) + bytes([rng.randrange(0xF0, 0x100), rng.choice([0x7F, 0xFF])])
    value = rng.choice(_DOUBLES) * rng.choice([1, -1]) if kind < 6 else rng.gauss(0, 100)
    with np.errstate(all="ignore"):
        return struct.pack("<d", value) if width == 8 else np.array(value).astype(f"<f{width}").tobytes()
