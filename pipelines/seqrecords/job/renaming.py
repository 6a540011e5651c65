"""Applies --rename: gives columns other names, and lifts fields out of structs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from seqcodecs import Error, Spec
from seqcodecs.plan import Type, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema.schemas import may_refer_to

Renames = Mapping[str, str]
"""New names by the old ones, which are those of columns or of struct fields."""


def rename_schema(schema: pa.Schema, renames: Renames) -> pa.Schema:
    """Checks the names against the schema, and returns that of the result."""
    if not renames:
        return schema
    plan = make_plan(schema)
    for name in renames:
        try:
            node = plan.nodes_named(name)[0]
        except Error as error:
            raise Error(f"--rename: {error}") from None
        if node.depth:
            raise Error(
                f"--rename cannot lift {name} out of the list {plan.nodes[node.lists[0]].name}; use a transform"
            )
    renamed = renamed_schema(schema, renames)
    for new in renames.values():
        if renamed.names.count(new) > 1:
            raise Error(f"--rename gives two columns the name {new!r}; rename the other too, or leave it out")
    return renamed


def renamed_schema(schema: pa.Schema, renames: Renames) -> pa.Schema:
    """Checks nothing, so the schema may have types that no record can store."""
    if not renames:
        return schema
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, type_) for type_ in schema.types], schema=schema)
    return rename_batch(empty, renames).schema


def rename_batch(batch: pa.RecordBatch, renames: Renames) -> pa.RecordBatch:
    """Copies no values. A lifted field follows its struct, and a struct that has no fields left is dropped."""
    if not renames:
        return batch
    columns: list[tuple[pa.Field, pa.Array]] = []
    for field, array in zip(batch.schema, batch.columns, strict=True):
        for name, own_field, own_array in _take_apart(field.name, field, array, renames):
            columns.append((own_field.with_name(renames.get(name, name)), own_array))
    return pa.RecordBatch.from_arrays([array for _, array in columns], schema=pa.schema(field for field, _ in columns))


def _take_apart(
    name: str, field: pa.Field, array: pa.Array, renames: Renames
) -> Iterator[tuple[str, pa.Field, pa.Array]]:
    """Yields what is left of the field, if anything, and then the fields that are lifted out, with their names."""
    storage = array.storage if isinstance(array, pa.ExtensionArray) else array
    if not isinstance(storage, pa.StructArray) or not any(old != name and may_refer_to(old, name) for old in renames):
        yield name, field, array
        return
    kept, lifted = [], []
    for child, values in zip(storage.type, storage.flatten(), strict=True):  # They are null where the struct is.
        for own_name, own_field, own_array in _take_apart(f"{name}.{child.name}", child, values, renames):
            if own_name in renames:
                lifted.append((own_name, own_field.with_nullable(own_field.nullable or field.nullable), own_array))
            else:
                kept.append((own_field, own_array))
    if kept:
        fields, arrays = zip(*kept, strict=True)
        rest = pa.StructArray.from_arrays(arrays, fields=fields, mask=storage.is_null())
        yield name, pa.field(field.name, rest.type, field.nullable), rest
    yield from lifted


def rename_spec(spec: Spec, renames: Renames) -> Spec:
    """Returns the spec of a converted input with the new names, so that the output can keep its shapes and layout."""
    if not renames:
        return spec
    names: list[str] = []
    columns: list[str] = []
    for node in spec.plan.nodes:
        parent = spec.plan.nodes[node.parent] if node.parent >= 0 else None
        if parent is None or (parent.type is Type.STRUCT and node.name in renames):
            names.append(renames.get(node.name, node.name))
            columns.append(names[-1])
        else:
            names.append(names[parent.index] + node.name.removeprefix(parent.name))
            columns.append(columns[parent.index])
    ids = {node.id: (names[node.index], node.depth) for node in spec.plan.nodes}
    sequence = {columns[leaf.index] for leaf in spec.plan.leaves if leaf.column in spec.layout.sequence}
    return replace(
        spec,
        schema=renamed_schema(spec.schema, renames),
        layout=replace(spec.layout, sequence=tuple(sorted(sequence))),
        profile=Profile(
            {ids[id_]: length for id_, length in spec.profile.lengths.items()},
            {ids[id_] for id_ in spec.profile.nulls},
            {ids[id_]: values for id_, values in spec.profile.categories.items()},
        ),
        partition_by=tuple(renames.get(key, key) for key in spec.partition_by),
    )
