"""Gives a leaf's values their source type again, with stock ops.

Floats are only copied and cast here: TensorFlow's arithmetic would flush denormals and lose the sign of zero.
"""

import pyarrow as pa
import tensorflow as tf

from readers.tensorflow.tensors import dtype_of
from seqcodecs.plan import Node, Type


def typed_values(node: Node, wire: tf.Tensor, nulls: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Also which of them the type cannot hold, if there can be any."""
    dtype = dtype_of(node.dtype)
    if node.arrow == pa.null():
        return wire, tf.ones_like(wire, tf.bool) if nulls is None else ~nulls
    if dtype == tf.uint64:
        return tf.bitcast(wire, dtype), None
    if node.type not in (Type.INT, Type.FLOAT) or node.arrow.bit_width == 8 * wire.dtype.size:
        return tf.cast(wire, dtype), None
    narrow = tf.cast(wire, tf.int32 if pa.types.is_temporal(node.arrow) else dtype)
    unfit = tf.not_equal(tf.cast(narrow, wire.dtype), wire)
    return tf.cast(narrow, dtype), unfit & ~tf.math.is_nan(wire) if node.type is Type.FLOAT else unfit


def exact_values(widened: tf.Tensor, exact: tf.Tensor, has_exact: tf.Tensor, row_entries: tf.Tensor) -> tf.Tensor:
    """Corrects the doubles of the rows that have an #exact key: residual bits, or a decimal's digits."""

    def corrected(values: tf.Tensor) -> tf.Tensor:
        if exact.dtype == tf.string:
            return tf.strings.to_number(exact, tf.float64)
        return tf.bitcast(tf.bitwise.bitwise_xor(tf.bitcast(values, tf.int64), exact), tf.float64)

    def some_rows() -> tf.Tensor:
        entries = tf.where(tf.repeat(has_exact, row_entries))
        return tf.tensor_scatter_nd_update(widened, entries, corrected(tf.gather_nd(widened, entries)))

    return tf.cond(tf.equal(tf.size(exact), tf.size(widened)), lambda: corrected(widened), some_rows)
