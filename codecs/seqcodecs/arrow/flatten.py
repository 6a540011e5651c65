"""Converts Arrow arrays to Columns. Fields are matched to the plan by name, and numbers stay in Arrow's buffers."""

import shlex
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow import vectors
from seqcodecs.arrow.casting import CAST_ERRORS, cast_exactly, find_loss
from seqcodecs.arrow.dictionaries import MAX_ROW_BYTES, ROW_TOO_LARGE, decoded_bytes
from seqcodecs.arrow.lists import elements_of, stored_offsets, values_of, view_buffer
from seqcodecs.columns import Array, Column, Columns, fold_lists, offsets_of, view_as_numbers
from seqcodecs.errors import Error, RowError
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.profile import is_ordered
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.schema.casts import cast_loss
from seqcodecs.schema.leaf_types import dtype_name, value_type


def flatten(
    batch: pa.RecordBatch,
    plan: Plan,
    *,
    keep_doubles: bool = False,
    check_overflow: bool = False,
    for_profile: bool = False,
) -> Columns:
    """Returns the rows of the batch as Columns. A field that is missing from the batch is null.

    With `keep_doubles`, doubles are not rounded for a float32 leaf, because the encoder will round them.
    With `check_overflow`, it is an error if a finite number would become infinite in a narrower float type.
    With `for_profile`, a dictionary-encoded leaf may have only its nulls, because decoding its values is slow.
    """
    columns = Columns(plan, batch.num_rows, [])
    # The arrays that are not flattened yet, by the index of their parent node and then by field name. A list's
    # elements have the name None. Each array is removed when its node is visited, so that its memory can be freed.
    pending: dict[int, dict[Any, pa.Array]] = {-1: dict(zip(batch.schema.names, batch.columns, strict=True))}
    for node in plan.nodes:
        siblings = pending[node.parent]
        parent_is_list = None in siblings
        array = siblings.pop(None if parent_is_list else node.field.name, None)
        if for_profile and _has_own_nulls(array, node):
            columns.nodes.append(Column(nulls=_null_mask(array)))
            continue
        try:
            array = _unwrap(array, node, columns)
            if node.type is Type.LIST:
                column, elements = _flatten_list(array)
                column, elements = _fold(column, elements, node, columns)
                pending[node.index] = {None: elements}
            elif node.type is Type.STRUCT:
                column = Column(nulls=_null_mask(array))
                pending[node.index] = dict(zip([field.name for field in array.type], array.flatten(), strict=True))
            else:
                column = flatten_leaf(array, node, keep_doubles)
                if keep_doubles and node.arrow == pa.float32() and getattr(array.type, "scale", None) == 0:
                    _refuse_rounded_ids(columns, node, column.values)
                if check_overflow and node.type is Type.FLOAT and array.type != node.arrow:
                    refuse_overflow(columns, node, _flatten_numbers(array, column.nulls).values, "choose a wider type")
        except (*CAST_ERRORS, pa.ArrowIndexError) as error:
            raise Error(
                f"column {node.name} cannot be read as {arrow_types.format_type(node.arrow)}: {error}"
            ) from None
        columns.nodes.append(column)
    return columns


def refuse_overflow(columns: Columns, node: Node, values: Array, remedy: str) -> None:
    """Raises a RowError if one of the finite `values` would become infinite in the node's float type."""
    with np.errstate(all="ignore"):
        overflows = np.isinf(values.astype(node.dtype)) & np.isfinite(values)
    if overflows.any():
        entry = int(overflows.argmax())
        cause = f"{values[entry]} does not fit {node.dtype}; {remedy}"
        raise RowError(columns.row_of(node, entry), node.name, cause)


def _refuse_rounded_ids(columns: Columns, node: Node, whole_decimals: Array) -> None:
    """Refuses whole decimals, which are often ids, if float32 could make two of them equal."""
    too_large = np.abs(whole_decimals) > 2**24
    if too_large.any():
        flag = shlex.quote(f"{node.name}=int64")
        cause = f"float32 would round this whole decimal; use --types {flag}, or --doubles exact"
        raise RowError(columns.row_of(node, int(too_large.argmax())), node.name, cause)


def _has_own_nulls(array: pa.Array | None, node: Node) -> bool:
    """Returns whether the array is an unordered dictionary of the node's type, with nulls only in its indices."""
    if not isinstance(array, pa.DictionaryArray) or array.type.ordered:
        return False
    return node.is_leaf and array.type.value_type == node.arrow and not array.dictionary.null_count


def _unwrap(array: pa.Array | None, node: Node, columns: Columns) -> pa.Array:
    """Returns the array without extension or dictionary encoding, and checks that it is the node's kind of array.

    A missing array becomes nulls, and Spark vectors become lists. Ordered categories are added to `columns`.
    """
    if array is not None and array.type == node.arrow:
        return array
    while isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
            continue
        values = array.dictionary.cast(arrow_types.without_view(array.dictionary.type))
        if array.type.ordered and is_ordered(node):
            columns.categories[node.id] = values.cast(node.arrow)
        if node.depth and values.get_total_buffer_size() * len(array) >= MAX_ROW_BYTES:
            _refuse_huge_rows(array, node, columns)
        array = values.take(array.indices)
    if array is None or array.type == pa.null() or (columns.plan.types and array.null_count == len(array)):
        placeholder_type = {Type.LIST: pa.list_(pa.null()), Type.STRUCT: pa.struct([])}.get(node.type, node.arrow)
        return pa.nulls(columns.entries(node), placeholder_type)
    if node.type is Type.LIST and vectors.is_vector(array.type):
        return vectors.densify(array)
    chosen = columns.plan.types.get(node.name)
    if chosen is not None and not array.type.num_fields:
        if node.is_leaf:
            return cast_leaf(array, value_type(chosen), node, columns)
        if node.type is Type.LIST and chosen.num_fields and arrow_types.is_bytes(array.type):
            return _read_raw_numbers(array, value_type(chosen), node, columns)
    if (
        arrow_types.is_list(array.type) != (node.type is Type.LIST)
        or pa.types.is_struct(array.type) != (node.type is Type.STRUCT)
        or arrow_types.is_bytes(array.type) != (node.type is Type.BYTES)
    ):
        held = arrow_types.format_type(array.type)
        if any(schemas.may_refer_to(name, node.name) for name in columns.plan.types):
            row = columns.row_of(node, array.is_valid().index(True).as_py())
            raise RowError(row, node.name, f"{held} cannot be cast to {arrow_types.format_type(node.arrow)}")
        raise pa.ArrowTypeError(f"it holds {held}")
    must_be_utf8 = node.arrow in arrow_types.STRINGS and array.type not in arrow_types.STRINGS
    if must_be_utf8 or (node.is_leaf and cast_loss(array.type, node.arrow) == "meaning"):
        return cast_leaf(array, node.arrow, node, columns)
    return array


def _refuse_huge_rows(array: pa.DictionaryArray, node: Node, columns: Columns) -> None:
    """Refuses a row whose lists repeat long values of a dictionary too often, before these are copied."""
    sizes = decoded_bytes(array)
    if sizes.sum() < MAX_ROW_BYTES:
        return
    edges = np.arange(columns.rows + 1)
    for index in node.lists:
        edges = columns.nodes[index].offsets[edges]
    too_large = np.diff(offsets_of(sizes)[edges]) >= MAX_ROW_BYTES
    if too_large.any():
        raise RowError(int(too_large.argmax()), node.name, ROW_TOO_LARGE)


def _read_raw_numbers(strings: pa.Array, type_: pa.DataType, node: Node, columns: Columns) -> pa.Array:
    """Returns a flat list for each string, with the numbers that its bytes spell."""
    lists, numbers = view_as_numbers(
        _flatten_strings(strings, _null_mask(strings)),
        np.dtype(dtype_name(type_)),
        lambda entry, cause: RowError(columns.row_of(node, entry), node.name, cause),
    )
    numbers = np.require(numbers, requirements="A")  # The bytes of a slice can start at any address.
    mask = None if lists.nulls is None else pa.array(lists.nulls)
    return pa.LargeListArray.from_arrays(lists.offsets, numbers, mask=mask)


def cast_leaf(values: pa.Array, type_: pa.DataType, node: Node, columns: Columns) -> pa.Array:
    """Casts the entries of a leaf of `columns`. A loss raises a RowError."""
    try:
        return cast_exactly(values, type_)
    except CAST_ERRORS:
        entry, cause = find_loss(values, type_)
        raise RowError(columns.row_of(node, entry), node.name, cause) from None


def _unpack_bits(array: pa.Array, buffer_index: int, *, invert: bool = False) -> Array:
    """Returns one bool for each entry, from the array's validity bitmap (buffer 0) or boolean values (buffer 1)."""
    first_byte, first_bit = divmod(array.offset, 8)
    end_bit = first_bit + len(array)
    packed = np.frombuffer(array.buffers()[buffer_index], np.uint8, (end_bit + 7) // 8, first_byte)
    return np.unpackbits(~packed if invert else packed, bitorder="little")[first_bit:end_bit].view(np.bool_)


def _null_mask(array: pa.Array) -> Array | None:
    if not array.null_count:
        return None
    if array.null_count == len(array):
        return np.ones(len(array), np.bool_)
    return _unpack_bits(array, 0, invert=True)


def _flatten_list(array: pa.Array) -> tuple[Column, pa.Array]:
    """Returns the Column of the lists, and their elements."""
    nulls = _null_mask(array)
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        arrow_offsets = stored_offsets(array)
        widened = _native.widen_offsets(arrow_offsets, nulls)
        if widened is not None:  # No null list has elements, so one slice has all the elements.
            elements = values_of(array)[int(arrow_offsets[0]) : int(arrow_offsets[-1])]
            return Column(offsets=np.frombuffer(widened, np.int64), nulls=nulls), elements
    offsets, elements = elements_of(array, nulls)
    return Column(offsets=offsets, nulls=nulls), elements


def _fold(lists: Column, elements: pa.Array, node: Node, columns: Columns) -> tuple[Column, pa.Array]:
    """Folds flat lists if the node's type is nested lists that determine a shape. See schema/folding.py."""
    if columns.plan.nodes[node.index + 1].type is not Type.LIST or arrow_types.children(elements.type):
        return lists, elements
    *list_nodes, leaf = columns.plan.subtree(node)
    shape = tuple(getattr(inner.arrow, "list_size", None) for inner in list_nodes)
    is_tensor = leaf.depth - node.depth == len(list_nodes) and shape.count(None) <= 1 and 0 not in shape
    if not is_tensor or elements.type == pa.null():
        return lists, elements
    outer, *inner = fold_lists(
        lists, shape, lambda entry, cause: RowError(columns.row_of(node, entry), node.name, cause)
    )
    for column in reversed(inner):
        elements = pa.LargeListArray.from_arrays(column.offsets, elements)
    return outer, elements


def _zero_nulls(values: Array, nulls: Array | None) -> Array:
    """Returns the values with zero for each null, because Arrow leaves the value of a null undefined."""
    return values if nulls is None else np.frombuffer(_native.zero_nulls(values, nulls), values.dtype)


def flatten_leaf(array: pa.Array, node: Node, keep_doubles: bool = False) -> Column:
    nulls = _null_mask(array)
    if node.type is Type.BYTES:
        return _flatten_strings(array, nulls)
    if node.is_number and array.type == node.arrow:
        return Column(_zero_nulls(view_buffer(array, node.dtype, len(array)), nulls), nulls=nulls)
    if node.arrow == pa.float32() and (array.type == pa.float64() or pa.types.is_decimal(array.type)):
        doubles = _flatten_numbers(array, nulls).values
        return Column(doubles if keep_doubles else _round_to_float32(doubles), nulls=nulls)
    if node.arrow == pa.null():
        if array.type != pa.null() and array.null_count < len(array):
            raise pa.ArrowTypeError(f"it holds {array.type}")
        return Column(np.zeros(len(array), np.int64), nulls=nulls)
    column = _flatten_numbers(array if array.type == node.arrow else array.cast(node.arrow), nulls)
    if column.values.itemsize == node.dtype.itemsize:
        return column._replace(values=column.values.view(node.dtype))
    return column._replace(values=column.values.astype(node.dtype))


def _flatten_numbers(array: pa.Array, nulls: Array | None) -> Column:
    """Returns the Column of a fixed-width array. Unsigned integers are viewed as signed integers."""
    if array.type == pa.bool_():
        values = _unpack_bits(array, 1) if len(array) else np.zeros(0, np.bool_)
        return Column(values if nulls is None else values & ~nulls, nulls=nulls)
    width = array.type.byte_width
    if pa.types.is_decimal(array.type):
        unscaled = view_buffer(array, f"V{width}", len(array)).view(np.uint8)
        buffers = _native.spell_decimals(unscaled, width, array.type.scale, nulls)
        return Column.from_native(buffers, np.float64)._replace(nulls=nulls)
    dtype_kind = "f" if pa.types.is_floating(array.type) else "i"
    return Column(_zero_nulls(view_buffer(array, f"{dtype_kind}{width}", len(array)), nulls), nulls=nulls)


def _round_to_float32(doubles: Array) -> Array:
    """Rounds to float32, and flushes denormals to a signed zero. This is f(x) in docs/format.md."""
    with np.errstate(all="ignore"):
        floats = doubles.astype(np.float32)
        floats[np.abs(floats) < np.finfo(np.float32).tiny] *= 0
    return floats


def _flatten_strings(array: pa.Array, nulls: Array | None) -> Column:
    if array.type not in arrow_types.BYTES_WITH_OFFSETS:
        array = array.cast(pa.large_binary())
    offsets = stored_offsets(array)
    widened = _native.widen_offsets(offsets, nulls)
    if widened is None:  # A null entry has bytes, which a Column does not allow.
        return _flatten_strings(array.cast(pa.large_binary()).fill_null(b""), None)._replace(nulls=nulls)
    text = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] :]
    return Column(offsets=np.frombuffer(widened, np.int64), text=text, nulls=nulls)
