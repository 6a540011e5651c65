"""Asserts that records are valid, with stock ops whose error messages name the row and the column."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

import tensorflow as tf


class _Check(NamedTuple):
    invalid: tf.Tensor
    outer_splits: Sequence[tf.Tensor]
    at_ends: bool
    message: str


class Checks:
    """Adds assertions to the graph.

    Inside the `with` block, every op waits for all earlier assertions, so that the first error is the one reported.
    """

    def __init__(self, locate_row: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """`locate_row` returns the text that says where a row of the batch came from."""
        self._locate_row, self._dependencies = locate_row, ExitStack()
        self._group: list[_Check] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._dependencies.close()

    def fail_if(
        self, invalid: tf.Tensor, outer_splits: Sequence[tf.Tensor], column: str, cause: str, *, at_ends: bool = False
    ) -> None:
        """Fails if any entry of the vector `invalid` is true.

        `outer_splits` has the row splits that lead from the rows to those entries, outermost first. With `at_ends`,
        `invalid` has a flag for each item of some row splits, which stands for the entry that ends there.
        """
        check = _Check(invalid, outer_splits, at_ends, f", column {column}: {cause}")
        if self._group is None:
            self._assert([check])
        else:
            self._group.append(check)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes one assertion of all checks in the block. So the ops in it must not fail on the records that these do.

        An assertion has a dozen ops. TensorFlow takes long for each op, both in a batch and for each new iterator.
        """
        group = self._group = []
        yield
        self._group = None
        if group:
            self._assert(group)

    def _assert(self, checks: list[_Check]) -> None:
        masks = [check.invalid for check in checks]
        # This is empty for valid records, so formatting the message costs almost nothing.
        first = tf.reshape(tf.where(tf.concat(masks, 0))[:1], [1, -1])
        if len(checks) == 1:
            row, message = _find_row(first - int(checks[0].at_ends), checks[0].outer_splits), checks[0].message
        else:
            row, message = _find_check(first, checks)
        text = self._locate_row(row) + message
        assertion = tf.raw_ops.Assert(condition=tf.equal(tf.size(first), 0), data=[text])
        self._dependencies.close()
        self._dependencies.enter_context(tf.control_dependencies([assertion]))


def _find_check(first: tf.Tensor, checks: list[_Check]) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the row and the message for a position among the flags of all checks."""
    sizes = tf.concat(tf.shape_n([check.invalid for check in checks], tf.int64), 0)
    starts = tf.cumsum(sizes, exclusive=True)
    index = _find_row(first, [starts])
    entry = first - tf.gather(starts + [int(check.at_ends) for check in checks], index)
    # Many checks have the same lists. The row is found for each of those, and only the right one is used.
    lists = [tuple(map(id, check.outer_splits)) for check in checks]
    distinct = dict(zip(lists, checks, strict=True))
    rows = tf.concat([_find_row(entry, check.outer_splits) for check in distinct.values()], 0)
    numbers = {key: number for number, key in enumerate(distinct)}
    row = tf.gather(rows, tf.gather([numbers[key] for key in lists], index))
    return row, tf.gather([check.message for check in checks], index)


def _find_row(entry: tf.Tensor, outer_splits: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns a vector with the row of the entry. That is a matrix with one row, which has one item or none."""
    for splits in reversed(outer_splits):
        entry = tf.raw_ops.UpperBound(sorted_inputs=tf.expand_dims(splits, 0), values=entry, out_type=tf.int64) - 1
    return tf.squeeze(entry, 0)
