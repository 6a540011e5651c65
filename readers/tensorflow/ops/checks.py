"""Assertions about records, as stock ops that name the row and the column."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

import tensorflow as tf


class Checks:
    """Inside its `with` block, ops wait for all earlier assertions, so that the first fault is the one reported."""

    def __init__(self, place: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """`place` words where a row of the batch came from."""
        self._place, self._after = place, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._after.close()

    def refuse(self, wrong: tf.Tensor, above: Sequence[tf.Tensor], column: str, cause: str) -> None:
        """Fails if any of the vector `wrong` is true. `above` has the splits that lead from the rows to its entries."""
        found = tf.where(wrong)[:, 0]
        self._after.close()
        self._after.enter_context(tf.control_dependencies([self._assertion(found, above, column, cause)]))

    def _assertion(self, found: tf.Tensor, above: Sequence[tf.Tensor], column: str, cause: str) -> tf.Operation:
        position = found[:1]  # Empty if all is well, and the wording then costs next to nothing.
        for splits in reversed(above):
            position = tf.searchsorted(splits, position, "right", tf.int64) - 1
        message = self._place(position) + f", column {column}: {cause}"
        return tf.raw_ops.Assert(condition=tf.equal(tf.size(position), 0), data=[message])
