"""Arrow arrays to Columns. Fields are matched to the plan by name, and numbers stay in Arrow's buffers."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow import vectors
from seqcodecs.arrow.lists import elements_of, values_of
from seqcodecs.categories import distinct, merge_categories
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import Error, RowError
from seqcodecs.plan import Node, Plan, Type
from seqcodecs.profile import is_ordered
from seqcodecs.schema import arrow_types


def flatten(batch: pa.RecordBatch, plan: Plan, *, keep_doubles: bool = False, finite: bool = False) -> Columns:
    """A field that the batch lacks is null.

    `keep_doubles` leaves it to the encoder to narrow float32 leaves. `finite` refuses to narrow a number to infinity.
    """
    columns = Columns(plan, batch.num_rows, [])
    # What each row or struct holds by name, and each list under None, until its last child has been visited.
    holdings: dict[int, dict[Any, pa.Array]] = {-1: dict(zip(batch.schema.names, batch.columns, strict=True))}
    for node in plan.nodes:
        held = holdings[node.parent]
        array = held.pop(None if None in held else node.field.name, None)
        try:
            array = _unwrap(array, node, columns)
            if node.type is Type.LIST:
                column, elements = _list(array)
                holdings[node.index] = {None: elements}
            elif node.type is Type.STRUCT:
                column = Column(nulls=_nulls(array))
                holdings[node.index] = dict(zip([field.name for field in array.type], array.flatten(), strict=True))
            else:
                column = _leaf(array, node, keep_doubles)
                if finite and node.type is Type.FLOAT and array.type != node.arrow:
                    refuse_overflow(columns, node, _numbers(array, column.nulls).values, "choose a wider type")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise Error(
                f"column {node.name} cannot be read as {arrow_types.format_type(node.arrow)}: {error}"
            ) from None
        columns.nodes.append(column)
    return columns


def _unwrap(array: pa.Array | None, node: Node, columns: Columns) -> pa.Array:
    if array is not None and array.type == node.arrow:
        return array
    while isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
            continue
        values = array.dictionary.cast(arrow_types.without_view(array.dictionary.type))
        if array.type.ordered and is_ordered(node):
            merge_categories(columns.categories, {node.id: distinct(values).cast(node.arrow)})
        array = values.take(array.indices)
    if array is None or array.type == pa.null():
        stand_in = {Type.LIST: pa.list_(pa.null()), Type.STRUCT: pa.struct([])}.get(node.type, node.arrow)
        return pa.nulls(columns.entries(node), stand_in)
    if node.type is Type.LIST and vectors.is_vector(array.type):
        return vectors.densify(array)
    found = (arrow_types.is_list(array.type), pa.types.is_struct(array.type), arrow_types.is_bytes(array.type))
    if found != (node.type is Type.LIST, node.type is Type.STRUCT, node.type is Type.BYTES):
        raise pa.ArrowTypeError(f"it holds {arrow_types.format_type(array.type)}")
    return array


def _view(array: pa.Array, dtype: npt.DTypeLike, count: int) -> Array:
    """The array's buffer of values or offsets, from its first entry."""
    if not len(array):  # It need have no buffers.
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _bits(array: pa.Array, buffer: int, *, invert: bool = False) -> Array:
    first, start = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, (start + len(array) + 7) // 8, first)
    return np.unpackbits(~packed if invert else packed, bitorder="little")[start : start + len(array)].view(np.bool_)


def _nulls(array: pa.Array) -> Array | None:
    if not array.null_count:
        return None
    if array.null_count == len(array):
        return np.ones(len(array), np.bool_)
    return _bits(array, 0, invert=True)


def _list(array: pa.Array) -> tuple[Column, pa.Array]:
    nulls = _nulls(array)
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        stored = _view(array, np.int32 if isinstance(array, pa.ListArray) else np.int64, len(array) + 1)
        if (widened := _native.widen_offsets(stored, nulls)) is not None:
            elements = values_of(array)[int(stored[0]) : int(stored[-1])]
            return Column(offsets=np.frombuffer(widened, np.int64), nulls=nulls), elements
    offsets, elements = elements_of(array, nulls)
    return Column(offsets=offsets, nulls=nulls), elements


def _zeroed(values: Array, nulls: Array | None) -> Array:
    """Arrow leaves a null's slot undefined."""
    return values if nulls is None else np.frombuffer(_native.zero_nulls(values, nulls), values.dtype)


def _leaf(array: pa.Array, node: Node, keep_doubles: bool) -> Column:
    nulls = _nulls(array)
    if node.type is Type.BYTES:
        return _strings(array, nulls)
    if node.is_number and array.type == node.arrow:
        return Column(_zeroed(_view(array, node.dtype, len(array)), nulls), nulls=nulls)
    if node.arrow == pa.float32() and (array.type == pa.float64() or pa.types.is_decimal(array.type)):
        doubles = _numbers(array, nulls).values
        return Column(doubles if keep_doubles else _narrow(doubles), nulls=nulls)
    if node.arrow == pa.null():
        if array.type != pa.null() and array.null_count < len(array):
            raise pa.ArrowTypeError(f"it holds {array.type}")
        return Column(np.zeros(len(array), np.int64), nulls=nulls)
    column = _numbers(array if array.type == node.arrow else array.cast(node.arrow), nulls)
    same_size = column.values.itemsize == node.dtype.itemsize
    return column._replace(values=column.values.view(node.dtype) if same_size else column.values.astype(node.dtype))


def _numbers(array: pa.Array, nulls: Array | None) -> Column:
    if array.type == pa.bool_():
        values = _bits(array, 1) if len(array) else np.zeros(0, np.bool_)
        return Column(values if nulls is None else values & ~nulls, nulls=nulls)
    width = array.type.byte_width
    if pa.types.is_decimal(array.type):
        unscaled = _view(array, f"V{width}", len(array)).view(np.uint8)
        spelled = _native.spell_decimals(unscaled, width, array.type.scale, nulls)
        return Column.from_native(spelled, np.float64)._replace(nulls=nulls)
    letter = "f" if pa.types.is_floating(array.type) else "i"
    return Column(_zeroed(_view(array, f"{letter}{width}", len(array)), nulls), nulls=nulls)


def _narrow(doubles: Array) -> Array:
    """The layout's f(x)."""
    with np.errstate(all="ignore"):
        floats = doubles.astype(np.float32)
        floats[np.abs(floats) < np.finfo(np.float32).tiny] *= 0
    return floats


def _strings(array: pa.Array, nulls: Array | None) -> Column:
    small = array.type in (pa.string(), pa.binary())
    if not small and array.type not in (pa.large_string(), pa.large_binary()):
        array = array.cast(pa.large_binary())
    offsets = _view(array, np.int32 if small else np.int64, len(array) + 1)
    if (widened := _native.widen_offsets(offsets, nulls)) is None:
        return _strings(array.cast(pa.large_binary()).fill_null(b""), None)._replace(nulls=nulls)
    text = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] :]
    return Column(offsets=np.frombuffer(widened, np.int64), text=text, nulls=nulls)


def refuse_overflow(columns: Columns, node: Node, values: Array, remedy: str) -> None:
    with np.errstate(all="ignore"):
        lost = np.isinf(values.astype(node.dtype)) & np.isfinite(values)
    if lost.any():
        cause = f"{values[lost.argmax()]} does not fit {node.dtype}; {remedy}"
        raise RowError(columns.row_of(node, int(lost.argmax())), node.name, cause)
