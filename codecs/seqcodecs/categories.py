"""Finds, looks up and merges the categories (the values) of dictionaries.

Values are compared by their bits, because Arrow treats -0.0 as 0.0, and cannot hash every type.
"""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs.errors import Error
from seqcodecs.plan import NodeId
from seqcodecs.schema import arrow_types

# Categories in use that are known to be distinct and valid, by their number. Every part of a conversion usually has
# the same ones, and comparing them is a hundred times faster than hashing them.
_checked: WeakValueDictionary[int, pa.Array] = WeakValueDictionary()


def distinct(values: pa.Array) -> pa.Array:
    """Returns the distinct values that are not null, in the order of their first occurrence."""
    return _from_hashable(pc.unique(_to_hashable(values)).drop_null(), values.type)


def dictionary_encode(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Returns the indices, and the dictionary that they point into."""
    encoded = _to_hashable(values).dictionary_encode()
    return encoded.indices, _from_hashable(encoded.dictionary, values.type)


def positions(values: pa.Array, categories: pa.Array) -> pa.Array:
    """Returns the index of each value in `categories`, or null for a value that is not there."""
    return pc.index_in(_to_hashable(values), _to_hashable(categories))


def is_same(first: pa.Array, second: pa.Array) -> bool:
    return first.type == second.type and _to_hashable(first).equals(_to_hashable(second))


def merge_categories(known: dict[NodeId, pa.Array], new: Mapping[NodeId, pa.Array]) -> None:
    """Adds the `new` categories to `known`, in an order that agrees with the orders of both.

    This is needed because each file of a dataset may have only some of the categories. `new` may have repeats.
    """
    for node_id, dictionary in new.items():
        if node_id in known and is_same(known[node_id], dictionary):  # Each batch of a file has the same, large or not.
            continue
        values = _distinct_and_valid(dictionary, node_id[0])
        type_ = known.setdefault(node_id, values).type
        first, second = _to_hashable(known[node_id]), _to_hashable(values.cast(type_))
        if first.equals(second):
            continue
        encoded = pa.concat_arrays([first, second]).dictionary_encode()
        codes = encoded.indices.to_pylist()
        first_codes, second_codes = codes[: len(first)], codes[len(first) :]
        sorter = TopologicalSorter[int]({code: [] for code in codes})
        for before, after in [*pairwise(first_codes), *pairwise(second_codes)]:
            sorter.add(after, before)
        try:
            order = pa.array(sorter.static_order(), pa.int64())
            known[node_id] = _from_hashable(encoded.dictionary.take(order), type_)
        except CycleError:
            name, _depth = node_id
            raise Error(f"column {name} orders its categories in two ways; give all its files one order") from None


def _distinct_and_valid(dictionary: pa.Array, column: str) -> pa.Array:
    values = _checked.get(len(dictionary))
    if values is not None and is_same(values, dictionary):
        return values
    values = distinct(dictionary)
    try:
        values.validate(full=True)
    except pa.ArrowInvalid as error:
        raise Error(f"column {column} has a category that is not valid: {error}") from None
    _checked[len(values)] = values
    return values


def _to_hashable(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        return values.view(pa.binary(values.type.byte_width))
    return values.cast(arrow_types.without_view(values.type))


def _from_hashable(values: pa.Array, type_: pa.DataType) -> pa.Array:
    return values.view(type_) if pa.types.is_fixed_size_binary(values.type) else values.cast(type_)
