"""Restores the source type of a leaf's values, with stock ops.

Floats are only copied and cast here, because TensorFlow's arithmetic would flush denormals and lose the sign of zero.
"""

import pyarrow as pa
import tensorflow as tf

from readers.tensorflow.tensors import dtype_of
from seqcodecs.plan import Node, Type


def restore_type(node: Node, stored: tf.Tensor, nulls: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Returns the values in the leaf's type, and a mask of the values that this type cannot hold.

    The mask is None if the type can hold every stored value.
    """
    dtype = dtype_of(node.dtype)
    if node.arrow == pa.null():
        return stored, tf.ones_like(stored, tf.bool) if nulls is None else ~nulls
    if dtype == tf.uint64:
        return tf.bitcast(stored, dtype), None
    if node.type not in (Type.INT, Type.FLOAT) or node.arrow.bit_width == 8 * stored.dtype.size:
        return tf.cast(stored, dtype), None
    narrow = tf.cast(stored, tf.int32 if pa.types.is_temporal(node.arrow) else dtype)
    does_not_fit = tf.not_equal(tf.cast(narrow, stored.dtype), stored)
    return tf.cast(narrow, dtype), does_not_fit & ~tf.math.is_nan(stored) if node.type is Type.FLOAT else does_not_fit


def restore_exact_values(
    widened: tf.Tensor, exact: tf.Tensor, has_exact: tf.Tensor, entries_per_row: tf.Tensor
) -> tf.Tensor:
    """Corrects the doubles in the rows that have an #exact key, which holds residual bits or a decimal's digits."""

    def correct(values: tf.Tensor) -> tf.Tensor:
        if exact.dtype == tf.string:
            return tf.strings.to_number(exact, tf.float64)
        return tf.bitcast(tf.bitwise.bitwise_xor(tf.bitcast(values, tf.int64), exact), tf.float64)

    def correct_some_rows() -> tf.Tensor:
        entries = tf.where(tf.repeat(has_exact, entries_per_row))
        return tf.tensor_scatter_nd_update(widened, entries, correct(tf.gather_nd(widened, entries)))

    return tf.cond(tf.equal(tf.size(exact), tf.size(widened)), lambda: correct(widened), correct_some_rows)
