"""Inspects Arrow types. All list types and maps count as lists, and dictionaries and extensions are unwrapped."""

import pyarrow as pa

from seqcodecs.errors import Error, NoSuchColumnError

MAX_LEVELS = 64
"""The limit on the nesting of lists and structs. The leaf counts as one level."""

STRINGS = (pa.string(), pa.large_string(), pa.string_view())
BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
BYTES_WITH_OFFSETS = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
LIST_MAKERS = {
    "list": pa.list_,
    "large_list": pa.large_list,
    "list_view": pa.list_view,
    "large_list_view": pa.large_list_view,
}

_LISTS = (pa.ListType, pa.MapType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_LARGE_BYTES = (pa.large_string(), pa.large_binary())
_MAX_NAMES_SHOWN = 30


def plain(type_: pa.DataType) -> pa.DataType:
    """Returns the type without dictionary encoding or extension."""
    if isinstance(type_, pa.BaseExtensionType):
        return plain(type_.storage_type)
    return plain(type_.value_type) if isinstance(type_, pa.DictionaryType) else type_


def without_view(type_: pa.DataType) -> pa.DataType:
    """Replaces a string or binary view with the large type, because few of Arrow's kernels accept views."""
    if type_ == pa.string_view():
        return pa.large_string()
    return pa.large_binary() if type_ == pa.binary_view() else type_


def is_list(type_: pa.DataType) -> bool:
    """Returns whether the type is any kind of list, or a map."""
    return isinstance(type_, _LISTS)


def is_large(type_: pa.DataType) -> bool:
    """Returns whether the type has 64-bit offsets."""
    return isinstance(type_, pa.LargeListType | pa.LargeListViewType) or type_ in _LARGE_BYTES


def is_bytes(type_: pa.DataType) -> bool:
    return pa.types.is_fixed_size_binary(type_) or type_ in STRINGS or type_ in BINARIES


def has_null_type(type_: pa.DataType) -> bool:
    """Returns whether any leaf has the null type. Type inference gives that type to a leaf that had no values."""
    return type_ == pa.null() or any(has_null_type(field.type) for field in children(type_))


def children(type_: pa.DataType) -> list[pa.Field]:
    """Returns a struct's fields, or a list's element field. A map's element is a struct of `key` and `value`."""
    type_ = plain(type_)
    if isinstance(type_, pa.MapType):
        entry = pa.struct([type_.key_field.with_name("key"), type_.item_field.with_name("value")])
        return [pa.field("entries", entry, nullable=False)]
    if is_list(type_):
        return [type_.value_field]
    return list(type_) if isinstance(type_, pa.StructType) else []


def named_children(field: pa.Field, name: str) -> list[tuple[pa.Field, str]]:
    """Returns the children of a field whose dotted name is `name`, with theirs. An element has the name of its list."""
    in_list = is_list(plain(field.type))
    return [(child, name if in_list else f"{name}.{child.name}") for child in children(field.type)]


def with_children(type_: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    """Returns the same kind of list or struct as `type_`, with `fields` as its children."""
    if fields == children(type_) and isinstance(type_, pa.BaseExtensionType):
        return type_
    type_ = plain(type_)
    if isinstance(type_, pa.StructType):
        return pa.struct(fields)
    if isinstance(type_, pa.MapType) and [field.name for field in fields[0].type] == ["key", "value"]:
        return pa.map_(*fields[0].type, keys_sorted=type_.keys_sorted)
    if isinstance(type_, pa.FixedSizeListType):
        return pa.list_(fields[0], type_.list_size)
    return LIST_MAKERS.get(container_name(type_), pa.list_)(fields[0])


def container_name(type_: pa.DataType) -> str:
    """Returns the name of a nested type without its children, such as `struct`, `map` or `large_list`."""
    return str(type_).partition("<")[0]


def format_type(type_: pa.DataType) -> str:
    """Formats the type for messages, in a short form such as `list<list<double>>`."""
    type_ = plain(type_)
    if isinstance(type_, pa.StructType):
        fields = ", ".join(f"{field.name}: {format_type(field.type)}" for field in type_)
        return f"struct<{fields}>"
    if isinstance(type_, pa.MapType):
        return f"map<{format_type(type_.key_type)}, {format_type(type_.item_type)}>"
    return f"list<{format_type(type_.value_type)}>" if is_list(type_) else str(type_)


def no_such_column(name: str, schema: pa.Schema) -> Error:
    """Returns the error for a column name that is not in the schema."""
    names = ", ".join(schema.names[:_MAX_NAMES_SHOWN])
    if len(schema) > _MAX_NAMES_SHOWN:
        names += f" and {len(schema) - _MAX_NAMES_SHOWN} more"
    return NoSuchColumnError(f"there is no column {name!r}; the columns are {names}")
