"""Applies the placements of a spec with stock ops, following the same rules as `seqcodecs.placements.nesting`."""

import tensorflow as tf

from readers.tensorflow.ops.checks import Checks
from seqcodecs.schema.folding import Shape, fixed_product, format_shape


def fold_splits(
    splits: list[tf.Tensor], nulls: tf.Tensor | None, shape: Shape, name: str, checks: Checks
) -> list[tf.Tensor]:
    """Replaces the innermost row splits with those of the lists in `shape`. `nulls` marks the null flat lists."""
    *outer, flat = splits
    counts = flat[1:] - flat[:-1]
    list_counts = tf.ones_like(counts) if nulls is None else tf.cast(~nulls, tf.int64)
    product = fixed_product(shape)
    wrong = tf.not_equal(counts % product, 0) if None in shape else tf.not_equal(counts, list_counts * product)
    checks.fail_if(wrong, outer, name, f"its values do not fill the shape {format_shape(shape)}")
    for level, length in enumerate(shape):
        lengths = counts // product if length is None else tf.ones_like(counts) * length
        outer.append(_splits_of(tf.repeat(lengths, list_counts) if level else lengths * list_counts))
        list_counts *= lengths
    return outer


def group_splits(
    splits: list[tf.Tensor], row_splits: tf.Tensor, lengths: tf.Tensor, name: str, checks: Checks
) -> list[tf.Tensor]:
    """Divides the elements of each row into lists of the given lengths. `row_splits` are those of `lengths`."""
    cause = "its row lengths do not add up to its values"
    checks.fail_if((lengths < 0) | (lengths >= 2**31), [row_splits], name, cause)
    grouped = _splits_of(lengths)
    checks.fail_if(tf.not_equal(tf.gather(grouped, row_splits), splits[0])[1:], [], name, cause)
    return [row_splits, grouped, *splits[1:]]


def _splits_of(lengths: tf.Tensor) -> tf.Tensor:
    return tf.pad(tf.cumsum(lengths), [[1, 0]])
