"""Finds the schema of a PCollection, and checks each batch against it."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from apache_beam.portability.api import schema_pb2
from apache_beam.typehints.arrow_type_compatibility import arrow_schema_from_beam_schema
from apache_beam.typehints.schemas import schema_from_element_type

from seqcodecs import Error
from seqcodecs.arrow import vectors
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.arrow_types import children, format_type, plain, with_children
from seqcodecs.schema.casts import cast_loss


def declared_schema(element_type: Any) -> pa.Schema:
    """Of rows that have a Beam schema. A field whose type Arrow does not know, such as Any, has the null type."""
    try:
        fields = schema_from_element_type(element_type).fields
    except (TypeError, ValueError):
        return pa.schema([])
    return pa.schema([(field.name, _declared_type(field)) for field in fields])


def _declared_type(field: schema_pb2.Field) -> pa.DataType:
    try:
        return _as_usual(arrow_schema_from_beam_schema(schema_pb2.Schema(fields=[field])).types[0])
    except (NotImplementedError, ValueError, TypeError):
        return pa.null()


def _as_usual(type_: pa.DataType) -> pa.DataType:
    """With pyarrow's own names and nullability in place of Beam's."""
    if isinstance(type_, pa.MapType):
        return pa.map_(_as_usual(type_.key_type), _as_usual(type_.item_type))
    if isinstance(type_, pa.StructType):
        return pa.struct([(field.name, _as_usual(field.type)) for field in type_])
    return pa.list_(_as_usual(type_.value_type)) if isinstance(type_, pa.ListType) else type_


def completed(declared: pa.Schema, seen: pa.Schema | None) -> pa.Schema:
    """What is declared, and what was seen of the rest."""
    fields = {field.name: field for field in declared}
    for field in seen or ():
        if field.name not in fields or fields[field.name].type == pa.null():
            fields[field.name] = field
    return pa.schema(fields.values())


def widest(seen: Iterable[pa.Schema | None]) -> pa.Schema | None:
    result = None
    for schema in seen:
        if result is None or schema is None:
            result = schema if result is None else result
        elif not result.equals(schema):
            ours, theirs = pa.struct(result), pa.struct(schema)
            try:
                result = schemas.unify(pa.schema(_yielding(ours, theirs)), pa.schema(_yielding(theirs, ours)))
            except schemas.TypeConflictError as conflict:
                raise conflict.between("some elements", "others") from None
    return result


def _yielding(type_: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Python's integers give way to floats or uint64, wherever batches end. The cast then checks every value."""
    if type_ == pa.int64() and (pa.types.is_floating(other) or other == pa.uint64()):
        return other if other == pa.uint64() else pa.float64()
    if type_ == other or not children(type_) or not children(other):
        return type_
    if arrow_types.is_list(plain(type_)):
        return with_children(type_, [f.with_type(_yielding(f.type, children(other)[0].type)) for f in children(type_)])
    others = {field.name: field.type for field in children(other)}
    return with_children(type_, [f.with_type(_yielding(f.type, others.get(f.name, f.type))) for f in children(type_)])


def require_fit(batch: pa.RecordBatch, schema: pa.Schema, *, chosen: bool) -> None:
    """Refuses what a cast to the schema would lose in silence. Fields may be left over if columns were `chosen`."""
    if not batch.schema.equals(schema):
        kept = batch if chosen else batch.select(schemas.without_index(batch.schema).names)
        held = dict(zip(kept.schema.names, kept.columns, strict=True))
        _require_fields(held, len(batch), list(schema), "", chosen)


def _require_fields(held: dict[str, pa.Array], count: int, fields: list[pa.Field], prefix: str, chosen: bool) -> None:
    for field in fields:
        _require_field(held.pop(field.name, pa.nulls(count)), field, prefix + field.name, chosen)
    if held and not chosen:
        raise Error(
            f"an element has {prefix}{next(iter(held))}, which the schema lacks; add it, or choose with columns="
        )


def _require_field(array: pa.Array, field: pa.Field, name: str, chosen: bool) -> None:
    if array.null_count and not field.nullable:
        raise Error(f"column {name} is null or missing in an element, and the schema says that it never is")
    given, wanted = plain(array.type), plain(field.type)
    if given == wanted or vectors.is_vector(given):
        return
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if isinstance(array, pa.StructArray) and isinstance(wanted, pa.StructType):
        real = array.drop_null()
        held = dict(zip([field.name for field in given], real.flatten(), strict=True))
        _require_fields(held, len(real), list(wanted), f"{name}.", chosen)
    elif arrow_types.is_list(array.type) and arrow_types.is_list(wanted):
        entries = array.cast(pa.list_(children(given)[0])) if isinstance(array, pa.MapArray) else array
        _require_field(entries.flatten(), children(wanted)[0], name, chosen)
    elif _is_lossy(given, wanted) and array.null_count < len(array):
        raise Error(
            f"column {name} holds {format_type(given)}, and the schema says {format_type(wanted)}; convert its values first"
        )


def _is_lossy(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Python has no narrow floats, so a float32 field means that the user wants numbers to be rounded."""
    loss = cast_loss(given, wanted)
    return loss in ("meaning", "bytes") or (loss == "digits" and wanted == pa.float64())
