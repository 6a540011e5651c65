"""Passes a stack (many batches of one size) to TensorFlow as a few arrays, which tf.data splits without Python.

A small array of a fixed shape is a *row array*, with one row for each batch. The others are *flat arrays*, which have
the values of all batches, and each batch takes a slice of them. A string is a start and a length in a text, so that it
needs no Python object, and is copied only when its tensor is made.

The graphs have as few ops as possible, because TensorFlow prepares them again for each iterator.
"""

import math
from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from readers.batching.batch_spec import ROW_MASK, BatchField, BatchSpec
from readers.batching.padded import Lists, Padded, flat_numbers, pad_fields
from readers.tensorflow.tensors import Part, dtype_of
from seqcodecs.columns import Array, Column, Columns, offsets_of, rebase_offsets
from seqcodecs.plan import Node, Type
from seqcodecs.wire.records import Records, allocate

_ROWS = -1  # Used in place of a list node's index, for the outermost dimension.
_MAX_ROW_BYTES = 128 << 10  # A row is copied for its batch. A slice takes more ops, but usually shares its memory.


class Stack(NamedTuple):
    """The arrays that TensorFlow gets from one call into Python."""

    rows: list[Array]  # Each has one row for each batch.
    shared: list[Array]  # Texts, flat arrays, and the components of ragged keys that are encoded for the whole stack.

    @property
    def batches(self) -> int:
        return len(self.rows[0])

    def select(self, batches: slice) -> "Stack":
        return Stack([array[batches] for array in self.rows], self.shared)


class _Slicing(NamedTuple):
    """What decides the slice and the shape that a batch takes of a flat array. Many arrays have the same."""

    lists: Lists
    item_shape: tuple[int, ...] = ()
    is_padded: bool = False
    is_splits: bool = False  # The array has one more item than the lists have elements.

    @property
    def argument_sizes(self) -> list[int]:
        """The arguments are the start, the size and, unless the result is a vector, the shape."""
        rank = 1 + len(self.lists) * self.is_padded + len(self.item_shape)
        return [1, 1, rank] if rank > 1 else [1, 1]


class _Array(NamedTuple):
    parts: list[Part]  # The fields of one list have equal masks. Tensors are immutable, so they can share one.
    dtype: tf.DType
    slicing: _Slicing | None  # None for a row array.
    is_text: bool = False  # Strings that are sent as a text. Large ones are sent as objects, which saves a copy.

    @property
    def sent_dtypes(self) -> list[tf.DType]:
        """The types of the arrays that Python sends. For strings, these are the text, the starts and the lengths."""
        return [tf.string, tf.int64, tf.int64] if self.is_text else [self.dtype]


class _Batches(NamedTuple):
    """Consecutive batches of one size, and where their values are."""

    columns: Columns
    padded: Padded
    steps: slice  # Which of the batches of `padded` these are.
    size: int
    edges: dict[int, Array]  # For each list node, where each batch starts among its elements, and where the last ends.

    def entries(self, node: Node) -> Array:
        """Returns the edges of the batches among a node's entries."""
        return self.edges[node.lists[-1] if node.lists else _ROWS]


class StackFormat:
    """Makes stacks in Python, and makes the parts of their batches in a graph.

    With `encodes_ragged`, the part of a ragged key is the variant in which tf.data stores it, and there are no parts
    for row splits. That copies its values once more, but needs no op for each batch.
    """

    def __init__(
        self, batch_spec: BatchSpec, batch_size: int, large_strings: Container[str], *, encodes_ragged: bool = False
    ) -> None:
        texts = {f.key for f in batch_spec.fields if f.dtype.kind == "O" and f.key not in large_strings}
        self._encoded = [f for f in batch_spec.fields if encodes_ragged and f.ragged_rank and not batch_spec.pad]
        self._encoded_lists = sorted({index for field in self._encoded for index in field.ragged_lists})
        self._fields: dict[Part, BatchField] = {field.key: field for field in batch_spec.fields}
        encoded_parts = {*self._encoded_lists, *(field.key for field in self._encoded)}
        arrays = [array for array in _arrays(batch_spec, batch_size, texts) if array.parts[0] not in encoded_parts]
        self._encoded_arrays = [
            _Array([f.key], dtype_of(f.dtype), _Slicing(f.ragged_lists), f.key in texts) for f in self._encoded
        ]
        self._row_arrays = [array for array in arrays if not array.slicing]
        self._flat_arrays = [(array, array.slicing) for array in arrays if array.slicing]
        self._slicings = list(dict.fromkeys(slicing for _, slicing in self._flat_arrays))
        self._flat_dtypes = [dtype for array, _ in self._flat_arrays for dtype in array.sent_dtypes]
        self._argument_sizes = [size for slicing in self._slicings for size in slicing.argument_sizes]

    @property
    def needs_slicing(self) -> bool:
        """Whether there are flat arrays. If not, `slice_batch` only names the tensors, and takes a stack too."""
        return bool(self._flat_arrays)

    def cut(self, columns: Columns, edges: list[int], batch_spec: BatchSpec, draws: Array | None) -> list[Stack]:
        """Returns stacks of the batches that lie between consecutive edges."""
        stacks = []
        for padded in pad_fields(columns, edges, batch_spec, draws, share_masks=True):
            first = 0
            for size, group in groupby(batch_spec.rows or rows for rows in np.diff(padded.edges).tolist()):
                stop = first + len(list(group))
                element_edges = _element_edges(columns, padded.edges[first : stop + 1])
                stacks.append(self._make_stack(_Batches(columns, padded, slice(first, stop), size, element_edges)))
                first = stop
        return stacks

    def _make_stack(self, batches: _Batches) -> Stack:
        stack = Stack([], [])
        for array in self._row_arrays:
            field = self._fields.get(array.parts[0])
            shape = (len(batches.edges[_ROWS]) - 1, -1, *(field.item_shape if field else ()))
            values = self._values(batches, array)
            if array.is_text:
                stack.shared.append(values.pop(0))
            stack.rows.extend(flat.reshape(shape) for flat in values)
        if self._encoded:
            steps = len(batches.edges[_ROWS]) - 1
            stack.rows.append(np.arange(steps))
            stack.shared.append(np.arange(steps + 1) * batches.size)
            stack.shared.extend(_joined_row_splits(batches, batches.columns.plan.nodes[i]) for i in self._encoded_lists)
            stack.shared.extend(values for array in self._encoded_arrays for values in self._values(batches, array))
        if self._slicings:  # Each array costs TensorFlow some Python, so all arguments are columns of one.
            arguments = [argument for slicing in self._slicings for argument in _slice_arguments(batches, slicing)]
            stack.rows.append(np.concatenate(arguments, axis=1))
        for array, _ in self._flat_arrays:
            stack.shared.extend(self._values(batches, array))
        return stack

    def _values(self, batches: _Batches, array: _Array) -> list[Array]:
        """Returns the array's values in these batches, flat. They have the `sent_dtypes`."""
        columns, padded, part = batches.columns, batches.padded, array.parts[0]
        if isinstance(part, int):
            return [_row_splits(batches, columns.plan.nodes[part])]
        field = self._fields.get(part)
        values = None
        if part in padded.arrays:
            lists = array.slicing.lists if array.slicing else ()
            offsets = offsets_of(padded.shapes[lists].prod(axis=1)) * math.prod(field.item_shape if field else ())
            values = padded.arrays[part][offsets[batches.steps.start] : offsets[batches.steps.stop]]
            if array.dtype != tf.string:
                return [values]
        assert field
        low, *_, high = batches.entries(field.node).tolist()
        column = columns.nodes[field.node.index]
        if array.is_text:
            return _strings(column, low, high, values, field.fill)
        if array.dtype == tf.string:
            return [column.strings(np.arange(low, high) if values is None else values, field.fill)]
        values = flat_numbers(columns, field)[low:high]
        if array.slicing and not values.flags.writeable:  # TensorFlow may reuse a slice's memory for an op's result.
            values = np.concatenate([values], out=allocate(values.nbytes).view(values.dtype))
        return [values]

    def dtypes(self) -> tuple[list[tf.DType], list[tf.DType]]:
        """Returns the types of a stack's `rows` and `shared`."""
        rows = [dtype for array in self._row_arrays for dtype in array.sent_dtypes[array.is_text :]]
        shared = [tf.string for array in self._row_arrays if array.is_text]
        if self._encoded:
            rows.append(tf.int64)
            shared += [tf.int64] * (1 + len(self._encoded_lists))
            shared += [dtype for array in self._encoded_arrays for dtype in array.sent_dtypes]
        return rows + [tf.int64] * self.needs_slicing, shared + self._flat_dtypes

    def build(self, rows: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns tensors that have one row for each batch: the row arrays, and then what `slice_batch` needs."""
        next_rows, next_shared = iter(rows), iter(shared)
        tensors = []
        for array in self._row_arrays:
            values = next(next_rows)
            if array.is_text:
                starts, lengths = tf.reshape(values, [-1]), tf.reshape(next(next_rows), [-1])
                values = tf.reshape(tf.strings.substr(next(next_shared), starts, lengths), tf.shape(values))
            tensors.append(values)
        if self._encoded:
            tensors += self._encode(next(next_rows), next_shared)
        if self.needs_slicing:
            # An Optional holds references to tensors. So every row gets all flat arrays, and none of them is copied.
            flat = tf.raw_ops.OptionalFromValue(components=list(next_shared))
            tensors += tf.fill(tf.shape(rows[-1])[:1], flat), *tf.split(rows[-1], self._argument_sizes, axis=1)
        return tensors

    def _encode(self, steps: tf.Tensor, shared: Iterator[tf.Tensor]) -> Iterator[tf.Tensor]:
        """Yields the variants of each ragged key. `steps` are those that `Stack.select` has kept."""
        batch_splits = next(shared)
        splits = {index: next(shared) for index in self._encoded_lists}
        for field, array in zip(self._encoded, self._encoded_arrays, strict=True):
            values = next(shared)
            if array.is_text:
                values = tf.strings.substr(values, next(shared), next(shared))
            variants = tf.raw_ops.RaggedTensorToVariant(
                rt_nested_splits=[batch_splits, *(splits[index] for index in field.ragged_lists)],
                rt_dense_values=tf.reshape(values, [-1, *field.item_shape]),
                batched_input=True,
            )
            yield tf.gather(variants, steps)

    def slice_batch(self, row: Sequence[tf.Tensor]) -> dict[Part, tf.Tensor]:
        """Returns the parts of a batch, given one row of the results of `build`."""
        parts = {
            array.parts[0]: tensor for array, tensor in zip(self._row_arrays + self._encoded_arrays, row, strict=False)
        }
        if not self.needs_slicing:
            return parts
        optional, *arguments = row[len(parts) :]
        next_arguments = iter(arguments)
        slices = {slicing: [next(next_arguments) for _ in slicing.argument_sizes] for slicing in self._slicings}
        shapes = [None] * len(self._flat_dtypes)
        flat = iter(
            tf.raw_ops.OptionalGetValue(optional=optional, output_types=self._flat_dtypes, output_shapes=shapes)
        )
        for array, slicing in self._flat_arrays:
            start, size, *shape = slices[slicing]
            if array.is_text:
                text, starts, lengths = next(flat), next(flat), next(flat)
                values = tf.strings.substr(text, tf.slice(starts, start, size), tf.slice(lengths, start, size))
            else:
                values = tf.slice(next(flat), start, size)
            parts |= dict.fromkeys(array.parts, tf.reshape(values, *shape) if shape else values)
        return parts


def _arrays(batch_spec: BatchSpec, batch_size: int, texts: Container[str]) -> Iterator[_Array]:
    mask_keys: dict[Lists, list[Part]] = {}
    parents: dict[int, Lists] = {}  # The lists above each list that has row splits.
    for field in batch_spec.fields:
        lists = field.ragged_lists
        slicing = _Slicing(lists, field.item_shape, is_padded=bool(batch_spec.pad and lists))
        is_flat = lists or _is_large(field, batch_size)
        yield _Array([field.key], dtype_of(field.dtype), slicing if is_flat else None, field.key in texts)
        if field.mask:
            mask_keys.setdefault(lists, []).append(field.mask)
        if not batch_spec.pad:
            parents |= {index: lists[:depth] for depth, index in enumerate(lists)}
    for lists, keys in mask_keys.items():
        yield _Array(keys, tf.bool, _Slicing(lists, is_padded=True))
    for index, lists in parents.items():
        yield _Array([index], tf.int64, _Slicing(lists, is_splits=True) if lists else None)
    if batch_spec.rows:
        yield _Array([ROW_MASK], tf.bool, None)


def _is_large(field: BatchField, batch_size: int) -> bool:
    """Whether a dense field is too large for a row array. Strings never are, because a row moves them."""
    return field.dtype.kind != "O" and batch_size * math.prod(field.item_shape) * field.dtype.itemsize > _MAX_ROW_BYTES


def _element_edges(columns: Columns, row_edges: list[int]) -> dict[int, Array]:
    edges = {_ROWS: np.array(row_edges)}
    for node in columns.plan.nodes:
        if node.type is Type.LIST:
            edges[node.index] = columns.nodes[node.index].offsets[edges[node.lists[-1] if node.lists else _ROWS]]
    return edges


def _slice_arguments(batches: _Batches, slicing: _Slicing) -> list[Array]:
    """Returns the arguments of a slicing, each with one row for each batch."""
    if slicing.is_padded:
        shapes = batches.padded.shapes[slicing.lists][batches.steps]
    elif slicing.lists:
        edges = batches.edges[slicing.lists[-1]][:, None]
        shapes = edges[1:] - edges[:-1] + slicing.is_splits
    else:
        shapes = np.full((len(batches.edges[_ROWS]) - 1, 1), batches.size)
    if slicing.item_shape:
        shapes = np.concatenate([shapes, [slicing.item_shape] * len(shapes)], axis=1)
    sizes = shapes.prod(axis=1, keepdims=True)
    return [sizes.cumsum(axis=0) - sizes, sizes, shapes][: len(slicing.argument_sizes)]


def _joined_row_splits(batches: _Batches, node: Node) -> Array:
    """Returns the row splits that a list has in all batches together. A short batch gets empty rows."""
    offsets, edges = batches.columns.nodes[node.index].offsets, batches.entries(node)
    if not node.lists and edges[-1] - edges[0] < batches.size * (len(edges) - 1):
        offsets = offsets[np.append(np.minimum(edges[:-1, None] + np.arange(batches.size), edges[1:, None]), edges[-1])]
    else:
        offsets = offsets[edges[0] : edges[-1] + 1]
    return offsets - offsets[0] if offsets[0] else offsets


def _row_splits(batches: _Batches, node: Node) -> Array:
    """Returns the row splits that a list has in each batch, one batch after the other."""
    edges = batches.entries(node)
    edges = edges - edges[0] if node.lists else np.arange(len(edges)) * batches.size
    splits, _ = rebase_offsets(_joined_row_splits(batches, node), edges.tolist())
    return splits


def _strings(column: Column, low: int, high: int, positions: Array | None, fill: bytes) -> list[Array]:
    """Returns the text, the starts and the lengths of the strings `low:high`, or of those at `positions`.

    A position from `high` on stands for the fill.
    """
    offsets = column.offsets[low : high + 1]
    starts = offsets[:-1] - offsets[0] if offsets[0] else offsets[:-1]
    lengths = np.subtract(offsets[1:], offsets[:-1], out=_aligned_integers(high - low))
    if column.text is None:  # The strings are borrowed.
        (text,) = Records((), column.values[low:high], lengths).copy().memory
    else:
        text = column.text[offsets[0] : offsets[-1]]
    if positions is None:
        # This copies the text into a bytes object without the GIL.
        return [Column(offsets=np.array([0, len(text)]), text=text).strings().reshape(()), starts, lengths]
    indices = positions - low if low else positions
    starts = np.append(starts, len(text)).take(indices, mode="clip", out=_aligned_integers(len(indices)))
    lengths = np.append(lengths, len(fill)).take(indices, mode="clip", out=_aligned_integers(len(indices)))
    return [np.array(b"".join([text.data, fill]), object), starts, lengths]


def _aligned_integers(count: int) -> Array:
    """TensorFlow takes an aligned array as it is, and copies any other while it holds the GIL."""
    return allocate(8 * count).view(np.int64)
