"""Makes one schema from another: tidied, narrowed, cut down to some columns, or widened to hold a second."""

import re
from collections.abc import Callable, Sequence

import pyarrow as pa

from seqcodecs.errors import Error, UsageError
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS, children, format_type, no_such_column, plain, with_children
from seqcodecs.schema.casts import cast_loss


def normalize(schema: pa.Schema) -> pa.Schema:
    """Keeps what a spec stores: no metadata but the mark of an extension, and dictionaries only at the leaves."""
    return pa.schema([_rewrite(field, _normalize_leaf, field.name) for field in schema])


def _normalize_leaf(type_: pa.DataType) -> pa.DataType:
    if isinstance(type_, pa.DictionaryType):
        return (
            plain(type_) if plain(type_) == pa.null() else pa.dictionary(type_.index_type, plain(type_), type_.ordered)
        )
    return type_


def without_index(schema: pa.Schema) -> pa.Schema:
    """A pandas index that has no name is not a feature."""
    return pa.schema([field for field in schema if not re.fullmatch(r"__index_level_\d+__", field.name)])


def narrow(schema: pa.Schema) -> pa.Schema:
    """With float32 in place of doubles and decimals."""

    def narrow_leaf(type_: pa.DataType) -> pa.DataType:
        return pa.float32() if plain(type_) == pa.float64() or pa.types.is_decimal(plain(type_)) else type_

    return pa.schema([_rewrite(field, narrow_leaf, field.name) for field in schema])


def concat_safe(schema: pa.Schema, *, large: bool = False) -> pa.Schema:
    """With the nearest types that Arrow joins and shuffles rightly, and with `large`, in any amount."""
    return pa.schema([_concat_safe(field, large) for field in schema])


def _concat_safe(field: pa.Field, large: bool) -> pa.Field:
    type_, inner = plain(field.type), [_concat_safe(child, large) for child in children(field.type)]
    if arrow_types.is_list(type_) and (large or isinstance(type_, pa.ListViewType | pa.LargeListViewType)):
        type_ = pa.large_list(inner[0])
    elif inner:
        type_ = with_children(type_, inner)
    elif isinstance(field.type, pa.DictionaryType) and type_ in (pa.string(), pa.binary()) and not large:
        type_ = field.type
    elif large and type_ in (pa.string(), pa.binary()):
        type_ = pa.large_string() if type_ == pa.string() else pa.large_binary()
    return field.with_type(arrow_types.without_view(type_))


def _rewrite(field: pa.Field, leaf: Callable[[pa.DataType], pa.DataType], column: str, level: int = 1) -> pa.Field:
    if level > MAX_LEVELS:
        raise Error(f"column {column} nests deeper than the limit of {MAX_LEVELS} levels")
    if inner := children(field.type):
        type_ = with_children(field.type, [_rewrite(child, leaf, column, level + 1) for child in inner])
    else:
        type_ = leaf(field.type)
    marks = {key: value for key, value in (field.metadata or {}).items() if key.startswith(b"ARROW:extension:")}
    return pa.field(field.name, type_, field.nullable, marks if marks and type_ == field.type else None)


def may_name(name: str, column: str) -> bool:
    """Whether it is that of the column, or could be that of a field of it."""
    return f"{name}.".startswith(f"{column}.")


def select(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    """The named columns in that order. A name such as `events.kind` keeps just that field of its column."""
    if not names:
        raise UsageError("choose at least one column")
    by_name: dict[str, list[pa.Field]] = {}
    for field in schema:
        by_name.setdefault(field.name, []).append(field)
    wanted: dict[str, set[str]] = {}
    for name in names:
        prefixes = [name, *(name[:at] for at, letter in enumerate(name) if letter == ".")]
        column = next((p for p in prefixes if p in by_name and _prune(by_name[p][0], p, {name}) is not None), None)
        if column is None:
            raise no_such_column(name, schema)
        wanted.setdefault(column, set()).add(name)
    return pa.schema([_prune(field, column, kept) for column, kept in wanted.items() for field in by_name[column]])


def _prune(field: pa.Field, name: str, wanted: set[str]) -> pa.Field | None:
    if name in wanted:
        return field
    in_list = arrow_types.is_list(plain(field.type))
    pruned = (_prune(child, name if in_list else f"{name}.{child.name}", wanted) for child in children(field.type))
    kept = [child for child in pruned if child is not None]
    return pa.field(field.name, with_children(field.type, kept), field.nullable) if kept else None


class TypeConflictError(Error):
    """No type holds the values of two others."""

    def __init__(self, name: str, first: str, second: str) -> None:
        super().__init__(name, first, second)
        self.name, self.first, self.second = name, first, second

    def between(self, first: str, second: str) -> Error:
        width = max(len(self.first), len(self.second))
        return Error(
            f"column {self.name} has two types, and no one type holds both without loss; cast it or leave it out\n"
            f"  {self.first:{width}}  in {first}\n  {self.second:{width}}  in {second}"
        )


def unify(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    """The narrowest schema that holds both without loss. Fields are matched by name, at any depth."""
    return first if first.equals(second) else pa.schema(_unify_fields(list(first), list(second), ""))


def _unify_fields(first: list[pa.Field], second: list[pa.Field], prefix: str) -> list[pa.Field]:
    others = {field.name: field for field in second}
    if len(others) < len(second):
        twice = next(field.name for field in second if others[field.name] is not field)
        raise Error(f"two columns are called {prefix + twice!r}; rename one")
    fields = []
    for field in first:
        other = others.pop(field.name, None)
        fields.append(field.with_nullable(True) if other is None else _unify_field(field, other, prefix + field.name))
    return fields + [field.with_nullable(True) for field in others.values()]


def _unify_field(first: pa.Field, second: pa.Field, name: str) -> pa.Field:
    return first.with_type(_unify_types(first.type, second.type, name)).with_nullable(first.nullable or second.nullable)


def _unify_types(first: pa.DataType, second: pa.DataType, name: str) -> pa.DataType:
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    a, b = plain(first), plain(second)
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        return pa.struct(_unify_fields(list(a), list(b), f"{name}."))
    if arrow_types.is_list(a) and arrow_types.is_list(b) and pa.types.is_map(a) == pa.types.is_map(b):
        element = _unify_field(children(a)[0], children(b)[0], name)
        if pa.types.is_fixed_size_list(a) and getattr(b, "list_size", None) != a.list_size:
            return pa.list_(element)
        return with_children(b if pa.types.is_large_list(b) else a, [element])
    if (leaf := _unify_leaves(a, b)) is None:
        raise TypeConflictError(name, format_type(a), format_type(b))
    if isinstance(first, pa.DictionaryType) and isinstance(second, pa.DictionaryType):
        indices = _unify_leaves(first.index_type, second.index_type) or pa.int64()
        return pa.dictionary(indices, leaf, first.ordered and second.ordered)
    return leaf


def _unify_leaves(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b:
        return a
    for family in (arrow_types.STRINGS, arrow_types.BINARIES):
        if a in family and b in family:
            return family[1] if family[1] in (a, b) else family[0]
    if {getattr(a, "tz", None), getattr(b, "tz", None)} <= {"UTC", "Etc/UTC", "+00:00"}:
        b = pa.timestamp(b.unit, a.tz)
    for whole, other in ((a, b), (b, a)):
        if cast_loss(whole, other) in ("digits", "range"):  # pyarrow would promote them to a type that loses values.
            return None
        if pa.types.is_integer(whole) and pa.types.is_decimal(other):  # pyarrow would leave it a digit short.
            return _unify_leaves(
                pa.decimal128(len(str(2 ** (whole.bit_width - pa.types.is_signed_integer(whole)))), 0), other
            )
    try:
        return pa.unify_schemas([pa.schema({"": a}), pa.schema({"": b})], promote_options="permissive")[0].type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return None
