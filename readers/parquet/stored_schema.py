"""Edits the Arrow schema that a writer stored in a Parquet footer, where pyarrow cannot follow it.

pyarrow has no option to ignore or replace that schema, so this edits the bytes of the footer in memory.
"""

import base64
import re
from collections.abc import Container, Iterator
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq

from seqcodecs.schema import arrow_types

_KEY = b"ARROW:schema"
TRAILER_BYTES = 8  # A file ends with the length of its footer, and the magic bytes.


def hide_schema(footer: bytes) -> bytes:
    """Returns the footer in which the stored schema has a key that pyarrow does not know."""
    return footer.replace(_KEY, _KEY.swapcase())


def with_simpler_types(footer: bytes, metadata: pq.FileMetaData, plain_leaves: Container[int] = ()) -> bytes | None:
    """Returns the footer with plain lists for its fixed-size lists, or None if nothing changes.

    pyarrow 25 and older cannot read a fixed-size list that is null, or that is in a null struct.
    The columns `plain_leaves` lose their dictionary type, unless that is ordered.
    """
    old = (metadata.metadata or {}).get(_KEY)
    if not old:
        return None
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(old)))
    # This is much faster for wide tables.
    if not plain_leaves and not re.search("fixed_size_list|extension", str(schema.types)):
        return None
    is_plain = (leaf in plain_leaves for leaf in count())
    relaxed = pa.schema([_simplify(field, is_plain) for field in schema], schema.metadata)
    if relaxed.equals(schema):
        return None
    new = base64.b64encode(relaxed.serialize())
    edited = footer[:-TRAILER_BYTES].replace(_thrift_string(old), _thrift_string(new))
    return edited + len(edited).to_bytes(4, "little") + footer[-4:]


def _simplify(field: pa.Field, is_plain: Iterator[bool]) -> pa.Field:
    children = arrow_types.children(field.type)
    if not children and next(is_plain) and isinstance(field.type, pa.DictionaryType) and not field.type.ordered:
        return field.with_type(field.type.value_type)
    relaxed = [_simplify(child, is_plain) for child in children]
    if pa.types.is_fixed_size_list(arrow_types.plain(field.type)):
        return pa.field(field.name, pa.list_(relaxed[0]), field.nullable)
    if relaxed == children:
        return field
    return pa.field(field.name, arrow_types.with_children(field.type, relaxed), field.nullable)


def _thrift_string(text: bytes) -> bytes:
    """Returns the text after its length as a varint. Nothing else in a footer depends on that length."""
    length = len(text)
    prefix = bytearray()
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length]) + text
