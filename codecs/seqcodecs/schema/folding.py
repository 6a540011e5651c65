"""Folds flat lists into the shapes that a user declares, such as 15 values into 5 x 3. This module changes the types.

A folded list has a fixed-size type for each fixed length. So the type alone tells `flatten` how to fold the values.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import pyarrow as pa

from seqcodecs.errors import Error, UsageError
from seqcodecs.schema.arrow_types import children, is_list, plain, with_children

Shape = tuple[int | None, ...]
Shapes = Mapping[str, Sequence[int | None]]

MAX_FOLDED_VALUES = 2**31 - 1


def parse_shape(name: str, lengths: Any) -> Shape:
    """Checks the lengths that a user gave for a column. One number stands for a shape with one length."""
    shape = lengths if isinstance(lengths, Collection) else (lengths,)
    for length in shape:
        if length is not None and (not isinstance(length, Integral) or length < 1):
            raise UsageError(f"the shape of {name} has the length {length!r}; each must be at least 1, or left open")
    return tuple(None if length is None else int(length) for length in shape)


def format_shape(shape: Sequence[int | None]) -> str:
    return f"[{', '.join(str(length or 'N') for length in shape)}]"


def fixed_product(shape: Sequence[int | None]) -> int:
    return math.prod(length for length in shape if length)


def check_foldable(name: str, shape: Shape, size: int | None = None) -> None:
    """Checks that the number of values in a flat list determines `shape`. `size` is that number, if it is fixed."""
    prefix = f"{name} cannot be folded into {format_shape(shape)}"
    product = fixed_product(shape)
    if shape.count(None) > 1:
        raise Error(f"{prefix}: its values are flat, so only one of these lengths can be open")
    if product > MAX_FOLDED_VALUES:
        raise Error(f"{prefix}: the limit is {MAX_FOLDED_VALUES:,} values")
    if size is not None and (size % product if None in shape else size != product):
        raise Error(f"{prefix}: it has {size} values")


def fold_schema(schema: pa.Schema, shapes: Shapes) -> pa.Schema:
    """Folds the innermost list of each leaf whose shape has more lengths than the leaf has lists."""
    parsed = {name: parse_shape(name, lengths) for name, lengths in shapes.items()}
    return pa.schema([_fold_field(field, field.name, 0, parsed) for field in schema]) if parsed else schema


def _fold_field(field: pa.Field, name: str, depth: int, shapes: Mapping[str, Shape]) -> pa.Field:
    """`name` is the dotted name of the field, and `depth` is the number of lists above it."""
    fields = children(field.type)
    if not is_list(plain(field.type)):
        folded = [_fold_field(child, f"{name}.{child.name}", depth, shapes) for child in fields]
    elif children(fields[0].type) or len(shapes.get(name, ())) <= depth + 1:
        folded = [_fold_field(fields[0], name, depth + 1, shapes)]
    else:
        return pa.field(field.name, _fold_list(field.type, name, shapes[name][depth:]), field.nullable)
    return field if folded == fields else pa.field(field.name, with_children(plain(field.type), folded), field.nullable)


def _fold_list(type_: pa.DataType, name: str, shape: Shape) -> pa.DataType:
    check_foldable(name, shape, getattr(plain(type_), "list_size", None))
    permutation = list(getattr(type_, "permutation", None) or ())
    if permutation != sorted(permutation):
        raise Error(f"{name} cannot be folded: its tensors are stored with their axes in the order {permutation}")
    make_open_list = pa.large_list if pa.types.is_large_list(plain(type_)) else pa.list_
    (element,) = children(type_)
    for length in reversed(shape):
        element = pa.field("item", pa.list_(element, length) if length else make_open_list(element))
    return element.type
