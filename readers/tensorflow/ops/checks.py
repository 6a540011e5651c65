"""Asserts that records are valid, with stock ops whose error messages name the row and the column.

TensorFlow takes long for each op, both in a batch and for each new iterator. So many checks share one assertion, whose
number of ops does not grow with them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

import tensorflow as tf


class Check(NamedTuple):
    """What a vector of flags stands for. It has one flag for each entry, which is true if the entry is invalid."""

    outer_splits: Sequence[tf.Tensor]  # The valid row splits that lead from the rows to the entries, outermost first.
    column: str
    cause: str
    at_ends: bool = False  # The flags are those of the items of some row splits. Each is for the entry that ends there.


class Checks:
    """Adds assertions to the graph.

    Inside the `with` block, every op waits for all earlier assertions, so that the first error is the one reported.
    """

    def __init__(self, rows: tf.Tensor, locate_row: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """`locate_row` returns the text that says where a row of the batch came from."""
        self.rows, self._locate_row = rows, locate_row
        self._dependencies = ExitStack()
        self._is_together = False
        self._flags: list[tf.Tensor] = []
        self._checks: list[Check] = []
        self._row_edges: dict[tuple[object, ...], tf.Tensor] = {(): tf.range(rows + 1)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._dependencies.close()

    def row_edges(self, outer_splits: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns where each row starts among the elements of the innermost lists, followed by their number."""
        if len(outer_splits) == 1:
            return outer_splits[0]
        key = tuple(splits.ref() for splits in outer_splits)
        if key not in self._row_edges:
            self._row_edges[key] = tf.gather(outer_splits[-1], self.row_edges(outer_splits[:-1]))
        return self._row_edges[key]

    def fail_if(self, invalid: tf.Tensor, outer_splits: Sequence[tf.Tensor], column: str, cause: str) -> None:
        self.fail_if_any(invalid, [Check(outer_splits, column, cause)])

    def fail_if_any(self, invalid: tf.Tensor, checks: Sequence[Check]) -> None:
        """`invalid` has the flags of these checks, one check after the other."""
        self._flags.append(invalid if invalid.shape.rank == 1 else tf.reshape(invalid, [-1]))
        self._checks += checks
        if not self._is_together:
            self._assert()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes one assertion of the checks in the block. So its ops must not fail on the records that these do."""
        self._is_together = True
        yield
        self._is_together = False
        if self._checks:
            self._assert()

    def _assert(self) -> None:
        flags, checks = tf.concat(self._flags, 0), self._checks
        self._flags, self._checks = [], []
        # Searching the flags takes far longer than `reduce_any`. So for valid records, this searches none of them, and
        # the ops that format the message get empty tensors.
        count = tf.cast(tf.reduce_any(flags, keepdims=True), tf.int32)
        first = tf.reshape(tf.where(tf.slice(flags, [0], -count))[:1], [1, -1])  # The size -1 means all.
        edges = tf.stack([self.row_edges(check.outer_splits) for check in checks])
        at_ends = [int(check.at_ends) for check in checks]
        starts = tf.cumsum(edges[None, :, -1] + at_ends, 1, exclusive=True)
        index = _find_lists(starts, first)
        entry = first - tf.gather(starts + at_ends, index, axis=1)
        row = _find_lists(tf.reshape(tf.gather(edges, index), [1, -1]), entry)
        text = self._locate_row(row) + tf.gather([f", column {each.column}: {each.cause}" for each in checks], index)
        assertion = tf.raw_ops.Assert(condition=tf.equal(tf.size(first), 0), data=[text])
        self._dependencies.close()
        self._dependencies.enter_context(tf.control_dependencies([assertion]))


def _find_lists(splits: tf.Tensor, elements: tf.Tensor) -> tf.Tensor:
    """Returns a vector with the list that contains each element. The arguments are matrices with one row."""
    return tf.squeeze(tf.raw_ops.UpperBound(sorted_inputs=splits, values=elements, out_type=tf.int64), 0) - 1
