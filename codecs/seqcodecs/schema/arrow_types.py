"""Questions about Arrow types, with lists, maps, dictionaries and extensions each seen in one way."""

import pyarrow as pa

from seqcodecs.errors import Error

_LISTS = (pa.ListType, pa.MapType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
STRINGS = (pa.string(), pa.large_string(), pa.string_view())
BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())

MAX_LEVELS = 64


def plain(type_: pa.DataType) -> pa.DataType:
    """The type without dictionary encoding or extension."""
    if isinstance(type_, pa.BaseExtensionType):
        return plain(type_.storage_type)
    return plain(type_.value_type) if isinstance(type_, pa.DictionaryType) else type_


def without_view(type_: pa.DataType) -> pa.DataType:
    """Few of Arrow's kernels take string and binary views."""
    return pa.large_string() if type_ == pa.string_view() else pa.large_binary() if type_ == pa.binary_view() else type_


def is_list(type_: pa.DataType) -> bool:
    """Maps are lists too."""
    return isinstance(type_, _LISTS)


def is_bytes(type_: pa.DataType) -> bool:
    return pa.types.is_fixed_size_binary(type_) or type_ in STRINGS or type_ in BINARIES


def children(type_: pa.DataType) -> list[pa.Field]:
    """A struct's fields or a list's one element. A map's is a struct of `key` and `value`."""
    type_ = plain(type_)
    if isinstance(type_, pa.MapType):
        entry = pa.struct([type_.key_field.with_name("key"), type_.item_field.with_name("value")])
        return [pa.field("entries", entry, nullable=False)]
    if is_list(type_):
        return [type_.value_field]
    return list(type_) if isinstance(type_, pa.StructType) else []


def with_children(type_: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    """The same kind of container around other fields."""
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


LIST_MAKERS = {
    "list": pa.list_,
    "large_list": pa.large_list,
    "list_view": pa.list_view,
    "large_list_view": pa.large_list_view,
}


def container_name(type_: pa.DataType) -> str:
    """Such as `struct`, `map` or `large_list`."""
    return str(type_).partition("<")[0]


def has_null_type(type_: pa.DataType) -> bool:
    """Whether some leaf's type is left open, as inference leaves it where it saw no value."""
    return type_ == pa.null() or any(has_null_type(field.type) for field in children(type_))


def format_type(type_: pa.DataType) -> str:
    """The type as people write it: `list<list<double>>`."""
    type_ = plain(type_)
    if isinstance(type_, pa.StructType):
        return f"struct<{', '.join(f'{field.name}: {format_type(field.type)}' for field in type_)}>"
    if isinstance(type_, pa.MapType):
        return f"map<{format_type(type_.key_type)}, {format_type(type_.item_type)}>"
    return f"list<{format_type(type_.value_type)}>" if is_list(type_) else str(type_)


def no_such_column(name: str, schema: pa.Schema) -> Error:
    more = f" and {len(schema) - 30} more" if len(schema) > 30 else ""
    return Error(f"there is no column {name!r}; the columns are {', '.join(schema.names[:30])}{more}")
