"""Restores the source type of a leaf's values, with stock ops.

Floats are only copied and cast here, because TensorFlow's arithmetic would flush denormals and lose the sign of zero.
"""

import pyarrow as pa
import tensorflow as tf

from readers.sources.losses import FLOAT32_REMEDY
from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.entries import lengths_of, ranges, splits_of, stacked_lengths
from readers.tensorflow.tensors import dtype_of
from seqcodecs.plan import Node, Type

OVERFLOW = f"a value does not fit float32; {FLOAT32_REMEDY}"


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


def restore_exact_values(widened: tf.Tensor, exact: tf.RaggedTensor, row_edges: tf.Tensor) -> tf.Tensor:
    """Corrects the doubles in the rows that have an #exact key, which holds residual bits or a decimal's digits.

    If `widened` has strings, these are replaced with the digits.
    """

    def correct(values: tf.Tensor) -> tf.Tensor:
        if values.dtype == tf.string:
            return exact.values
        if exact.dtype == tf.string:
            return tf.strings.to_number(exact.values, tf.float64)
        return _xor(values, exact.values)

    def correct_some_rows() -> tf.Tensor:
        entries = tf.expand_dims(ranges(row_edges[:-1], lengths_of(exact.row_splits)), 1)
        return tf.tensor_scatter_nd_update(widened, entries, correct(tf.gather_nd(widened, entries)))

    return tf.cond(tf.equal(tf.size(exact.values), tf.size(widened)), lambda: correct(widened), correct_some_rows)


def restore_scalar_doubles(floats: list[tf.Tensor], exact: list[tf.RaggedTensor]) -> list[tf.Tensor]:
    """Works like `restore_exact_values` for many leaves that are in no list, with as few ops as for one."""
    widened = tf.cast(tf.stack(floats), tf.float64)
    cells = tf.where(stacked_lengths([each.row_splits for each in exact]) > 0)
    residuals = tf.scatter_nd(cells, tf.concat([each.values for each in exact], 0), tf.shape(widened, tf.int64))
    return tf.unstack(_xor(widened, residuals), len(floats))


def _xor(doubles: tf.Tensor, residuals: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.bitwise.bitwise_xor(tf.bitcast(doubles, tf.int64), residuals), tf.float64)


def restore_integers(widened: tf.Tensor, digits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns whole decimals as int64, and a mask of those that do not fit. Without digits, the double counts."""
    has_digits = tf.strings.length(digits) > 0
    # Parsing a number that does not fit would fail without naming its row. Its first digits tell whether it fits.
    is_large = ~(tf.abs(widened) < 2.0**63)
    is_at_limit = has_digits & tf.equal(tf.abs(widened), 2.0**63)
    limit_digits = tf.where(is_at_limit, digits, b"00")
    all_but_last = tf.strings.length(limit_digits) - 1
    tens = tf.strings.to_number(tf.strings.substr(limit_digits, tf.zeros_like(all_but_last), all_but_last), tf.int64)
    last = tf.strings.to_number(tf.strings.substr(limit_digits, -1, 1), tf.int64)
    max_tens, max_last = divmod(2**63 - 1, 10)
    fits = (tf.abs(tens) < max_tens) | (
        tf.equal(tf.abs(tens), max_tens) & (last <= max_last + tf.cast(tens < 0, tf.int64))
    )
    too_large = is_large & ~(is_at_limit & fits) & (has_digits | tf.not_equal(widened, -(2.0**63)))
    parsed = tf.strings.to_number(tf.where(has_digits & ~too_large, digits, b"0"), tf.int64)
    return tf.where(has_digits, parsed, tf.cast(tf.round(widened), tf.int64)), too_large


def decode_raw(
    strings: tf.Tensor, outer_splits: list[tf.Tensor], dtype: str, name: str, checks: Checks
) -> tuple[tf.Tensor, tf.Tensor]:
    """Reads the bytes of each string as a flat list of numbers. Returns the row splits and the numbers."""
    type_ = tf.as_dtype(dtype)
    lengths = tf.cast(tf.strings.length(strings), tf.int64)
    checks.fail_if(lengths % type_.size != 0, outer_splits, name, f"its bytes are not a whole number of {dtype} values")
    data = tf.io.decode_raw(tf.strings.reduce_join(strings), tf.uint8)
    numbers = tf.reshape(tf.bitcast(tf.reshape(data, [-1, type_.size]), type_), [-1])
    return splits_of(lengths // type_.size), numbers
