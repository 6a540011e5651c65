"""Converts Columns to Arrow arrays of the plan's types, and casts batches by flattening and rebuilding them."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow.flatten import cast_leaf, flatten, flatten_leaf
from seqcodecs.categories import dictionary_encode, distinct, is_same, positions
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import Error, MismatchError, NullError, RowError, rows_start_at
from seqcodecs.plan import Node, NodeId, Plan, Type, make_plan
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.leaf_types import LeafTypes


class TooManyRowsError(Error):
    """The rows overflow an array's 32-bit offsets or its dictionary's indices. Fewer rows at a time would fit."""


class _UnknownCategoryError(MismatchError):
    """A value is not among the categories of its ordered dictionary."""


def rebuild(columns: Columns, categories: Mapping[NodeId, pa.Array]) -> pa.RecordBatch:
    """Returns the rows as a batch with the plan's schema. Ordered dictionaries use the given `categories`."""
    arrays = [build_array(columns, node, categories) for node in columns.plan.children[-1]]
    return pa.RecordBatch.from_arrays(arrays, schema=columns.plan.schema)


def cast_batch(
    batch: pa.RecordBatch, plan: Plan, categories: Mapping[NodeId, pa.Array] | None = None
) -> pa.RecordBatch:
    """Returns the batch with the plan's schema.

    Fields are matched by name at any depth and are cast safely. Missing fields are filled with nulls.
    Ordered dictionaries use the given `categories`, if those include all their values.
    """
    if plan.casts_later or (batch.schema.equals(plan.schema) and not categories):
        return batch
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    ordered_columns = {
        plan.nodes_named(name)[0].column
        for (name, _), values in (categories or {}).items()
        if not (isinstance(arrays.get(name), pa.DictionaryArray) and is_same(arrays[name].dictionary, values))
    }
    fields_to_cast = [
        field
        for field in plan.schema
        if field.name in ordered_columns or field.name not in arrays or arrays[field.name].type != field.type
    ]
    if fields_to_cast:
        cast_plan = plan if len(fields_to_cast) == len(plan.schema) else plan.with_schema(pa.schema(fields_to_cast))
        columns = flatten(batch, cast_plan, check_overflow=True)
        own_categories = {node_id: distinct(values) for node_id, values in columns.categories.items()}
        try:
            rebuilt = rebuild(columns, {**own_categories, **(categories or {})})
        except _UnknownCategoryError:
            rebuilt = rebuild(columns, own_categories)
        arrays.update(zip(rebuilt.schema.names, rebuilt.columns, strict=True))
    return pa.RecordBatch.from_arrays([arrays[name] for name in plan.schema.names], schema=plan.schema)


def cast_table(batch: pa.RecordBatch, plan: Plan, categories: Mapping[NodeId, pa.Array] | None = None) -> pa.Table:
    """Casts like `cast_batch`, but returns a table, with more chunks if the rows overflow the plan's types."""
    try:
        return pa.Table.from_batches([cast_batch(batch, plan, categories)])
    except TooManyRowsError:
        middle = len(batch) // 2
        if middle == 0:
            raise
        first_half = cast_table(batch[:middle], plan, categories)
        with rows_start_at(middle):
            return pa.concat_tables([first_half, cast_table(batch[middle:], plan, categories)])


def cast_columns(columns: Columns, plan: Plan, types: LeafTypes) -> Columns:
    """Returns the columns for a plan that has the same nodes. The leaves in `types` are first cast to those types."""
    nodes = list(columns.nodes)
    for leaf in columns.plan.leaves:
        if leaf.name in types:
            nulls = nodes[leaf.index].nulls
            values = _build_leaf(columns, leaf, None if nulls is None else _pack_bits(~nulls))
            cast = cast_leaf(values, types[leaf.name], leaf, columns)
            nodes[leaf.index] = flatten_leaf(cast, plan.nodes[leaf.index])
    return Columns(plan, columns.rows, nodes)


def join(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenates batches whose schema came from `schemas.concat_safe`.

    The result has larger types if the offsets or dictionary indices would overflow.
    """
    try:
        return pa.concat_batches(batches)
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowIndexError):
        plan = make_plan(schemas.concat_safe(batches[0].schema, large=True))
        return pa.concat_batches([cast_batch(batch, plan) for batch in batches])


def build_array(columns: Columns, node: Node, categories: Mapping[NodeId, pa.Array]) -> pa.Array:
    children = [build_array(columns, child, categories) for child in columns.plan.children.get(node.index, ())]
    validity = _build_validity(columns, node)
    if node.type is Type.STRUCT:
        array = pa.Array.from_buffers(node.arrow, columns.entries(node), [validity], children=children)
    elif node.type is Type.LIST:
        array = _build_list(columns, node, validity, children[0])
    else:
        array = _build_leaf(columns, node, validity)
    return _wrap(array, node.field.type, columns, node, categories.get(node.id))


def _build_validity(columns: Columns, node: Node) -> pa.Buffer | None:
    """Returns the node's validity bitmap, or None if it needs none.

    Where the struct of a required field is null, Arrow expects a valid placeholder value.
    """
    nulls = columns.nodes[node.index].nulls
    if nulls is None:
        return None
    refuse_forbidden_nulls(columns, node)
    return _pack_bits(~nulls) if node.field.nullable or node.parent < 0 else None


def refuse_forbidden_nulls(columns: Columns, node: Node) -> None:
    """Checks a node that has nulls. A required field may be null only where its struct is null."""
    if node.field.nullable or node.parent < 0:  # A record may leave out any column, even a required one.
        return
    nulls = columns.nodes[node.index].nulls
    in_struct = columns.plan.nodes[node.parent].type is Type.STRUCT
    struct_nulls = columns.nodes[node.parent].nulls if in_struct else None
    forbidden = nulls if struct_nulls is None else nulls & ~struct_nulls
    if forbidden.any():
        raise NullError(columns.row_of(node, int(forbidden.argmax())), node.name, "it is null, which its type forbids")


def _pack_bits(bits: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def _build_offsets(offsets: Array, type_: pa.DataType, node: Node) -> Array:
    if arrow_types.is_large(type_):
        return offsets
    if offsets[-1] >= 2**31:
        raise TooManyRowsError(f"column {node.name} holds more than its type can")
    return offsets.astype(np.int32)


def _require_size(columns: Columns, node: Node, size: int, cause: str) -> Array:
    """Checks that each list or string has this size, or is null and empty. Returns which of them are not null."""
    _, offsets, _, nulls = columns.nodes[node.index]
    valid = np.ones(len(offsets) - 1, np.bool_) if nulls is None else ~nulls
    wrong = np.diff(offsets) != valid * size
    if wrong.any():
        raise MismatchError(columns.row_of(node, int(wrong.argmax())), node.name, cause)
    return valid


def _build_list(columns: Columns, node: Node, validity: pa.Buffer | None, elements: pa.Array) -> pa.Array:
    type_, column = node.arrow, columns.nodes[node.index]
    buffers = [validity]
    if isinstance(type_, pa.FixedSizeListType):
        valid = _require_size(columns, node, type_.list_size, f"a list is not {type_.list_size} long")
        if column.nulls is not None:
            elements = _insert_placeholders(node, np.repeat(valid, type_.list_size), elements)
    else:
        offsets = _build_offsets(column.offsets, type_, node)
        buffers.append(pa.py_buffer(offsets))
        if isinstance(type_, pa.ListViewType | pa.LargeListViewType):
            buffers.append(pa.py_buffer(np.diff(offsets)))
    if isinstance(type_, pa.MapType):  # The fields of the map type may have other names than `key` and `value`.
        elements = pa.StructArray.from_arrays(elements.flatten(), fields=[type_.key_field, type_.item_field])
    return pa.Array.from_buffers(type_, len(column.offsets) - 1, buffers, children=[elements])


def _insert_placeholders(node: Node, valid_slots: Array, elements: pa.Array) -> pa.Array:
    """Inserts placeholder elements for the null lists, because a null fixed-size list still has its slots in Arrow.

    `valid_slots` has one bool for each slot of the result, which is true if the slot gets one of the `elements`.
    """
    size = node.arrow.list_size
    total_slots = len(valid_slots)
    # Each row is the start and stop of a range of valid slots.
    valid_ranges = np.flatnonzero(np.diff(valid_slots, prepend=False, append=False)).reshape(-1, 2)
    placeholder = elements[:size] if len(elements) else pa.nulls(size, elements.type)
    slices = [elements[:0]]
    slots_filled = 0
    elements_used = 0
    # The empty range at the end adds the placeholders that follow the last valid list.
    for start, stop in [*valid_ranges.tolist(), (total_slots, total_slots)]:
        null_lists = (start - slots_filled) // max(size, 1)
        slices += [placeholder] * null_lists
        slices.append(elements[elements_used : elements_used + stop - start])
        slots_filled = stop
        elements_used += stop - start
    return pa.concat_arrays(slices)


def _build_leaf(columns: Columns, node: Node, validity: pa.Buffer | None) -> pa.Array:
    type_, column = node.arrow, columns.nodes[node.index]
    values = column.values
    count = columns.entries(node)
    if type_ == pa.null():
        return pa.nulls(count)
    if node.type is Type.BYTES:
        return _build_strings(columns, node, validity)
    if node.type is Type.DECIMAL:
        values = unscaled_decimals(column, type_)
        if values is None:
            row = columns.row_of(node, find_long_decimal(column, type_) or 0)
            raise RowError(row, node.name, f"a value does not fit {type_}")
    elif pa.types.is_temporal(type_) and type_.bit_width == 32:
        values = values.astype(np.int32)
    data = _pack_bits(values) if type_ == pa.bool_() else pa.py_buffer(values)
    return pa.Array.from_buffers(type_, count, [validity, data])


def unscaled_decimals(column: Column, type_: pa.DataType, count: int | None = None) -> Any:
    """Returns the buffer in which Arrow stores the first `count` decimals, or None if one does not fit the type."""
    values = column.values[:count]
    offsets = np.zeros(len(values) + 1, np.int64) if column.offsets is None else column.offsets[: len(values) + 1]
    with suppress(_native.Fault):
        return _native.parse_decimals(values, offsets, column.text, type_.byte_width, type_.precision, type_.scale)
    return None


def find_long_decimal(column: Column, type_: pa.DataType) -> int | None:
    """Returns the first entry that does not fit the type, or None."""
    if unscaled_decimals(column, type_) is not None:
        return None
    entries = range(len(column.values))
    return bisect_left(entries, True, key=lambda last: unscaled_decimals(column, type_, last + 1) is None)


def _build_strings(columns: Columns, node: Node, validity: pa.Buffer | None) -> pa.Array:
    type_ = node.arrow
    column = columns.nodes[node.index]
    count = columns.entries(node)
    if pa.types.is_fixed_size_binary(type_):
        valid = _require_size(columns, node, type_.byte_width, f"a value is not {type_.byte_width} bytes long")
        slots = np.zeros((count, type_.byte_width), np.uint8)
        slots[valid] = column.text[column.offsets[0] : column.offsets[-1]].reshape(valid.sum(), type_.byte_width)
        return pa.Array.from_buffers(type_, count, [validity, pa.py_buffer(slots)])
    # A view array has no offsets, so it is built as an ordinary array and then cast.
    built_type = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(type_, type_)
    offsets = _build_offsets(column.offsets, built_type, node)
    array = pa.Array.from_buffers(built_type, count, [validity, pa.py_buffer(offsets), pa.py_buffer(column.text)])
    return array if built_type == type_ else _without_missing_buffers(array.cast(type_))


def _without_missing_buffers(array: pa.Array) -> pa.Array:
    """Fills in the missing data buffer that pyarrow 19 leaves when it casts only short strings to views.

    Exporting such an array, as `pyarrow.table` or polars does, would crash the process.
    """
    if array.type not in (pa.string_view(), pa.binary_view()):
        return array
    validity, views, *data = array.buffers()
    buffers = [validity, views, *(pa.py_buffer(b"") if buffer is None else buffer for buffer in data)]
    return pa.Array.from_buffers(array.type, len(array), buffers, offset=array.offset)


def _wrap(array: pa.Array, type_: pa.DataType, columns: Columns, node: Node, categories: pa.Array | None) -> pa.Array:
    """Restores the dictionary encoding or extension of `type_`. `categories` is None if they are not known."""
    if isinstance(type_, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type_, _wrap(array, type_.storage_type, columns, node, categories))
    if not isinstance(type_, pa.DictionaryType):
        return array
    if type_.ordered and categories is not None and len(categories):
        indices = positions(array, categories)
        nulls = columns.nodes[node.index].nulls
        unknown = indices.is_null().to_numpy(zero_copy_only=False)
        if nulls is not None:
            unknown = unknown & ~nulls
        if unknown.any():
            entry = int(unknown.argmax())
            raise _UnknownCategoryError(
                columns.row_of(node, entry), node.name, f"{array[entry]} is not one of its categories"
            )
        if not array.null_count:  # The placeholders in a required field must get a valid index.
            indices = indices.fill_null(0)
    else:
        indices, categories = dictionary_encode(array)
    try:
        indices = indices.cast(type_.index_type)
    except pa.ArrowInvalid:
        index_type = arrow_types.format_type(type_.index_type)
        raise TooManyRowsError(f"column {node.name} has more categories than {index_type} can number") from None
    categories = _without_missing_buffers(categories)
    return pa.DictionaryArray.from_arrays(indices, categories, ordered=type_.ordered, safe=False)
