"""The tensors of a batch: their specs, and how a ragged one is put together from its parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from readers.batching.batch_spec import BatchSpec

Specs = dict[str, Any]
"""A `tf.TensorSpec` or `tf.RaggedTensorSpec` for each key."""


def dtype_of(dtype: np.dtype[Any]) -> tf.DType:
    return tf.string if dtype.kind == "O" else tf.as_dtype(dtype)


def spec_of(dtype: tf.DType, shape: Sequence[int | None], ragged_rank: int) -> Any:
    return tf.RaggedTensorSpec(shape, dtype, ragged_rank) if ragged_rank else tf.TensorSpec(shape, dtype)


def specs_of(batch_spec: BatchSpec, rows: int | None) -> Specs:
    """`rows` is the size of every batch, where they all have the same."""
    specs = {}
    for key, (dtype, shape, rank) in batch_spec.signature().items():
        if rank and batch_spec.rows:  # The rows that fill a short batch are empty, whatever length real ones have.
            shape = (None, *shape[1:])
        specs[key] = spec_of(dtype_of(dtype), (rows, *shape), rank)
    return specs


def assemble(spec: Any, values: tf.Tensor, nested_splits: Sequence[tf.Tensor]) -> Any:
    """The tensor of a spec, with all its static sizes. The parts are trusted to fit."""
    if not nested_splits:
        values.set_shape(spec.shape)
        return values
    values.set_shape([None, *spec.shape[len(nested_splits) + 1 :]])
    for level, splits in reversed(list(enumerate(nested_splits))):
        rows = spec.shape[0] if level == 0 else None
        splits.set_shape([None if rows is None else rows + 1])
        if length := spec.shape[level + 1]:
            values = tf.RaggedTensor.from_uniform_row_length(values, tf.constant(length, tf.int64), rows, False)
        else:
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    return values
