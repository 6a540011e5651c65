"""Formats, parses and filters the key=value folder names of partitions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs import Error
from seqcodecs.arrow.casting import CAST_ERRORS, cast_exactly, find_loss
from seqcodecs.columns import Array
from seqcodecs.plan import Plan, Type
from seqcodecs.schema import arrow_types
from seqcodecs.schema.leaf_types import LeafTypes

PartitionValues = tuple[tuple[str, str | None], ...]
"""The (key, value) pairs of the folders in a file's path, outermost first."""

NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def folder_name(key: str, value: str | None) -> str:
    # Escaping the first character keeps a key from looking like a hidden name, and a value from looking like a null.
    escaped_key = _escape(key, escape_first=key[:1] in "._")
    escaped_value = NULL if value is None else _escape(value, escape_first=value == NULL)
    return f"{escaped_key}={escaped_value}"


def _escape(text: str, escape_first: bool) -> str:
    """Percent-encodes `text`. With `escape_first`, the first character is encoded even if it is a safe one."""
    if escape_first and text:
        return f"%{ord(text[0]):02X}{quote(text[1:], safe='')}"
    return quote(text, safe="")


def parse(path: str) -> PartitionValues:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return tuple((unquote(key), None if value == NULL else unquote(value)) for key, value in pairs)


def infer(partitions: Sequence[PartitionValues], types: LeafTypes | None = None) -> pa.Schema:
    """Infers the types of the keys. A key is an integer if all its values convert back to the same text, unlike 007.

    A key that `types` names has that type instead.
    """
    types = types or {}
    is_integer: dict[str, bool] = {}
    for partition in set(partitions):
        for key, value in partition:
            is_integer[key] = is_integer.get(key, True) and (value is None or bool(_INTEGER.fullmatch(value)))
    keys = dict.fromkeys(key for partition in partitions for key, _ in partition)
    for key in keys:
        if key in types and types[key].num_fields:
            raise Error(f"types: {key} is a key of folders, which cannot have a list type")
    return pa.schema({key: types.get(key, pa.int64() if is_integer[key] else pa.string()) for key in keys})


def key_names(paths: Iterable[str]) -> Iterator[str]:
    """Yields the keys of all key=value folders in the paths of some files."""
    return (key for path in paths for key, _ in parse(path))


def cast_values(texts: Sequence[str | None], type_: pa.DataType) -> pa.Array:
    type_ = arrow_types.plain(type_)
    return pa.nulls(len(texts)) if type_ == pa.null() else cast_exactly(pa.array(texts, pa.string()), type_)


def add_columns(batch: pa.RecordBatch, partition: PartitionValues, plan: Plan) -> pa.RecordBatch:
    """Adds a file's partition keys as columns. A column in the file takes precedence over a key of its name."""
    for key, text in partition:
        node = plan.by_name.get(key, [None])[0]
        # Only a top-level column that is neither a list nor a struct can be a partition key.
        if node and node.parent < 0 and node.type > Type.STRUCT and key not in batch.schema.names:
            try:
                value = cast_values([text], node.arrow)[0]
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise Error(f"its folder gives {key} the value {text!r}, and the column is {node.arrow}") from None
            batch = batch.append_column(key, pa.repeat(value, batch.num_rows))
    return batch


def typed_values(partitions: Iterable[PartitionValues], keys: Sequence[pa.Field]) -> list[dict[str, object]]:
    """Returns the values of `keys` in each partition. Leaves out a key that is missing, or that has another type."""
    types = {key.name: key.type for key in keys}
    typed: list[dict[str, object]] = []
    for partition in partitions:
        typed.append({})
        for key, text in partition:
            with suppress(KeyError, pa.ArrowException):
                typed[-1][key] = cast_values([text], types[key])[0]
    return typed


def as_table(partitions: Sequence[PartitionValues], keys: Iterable[pa.Field]) -> pa.Table:
    """Returns a row for each partition. A key that a partition lacks is null."""
    rows = [dict(partition) for partition in partitions]
    columns = {}
    for key in keys:
        texts = [row.get(key.name) for row in rows]
        try:
            columns[key.name] = cast_values(texts, key.type)
        except CAST_ERRORS:
            index, cause = find_loss(pa.array(texts, pa.string()), arrow_types.plain(key.type))
            raise Error(f"the folder {folder_name(key.name, texts[index])}: {cause}") from None
    return pa.table(columns)


def matching(partitions: Sequence[PartitionValues], keys: pa.Schema, where: pc.Expression) -> Array:
    """Returns the indices of the partitions for which `where` is true."""
    if not isinstance(where, pc.Expression):
        raise Error('where takes a pyarrow expression, such as pyarrow.compute.field("day") >= "2024-05-01"')
    if not len(keys):
        raise Error("where chooses among key=value folders, and this data has none")
    keys = pa.schema(
        {key.name: pa.string() if arrow_types.plain(key.type) == pa.string_view() else key.type for key in keys}
    )
    index_column = "#" * (1 + max(map(len, keys.names)))  # This name is longer than every key, so it cannot conflict.
    table = as_table(partitions, keys).append_column(index_column, pa.array(np.arange(len(partitions))))
    try:
        return table.filter(where)[index_column].to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        key_list = ", ".join(f"{key.name} ({arrow_types.format_type(key.type)})" for key in keys)
        cause = "it names another column" if "No match for" in str(error) else str(error).splitlines()[0]
        raise Error(f"where cannot use {where} on the partition keys {key_list}: {cause}") from None
