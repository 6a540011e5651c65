"""Defines `Ragged`, which represents nested lists of varying length without TensorFlow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from seqcodecs.errors import UsageError


@dataclass(frozen=True, eq=False, slots=True)
class Ragged:
    """A batch of nested lists of varying length. Its attributes have the same names as in `tf.RaggedTensor`.

    The arrays inside it are NumPy, Torch or JAX arrays. For example, `[[1, 2], [], [3]]` has the flat values
    `[1, 2, 3]` and the row splits `[0, 2, 2, 3]`.

    Attributes:
        flat_values: The values of all lists, concatenated. Inner dimensions of fixed length are dense dimensions of
            this array.
        nested_row_splits: One array of offsets for each ragged dimension, outermost first. List `i` of a dimension
            contains the items `splits[i]:splits[i + 1]` of the next dimension or, for the last one, of `flat_values`.
    """

    flat_values: Any
    nested_row_splits: tuple[Any, ...]

    def __len__(self) -> int:
        """Returns the number of rows."""
        return len(self.nested_row_splits[0]) - 1

    def __getitem__(self, index: int | slice) -> Any:
        """Returns a row, or for a slice without a stride, a Ragged of those rows. The values are not copied.

        A row is an array or, if there are several ragged dimensions, a Ragged.
        """
        if isinstance(index, slice):
            start, stop, stride = index.indices(len(self))
            if stride != 1:
                raise UsageError("a slice of a Ragged takes no step")
            return self._cut(self.nested_row_splits, start, max(start, stop))
        row = range(len(self))[index]
        outer_splits, *inner_splits = self.nested_row_splits
        return self._cut(inner_splits, int(outer_splits[row]), int(outer_splits[row + 1]))

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def _cut(self, nested_splits: Sequence[Any], start: int, stop: int) -> Any:
        """Returns the items `start:stop` of the dimension that `nested_splits` begins with."""
        cut_splits = []
        for splits in nested_splits:
            cut_splits.append(splits[start : stop + 1] - splits[start])
            start, stop = int(splits[start]), int(splits[stop])
        values = self.flat_values[start:stop]
        return type(self)(values, tuple(cut_splits)) if cut_splits else values

    @property
    def dtype(self) -> Any:
        """The type of the values."""
        return self.flat_values.dtype

    @property
    def ragged_rank(self) -> int:
        """The number of ragged dimensions."""
        return len(self.nested_row_splits)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The number of rows, then None for each ragged dimension, then the size of each dense inner dimension."""
        ragged_dimensions = [None] * self.ragged_rank
        return (len(self), *ragged_dimensions, *self.flat_values.shape[1:])

    def to_list(self) -> list[Any]:
        """Returns the rows as nested Python lists."""
        items = self.flat_values.tolist()
        for splits in reversed(self.nested_row_splits):
            items = [items[start:stop] for start, stop in pairwise(splits.tolist())]
        return items
