"""Spark ML vectors, dense or sparse, as lists of doubles."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqcodecs.columns import offsets_of
from seqcodecs.schema import arrow_types

_FIELDS = ["type", "size", "indices", "values"]
_SPARSE, _DENSE = 0, 1
_MAX_VALUES = 2 << 20


def is_vector(type_: pa.DataType) -> bool:
    """Whether it is laid out as one. Only Spark's schema can tell that it is meant as one."""
    if not pa.types.is_struct(type_) or [field.name for field in type_] != _FIELDS:
        return False
    return type_[1].type == pa.int32() and all(arrow_types.is_list(type_[at].type) for at in (2, 3))


def as_lists(schema: pa.Schema, spark_schema: str | bytes) -> pa.Schema:
    """Retypes the fields that Spark's JSON schema marks as vectors. Flattening to that type makes them dense."""
    return pa.schema(list(_retype(pa.struct(list(schema)), json.loads(spark_schema))), schema.metadata)


def _retype(type_: pa.DataType, spark: Any) -> pa.DataType:
    fields = arrow_types.children(type_)
    if not isinstance(spark, dict) or not fields:
        return type_
    if spark["type"] == "udt":
        marked = (spark.get("class") or "").endswith(".VectorUDT") and is_vector(type_)
        return pa.list_(pa.field("element", pa.float64())) if marked else _retype(type_, spark.get("sqlType"))
    if spark["type"] == "struct":
        inner = {field["name"]: field["type"] for field in spark["fields"]}
    elif spark["type"] == "map":
        pair = [{"name": "key", "type": spark["keyType"]}, {"name": "value", "type": spark["valueType"]}]
        inner = {fields[0].name: {"type": "struct", "fields": pair}}
    else:
        inner = {fields[0].name: spark.get("elementType")}
    return arrow_types.with_children(type_, [f.with_type(_retype(f.type, inner.get(f.name))) for f in fields])


def densify(vectors: pa.StructArray) -> pa.LargeListArray:
    kinds, sizes, indices, values = vectors.flatten()
    sparse = kinds.fill_null(_DENSE).to_numpy() == _SPARSE
    counts = values.value_lengths().fill_null(0).to_numpy()
    lengths = np.where(sparse, sizes.fill_null(0).to_numpy(), counts)
    if (lengths < 0).any():
        raise pa.ArrowInvalid("a sparse vector has a negative size")
    offsets = offsets_of(lengths)
    given = values.flatten().to_numpy(zero_copy_only=False)
    if sparse.any():
        chosen = indices.filter(sparse)
        if not np.array_equal(chosen.value_lengths().fill_null(0).to_numpy(), counts[sparse]):
            raise pa.ArrowInvalid("a sparse vector does not have one index for each value")
        positions = np.arange(len(given)) - np.repeat(offsets_of(counts)[:-1], counts)
        positions[np.repeat(sparse, counts)] = chosen.flatten().to_numpy()
        if ((positions < 0) | (positions >= np.repeat(lengths, counts))).any():
            raise pa.ArrowInvalid("a sparse vector has an index outside its size")
        dense = np.zeros(offsets[-1])
        dense[np.repeat(offsets[:-1], counts) + positions] = given
        given = dense
    return pa.LargeListArray.from_arrays(offsets, given, mask=vectors.is_null())


def split_by_dense_size(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cuts a batch whose sparse vectors would take much memory once they are dense."""
    if len(batch) < 2 or sum(map(_sparse_size, batch.columns)) <= _MAX_VALUES:
        yield batch
    else:
        yield from split_by_dense_size(batch[: len(batch) // 2])
        yield from split_by_dense_size(batch[len(batch) // 2 :])


def _holds_vectors(type_: pa.DataType) -> bool:
    return is_vector(type_) or any(_holds_vectors(field.type) for field in arrow_types.children(type_))


def _sparse_size(array: pa.Array) -> int:
    if not _holds_vectors(array.type):
        return 0
    if is_vector(array.type):
        return pc.sum(array.flatten()[1]).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_sparse_size, array.flatten()))
    return _sparse_size(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])


def from_lists(array: pa.Array, type_: pa.DataType) -> pa.Array:
    """Undoes `as_lists`, with dense vectors. The array starts where its buffers do."""
    if array.type == type_:
        return array
    if is_vector(type_) and not is_vector(array.type):
        kinds = pa.array(np.full(len(array), _DENSE, np.int8))
        inner = [kinds, *(pa.nulls(len(array), type_[at].type) for at in (1, 2)), array.cast(type_[3].type)]
    elif pa.types.is_struct(type_):
        inner = [from_lists(array.field(at), field.type) for at, field in enumerate(type_)]
    else:
        inner = [from_lists(array.values, arrow_types.children(type_)[0].type)]
    return pa.Array.from_buffers(type_, len(array), array.buffers()[: type_.num_buffers], children=inner)
