"""Converts Python values to Arrow arrays, with nothing lost.

`pyarrow.array` takes the type from the first values or from its argument, and then loses data silently: it drops
unknown keys, removes the time from a datetime and splits a string into a list of characters. So this module inspects
all values at each level of nesting, and keeps their own types.
"""

import datetime
import decimal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs import Error, _native
from seqcodecs.columns import Array, offsets_of
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS, children, plain
from seqcodecs.schema.conflicts import refuse_case_conflicts

CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
"""The exceptions that conversions between Python values and Arrow values can raise."""

# Python types that can share one Arrow column. The first match is used, so a subclass must come before its base.
_FAMILIES: dict[str, Any] = {
    "struct": Mapping,
    "list": list | tuple | np.ndarray | pa.Array | pa.ChunkedArray,
    "bool": bool | np.bool_,
    "duration": datetime.timedelta | np.timedelta64,
    "number": int | float | np.integer | np.floating | decimal.Decimal,
    "bytes": str | bytes | bytearray | memoryview,
    "timestamp": datetime.datetime | np.datetime64,
    "date": datetime.date,
}
# Giving pyarrow the type that it would infer saves it a pass over the values.
_LEAF_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string()}
_NULL = pa.null()


@dataclass(frozen=True)
class Converter:
    """A `hint` is the type of a column that has no values, and says which dicts or lists of pairs are maps."""

    replacements: Mapping[type, Callable[[Any], Any]] = field(default_factory=dict)  # For a library's own classes.
    keeps_zone: bool = True  # Whether datetimes that share a time zone keep it. Otherwise they are in UTC.

    def to_batch(self, rows: Sequence[Mapping[str, Any]], hint: pa.Schema) -> pa.RecordBatch:
        try:
            return pa.RecordBatch.from_struct_array(self._to_structs(rows, pa.struct(hint), ()))
        except _FieldError as error:
            raise Error(f"Arrow cannot hold the column {'.'.join(error.path)}: {error.cause}") from None
        except ValueError as error:
            raise Error(f"Arrow cannot hold a row: {error}") from None

    def to_array(self, values: Collection[Any], hint: pa.DataType = _NULL, path: tuple[str, ...] = ()) -> pa.Array:
        """`path` has an entry for each level above the values: the key in a struct, or "" for a list."""
        if len(path) > MAX_LEVELS:
            raise ValueError(f"it nests deeper than the limit of {MAX_LEVELS} levels")
        classes = _native.classes_of(values)
        if replacements := {each: replace for each in classes if (replace := self._replacement_for(each))}:
            values = [replacements[type(value)](value) if type(value) in replacements else value for value in values]
            classes = _native.classes_of(values)
        has_nulls = type(None) in classes
        classes.discard(type(None))
        families = set(map(_family_of, classes))
        if not families:
            return pa.nulls(len(values), hint)
        nulls = pa.array([value is None for value in values]) if has_nulls and families <= {"struct", "list"} else None
        if isinstance(plain(hint), pa.MapType) and families <= {"struct", "list"}:
            entries = self._to_lists([_entries_of(value) for value in values if value is not None], nulls, hint, path)
            return pa.MapArray.from_arrays(entries.offsets, *entries.values.flatten(), mask=nulls)
        if len(families) > 1:
            names = " and ".join(sorted(each.__name__ for each in classes))
            raise TypeError(f"it has {names}, which no one type holds; convert its values first")
        if families == {"struct"}:
            return self._to_structs(values, hint, path, nulls)
        if families == {"list"}:
            present = [value for value in values if value is not None] if has_nulls else list(values)
            return self._to_lists(present, nulls, hint, path)
        return self._to_timestamps(values) if families == {"timestamp"} else _to_leaves(values, classes)

    def _replacement_for(self, class_: type) -> Callable[[Any], Any] | None:
        """Returns the function that makes a plain value of an instance, unless it is one."""
        if class_.__name__ in ("NAType", "NaTType", "MaskedConstant"):  # The nulls of pandas and NumPy.
            return lambda _: None
        if issubclass(class_, tuple) and hasattr(class_, "_fields"):
            return lambda row: row._asdict()
        if issubclass(class_, set | frozenset):  # Their own order differs between runs.
            return sorted
        if issubclass(class_, np.ndarray) or (hasattr(class_, "__array__") and _family_of(class_) is class_):
            return class_.to_arrow if hasattr(class_, "to_arrow") else _to_array_or_scalar
        return next((replace for base, replace in self.replacements.items() if issubclass(class_, base)), None)

    def _to_structs(self, rows: Collection[Any], hint: pa.DataType, path: tuple[str, ...], nulls: Any = None) -> Any:
        hints = {child.name: child.type for child in children(hint)}
        arrays = {}
        keys = dict.fromkeys(chain.from_iterable(filter(None, rows)))  # In the order of their first appearance.
        for key in keys:
            if not isinstance(key, str):
                raise ValueError(f"its key {key!r} is not a string; for a map, give its type")
            try:
                values = [row.get(key) if row else None for row in rows]
                arrays[key] = self.to_array(values, hints.get(key, _NULL), (*path, key))
            except _FieldError:
                raise
            except CONVERSION_ERRORS as error:
                raise _FieldError([*filter(None, path), key], error) from None
        if len({key.casefold() for key in keys}) < len(keys):
            _refuse_other_spellings(rows, path)
        if not arrays:
            return pa.array(rows, pa.struct([]))
        return pa.StructArray.from_arrays(list(arrays.values()), list(arrays), mask=nulls)

    def _to_lists(self, lists: list[Any], nulls: Any, hint: pa.DataType, path: tuple[str, ...]) -> pa.Array:
        """`lists` leaves out the null lists."""
        if _are_alike_tensors(lists):
            concatenate = np.ma.concatenate if any(map(np.ma.isMaskedArray, lists)) else np.concatenate
            return nest(from_numpy(concatenate(lists, axis=None)), np.array([each.shape for each in lists]), nulls)
        element_hint = children(hint)[0].type if arrow_types.is_list(plain(hint)) else _NULL
        values: list[Any] = []
        for each in lists:  # This is several times faster than `chain`.
            values.extend(each)
        elements = self.to_array(values, element_hint, (*path, ""))
        return nest(elements, np.fromiter(map(len, lists), np.int64, len(lists))[:, None], nulls)

    def _to_timestamps(self, values: Collection[Any]) -> pa.Array:
        present = [value for value in values if value is not None]
        if all(isinstance(value, np.datetime64) for value in present):
            array = np.array(values, "datetime64")
            if any(value.astype(array.dtype).astype(value.dtype) != value for value in present if not np.isnat(value)):
                raise ValueError(f"not all of its times fit {array.dtype}")
            return from_numpy(array)
        by_zone = {str(getattr(value, "tzinfo", None)): value for value in present}
        if "None" in by_zone and len(by_zone) > 1:
            raise ValueError("some of its times have a time zone, and some have none")
        zone = None if "None" in by_zone else "UTC"
        if zone and self.keeps_zone and len(by_zone) == 1:
            zone = pa.array(present[:1]).type.tz
        unit = "ns" if any(getattr(value, "nanosecond", 0) for value in present) else "us"
        return pa.array(values, pa.timestamp(unit, zone))


class _FieldError(ValueError):
    def __init__(self, path: Sequence[str], cause: Exception) -> None:
        super().__init__(f"in its field {'.'.join(path)}, {cause}")
        self.path = path
        self.cause = cause


def _refuse_other_spellings(rows: Collection[Any], path: tuple[str, ...]) -> None:
    prefix = "".join(f"{key}." for key in path if key)
    kinds = dict.fromkeys(tuple(prefix + key for key in row) for row in rows if row)
    refuse_case_conflicts({f"the dict with the keys {', '.join(keys)}": keys for keys in kinds})


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """Works like `isinstance` for a class of a library. If the library was not imported, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def as_numpy(tensor: Any) -> Array:
    """Returns the NumPy array of any framework's tensor. Floats that Arrow lacks, such as bfloat16, become float32."""
    if type(tensor) is np.ndarray and tensor.dtype.isbuiltin == 1:
        return tensor
    is_unusual_float = any(name in str(getattr(tensor, "dtype", "")) for name in ("bfloat16", "float8"))
    if is_instance(tensor, "torch", "Tensor"):
        tensor = (tensor.float() if is_unusual_float else tensor).numpy(force=True)
    return np.asanyarray(tensor).astype(np.float32, copy=False) if is_unusual_float else np.asanyarray(tensor)


def from_numpy(values: Array, nulls: Any = None) -> pa.Array:
    """Converts an array that has one dimension, and no Python objects."""
    if values.dtype.kind in "SU":  # pyarrow would cut each of these strings at its first zero byte.
        type_ = pa.binary() if values.dtype.kind == "S" else pa.string()
        return _in_one_piece(pa.array(values.astype(object), type_, mask=nulls))
    if values.dtype.kind in "mM":  # pyarrow would take datetime64[10s] for datetime64[s].
        values = values.astype(f"{values.dtype.kind}8[{np.datetime_data(values.dtype)[0]}]", copy=False)
    return pa.array(values, mask=nulls)


def nest(elements: pa.Array, shapes: Array, nulls: pa.Array | None = None) -> pa.Array:
    """Builds nested lists of the elements, with a row for each shape. `nulls` says where null rows go between them."""
    for level in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, level], shapes[:, :level].prod(axis=1))
        mask = None if level else nulls
        if mask is not None:
            lengths, present_lengths = np.zeros(len(mask), np.int64), lengths
            lengths[~mask.to_numpy(zero_copy_only=False)] = present_lengths
        list_class = pa.ListArray if len(elements) < 2**31 else pa.LargeListArray
        elements = list_class.from_arrays(offsets_of(lengths), elements, mask=mask)
    return elements


def _family_of(class_: type) -> str | type:
    """Any other class is a family of its own, which pyarrow may know."""
    return next((name for name, members in _FAMILIES.items() if issubclass(class_, members)), class_)


def _to_array_or_scalar(tensor: Any) -> Any:
    array = as_numpy(tensor)
    return array if array.ndim else array[()]


def _are_alike_tensors(lists: list[Any]) -> bool:
    """Returns whether all are NumPy arrays of one rank, which NumPy concatenates without changing a value."""
    if not all(isinstance(each, np.ndarray) for each in lists):
        return False
    forms = {(each.ndim, each.dtype) for each in lists}
    kinds = {(rank, dtype.kind if dtype.kind in "iufSU" else dtype) for rank, dtype in forms}
    return len(kinds) == 1 and lists[0].dtype.kind != "O"


def _entries_of(map_: Any) -> list[dict[str, Any]]:
    pairs = list(map_.items() if isinstance(map_, Mapping) else map_)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and pair[0] is not None for pair in pairs):
        raise ValueError("it is a map, so it takes a dict or a list of (key, value) pairs")
    return [{"key": key, "value": value} for key, value in pairs]


def _to_leaves(values: Collection[Any], classes: set[type]) -> pa.Array:
    if len(classes) > 1:
        # NumPy numbers become Python numbers. A timedelta64 (kind "m") is also an np.number, but must keep its unit.
        values = [
            value.item() if isinstance(value, np.number) and value.dtype.kind != "m" else value for value in values
        ]
    if datetime.time in classes and any(value is not None and value.tzinfo for value in values):
        raise ValueError("a time of day has no zone in Arrow")
    # A pandas Timedelta has nanoseconds, which pyarrow drops unless it is given the type.
    from_pandas = any(each.__module__.startswith("pandas") for each in classes)
    if from_pandas and any(getattr(value, "nanoseconds", 0) for value in values):
        return pa.array(values, pa.duration("ns"))
    type_ = _LEAF_TYPES.get(next(iter(classes))) if len(classes) == 1 else None
    try:
        return _in_one_piece(pa.array(values, type_))
    except OverflowError:
        return pa.array(values, pa.uint64())


def _in_one_piece(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """pyarrow returns several chunks for over 2 GB of strings."""
    if isinstance(array, pa.Array):
        return array
    return array.cast(pa.large_string() if array.type == pa.string() else pa.large_binary()).combine_chunks()
