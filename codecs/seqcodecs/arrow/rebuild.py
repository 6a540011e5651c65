"""Columns to Arrow arrays of the plan's types."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow.flatten import flatten
from seqcodecs.categories import encoded, positions
from seqcodecs.columns import Array, Columns
from seqcodecs.errors import Error, MismatchError, NullError, RowError
from seqcodecs.plan import Node, NodeId, Plan, Type, make_plan
from seqcodecs.schema import arrow_types, schemas


class TooManyRowsError(Error):
    """The rows overflow an array's 32-bit offsets or its dictionary's indices. Fewer at a time would fit."""


class _UnknownCategoryError(MismatchError):
    """A value is not among the categories of its ordered dictionary."""


def rebuild(columns: Columns, categories: Mapping[NodeId, pa.Array]) -> pa.RecordBatch:
    arrays = [_array(columns, node, categories) for node in columns.plan.children[-1]]
    return pa.RecordBatch.from_arrays(arrays, schema=columns.plan.schema)


def cast_batch(
    batch: pa.RecordBatch, plan: Plan, categories: Mapping[NodeId, pa.Array] | None = None
) -> pa.RecordBatch:
    """The batch with the plan's schema: fields matched by name at any depth, cast safely, and filled with nulls.

    Ordered dictionaries take the given `categories`, where those hold all their values.
    """
    if batch.schema.equals(plan.schema) and not categories:
        return batch
    held = dict(zip(batch.schema.names, batch.columns, strict=True))
    ordered = {plan.named(name)[0].column for name, _ in categories or ()}
    if changed := [f for f in plan.schema if f.name in ordered or f.name not in held or held[f.name].type != f.type]:
        columns = flatten(
            batch, plan if len(changed) == len(plan.schema) else make_plan(pa.schema(changed)), finite=True
        )
        try:
            rebuilt = rebuild(columns, {**columns.categories, **(categories or {})})
        except _UnknownCategoryError:
            rebuilt = rebuild(columns, columns.categories)
        held.update(zip(rebuilt.schema.names, rebuilt.columns, strict=True))
    return pa.RecordBatch.from_arrays([held[name] for name in plan.schema.names], schema=plan.schema)


def cast_table(batch: pa.RecordBatch, plan: Plan, categories: Mapping[NodeId, pa.Array] | None = None) -> pa.Table:
    """Like `cast_batch`, in as many chunks as the plan's types need."""
    try:
        return pa.Table.from_batches([cast_batch(batch, plan, categories)])
    except TooManyRowsError:
        if (half := len(batch) // 2) == 0:
            raise
        return pa.concat_tables([cast_table(part, plan, categories) for part in (batch[:half], batch[half:])])


def join(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Batches of sturdy types as one, in larger types if their offsets or dictionary indices would overflow."""
    try:
        return pa.concat_batches(batches)
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowIndexError):
        plan = make_plan(schemas.concat_safe(batches[0].schema, large=True))
        return pa.concat_batches([cast_batch(batch, plan) for batch in batches])


def _array(columns: Columns, node: Node, categories: Mapping[NodeId, pa.Array]) -> pa.Array:
    inner = [_array(columns, child, categories) for child in columns.plan.children.get(node.index, ())]
    validity = _validity(columns, node)
    if node.type is Type.STRUCT:
        array = pa.Array.from_buffers(node.arrow, columns.entries(node), [validity], children=inner)
    elif node.type is Type.LIST:
        array = _list(columns, node, validity, inner[0])
    else:
        array = _leaf(columns, node, validity)
    return _dress(array, node.field.type, columns, node, categories.get(node.id))


def _validity(columns: Columns, node: Node) -> pa.Buffer | None:
    """A required field is null only under a null struct, where Arrow wants a valid placeholder."""
    if (nulls := columns.nodes[node.index].nulls) is None:
        return None
    if node.field.nullable or node.parent < 0:  # Any whole column may be left out of a record.
        return _pack(~nulls)
    above = columns.nodes[node.parent].nulls if columns.plan.nodes[node.parent].type is Type.STRUCT else None
    if (wrong := nulls if above is None else nulls & ~above).any():
        raise NullError(columns.row_of(node, int(wrong.argmax())), node.name, "it is null, which its type forbids")
    return None


def _pack(bits: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def _offsets(offsets: Array, large: bool, node: Node) -> pa.Buffer:
    if not large and offsets[-1] >= 2**31:
        raise TooManyRowsError(f"column {node.name} holds more than its type can")
    return pa.py_buffer(offsets if large else offsets.astype(np.int32))


def _list(columns: Columns, node: Node, validity: pa.Buffer | None, elements: pa.Array) -> pa.Array:
    type_, (_, offsets, _, nulls) = node.arrow, columns.nodes[node.index]
    count = len(offsets) - 1
    if isinstance(type_, pa.FixedSizeListType):
        real = np.ones(count, np.bool_) if nulls is None else ~nulls
        if (wrong := np.diff(offsets) != real * type_.list_size).any():
            raise MismatchError(
                columns.row_of(node, int(wrong.argmax())), node.name, f"a list is not {type_.list_size} long"
            )
        if nulls is not None:
            elements = _with_placeholders(columns, node, np.repeat(real, type_.list_size), elements)
        return pa.Array.from_buffers(type_, count, [validity], children=[elements])
    large = isinstance(type_, pa.LargeListType | pa.LargeListViewType)
    buffers = [validity, _offsets(offsets, large, node)]
    if isinstance(type_, pa.ListViewType | pa.LargeListViewType):
        buffers.append(pa.py_buffer(np.diff(offsets).astype(np.int64 if large else np.int32)))
    if isinstance(type_, pa.MapType):  # Its fields need not be called key and value.
        elements = pa.StructArray.from_arrays(elements.flatten(), fields=[type_.key_field, type_.item_field])
    return pa.Array.from_buffers(type_, count, buffers, children=[elements])


def _with_placeholders(columns: Columns, node: Node, real: Array, elements: pa.Array) -> pa.Array:
    """A null list of fixed size still has its slots."""
    size = node.arrow.list_size
    edges = np.flatnonzero(np.diff(real, prepend=False, append=False)).reshape(-1, 2)
    filler = elements[:size] if len(elements) else pa.nulls(size, elements.type)
    pieces, done, used = [elements[:0]], 0, 0
    for start, stop in [*edges.tolist(), (len(real), len(real))]:
        pieces += [filler] * ((start - done) // max(size, 1))
        pieces.append(elements[used : used + stop - start])
        done, used = stop, used + stop - start
    return pa.concat_arrays(pieces)


def _leaf(columns: Columns, node: Node, validity: pa.Buffer | None) -> pa.Array:
    type_, values, count = node.arrow, columns.nodes[node.index].values, columns.entries(node)
    if type_ == pa.null():
        return pa.nulls(count)
    if node.type is Type.BYTES:
        return _strings(columns, node, validity)
    if node.type is Type.DECIMAL:
        values = _unscaled(columns, node)
    elif pa.types.is_temporal(type_) and type_.bit_width == 32:
        values = values.astype(np.int32)
    return pa.Array.from_buffers(
        type_, count, [validity, _pack(values) if type_ == pa.bool_() else pa.py_buffer(values)]
    )


def _unscaled(columns: Columns, node: Node) -> object:
    (values, offsets, text, _), type_ = columns.nodes[node.index], node.arrow
    offsets = np.zeros(len(values) + 1, np.int64) if offsets is None else offsets

    def parse(count: int) -> object | None:
        with suppress(_native.Fault):
            sizes = type_.byte_width, type_.precision, type_.scale
            return _native.parse_decimals(values[:count], offsets[: count + 1], text, *sizes)
        return None

    if (unscaled := parse(len(values))) is None:
        entry = bisect_left(range(len(values)), True, key=lambda last: parse(last + 1) is None)
        raise RowError(columns.row_of(node, entry), node.name, f"a value does not fit {type_}")
    return unscaled


def _strings(columns: Columns, node: Node, validity: pa.Buffer | None) -> pa.Array:
    column, count = columns.nodes[node.index], columns.entries(node)
    type_, text = node.arrow, pa.py_buffer(column.text)
    if pa.types.is_fixed_size_binary(type_):
        real = np.ones(count, np.bool_) if column.nulls is None else ~column.nulls
        if (wrong := np.diff(column.offsets) != real * type_.byte_width).any():
            row = columns.row_of(node, int(wrong.argmax()))
            raise MismatchError(row, node.name, f"a value is not {type_.byte_width} bytes long")
        slots = np.zeros((count, type_.byte_width), np.uint8)
        slots[real] = column.text[column.offsets[0] : column.offsets[-1]].reshape(real.sum(), type_.byte_width)
        return pa.Array.from_buffers(type_, count, [validity, pa.py_buffer(slots)])
    stored = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(type_, type_)
    offsets = _offsets(column.offsets, stored in (pa.large_string(), pa.large_binary()), node)
    array = pa.Array.from_buffers(stored, count, [validity, offsets, text])
    return array if stored == type_ else array.cast(type_)


def _dress(array: pa.Array, type_: pa.DataType, columns: Columns, node: Node, values: pa.Array | None) -> pa.Array:
    """Puts the dictionary encoding or extension back. `values` are the categories, if they are known."""
    if isinstance(type_, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type_, _dress(array, type_.storage_type, columns, node, values))
    if not isinstance(type_, pa.DictionaryType):
        return array
    if type_.ordered and values is not None and len(values):
        indices, nulls = positions(array, values), columns.nodes[node.index].nulls
        strange = indices.is_null().to_numpy(zero_copy_only=False)
        if (strange := strange if nulls is None else strange & ~nulls).any():
            entry = int(strange.argmax())
            raise _UnknownCategoryError(
                columns.row_of(node, entry), node.name, f"{array[entry]} is not one of its categories"
            )
        indices = indices if array.null_count else indices.fill_null(0)
    else:
        indices, values = encoded(array)
    try:
        indices = indices.cast(type_.index_type)
    except pa.ArrowInvalid:
        shown = arrow_types.format_type(type_.index_type)
        raise TooManyRowsError(f"column {node.name} has more categories than {shown} can number") from None
    return pa.DictionaryArray.from_arrays(indices, values, ordered=type_.ordered, safe=False)
