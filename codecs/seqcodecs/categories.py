"""The values of dictionaries, told apart by their bits: Arrow takes -0.0 for 0.0, and cannot hash every type."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs.errors import Error
from seqcodecs.plan import NodeId
from seqcodecs.schema import arrow_types


def _hashable(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        return values.view(pa.binary(values.type.byte_width))
    return values.cast(arrow_types.without_view(values.type))


def _as(values: pa.Array, type_: pa.DataType) -> pa.Array:
    return values.view(type_) if pa.types.is_fixed_size_binary(values.type) else values.cast(type_)


def distinct(values: pa.Array) -> pa.Array:
    """In order, and without null."""
    return _as(pc.unique(_hashable(values)).drop_null(), values.type)


def encoded(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Indices, and the dictionary that they point into."""
    coded = _hashable(values).dictionary_encode()
    return coded.indices, _as(coded.dictionary, values.type)


def positions(values: pa.Array, categories: pa.Array) -> pa.Array:
    """Null for a value that is not among the categories."""
    return pc.index_in(_hashable(values), _hashable(categories))


def merge_categories(known: dict[NodeId, pa.Array], more: Mapping[NodeId, pa.Array]) -> None:
    """Finds an order that agrees with both, as files that each saw only some categories need."""
    for place, values in more.items():
        type_ = known.setdefault(place, values).type
        first, second = _hashable(known[place]), _hashable(values.cast(type_))
        if first.equals(second):
            continue
        coded = pa.concat_arrays([first, second]).dictionary_encode()
        codes = coded.indices.to_pylist()
        order = TopologicalSorter[int]({code: [] for code in codes})
        for before, after in [*pairwise(codes[: len(first)]), *pairwise(codes[len(first) :])]:
            order.add(after, before)
        try:
            known[place] = _as(coded.dictionary.take(pa.array(order.static_order(), pa.int64())), type_)
        except CycleError:
            raise Error(f"column {place[0]} orders its categories in two ways; give all its files one order") from None
