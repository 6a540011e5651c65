"""Finds the schema of a PCollection, and checks each batch against it."""

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
from apache_beam.portability.api import schema_pb2
from apache_beam.typehints.arrow_type_compatibility import arrow_schema_from_beam_schema
from apache_beam.typehints.schemas import schema_from_element_type

from readers.udf.rows import unify_inferred
from seqcodecs import Error
from seqcodecs.arrow import vectors
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.arrow_types import children, format_type, plain
from seqcodecs.schema.casts import cast_loss
from seqcodecs.schema.conflicts import refuse_conflicts


def declared_schema(element_type: Any) -> pa.Schema:
    """Returns the Arrow schema of rows that have a Beam schema, or an empty schema for other elements.

    A field whose type Arrow does not know, such as Any, gets the null type.
    """
    try:
        fields = schema_from_element_type(element_type).fields
    except (TypeError, ValueError):
        return pa.schema([])
    return pa.schema([(field.name, _declared_type(field)) for field in fields])


def _declared_type(field: schema_pb2.Field) -> pa.DataType:
    try:
        return _normalize_type(arrow_schema_from_beam_schema(schema_pb2.Schema(fields=[field])).types[0])
    except (NotImplementedError, ValueError, TypeError):
        return pa.null()


def _normalize_type(type_: pa.DataType) -> pa.DataType:
    """Replaces Beam's names and nullability of nested fields with pyarrow's defaults."""
    if isinstance(type_, pa.MapType):
        return pa.map_(_normalize_type(type_.key_type), _normalize_type(type_.item_type))
    if isinstance(type_, pa.StructType):
        return pa.struct([(field.name, _normalize_type(field.type)) for field in type_])
    if isinstance(type_, pa.ListType):
        return pa.list_(_normalize_type(type_.value_type))
    return type_


def complete_schema(declared: pa.Schema, inferred: pa.Schema | None) -> pa.Schema:
    """Returns the declared schema, with the inferred fields for those that are missing or have the null type."""
    fields = {field.name: field for field in declared}
    for field in inferred or ():
        if field.name not in fields or fields[field.name].type == pa.null():
            fields[field.name] = field
    return pa.schema(fields.values())


def unify_schemas(batch_schemas: Iterable[pa.Schema | None], cast: Collection[str] = ()) -> pa.Schema | None:
    """Returns a schema that fits all the batches, or None if there are none. Beam also passes in earlier results."""
    result = None
    for schema in batch_schemas:
        if result is None:
            result = schema
        elif schema is not None and not result.equals(schema):
            refuse_conflicts([("one element", result), ("another", schema)])
            try:
                result = unify_inferred(result, schema, cast)
            except schemas.TypeConflictError as conflict:
                raise conflict.with_sources("some elements", "others", (conflict.first, conflict.second)) from None
    return result


def check_batch(
    batch: pa.RecordBatch, schema: pa.Schema, *, columns_selected: bool, cast: Collection[str] = ()
) -> None:
    """Raises an error if a cast of the batch to the schema would silently lose data.

    `columns_selected` means that the user selected columns. The batch may then have fields that are not in the schema.
    `cast` names the leaves whose cast checks each value by itself.
    """

    def check_fields(arrays: dict[str, pa.Array], length: int, fields: Iterable[pa.Field], prefix: str) -> None:
        for field in fields:
            check_field(arrays.pop(field.name, pa.nulls(length)), field, prefix + field.name)
        if arrays and not columns_selected:
            extra = prefix + next(iter(arrays))
            raise Error(f"an element has {extra}, which the schema lacks; add it, or choose with columns=")

    def check_field(array: pa.Array, field: pa.Field, name: str) -> None:
        if array.null_count and not field.nullable:
            raise Error(f"column {name} is null or missing in an element, and the schema says that it never is")
        given, wanted = plain(array.type), plain(field.type)
        if given == wanted or vectors.is_vector(given):
            return
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if isinstance(array, pa.StructArray) and isinstance(wanted, pa.StructType):
            non_null = array.drop_null()
            check_fields(dict(zip(given.names, non_null.flatten(), strict=True)), len(non_null), wanted, f"{name}.")
        elif arrow_types.is_list(array.type) and arrow_types.is_list(wanted):
            entries = array.cast(pa.list_(children(given)[0])) if isinstance(array, pa.MapArray) else array
            check_field(entries.flatten(), children(wanted)[0], name)
        elif name not in cast and _is_lossy(given, wanted) and array.null_count < len(array):
            raise Error(
                f"column {name} holds {format_type(given)}, and the schema says {format_type(wanted)};"
                " convert its values first"
            )

    if not batch.schema.equals(schema):
        kept = batch if columns_selected else batch.select(schemas.without_index(batch.schema).names)
        check_fields(dict(zip(kept.schema.names, kept.columns, strict=True)), len(batch), schema, "")


def _is_lossy(given: pa.DataType, wanted: pa.DataType) -> bool:
    # Python has no narrow floats, so a float32 field means that the user wants numbers to be rounded.
    loss = cast_loss(given, wanted)
    return loss in ("meaning", "bytes") or (loss == "digits" and wanted == pa.float64())
