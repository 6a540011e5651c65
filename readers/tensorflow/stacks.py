"""Passes many batches of one size to TensorFlow as a few arrays, which tf.data divides without Python.

The graph has as few ops as can be, since TensorFlow optimizes it anew for each iterator.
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
    """Of the parts: the splits of the rows into batches, those of each ragged list, and each entry's values."""
    dtypes = [tf.int64] * (1 + len(_ragged_lists(batch_spec)))
    for field in batch_spec.fields:
        dtypes += [tf.string, tf.int64, tf.int64, tf.int64] if field.dtype.kind == "O" else [dtype_of(field.dtype)]
    return dtypes


def _ragged_lists(batch_spec: BatchSpec) -> list[int]:
    return sorted({index for field in batch_spec.fields for index in field.node.lists[: field.ragged_rank]})


def cut_stacks(columns: Columns, edges: list[int], batch_spec: BatchSpec) -> list[Components]:
    """One for each run of batches of equal size."""
    stacks, start = list[Components](), edges[0]
    for size, run in groupby(np.diff(edges).tolist()):
        steps = len(list(run))
        stacks.append(list(_parts(columns, start, steps, size, batch_spec)))
        start += steps * size
    return stacks


def _parts(columns: Columns, start: int, steps: int, size: int, batch_spec: BatchSpec) -> Iterator[Array]:
    yield np.arange(0, steps * size + 1, size)
    spans, ragged = {-1: (start, start + steps * size)}, set(_ragged_lists(batch_spec))
    for node in batch_spec.spec.plan.nodes:
        if node.type is Type.LIST:
            low, high = spans[node.lists[-1] if node.lists else -1]
            offsets = columns.nodes[node.index].offsets[low : high + 1]
            spans[node.index] = int(offsets[0]), int(offsets[-1])
            if node.index in ragged:
                yield offsets - offsets[0] if offsets[0] else offsets
    for field in batch_spec.fields:
        low, high = spans[field.node.lists[-1] if field.node.lists else -1]
        shape: Any = (-1, *field.shape[field.ragged_rank :]) if field.ragged_rank else (steps, size, *field.shape)
        if field.dtype.kind != "O":
            yield flat_numbers(columns, field)[low:high].reshape(shape)
            continue
        # One string and the places in it, which spares a Python object for each.
        column = columns.nodes[field.node.index]
        offsets = column.offsets[low : high + 1]
        text = np.array(column.text[offsets[0] : offsets[-1]].tobytes(), object)
        yield from (text, offsets[:-1] - offsets[0], np.diff(offsets), np.array(shape))


def stacked(tensors: Iterable[tf.Tensor], batch_spec: BatchSpec) -> dict[str, tf.Tensor]:
    """For each key, a tensor whose rows are its batches as tf.data holds them: a ragged one as a variant."""
    parts = iter(tensors)
    batches, splits = next(parts), {index: next(parts) for index in _ragged_lists(batch_spec)}
    stack = {}
    for field in batch_spec.fields:
        values = next(parts)
        if field.dtype.kind == "O":
            values = tf.reshape(tf.strings.substr(values, next(parts), next(parts)), next(parts))
        if field.ragged_rank:
            above = [batches, *(splits[index] for index in field.node.lists[: field.ragged_rank])]
            values = tf.raw_ops.RaggedTensorToVariant(
                rt_nested_splits=above, rt_dense_values=values, batched_input=True
            )
        values.set_shape([None] if field.ragged_rank else [None, None, *field.shape])
        stack[field.key] = values
    return stack
