"""Parses the types that a user chooses for leaves, with `types=` or `--types`, and puts them into schemas."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from seqcodecs.errors import Error, NoSuchColumnError, as_names
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS, children, is_bytes, is_list, named_children, plain, with_children

LeafTypes = Mapping[str, pa.DataType]
"""A type for each of some leaves or partition keys, by name. A list type reads the bytes of a leaf as numbers."""

# The leaf types that `pa.type_for_alias` cannot parse. Each function takes the groups of its pattern.
_PARAMETERIZED_TYPES = {
    r"timestamp\[(\w+), ?tz=(.+)\]": pa.timestamp,
    r"fixed_size_binary\[(\d+)\]": lambda size: pa.binary(int(size)),
    r"(decimal(?:32|64|128|256))\((\d+), ?(-?\d{1,3})\)": (
        lambda name, precision, scale: getattr(pa, name)(int(precision), int(scale))
    ),
}
# Both a name and a type may contain "=", but a type has it only inside brackets.
_NAME_AND_TYPE = re.compile(r"(.*?)=(timestamp\[\w+, ?tz=.*|[^=]*)", re.DOTALL)
_LIST = re.compile(r"(?:list<(?:\w+: )?(.+)>|fixed_size_list<(?:\w+: )?(.+)>\[(\d{1,9})\])")
_EXAMPLES = "int64, double, string, date32, timestamp[us, tz=UTC] or decimal128(10, 2)"


def parse_type(text: str) -> pa.DataType:
    """Returns the leaf type that a spec spells as `text`."""
    for pattern, make_type in _PARAMETERIZED_TYPES.items():
        if match := re.fullmatch(pattern, text):
            return make_type(*match.groups())
    return pa.type_for_alias(text)


def parse_types(value: Any) -> dict[str, pa.DataType]:
    """Returns the types from a mapping, or from strings of the form name=type. Raises a ValueError if one is wrong."""
    if not isinstance(value, Mapping):
        pairs = as_names(value) if isinstance(value, Iterable) else [value]
        matches = [isinstance(pair, str) and _NAME_AND_TYPE.fullmatch(pair) for pair in pairs]
        value = {match[1]: match[2] for match in matches if match}
        if len(value) < len(pairs):
            raise ValueError('write each name once, as in user=int64, or in Python {"user": "int64"}')
    if not all(isinstance(name, str) for name in value):
        raise ValueError("each key is the name of a column or field")
    return {name: _parse_chosen_type(name, value[name]) for name in sorted(value)}


def _parse_chosen_type(name: str, given: Any) -> pa.DataType:
    type_ = given
    if isinstance(given, str):
        with suppress(ValueError, OverflowError):
            type_ = _parse_nested_type(given)
    if isinstance(type_, pa.DataType) and is_list(type_):
        return _check_list_type(name, type_)
    is_plain_leaf = isinstance(type_, pa.DataType) and not pa.types.is_nested(type_) and type_ == plain(type_)
    if not is_plain_leaf or pa.types.is_null(type_) or pa.types.is_interval(type_):
        raise ValueError(f"{name} needs the Arrow type of its single values, such as {_EXAMPLES}, and not {given}")
    return type_


def _parse_nested_type(text: str, level: int = 1) -> pa.DataType:
    match = _LIST.fullmatch(text) if level < MAX_LEVELS else None
    if not match:
        return parse_type(text)
    return pa.list_(_parse_nested_type(match[1] or match[2], level + 1), int(match[3] or -1))


def _check_list_type(name: str, type_: pa.DataType) -> pa.DataType:
    """Returns the type with plain lists and the usual field names, so that its text can be parsed again."""
    shape, result = list_shape(type_), value_type(type_)
    if not (pa.types.is_integer(result) or pa.types.is_floating(result)) or shape.count(None) > 1 or 0 in shape:
        raise ValueError(
            f"{name} needs the Arrow type of its single values or, for bytes, a list of integers or floats with at"
            f" most one open length, such as list<int16>, and not {type_}"
        )
    for length in reversed(shape):
        result = pa.list_(result, length or -1)
    return result


def list_shape(type_: pa.DataType) -> tuple[int | None, ...]:
    """Returns the length of each of the nested lists of a type, or None where it is open."""
    return (getattr(type_, "list_size", None), *list_shape(children(type_)[0].type)) if is_list(type_) else ()


def value_type(type_: pa.DataType) -> pa.DataType:
    """Returns the type inside all lists."""
    return value_type(children(type_)[0].type) if is_list(type_) else type_


def dtype_name(number_type: pa.DataType) -> str:
    return f"float{number_type.bit_width}" if pa.types.is_floating(number_type) else str(number_type)


def format_types(types: LeafTypes) -> list[str]:
    """Returns the values of the flag --types. Digests cover this text, so it must never change."""
    return [f"{name}={types[name]}" for name in sorted(types)]


def leaves(field: pa.Field, name: str) -> Iterator[tuple[str, pa.DataType]]:
    """Yields the dotted name and the type of each leaf of a field that is called `name`, in depth-first order."""
    named = named_children(field, name)
    if not named:
        yield name, plain(field.type)
    for child, child_name in named:
        yield from leaves(child, child_name)


def types_of(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Returns the type of each leaf, by name."""
    return {name: type_ for field in schema for name, type_ in leaves(field, field.name)}


def with_types(schema: pa.Schema, types: LeafTypes) -> pa.Schema:
    """Returns the schema in which the named leaves have the given types. It ignores names that it does not have."""
    return pa.schema([_with_types(field, field.name, types) for field in schema]) if types else schema


def _with_types(field: pa.Field, name: str, types: LeafTypes, is_element: bool = False) -> pa.Field:
    type_ = types.get(name, field.type)
    if child_fields := children(field.type):
        in_list = is_list(plain(field.type))
        retyped = [_with_types(*named, types, in_list) for named in named_children(field, name)]
        type_ = field.type if retyped == child_fields else with_children(field.type, retyped)
        old = field.type
        if isinstance(old, pa.FixedShapeTensorType):  # A cast keeps its shape and the order of its axes.
            type_ = pa.fixed_shape_tensor(retyped[0].type, old.shape, old.dim_names, old.permutation)
    elif type_.num_fields and not is_bytes(plain(field.type)) and field.type != pa.null():
        if is_element and field.type == value_type(type_):  # It has these numbers already.
            return field
        raise Error(
            f"types: a list type reads bytes as numbers, and {name} has values of {plain(field.type)}; to cast those,"
            f" give the type of a single value, such as {value_type(type_)}"
        )
    return field if type_ == field.type else pa.field(field.name, type_, field.nullable or field.type == pa.null())


def require_leaves(types: LeafTypes, schema: pa.Schema, other_names: Iterable[str] = ()) -> None:
    """Checks that each name in `types` is a leaf of the schema, or is among `other_names`."""
    if not types:
        return
    leaf_names = types_of(schema)
    for name in sorted(set(types) - {*leaf_names, *other_names}):
        if field := next((leaf for leaf in leaf_names if leaf.startswith(f"{name}.")), None):
            raise Error(f"types: {name} has fields, and each has its own type; name one, such as {field}")
        raise NoSuchColumnError(f"types: {arrow_types.no_such_column(name, schema)}")
