"""Partition keys as key=value folders: writing their names, reading them, and filtering by them."""

import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.schema import arrow_types

PartitionValues = tuple[tuple[str, str | None], ...]
"""A file's keys and values, outermost first."""

NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def folder_name(key: str, value: str | None) -> str:
    return f"{_escape(key, key[:1] in '._')}={NULL if value is None else _escape(value, value == NULL)}"


def _escape(text: str, first_too: bool) -> str:
    """A key must not look hidden, nor a value like the mark of a null."""
    return f"%{ord(text[0]):02X}{quote(text[1:], safe='')}" if first_too and text else quote(text, safe="")


def parse(path: str) -> PartitionValues:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return tuple((unquote(key), None if value == NULL else unquote(value)) for key, value in pairs)


def infer(partitions: Sequence[PartitionValues]) -> pa.Schema:
    """A key is an integer where all its values come back as the same text, so that 007 stays text."""
    numeric: dict[str, bool] = {}
    for texts in set(partitions):
        for key, value in texts:
            numeric[key] = numeric.get(key, True) and (value is None or bool(_INTEGER.fullmatch(value)))
    keys = dict.fromkeys(key for texts in partitions for key, _ in texts)
    return pa.schema({key: pa.int64() if numeric[key] else pa.string() for key in keys})


def cast_values(texts: Sequence[str | None], type_: pa.DataType) -> pa.Array:
    type_ = arrow_types.plain(type_)
    return pa.nulls(len(texts)) if type_ == pa.null() else pa.array(texts, pa.string()).cast(type_)


def matching(partitions: Sequence[PartitionValues], keys: pa.Schema, where: pc.Expression) -> Array:
    """The positions of the partitions for which `where` is true."""
    if not isinstance(where, pc.Expression):
        raise Error('where takes a pyarrow expression, such as pyarrow.compute.field("day") >= "2024-05-01"')
    if not len(keys):
        raise Error("where chooses among key=value folders, and this data has none")
    values = [dict(texts) for texts in partitions]
    types = {key.name: pa.string() if arrow_types.plain(key.type) == pa.string_view() else key.type for key in keys}
    columns = {name: cast_values([held.get(name) for held in values], type_) for name, type_ in types.items()}
    position = "#" * (1 + max(map(len, columns)))
    try:
        return pa.table({**columns, position: np.arange(len(values))}).filter(where)[position].to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        known = ", ".join(f"{key.name} ({arrow_types.format_type(key.type)})" for key in keys)
        cause = "it names another column" if "No match for" in str(error) else str(error).splitlines()[0]
        raise Error(f"where cannot use {where} on the partition keys {known}: {cause}") from None
