"""Defines `Entries`, the tensors of decoded records, and computes with their row splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Entries:
    """The entries of every node of the plan. The keys are node indices."""

    values: dict[int, tf.Tensor]  # The values of each leaf.
    splits: dict[int, tf.Tensor]  # The row splits of each list.
    nulls: dict[int, tf.Tensor]  # The null mask of each node where the spec allows nulls.


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    return tf.pad(tf.cumsum(lengths), [[1, 0]])


def stacked_lengths(all_splits: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns a matrix with the lengths that each of these row splits has. They must be equally long."""
    stacked = tf.stack(all_splits)
    return stacked[:, 1:] - stacked[:, :-1]


def ranges(starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns the numbers of each range `start:start + length`, one range after the other."""
    one = tf.constant(1, tf.int64)
    return tf.raw_ops.RaggedRange(starts=starts, limits=starts + lengths, deltas=one).rt_dense_values
