"""Makes the TensorFlow specs of a batch, and assembles its tensors from their components."""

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
    """Returns the spec of each key. `rows` is the size of every batch, or None if the sizes may differ."""
    specs = {}
    for key, (dtype, shape, ragged_rank) in batch_spec.signature().items():
        # The rows that pad a short batch are empty, even if all real rows have the same length.
        if ragged_rank and batch_spec.rows:
            shape = (None, *shape[1:])
        specs[key] = spec_of(dtype_of(dtype), (rows, *shape), ragged_rank)
    return specs


def assemble(spec: Any, values: tf.Tensor, nested_splits: Sequence[tf.Tensor]) -> Any:
    """Builds the tensor that `spec` describes, with all its static sizes. The components are not validated."""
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
