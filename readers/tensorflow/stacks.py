"""Passes many batches of one size to TensorFlow as a few arrays, which tf.data divides without Python.

The graph has as few ops as can be, since TensorFlow optimizes it anew for each iterator.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from readers.batching.assemble import flat_numbers
from readers.batching.batch_spec import Form
from readers.tensorflow.bridge import Parts
from readers.tensorflow.tensors import dtype_of
from seqcodecs.columns import Array, Columns
from seqcodecs.plan import Type


def stack_dtypes(form: Form) -> list[tf.DType]:
    """Of the parts: the splits of the rows into batches, those of each ragged list, and each entry's values."""
    dtypes = [tf.int64] * (1 + len(_ragged_lists(form)))
    for entry in form.entries:
        dtypes += [tf.string, tf.int64, tf.int64, tf.int64] if entry.dtype.kind == "O" else [dtype_of(entry.dtype)]
    return dtypes


def _ragged_lists(form: Form) -> list[int]:
    return sorted({index for entry in form.entries for index in entry.node.lists[: entry.ragged_rank]})


def cut_stacks(columns: Columns, edges: list[int], form: Form) -> list[Parts]:
    """One for each run of batches of equal size."""
    stacks, start = list[Parts](), edges[0]
    for size, run in groupby(np.diff(edges).tolist()):
        steps = len(list(run))
        stacks.append(list(_parts(columns, start, steps, size, form)))
        start += steps * size
    return stacks


def _parts(columns: Columns, start: int, steps: int, size: int, form: Form) -> Iterator[Array]:
    yield np.arange(0, steps * size + 1, size)
    spans, ragged = {-1: (start, start + steps * size)}, set(_ragged_lists(form))
    for node in form.spec.plan.nodes:
        if node.type is Type.LIST:
            low, high = spans[node.lists[-1] if node.lists else -1]
            offsets = columns.nodes[node.index].offsets[low : high + 1]
            spans[node.index] = int(offsets[0]), int(offsets[-1])
            if node.index in ragged:
                yield offsets - offsets[0] if offsets[0] else offsets
    for entry in form.entries:
        low, high = spans[entry.node.lists[-1] if entry.node.lists else -1]
        shape: Any = (-1, *entry.shape[entry.ragged_rank :]) if entry.ragged_rank else (steps, size, *entry.shape)
        if entry.dtype.kind != "O":
            yield flat_numbers(columns, entry)[low:high].reshape(shape)
            continue
        # One string and the places in it, which spares a Python object for each.
        column = columns.nodes[entry.node.index]
        offsets = column.offsets[low : high + 1]
        text = np.array(column.text[offsets[0] : offsets[-1]].tobytes(), object)
        yield from (text, offsets[:-1] - offsets[0], np.diff(offsets), np.array(shape))


def stacked(tensors: Iterable[tf.Tensor], form: Form) -> dict[str, tf.Tensor]:
    """For each key, a tensor whose rows are its batches as tf.data holds them: a ragged one as a variant."""
    parts = iter(tensors)
    batches, splits = next(parts), {index: next(parts) for index in _ragged_lists(form)}
    stack = {}
    for entry in form.entries:
        values = next(parts)
        if entry.dtype.kind == "O":
            values = tf.reshape(tf.strings.substr(values, next(parts), next(parts)), next(parts))
        if entry.ragged_rank:
            above = [batches, *(splits[index] for index in entry.node.lists[: entry.ragged_rank])]
            values = tf.raw_ops.RaggedTensorToVariant(
                rt_nested_splits=above, rt_dense_values=values, batched_input=True
            )
        values.set_shape([None] if entry.ragged_rank else [None, None, *entry.shape])
        stack[entry.key] = values
    return stack
