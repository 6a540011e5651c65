"""Passes a stack (many batches of one size) to TensorFlow as a few arrays, which tf.data splits without Python.

The graph has as few ops as possible, because TensorFlow optimizes it again for each iterator.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from readers.batching.assemble import flat_numbers
from readers.batching.batch_spec import BatchSpec
from readers.tensorflow.bridge import Components
from readers.tensorflow.tensors import dtype_of
from seqcodecs.columns import Array, Columns
from seqcodecs.plan import Type


def stack_dtypes(batch_spec: BatchSpec) -> list[tf.DType]:
    """Returns the dtypes of a stack's components.

    The components are, in order: the splits that divide the rows into batches, the row splits of each ragged list, and
    the values of each field. The values of a string field are four components: text, starts, lengths and shape.
    """
    dtypes = [tf.int64] * (1 + len(_ragged_lists(batch_spec)))
    for field in batch_spec.fields:
        dtypes += [tf.string, tf.int64, tf.int64, tf.int64] if field.dtype.kind == "O" else [dtype_of(field.dtype)]
    return dtypes


def _ragged_lists(batch_spec: BatchSpec) -> list[int]:
    """Returns the indices of the list nodes that have row splits in a batch."""
    return sorted({index for field in batch_spec.fields for index in field.node.lists[: field.ragged_rank]})


def cut_stacks(columns: Columns, edges: list[int], batch_spec: BatchSpec) -> list[Components]:
    """Returns one stack for each sequence of consecutive batches of equal size."""
    stacks: list[Components] = []
    start = edges[0]
    for size, group in groupby(np.diff(edges).tolist()):
        steps = len(list(group))
        stacks.append(list(_stack_components(columns, start, steps, size, batch_spec)))
        start += steps * size
    return stacks


def _stack_components(columns: Columns, start: int, steps: int, size: int, batch_spec: BatchSpec) -> Iterator[Array]:
    """Yields the components of `steps` batches of `size` rows from row `start`, in the order of `stack_dtypes`."""
    yield np.arange(0, steps * size + 1, size)
    # For each list node, the range of its elements that belongs to this stack. The key -1 has the range of rows.
    ranges = {-1: (start, start + steps * size)}
    ragged_lists = set(_ragged_lists(batch_spec))
    for node in batch_spec.spec.plan.nodes:
        if node.type is Type.LIST:
            low, high = ranges[node.lists[-1] if node.lists else -1]
            offsets = columns.nodes[node.index].offsets[low : high + 1]
            ranges[node.index] = int(offsets[0]), int(offsets[-1])
            if node.index in ragged_lists:
                yield offsets - offsets[0] if offsets[0] else offsets
    for field in batch_spec.fields:
        low, high = ranges[field.node.lists[-1] if field.node.lists else -1]
        shape: Any = (-1, *field.shape[field.ragged_rank :]) if field.ragged_rank else (steps, size, *field.shape)
        if field.dtype.kind != "O":
            yield flat_numbers(columns, field)[low:high].reshape(shape)
            continue
        # The strings are sent as one text with their starts and lengths, which avoids a Python object for each string.
        column = columns.nodes[field.node.index]
        offsets = column.offsets[low : high + 1]
        text = np.array(column.text[offsets[0] : offsets[-1]].tobytes(), object)
        yield from (text, offsets[:-1] - offsets[0], np.diff(offsets), np.array(shape))


def build_stack(tensors: Iterable[tf.Tensor], batch_spec: BatchSpec) -> dict[str, tf.Tensor]:
    """Returns a tensor for each key, with one batch in each row. A ragged batch is a variant, as tf.data stores it."""
    components = iter(tensors)
    batch_splits, splits = next(components), {index: next(components) for index in _ragged_lists(batch_spec)}
    stack = {}
    for field in batch_spec.fields:
        values = next(components)
        if field.dtype.kind == "O":  # The next components are the starts, the lengths and the shape.
            values = tf.reshape(tf.strings.substr(values, next(components), next(components)), next(components))
        if field.ragged_rank:
            nested_splits = [batch_splits, *(splits[index] for index in field.node.lists[: field.ragged_rank])]
            values = tf.raw_ops.RaggedTensorToVariant(
                rt_nested_splits=nested_splits, rt_dense_values=values, batched_input=True
            )
        values.set_shape([None] if field.ragged_rank else [None, None, *field.shape])
        stack[field.key] = values
    return stack
