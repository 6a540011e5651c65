"""Turns the Columns of a stored form into the Columns of the plan that has the placements."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from seqcodecs.columns import Array, Column, Columns, fold_lists, nested_offsets, offsets_of, view_as_numbers
from seqcodecs.errors import MismatchError
from seqcodecs.plan import Node, Placement, Plan, RawTensor, Type
from seqcodecs.schema.folding import fixed_product

_MAX_TENSOR_BYTES = 2**31  # After decompression. It is also the limit of a record.
_MAX_EMPTY_LISTS = 1 << 20  # In a tensor without values, whose size in the record does not limit its shape.

# Returns the error for an entry, given its index and the cause.
_MakeError = Callable[[int, str], Exception]


def nest(stored: Columns, plan: Plan) -> Columns:
    """Returns the same rows with the nodes of `plan`. Raises a MismatchError if the values do not fit a placement."""
    by_id = {node.id: column for node, column in zip(stored.plan.nodes, stored.nodes, strict=True)}
    nodes = [by_id.get(node.id, Column()) if node.type is Type.STRUCT else Column() for node in plan.nodes]
    nested = Columns(plan, stored.rows, nodes)
    for leaf in plan.leaves:
        *lists, nodes[leaf.index] = _nest_leaf(stored, leaf, plan.placements.get(leaf.name))
        for index, column in zip(leaf.lists, lists, strict=True):
            known = nodes[index].offsets
            if known is None:
                nodes[index] = column
            elif known is not column.offsets and (differs := known != column.offsets).any():
                row = nested.row_of(plan.nodes[index], differs.argmax() - 1)
                raise MismatchError(row, leaf.name, "its lengths differ from those of another field of the same list")
    return nested


def _nest_leaf(stored: Columns, leaf: Node, placement: Placement | None) -> list[Column]:
    """Returns the Columns of the leaf's lists, outermost first, and then its own Column."""
    source = stored.plan.by_name[placement.key if placement and placement.key is not None else leaf.name][-1]
    lists = [stored.nodes[index] for index in source.lists]
    values = stored.nodes[source.index]
    if placement is None:
        return [*lists, values]

    def error(node: Node, entry: int, cause: str) -> MismatchError:
        return MismatchError(stored.row_of(node, entry), leaf.name, cause)

    if placement.shape:
        list_error = partial(error, stored.plan.nodes[source.lists[-1]])
        lists[-1:] = fold_lists(lists[-1], placement.shape, list_error)
        for key in reversed(placement.lengths):
            lists[:1] = _group_lists(lists[0], *_key_list(stored, key), key, list_error)
    if not placement.tensor:
        return [*lists, values]
    tensor_error = partial(error, source)
    flat, numbers = _read_tensors(values, placement.tensor, tensor_error)
    with np.errstate(over="ignore"):
        numbers = numbers.astype(leaf.dtype, copy=False)
    if placement.tensor.shape_key is not None:
        shapes = _read_shapes(stored, source, placement.tensor, leaf.name)
        return [*lists, *_apply_shapes(flat, shapes, tensor_error), Column(numbers)]
    if placement.tensor.shape:
        return [*lists, *fold_lists(flat, placement.tensor.shape, tensor_error), Column(numbers)]
    fold_lists(flat, (1,), tensor_error)  # This checks that each tensor is one number.
    if flat.nulls is not None:
        numbers = np.insert(numbers, flat.offsets[:-1][flat.nulls], 0)
    return [*lists, Column(numbers, nulls=flat.nulls)]


def _key_list(stored: Columns, key: str) -> tuple[Array, Array]:
    """Returns the offsets and the values of a column that is a list of integers."""
    list_node, leaf = stored.plan.by_name[key]
    return stored.nodes[list_node.index].offsets, stored.nodes[leaf.index].values


def _group_lists(rows: Column, row_offsets: Array, lengths: Array, key: str, error: _MakeError) -> list[Column]:
    """Divides the elements of each row into lists of the given lengths. Returns the rows, and those lists."""
    # A length that is out of range becomes one that no record can fill, so that the sums cannot overflow.
    offsets = offsets_of(np.where((lengths < 0) | (lengths > 2**31), 2**31, lengths))
    wrong = offsets[row_offsets] != rows.offsets
    if wrong.any():
        raise error(wrong.argmax() - 1, f"the lengths in {key} do not add up to its values")
    return [Column(offsets=row_offsets, nulls=rows.nulls), Column(offsets=offsets)]


def _read_tensors(strings: Column, tensor: RawTensor, error: _MakeError) -> tuple[Column, Array]:
    """Returns a flat list of numbers for each string, and the numbers."""
    dtype = np.dtype(tensor.dtype)
    if tensor.zlib:
        max_bytes = _MAX_TENSOR_BYTES if None in tensor.shape else fixed_product(tensor.shape) * dtype.itemsize
        parts = []
        for entry, compressed in enumerate(strings.strings()):
            is_null = strings.nulls is not None and strings.nulls[entry]
            parts.append(b"" if is_null else _decompress(compressed, max_bytes, partial(error, entry)))
        offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
        strings = strings._replace(offsets=offsets, text=np.frombuffer(bytearray().join(parts), np.uint8))
    return view_as_numbers(strings, dtype, error)


def _decompress(compressed: bytes, max_bytes: int, error: Callable[[str], Exception]) -> bytes:
    decompressor = zlib.decompressobj()
    try:
        data = decompressor.decompress(compressed, max_bytes + 1)
    except zlib.error:
        raise error("its bytes are not zlib data") from None
    if len(data) > max_bytes:
        raise error(f"a tensor has more than {max_bytes:,} bytes after decompression")
    if not decompressor.eof:
        raise error("its zlib data is cut short")
    return data


def _read_shapes(stored: Columns, source: Node, tensor: RawTensor, name: str) -> Array:
    """Returns a matrix with the shape of each tensor of the leaf `source`. The shape of a null is all zeros."""
    assert tensor.shape_key is not None
    row_offsets, lengths = _key_list(stored, tensor.shape_key)
    rank = len(tensor.shape)
    nulls = stored.nodes[source.index].nulls
    present = np.ones(stored.entries(source), np.bool_) if nulls is None else ~nulls
    tensor_offsets = stored.nodes[source.lists[0]].offsets if source.lists else offsets_of(present)
    wrong = tensor_offsets * rank != row_offsets
    if wrong.any():
        raise MismatchError(int(wrong.argmax()) - 1, name, f"{tensor.shape_key} lacks {rank} lengths for each tensor")
    shapes = np.zeros((len(present), rank), np.int64)
    shapes[present] = lengths.reshape(-1, rank)
    return shapes


def _apply_shapes(flat: Column, shapes: Array, error: _MakeError) -> list[Column]:
    counts = np.diff(flat.offsets)
    with np.errstate(all="ignore"):
        entries = shapes.cumprod(axis=1, dtype=np.float64)  # Integers could overflow.
    has_too_many_lists = entries.max(axis=1) > np.maximum(counts, _MAX_EMPTY_LISTS)
    wrong = (shapes < 0).any(axis=1) | (entries[:, -1] != counts) | has_too_many_lists
    if wrong.any():
        entry = int(wrong.argmax())
        raise error(entry, f"a tensor has {counts[entry]} values, and the shape {shapes[entry].tolist()}")
    return nested_offsets(flat.nulls, list(shapes.T))
