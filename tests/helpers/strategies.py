"""Random tables of every type that records hold, in every form that Arrow allows them.

Hypothesis draws the schema and a seed. The values come from that seed, which is many times faster than drawing each.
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

# No one of these is another followed by a dot or #, so they never clash.
_NAMES = ["a", "b", "Z", "a b", "a!", "x.y", "9", "é", "日本", "key", "w#"]
_DOUBLES = [
    *(0.0, 0.1, 1.0, 1 / 3, math.inf, math.nan, 5e-324, 1e-310, 1e-45, 1e-40, 2.0**-126, 2.0**-126 - 2.0**-150),
    *(2.0**-126 - 2.0**-149, 1 + 2.0**-24, 1 + 3 * 2.0**-24, 3.4028234663852886e38, 3.4028235677973366e38, 1.7e308),
]
_TEXTS = ["", "a", "0", "\0", "é", "日本語", "🙂", "thirteen long", "x" * 127, "y" * 128]


def _field(name, type_, required):
    return pa.field(name, type_, nullable=not required or type_ == pa.null())


def _fields(types, most):
    one = st.builds(_field, st.sampled_from(_NAMES), types, st.sampled_from([False, False, False, True]))
    return st.lists(one, min_size=1, max_size=most, unique_by=lambda field: field.name)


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
def tables(draw, leaves=None, *, levels=4, columns=4, min_rows=0, max_rows=9):
    """Sliced and chunked, with garbage under nulls. `leaves` is a list of the leaf types to keep to."""
    schema = draw(schemas(leaves, levels, columns))
    rows = draw(st.sampled_from(range(max_rows, min_rows - 1, -1)))
    return make_table(schema, rows, draw(st.integers(0, 2**32)))


def make_table(schema, rows, seed=0):
    """Random rows of any schema. Only a few nodes hold nulls or vary in length, so that specs come out tight too."""
    chance = random.Random(seed)
    columns = []
    for field in schema:
        maker = _Maker(chance, chance.random(), chance.choice([0, 0.3, 1]))
        edges = [0, *sorted(chance.randint(0, rows) for _ in range(chance.choice([0, 0, 1, 2]))), rows]
        columns.append(pa.chunked_array([maker.array(field, stop - start) for start, stop in pairwise(edges)]))
    return pa.Table.from_arrays(columns, schema=schema)


@dataclass(frozen=True)
class _Maker:
    chance: random.Random
    seed: float
    nullness: float  # The share of nodes that hold nulls.

    def array(self, field, count):
        """A slice of a longer one."""
        before, after = self.chance.choice([(0, 0), (0, 0), (1, 1), (3, 0)])
        return self._whole(field.type, field.nullable, before + count + after).slice(before, count)

    def _whole(self, type_, nullable, count):
        if isinstance(type_, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(type_, self._whole(type_.storage_type, nullable, count))
        if type_ == pa.null():
            return pa.nulls(count)
        habits = random.Random(f"{self.seed} {type_}")  # The same in every chunk.
        share = habits.choice([0.2, 0.2, 0.5, 1]) * (habits.random() < self.nullness and nullable)
        valid = [self.chance.random() >= share for _ in range(count)]
        validity = _pack(valid) if share else None
        if pa.types.is_dictionary(type_):
            values = _categories(type_.value_type, habits if type_.ordered else self.chance)
            indices = [self.chance.randrange(len(values)) if real else None for real in valid]
            return pa.DictionaryArray.from_arrays(pa.array(indices, type_.index_type), values, ordered=type_.ordered)
        if pa.types.is_struct(type_):
            return pa.Array.from_buffers(type_, count, [validity], children=[self.array(f, count) for f in type_])
        if pa.types.is_fixed_size_list(type_):
            elements = self.array(type_.value_field, count * type_.list_size)
            return pa.Array.from_buffers(type_, count, [validity], children=[elements])
        if type_.num_fields:
            return self._lists(type_, count, validity, habits.choice([[0, 0, 1, 2, 3], [0, 1, 4], [1, 2], [2], [0]]))
        return _leaves(type_, [_value(type_, self.chance) for _ in range(count)], validity)

    def _lists(self, type_, count, validity, lengths):
        sizes = [self.chance.choice(lengths) for _ in range(count)]
        offsets = list(accumulate(sizes, initial=self.chance.choice([0, 0, 2])))
        if pa.types.is_map(type_):
            fields = [type_.key_field, type_.item_field]
            elements = pa.StructArray.from_arrays([self.array(f, offsets[-1]) for f in fields], fields=fields)
        else:
            elements = self.array(type_.value_field, offsets[-1])
        parts = [offsets]
        if isinstance(type_, pa.ListViewType | pa.LargeListViewType):  # Out of order, and overlapping.
            parts = [[self.chance.randint(0, offsets[-1] - size) for size in sizes], sizes]
        width = np.int64 if str(type_).startswith("large") else np.int32
        buffers = [pa.py_buffer(np.array(part, width)) for part in parts]
        return pa.Array.from_buffers(type_, count, [validity, *buffers], children=[elements])


def _pack(bits):
    return pa.py_buffer(np.packbits(np.array(bits, bool), bitorder="little"))


def _categories(type_, chance):
    return _leaves(type_, list(dict.fromkeys(_value(type_, chance) for _ in range(chance.randint(1, 6)))), None)


def _leaves(type_, values, validity):
    if type_ == pa.bool_():
        buffers = [_pack(values)]
    elif type_ in STRINGS or type_ in BINARIES[:3]:
        buffers = pa.array(values, type_).buffers()[1:]
    else:
        buffers = [pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(type_, len(values), [validity, *buffers])


def _value(type_, chance):
    """Of a type of fixed width, as its bytes."""
    if type_ == pa.bool_():
        return chance.random() < 0.5
    if type_ in STRINGS:
        return chance.choice(_TEXTS)
    if type_ in BINARIES[:3]:
        return chance.randbytes(chance.choice([0, 1, 2, 12, 13, 130]))
    if pa.types.is_fixed_size_binary(type_):
        return chance.randbytes(type_.byte_width)
    if pa.types.is_floating(type_):
        return _float(type_.byte_width, chance)
    least, most, step = _range(type_)
    power = 2 ** chance.randint(0, most.bit_length())
    number = chance.choice([least, most, 0, -1, power, power - 1, *(chance.randint(-power, power) for _ in range(3))])
    return (min(max(number, least), most) * step).to_bytes(type_.byte_width, "little", signed=least < 0)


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


def _float(width, chance):
    kind = chance.randrange(8)
    if kind == 0:
        return chance.randbytes(width)
    if kind == 1:  # NaNs with payloads, quiet or not.
        return chance.randbytes(width - 2) + bytes([chance.randrange(0xF0, 0x100), chance.choice([0x7F, 0xFF])])
    value = chance.choice(_DOUBLES) * chance.choice([1, -1]) if kind < 6 else chance.gauss(0, 100)
    with np.errstate(all="ignore"):
        return struct.pack("<d", value) if width == 8 else np.array(value).astype(f"<f{width}").tobytes()
