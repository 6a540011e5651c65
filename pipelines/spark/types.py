"""Spark's types as Arrow's, and the other way round."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from pyspark.sql.types import StructField, StructType

from seqcodecs import Error
from seqcodecs.arrow import vectors
from seqcodecs.schema import arrow_types, schemas

from ..job.options import Options
from ..tasks.inputs import selected_schema

# Before it took a zone, Spark always gave UTC.
_IN_UTC = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}
_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


def sent_schema(fields: Iterable[Any]) -> pa.Schema:
    """How Spark lays out the values of these StructFields in Arrow."""
    sent = []
    for field in fields:
        try:
            sent.append(pa.field(field.name, to_arrow_type(field.dataType, **_IN_UTC), field.nullable))
        except (PySparkException, ValueError):
            raise Error(
                f"column {field.name} has the type {field.dataType.simpleString()}, which Spark cannot pass to Python;"
                " cast it or leave it out"
            ) from None
    return pa.schema(sent)


def needed_columns(schema: Any, options: Options) -> list[int]:
    """The positions of the columns that the options name. All if a name fits none, so that the error lists them."""
    found = [
        [at for at, column in enumerate(schema.names) if schemas.may_name(name, column)]
        for name in options.columns or ()
    ]
    return sorted({at for ats in found for at in ats}) if found and all(found) else list(range(len(schema)))


def source_schema(schema: Any, options: Options) -> pa.Schema:
    """Of the rows to write, with ML vectors as lists."""
    sent = sent_schema(schema[at] for at in needed_columns(schema, options))
    return selected_schema(vectors.as_lists(sent, schema.json()), options)


def received(batches: Iterable[pa.RecordBatch], names: list[str]) -> Iterator[pa.RecordBatch]:
    """Spark's batches under the frame's own column names, cut so that their vectors can be made dense."""
    for batch in batches:
        yield from vectors.split_by_dense_size(batch.rename_columns(names))


def spark_schema(schema: pa.Schema) -> Any:
    """With the nearest of Spark's types for those that it lacks."""
    fields = [_nearest(field, field.name) for field in schema]
    return StructType([StructField(f.name, from_arrow_type(f.type, True), f.nullable) for f in fields])


def _nearest(field: pa.Field, column: str) -> pa.Field:
    type_ = arrow_types.plain(field.type)
    if inner := [_nearest(child, column) for child in arrow_types.children(type_)]:
        plain_list = arrow_types.is_list(type_) and not pa.types.is_map(type_)
        type_ = pa.list_(inner[0]) if plain_list else arrow_types.with_children(type_, inner)
    elif arrow_types.is_bytes(type_):
        type_ = pa.string() if type_ in arrow_types.STRINGS else pa.binary()
    elif pa.types.is_time(type_):
        type_ = pa.int32() if type_.bit_width == 32 else pa.int64()
    elif pa.types.is_decimal(type_):
        digits = max(type_.precision, type_.scale) - min(type_.scale, 0)
        if digits > 38:
            raise Error(f"column {column} has more digits than Spark's decimals; supply a schema with another type")
        type_ = pa.decimal128(digits, max(type_.scale, 0))
    return pa.field(field.name, _WIDER.get(type_, type_), field.nullable)
