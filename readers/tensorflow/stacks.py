"""Passes a stack (many batches of one size) to TensorFlow as a few arrays, which tf.data splits without Python.

Each tensor of a stack has one row for each batch. Padded lists cannot be such rows, because their shape differs between
batches. They are sent as flat arrays instead, and each batch then takes a slice of them.

The graphs have as few ops as possible, because TensorFlow optimizes them again for each iterator.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from readers.batching.batch_spec import ROW_MASK, BatchSpec
from readers.batching.padded import Lists, Padded, flat_numbers, pad_fields
from readers.tensorflow.bridge import Components
from readers.tensorflow.tensors import Specs, dtype_of
from seqcodecs.columns import Array, Column, Columns, offsets_of
from seqcodecs.plan import Node, Type

_ROWS = -1  # Used in place of a list node's index, for the outermost dimension.


class _Slicing(NamedTuple):
    """What decides the slice and the shape that a batch takes of a flat array. Many arrays have the same."""

    lists: Lists
    item_shape: tuple[int, ...]


class _FlatArray(NamedTuple):
    keys: list[str]  # The fields of one list have equal masks. Tensors are immutable, so they can share one.
    dtype: tf.DType
    slicing: _Slicing


class _Stack(NamedTuple):
    """Consecutive batches of one size, and where their values are."""

    columns: Columns
    padded: Padded
    steps: range  # Which of the batches of `padded` these are.
    size: int
    ranges: dict[int, tuple[int, int]]  # For each list node, the range of its elements that these batches have.

    def entries(self, node: Node) -> tuple[int, int]:
        """Returns the range of a node's entries that these batches have."""
        return self.ranges[node.lists[-1] if node.lists else _ROWS]


class StackFormat:
    """Makes the components of stacks in Python, and makes batches of them in a graph.

    The components are, in order:

    1. If there are ragged fields: the splits that divide the rows into batches, and the row splits of each list.
    2. The values of each field that is dense or ragged, and the row mask.
    3. Each flat array.
    4. For each slicing: the start, the size and the shape of each batch.

    Strings are four components: text, starts, lengths and shape. This avoids a Python object for each string.
    """

    def __init__(self, batch_spec: BatchSpec, specs: Specs) -> None:
        self._batch_spec, self._specs = batch_spec, specs
        self._fields = {field.key: field for field in batch_spec.fields}
        self._row_fields = [field for field in batch_spec.fields if not (batch_spec.pad and field.ragged_rank)]
        self._ragged_lists = sorted({index for field in self._row_fields for index in field.ragged_lists})
        self._flat_arrays = _flat_arrays(batch_spec)
        self._slicings = list(dict.fromkeys(array.slicing for array in self._flat_arrays))
        self._row_keys = [field.key for field in self._row_fields] + ([ROW_MASK] if batch_spec.rows else [])

    @property
    def needs_slicing(self) -> bool:
        """Whether the rows of a stack must go through `slice_batch`. If not, they are the batches."""
        return bool(self._flat_arrays)

    def dtypes(self) -> list[tf.DType]:
        dtypes = [tf.int64] * (1 + len(self._ragged_lists)) if self._ragged_lists else []
        for key in self._row_keys + [array.keys[0] for array in self._flat_arrays]:
            dtype = self._specs[key].dtype
            dtypes += [tf.string, tf.int64, tf.int64, tf.int64] if dtype == tf.string else [dtype]
        return dtypes + [tf.int64] * (3 * len(self._slicings))

    def cut(self, columns: Columns, edges: list[int], batch_spec: BatchSpec, draws: Array | None) -> list[Components]:
        """Returns stacks of the batches that lie between consecutive edges."""
        stacks: list[Components] = []
        for padded in pad_fields(columns, edges, batch_spec, draws, share_masks=True):
            first = 0
            for size, group in groupby(batch_spec.rows or rows for rows in np.diff(padded.edges).tolist()):
                steps = range(first, first + len(list(group)))
                ranges = _element_ranges(columns, padded.edges[steps.start], padded.edges[steps.stop])
                stack = _Stack(columns, padded, steps, size, ranges)
                stacks.append([*self._row_components(stack), *self._flat_components(stack)])
                first = steps.stop
        return stacks

    def _row_components(self, stack: _Stack) -> Iterator[Array]:
        """Yields the components 1 and 2."""
        columns, padded, steps, size, _ = stack
        if self._ragged_lists:
            yield np.arange(0, len(steps) * size + 1, size)
        for index in self._ragged_lists:
            node, all_offsets = columns.plan.nodes[index], columns.nodes[index].offsets
            low, high = stack.entries(node)
            if not node.lists and high - low < len(steps) * size:
                offsets = _with_empty_rows(all_offsets, padded.edges[steps.start : steps.stop + 1], size)
            else:
                offsets = all_offsets[low : high + 1]
            yield offsets - offsets[0] if offsets[0] else offsets
        for field in self._row_fields:
            shape = (-1, *field.item_shape) if field.ragged_rank else (len(steps), size, *field.item_shape)
            if field.key in padded.arrays:  # Some batches were short, so this dense field got more rows.
                values = padded.arrays[field.key].reshape(-1, *shape[1:])[steps.start : steps.stop]
                yield from self._padded_components(stack, field.key, values)
                continue
            low, high = stack.entries(field.node)
            if field.dtype.kind == "O":
                yield from _string_components(columns.nodes[field.node.index], low, high, shape)
            else:
                yield flat_numbers(columns, field)[low:high].reshape(shape)
        if self._batch_spec.rows:
            yield padded.arrays[ROW_MASK].reshape(-1, size)[steps.start : steps.stop]

    def _flat_components(self, stack: _Stack) -> Iterator[Array]:
        """Yields the components 3 and 4."""
        padded, steps = stack.padded, stack.steps
        ranges = {}
        slice_components: list[Array] = []
        for slicing in self._slicings:
            shapes = padded.shapes[slicing.lists]
            if slicing.item_shape:
                shapes = np.column_stack([shapes, np.tile(slicing.item_shape, (len(shapes), 1))])
            sizes = shapes.prod(axis=1)
            offsets = offsets_of(sizes)[steps.start : steps.stop + 1]
            ranges[slicing] = slice(offsets[0], offsets[-1])
            starts = offsets[:-1] - offsets[0]
            slice_components += starts[:, None], sizes[steps.start : steps.stop, None], shapes[steps.start : steps.stop]
        for array in self._flat_arrays:
            key = array.keys[0]
            yield from self._padded_components(stack, key, padded.arrays[key][ranges[array.slicing]])
        yield from slice_components

    def _padded_components(self, stack: _Stack, key: str, values: Array) -> list[Array]:
        """Returns the components for part of an array of `Padded`, which has positions in place of strings."""
        field = self._fields.get(key)
        if field is None or field.dtype.kind != "O":
            return [values]
        low, high = stack.entries(field.node)
        return _padded_string_components(stack.columns.nodes[field.node.index], low, high, values, field.fill)

    def build(self, tensors: Iterable[tf.Tensor]) -> Any:
        """Returns tensors that have one row for each batch. A ragged batch is a variant, as tf.data stores it.

        They are a dict by key or, with `needs_slicing`, a tuple of the arguments of `slice_batch`.
        """
        components = iter(tensors)
        batch_splits = next(components) if self._ragged_lists else None
        splits = {index: next(components) for index in self._ragged_lists}
        stack = {}
        for field in self._row_fields:
            values = _next_values(components, dtype_of(field.dtype))
            if field.ragged_rank:
                nested_splits = [batch_splits, *(splits[index] for index in field.ragged_lists)]
                values = tf.raw_ops.RaggedTensorToVariant(
                    rt_nested_splits=nested_splits, rt_dense_values=values, batched_input=True
                )
            values.set_shape([None] if field.ragged_rank else [None, None, *field.shape])
            stack[field.key] = values
        if self._batch_spec.rows:
            stack[ROW_MASK] = next(components)
            stack[ROW_MASK].set_shape([None, None])
        if not self.needs_slicing:
            return stack
        # An Optional holds references to tensors. So every row gets all flat arrays, and none of them is copied.
        flat_tensors = [_next_values(components, array.dtype) for array in self._flat_arrays]
        flat = tf.raw_ops.OptionalFromValue(components=flat_tensors)
        slices = tuple(components)
        for tensor in slices:
            tensor.set_shape([None, None])
        return stack, tf.fill(tf.shape(slices[0])[:1], flat), slices

    def row_specs(self) -> Any:
        """Returns the specs of one row of what `build` returns."""
        specs = {key: self._specs[key] for key in self._row_keys}
        if not self.needs_slicing:
            return specs
        return specs, tf.TensorSpec([], tf.variant), (tf.TensorSpec([None], tf.int64),) * (3 * len(self._slicings))

    def slice_batch(
        self, dense: dict[str, tf.Tensor], flat: tf.Tensor, slices: tuple[tf.Tensor, ...]
    ) -> dict[str, Any]:
        """Returns the batch for one row of a stack."""
        dtypes = [array.dtype for array in self._flat_arrays]
        tensors = tf.raw_ops.OptionalGetValue(optional=flat, output_types=dtypes, output_shapes=[[None]] * len(dtypes))
        arguments = {slicing: slices[3 * i : 3 * i + 3] for i, slicing in enumerate(self._slicings)}
        batch = dict(dense)
        for array, tensor in zip(self._flat_arrays, tensors, strict=True):
            start, size, shape = arguments[array.slicing]
            values = tf.reshape(tf.slice(tensor, start, size), shape)
            values.set_shape(self._specs[array.keys[0]].shape)
            batch |= dict.fromkeys(array.keys, values)
        return {key: batch[key] for key in self._specs}


def _flat_arrays(batch_spec: BatchSpec) -> list[_FlatArray]:
    """Returns the values and the masks of the padded lists."""
    arrays = []
    mask_keys: dict[Lists, list[str]] = {}
    for field in batch_spec.fields:
        if batch_spec.pad and field.ragged_rank:
            slicing = _Slicing(field.ragged_lists, field.item_shape)
            arrays.append(_FlatArray([field.key], dtype_of(field.dtype), slicing))
        if field.mask:
            mask_keys.setdefault(field.ragged_lists, []).append(field.mask)
    return arrays + [_FlatArray(keys, tf.bool, _Slicing(lists, ())) for lists, keys in mask_keys.items()]


def _element_ranges(columns: Columns, start: int, stop: int) -> dict[int, tuple[int, int]]:
    """Returns, for each list node, the range of its elements that the rows `start:stop` have."""
    ranges = {_ROWS: (start, stop)}
    for node in columns.plan.nodes:
        if node.type is Type.LIST:
            low, high = ranges[node.lists[-1] if node.lists else _ROWS]
            offsets = columns.nodes[node.index].offsets
            ranges[node.index] = int(offsets[low]), int(offsets[high])
    return ranges


def _with_empty_rows(offsets: Array, edges: list[int], size: int) -> Array:
    """Returns the offsets of the batches between the edges, with empty rows added until each has `size` rows."""
    edge_column = np.array(edges)[:, None]
    rows = np.minimum(edge_column[:-1] + np.arange(size), edge_column[1:])
    return offsets[np.append(rows, edges[-1])]


def _string_components(column: Column, low: int, high: int, shape: tuple[int, ...]) -> list[Array]:
    offsets = column.offsets[low : high + 1]
    text = np.array(column.text[offsets[0] : offsets[-1]].tobytes(), object)
    return [text, offsets[:-1] - offsets[0], np.diff(offsets), np.array(shape)]


def _padded_string_components(column: Column, low: int, high: int, positions: Array, fill: bytes) -> list[Array]:
    """Returns the strings at `positions`, which are from `low` to `high`. Any later position stands for the fill."""
    offsets = column.offsets[low : high + 1]
    text = column.text[offsets[0] : offsets[-1]].tobytes() + fill
    offsets = np.append(offsets - offsets[0], len(text))
    indices = positions.ravel() - low
    starts, lengths = offsets[:-1].take(indices, mode="clip"), np.diff(offsets).take(indices, mode="clip")
    return [np.array(text, object), starts, lengths, np.array(positions.shape)]


def _next_values(components: Iterator[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    values = next(components)
    if dtype == tf.string:  # The next components are the starts, the lengths and the shape.
        return tf.reshape(tf.strings.substr(values, next(components), next(components)), next(components))
    return values
