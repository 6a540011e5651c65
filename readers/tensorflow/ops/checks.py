"""Asserts that records are valid, with stock ops whose error messages name the row and the column."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

import tensorflow as tf


class Checks:
    """Adds assertions to the graph.

    Inside the `with` block, every op waits for all earlier assertions, so that the first error is the one reported.
    """

    def __init__(self, locate_row: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """`locate_row` returns the text that says where a row of the batch came from."""
        self._locate_row, self._dependencies = locate_row, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._dependencies.close()

    def fail_if(self, invalid: tf.Tensor, outer_splits: Sequence[tf.Tensor], column: str, cause: str) -> None:
        """Fails if any entry of the vector `invalid` is true.

        `outer_splits` has the row splits that lead from the rows to those entries, outermost first.
        """
        invalid_positions = tf.where(invalid)[:, 0]
        self._dependencies.close()
        self._dependencies.enter_context(
            tf.control_dependencies([self._make_assertion(invalid_positions, outer_splits, column, cause)])
        )

    def _make_assertion(
        self, invalid_positions: tf.Tensor, outer_splits: Sequence[tf.Tensor], column: str, cause: str
    ) -> tf.Operation:
        position = invalid_positions[:1]  # Empty for valid records, so formatting the message costs almost nothing.
        for splits in reversed(outer_splits):
            position = tf.searchsorted(splits, position, "right", tf.int64) - 1
        message = self._locate_row(position) + f", column {column}: {cause}"
        return tf.raw_ops.Assert(condition=tf.equal(tf.size(position), 0), data=[message])
