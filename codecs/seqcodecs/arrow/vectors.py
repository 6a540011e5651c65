"""Converts between Spark ML vectors, dense or sparse, and lists of doubles."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs.arrow.lists import values_of
from seqcodecs.columns import offsets_of
from seqcodecs.schema import arrow_types

FIELDS = ["type", "size", "indices", "values"]
"""The fields of the struct in which Spark stores a vector. A dense vector has null for `size` and `indices`."""

# The values of the field `type`.
_SPARSE = 0
_DENSE = 1

_MAX_DENSE_VALUES = 2 << 20
"""The limit on the number of values to which the sparse vectors of one batch expand."""


def is_vector(type_: pa.DataType) -> bool:
    """Returns whether the type has the fields of a vector. Only Spark's schema can say whether it really is one."""
    if not pa.types.is_struct(type_) or [field.name for field in type_] != FIELDS:
        return False
    _, size, indices, values = type_
    return size.type == pa.int32() and arrow_types.is_list(indices.type) and arrow_types.is_list(values.type)


def as_lists(schema: pa.Schema, spark_schema: str | bytes, columns: Sequence[str] | None = None) -> pa.Schema:
    """Returns the schema with list<double> for each field that Spark's JSON schema marks as a vector.

    Flattening a batch to the returned schema makes its vectors dense. A vector stays a struct, and so stays sparse,
    if `columns` names one of its fields.
    """
    row_type = _replace_vector_types(pa.struct(list(schema)), json.loads(spark_schema), "", columns or ())
    return pa.schema(list(row_type), schema.metadata)


def _replace_vector_types(type_: pa.DataType, spark_type: Any, prefix: str, columns: Sequence[str]) -> pa.DataType:
    fields = arrow_types.children(type_)
    if not isinstance(spark_type, dict) or not fields:
        return type_
    if spark_type["type"] == "udt":  # A user-defined type.
        if (spark_type.get("class") or "").endswith(".VectorUDT") and is_vector(type_):
            stays_struct = any(prefix + name in columns for name in FIELDS)
            return type_ if stays_struct else pa.list_(pa.field("element", pa.float64()))
        return _replace_vector_types(type_, spark_type.get("sqlType"), prefix, columns)
    if spark_type["type"] == "struct":
        spark_children = {field["name"]: field["type"] for field in spark_type["fields"]}
    elif spark_type["type"] == "map":
        entry = [{"name": "key", "type": spark_type["keyType"]}, {"name": "value", "type": spark_type["valueType"]}]
        spark_children = {fields[0].name: {"type": "struct", "fields": entry}}
    else:
        spark_children = {fields[0].name: spark_type.get("elementType")}
    replaced = []
    for field in fields:
        child_prefix = prefix if arrow_types.is_list(type_) else f"{prefix}{field.name}."
        child_type = _replace_vector_types(field.type, spark_children.get(field.name), child_prefix, columns)
        replaced.append(field.with_type(child_type))
    return arrow_types.with_children(type_, replaced)


def densify(vectors: pa.StructArray) -> pa.LargeListArray:
    """Returns the vectors as lists, with zeros for the values that a sparse vector leaves out."""
    kinds, sizes, indices, values = vectors.flatten()
    sparse = kinds.fill_null(_DENSE).to_numpy() == _SPARSE
    value_counts = values.value_lengths().fill_null(0).to_numpy()
    lengths = np.where(sparse, sizes.fill_null(0).to_numpy(), value_counts)
    if (lengths < 0).any():
        raise pa.ArrowInvalid("a sparse vector has a negative size")
    offsets = offsets_of(lengths)
    flat_values = values.flatten().to_numpy(zero_copy_only=False)
    if sparse.any():
        sparse_indices = indices.filter(sparse)
        if not np.array_equal(sparse_indices.value_lengths().fill_null(0).to_numpy(), value_counts[sparse]):
            raise pa.ArrowInvalid("a sparse vector does not have one index for each value")
        # Each value needs its position in its vector: 0, 1, 2, ... if the vector is dense, and otherwise its index.
        positions = np.arange(len(flat_values)) - np.repeat(offsets_of(value_counts)[:-1], value_counts)
        positions[np.repeat(sparse, value_counts)] = sparse_indices.flatten().to_numpy()
        if ((positions < 0) | (positions >= np.repeat(lengths, value_counts))).any():
            raise pa.ArrowInvalid("a sparse vector has an index outside its size")
        dense = np.zeros(offsets[-1])
        dense[np.repeat(offsets[:-1], value_counts) + positions] = flat_values
        flat_values = dense
    return pa.LargeListArray.from_arrays(offsets, flat_values, mask=vectors.is_null())


def split_by_dense_size(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yields the batch in smaller slices if its sparse vectors would take much memory after a cast to `schema`."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    if len(batch) < 2 or _count_in_fields(columns, schema) <= _MAX_DENSE_VALUES:
        yield batch
    else:
        yield from split_by_dense_size(batch[: len(batch) // 2], schema)
        yield from split_by_dense_size(batch[len(batch) // 2 :], schema)


def _contains_vectors(type_: pa.DataType) -> bool:
    return is_vector(type_) or any(_contains_vectors(field.type) for field in arrow_types.children(type_))


def _count_in_fields(arrays: dict[str, pa.Array], fields: Iterable[pa.Field]) -> int:
    return sum(_count_dense_values(arrays[field.name], field.type) for field in fields if field.name in arrays)


def _count_dense_values(array: pa.Array, target: pa.DataType) -> int:
    """Returns the number of values to which the sparse vectors in the array expand, if it is cast to `target`."""
    if not _contains_vectors(array.type):
        return 0
    target_fields = arrow_types.children(target)
    if is_vector(array.type) and arrow_types.is_list(target):
        _, sizes, _, _ = array.flatten()
        return pc.sum(sizes).as_py() or 0
    if pa.types.is_struct(array.type):
        return _count_in_fields(
            dict(zip([field.name for field in array.type], array.flatten(), strict=True)), target_fields
        )
    elements = values_of(array)[array.offsets[0].as_py() : array.offsets[-1].as_py()]
    return _count_dense_values(elements, target_fields[0].type)


def from_lists(array: pa.Array, type_: pa.DataType) -> pa.Array:
    """Converts lists back to dense vectors wherever `type_` has a vector. The array's offset must be 0."""
    if array.type == type_:
        return array
    if is_vector(type_) and not is_vector(array.type):
        kinds = pa.array(np.full(len(array), _DENSE, np.int8))
        _, size, indices, values = type_
        children = [kinds, pa.nulls(len(array), size.type), pa.nulls(len(array), indices.type), array.cast(values.type)]
    elif pa.types.is_struct(type_):
        children = [from_lists(array.field(index), field.type) for index, field in enumerate(type_)]
    else:
        children = [from_lists(array.values, arrow_types.children(type_)[0].type)]
    return pa.Array.from_buffers(type_, len(array), array.buffers()[: type_.num_buffers], children=children)
