"""Converts between Spark's types and Arrow's types."""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from pyspark.sql.types import StructField, StructType

from seqcodecs import Error
from seqcodecs.arrow import vectors
from seqcodecs.schema import arrow_types, schemas
from seqrecords.job.options import Options
from seqrecords.tasks.inputs import select_schema

# Older versions of Spark have no `timezone` parameter, and always use UTC.
_UTC_ARGUMENTS = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}
# Arrow types that Spark does not have, and the types that replace them.
_REPLACEMENT_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


def arrow_schema(fields: Iterable[Any]) -> pa.Schema:
    """Returns the Arrow schema in which Spark exchanges the values of these StructFields with Python."""
    arrow_fields = []
    for field in fields:
        try:
            arrow_fields.append(pa.field(field.name, to_arrow_type(field.dataType, **_UTC_ARGUMENTS), field.nullable))
        except (PySparkException, ValueError):
            raise Error(
                f"column {field.name} has the type {field.dataType.simpleString()}, which Spark cannot pass to Python;"
                " cast it or leave it out"
            ) from None
    return pa.schema(arrow_fields)


def needed_columns(schema: Any, options: Options) -> list[int]:
    """Returns the indices of the columns that the options select.

    If a name matches no column, all indices are returned, so that the later error can list all columns.
    """
    matches_per_name = [
        [i for i, column in enumerate(schema.names) if schemas.may_refer_to(name, column)]
        for name in options.columns or ()
    ]
    if not matches_per_name or not all(matches_per_name):
        return list(range(len(schema)))
    return sorted({i for matches in matches_per_name for i in matches})


def source_schema(schema: Any, options: Options) -> pa.Schema:
    """Returns the Arrow schema of the rows to write, with ML vectors as lists."""
    needed = arrow_schema(schema[i] for i in needed_columns(schema, options))
    return select_schema(vectors.as_lists(needed, schema.json(), options.columns), options)


def receive_batches(batches: Iterable[pa.RecordBatch], names: list[str], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Restores the column names of Spark's batches, and splits them so that their vectors can be made dense.

    `schema` is the result of `source_schema`. Vectors that are structs there stay sparse.
    """
    for batch in batches:
        yield from vectors.split_by_dense_size(batch.rename_columns(names), schema)


def spark_schema(schema: pa.Schema) -> Any:
    """Returns the Spark schema for an Arrow schema. A type that Spark does not have becomes the nearest Spark type."""
    fields = [_to_supported_field(field, field.name) for field in schema]
    to_spark = partial(from_arrow_type, prefer_timestamp_ntz=True)
    return StructType([StructField(field.name, to_spark(field.type), field.nullable) for field in fields])


def _to_supported_field(field: pa.Field, column: str) -> pa.Field:
    type_ = arrow_types.plain(field.type)
    children = [_to_supported_field(child, column) for child in arrow_types.children(type_)]
    if children:
        is_plain_list = arrow_types.is_list(type_) and not pa.types.is_map(type_)
        type_ = pa.list_(children[0]) if is_plain_list else arrow_types.with_children(type_, children)
    elif arrow_types.is_bytes(type_):
        type_ = pa.string() if type_ in arrow_types.STRINGS else pa.binary()
    elif pa.types.is_time(type_):
        type_ = pa.int32() if type_.bit_width == 32 else pa.int64()
    elif pa.types.is_decimal(type_):
        digits = max(type_.precision, type_.scale) - min(type_.scale, 0)
        if digits > 38:
            raise Error(f"column {column} has more digits than Spark's decimals; supply a schema with another type")
        type_ = pa.decimal128(digits, max(type_.scale, 0))
    return pa.field(field.name, _REPLACEMENT_TYPES.get(type_, type_), field.nullable)
