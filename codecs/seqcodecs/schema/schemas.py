"""Derives schemas from other schemas: normalizes them, narrows their floats, selects columns, and unifies them."""

import json
import re
import shlex
from collections.abc import Callable, Collection, Container, Sequence

import pyarrow as pa

from seqcodecs.errors import Error, UsageError
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS, children, format_type, no_such_column, plain, with_children
from seqcodecs.schema.casts import cast_loss
from seqcodecs.schema.leaf_types import leaves

_UTC_NAMES = {"UTC", "Etc/UTC", "+00:00"}


class TypeConflictError(Error):
    """A column has two types, and no single type holds the values of both."""

    def __init__(self, name: str, first: pa.DataType, second: pa.DataType) -> None:
        super().__init__(name, first, second)
        self.name = name
        self.first = first
        self.second = second

    def with_sources(self, first_source: str, second_source: str, cast_to: Sequence[pa.DataType] = ()) -> Error:
        """Returns the error to show to the user, which says where each of the two types was found.

        If `types` applies to these sources, `cast_to` has those of the two types that the message should suggest.
        """
        first, second = format_type(self.first), format_type(self.second)
        width = max(len(first), len(second))
        return Error(
            f"column {self.name} has two types, and no one type holds both without loss; {self._remedy(cast_to)}\n"
            f"  {first:{width}}  in {first_source}\n  {second:{width}}  in {second_source}"
        )

    def _remedy(self, cast_to: Sequence[pa.DataType]) -> str:
        # A list or struct can be merged only with a leaf, whose values must then be null.
        nested = [type_ for type_ in (self.first, self.second) if children(type_)]
        candidates = [type_ for type_ in cast_to if type_ in nested or not nested]
        choices = [next(leaves(pa.field("", type_), self.name)) for type_ in candidates]
        choices = [(name, type_) for name, type_ in choices if type_ != pa.null()]
        if not choices or len(nested) == 2:
            return "cast it or leave it out"
        # The type that holds more values comes first.
        choices.sort(key=lambda choice: (not arrow_types.is_bytes(choice[1]), not pa.types.is_floating(choice[1])))
        flags = " or ".join(f"--types {shlex.quote(f'{name}={type_}')}" for name, type_ in choices)
        name, type_ = choices[0]
        argument = json.dumps({name: str(type_)}, ensure_ascii=False)
        condition = "if the single values are all null, " if nested else ""
        return f"{condition}cast it with {flags} (in Python, types={argument}), or leave it out"


def normalize(schema: pa.Schema) -> pa.Schema:
    """Returns the schema as a spec stores it.

    Only the metadata that marks an extension type is kept, and only leaves are dictionary-encoded.
    """
    return _map_leaves(schema, _normalize_leaf)


def _normalize_leaf(type_: pa.DataType) -> pa.DataType:
    if not isinstance(type_, pa.DictionaryType):
        return type_
    value_type = plain(type_)
    if value_type == pa.null():
        return value_type
    return pa.dictionary(type_.index_type, value_type, type_.ordered)


def without_index(schema: pa.Schema) -> pa.Schema:
    """Drops the columns in which pandas stores an unnamed index, because they are not features."""
    return pa.schema([field for field in schema if not re.fullmatch(r"__index_level_\d+__", field.name)])


def narrow(schema: pa.Schema, keep: Container[str] = ()) -> pa.Schema:
    """Returns the schema with float32 instead of doubles and decimals, except for the leaves that `keep` names."""

    def narrow_leaf(type_: pa.DataType) -> pa.DataType:
        return pa.float32() if plain(type_) == pa.float64() or pa.types.is_decimal(plain(type_)) else type_

    return _map_leaves(schema, narrow_leaf, keep)


def _map_leaves(
    schema: pa.Schema, convert: Callable[[pa.DataType], pa.DataType], keep: Container[str] = ()
) -> pa.Schema:
    """Converts the type of each leaf that `keep` does not name. Only an unchanged extension keeps its metadata."""

    def map_field(field: pa.Field, name: str, column: str, level: int) -> pa.Field:
        if level > MAX_LEVELS:
            raise Error(f"column {column} nests deeper than the limit of {MAX_LEVELS} levels")
        if named := arrow_types.named_children(field, name):
            type_ = with_children(field.type, [map_field(*child, column, level + 1) for child in named])
        else:
            type_ = field.type if name in keep else convert(field.type)
        extension = {key: value for key, value in (field.metadata or {}).items() if key.startswith(b"ARROW:extension:")}
        return pa.field(field.name, type_, field.nullable, extension if extension and type_ == field.type else None)

    return pa.schema([map_field(field, field.name, field.name, 1) for field in schema])


def concat_safe(schema: pa.Schema, *, large: bool = False) -> pa.Schema:
    """Returns the schema with the most similar types that Arrow concatenates and shuffles correctly.

    With `large`, the types have 64-bit offsets and no dictionaries, so that they hold any amount of data.
    """
    return pa.schema([_concat_safe_field(field, large) for field in schema])


def _concat_safe_field(field: pa.Field, large: bool) -> pa.Field:
    type_ = plain(field.type)
    child_fields = [_concat_safe_field(child, large) for child in children(field.type)]
    if arrow_types.is_list(type_) and (large or isinstance(type_, pa.ListViewType | pa.LargeListViewType)):
        type_ = pa.large_list(child_fields[0])
    elif child_fields:
        type_ = with_children(type_, child_fields)
    elif isinstance(field.type, pa.DictionaryType) and type_ in (pa.string(), pa.binary()) and not large:
        type_ = field.type
    elif large and type_ in (pa.string(), pa.binary()):
        type_ = pa.large_string() if type_ == pa.string() else pa.large_binary()
    return field.with_type(arrow_types.without_view(type_))


def may_refer_to(name: str, column: str) -> bool:
    """Returns whether `name` is the name of the column, or could be the name of a field in the column."""
    return f"{name}.".startswith(f"{column}.")


def is_selected(name: str, columns: Sequence[str] | None) -> bool:
    """Returns whether `columns` selects the column or field `name`, or a part of it. None selects everything."""
    return columns is None or any(may_refer_to(name, column) or may_refer_to(column, name) for column in columns)


def top_level(schema: pa.Schema, names: Sequence[str] | None) -> pa.Schema:
    """Returns the whole columns that `names` may refer to. Without names, returns all but an unnamed index."""
    if names is None:
        return without_index(schema)
    # A name can contain dots, so "a.b" may be the column "a.b" or a field of the column "a".
    prefixes = {name[:i] for name in names for i, character in enumerate(f"{name}.") if character == "."}
    return pa.schema([field for field in schema if field.name in prefixes])


def select(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    """Returns the named columns, in the order of `names`. A name such as `events.kind` keeps only that field."""
    if not names:
        raise UsageError("choose at least one column")
    fields_by_name: dict[str, list[pa.Field]] = {}
    for field in schema:
        fields_by_name.setdefault(field.name, []).append(field)
    names_by_column: dict[str, set[str]] = {}
    for name in names:
        column = _find_column(name, fields_by_name)
        if column is None:
            raise no_such_column(name, schema)
        names_by_column.setdefault(column, set()).add(name)
    selected = []
    for column, selected_names in names_by_column.items():
        selected += [_prune(field, column, selected_names) for field in fields_by_name[column]]
    return pa.schema(selected)


def _find_column(name: str, fields_by_name: dict[str, list[pa.Field]]) -> str | None:
    """Returns the column that has this name, or that contains a field with this name."""
    # The name of a column may contain dots, so it could end at any dot.
    prefixes = [name[:index] for index, character in enumerate(name) if character == "."]
    for column in (name, *prefixes):
        if column in fields_by_name and _prune(fields_by_name[column][0], column, {name}) is not None:
            return column
    return None


def _prune(field: pa.Field, name: str, selected_names: set[str]) -> pa.Field | None:
    """Returns the field with only its selected descendants, or None if there are none. `name` is its dotted name."""
    if name in selected_names:
        return field
    pruned = (_prune(*child, selected_names) for child in arrow_types.named_children(field, name))
    kept = [child for child in pruned if child is not None]
    return pa.field(field.name, with_children(field.type, kept), field.nullable) if kept else None


def unify(first: pa.Schema, second: pa.Schema, cast: Collection[str] = ()) -> pa.Schema:
    """Returns the narrowest schema that holds the values of both. Fields are matched by name, at any depth.

    `cast` names the leaves that the user casts. A list or struct with such a leaf may be a leaf in the other schema,
    because writers give any type to a column of nulls. `flatten` checks that its values are null.
    """
    return first if first.equals(second) else pa.schema(_unify_fields(list(first), list(second), "", cast))


def unify_files(
    files: Sequence[tuple[str, pa.Schema]],
    cast: Collection[str],
    has_only_nulls: Callable[[int, str], bool] = lambda position, leaf: False,
) -> pa.Schema:
    """Unifies the schemas of named files. An error names two files that conflict, if there is such a pair.

    It does not suggest a cast to the type of a leaf that `has_only_nulls` in the file at some position.
    """
    _, unified = files[0]
    for position, (name, schema) in enumerate(files):
        try:
            unified = unify(unified, schema, cast)
        except TypeConflictError as conflict:
            for earlier, (earlier_name, earlier_schema) in enumerate(files[:position]):
                try:
                    unify(earlier_schema, schema, cast)
                except TypeConflictError as pair:
                    sides = ((pair.first, earlier), (pair.second, position))
                    cast_to = [type_ for type_, side in sides if not has_only_nulls(side, pair.name)] or [pair.first]
                    raise pair.with_sources(earlier_name, name, cast_to) from None
            raise conflict.with_sources("the files before", name, [conflict.first, conflict.second]) from None
    return unified


def _unify_fields(first: list[pa.Field], second: list[pa.Field], prefix: str, cast: Collection[str]) -> list[pa.Field]:
    """Unifies the fields that have the same name. A field that only one side has becomes nullable."""
    unmatched = {field.name: field for field in second}
    if len(unmatched) < len(second):
        duplicate = next(field.name for field in second if unmatched[field.name] is not field)
        raise Error(f"two columns are called {prefix + duplicate!r}; rename one")
    fields = []
    for field in first:
        other = unmatched.pop(field.name, None)
        if other is None:
            fields.append(field.with_nullable(True))
        else:
            fields.append(_unify_field(field, other, prefix + field.name, cast))
    return fields + [field.with_nullable(True) for field in unmatched.values()]


def _unify_field(first: pa.Field, second: pa.Field, name: str, cast: Collection[str]) -> pa.Field:
    type_ = _unify_types(first.type, second.type, name, cast)
    return first.with_type(type_).with_nullable(first.nullable or second.nullable)


def _unify_types(first: pa.DataType, second: pa.DataType, name: str, cast: Collection[str]) -> pa.DataType:
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    a, b = plain(first), plain(second)
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        return pa.struct(_unify_fields(list(a), list(b), f"{name}.", cast))
    if arrow_types.is_list(a) and arrow_types.is_list(b) and pa.types.is_map(a) == pa.types.is_map(b):
        element = _unify_field(children(a)[0], children(b)[0], name, cast)
        if pa.types.is_fixed_size_list(a) and getattr(b, "list_size", None) != a.list_size:
            return pa.list_(element)
        return with_children(b if pa.types.is_large_list(b) else a, [element])
    if bool(children(a)) != bool(children(b)) and any(may_refer_to(leaf, name) for leaf in cast):
        return first if children(a) else second
    if (leaf := _unify_leaves(a, b)) is None:
        raise TypeConflictError(name, a, b)
    if isinstance(first, pa.DictionaryType) and isinstance(second, pa.DictionaryType):
        index_type = _unify_leaves(first.index_type, second.index_type) or pa.int64()
        return pa.dictionary(index_type, leaf, first.ordered and second.ordered)
    return leaf


def _unify_leaves(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Returns the narrowest type that holds the values of both, or None if there is no such type."""
    if a == b:
        return a
    for family in (arrow_types.STRINGS, arrow_types.BINARIES):
        if a in family and b in family:
            regular, large, _view = family
            return large if large in (a, b) else regular
    if getattr(a, "tz", None) in _UTC_NAMES and getattr(b, "tz", None) in _UTC_NAMES:
        b = pa.timestamp(b.unit, a.tz)
    for one, other in ((a, b), (b, a)):
        if cast_loss(one, other) in ("digits", "range"):  # pyarrow would promote them to a type that loses values.
            return None
        if pa.types.is_integer(one) and pa.types.is_decimal(other):  # pyarrow's result would have one digit too few.
            value_bits = one.bit_width - 1 if pa.types.is_signed_integer(one) else one.bit_width
            digits = len(str(2**value_bits))
            return _unify_leaves(pa.decimal128(digits, 0), other)
    try:
        return pa.unify_schemas([pa.schema({"": a}), pa.schema({"": b})], promote_options="permissive")[0].type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return None
