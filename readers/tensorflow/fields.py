"""Defines `Field`, a user's declaration of a Parquet column, and checks and shapes the column's values to match it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from readers.ragged import Ragged
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import RowError, UsageError, require_int


@dataclass(frozen=True)
class Field:
    """One key of the batches of `parquet_dataset`."""

    name: str
    """A column, or a field of a struct such as `events.kind`."""
    dtype: Any = None
    """Must match the type in the files. If it is None, it is inferred from the files, and so is a missing shape."""
    ragged_rank: int = 0
    """How many list levels of a row have varying lengths, counted from the outermost level."""
    shape: Sequence[int] | None = None
    """The fixed lengths of the list levels inside the ragged ones."""
    default: Any = None
    """Replaces nulls, and the column in files that do not have it. It is one value, or a whole row as nested lists."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise UsageError(f"a Field's name is a string, not {self.name!r}")
        require_int(f"the ragged_rank of {self.name}", self.ragged_rank, 0)
        if self.shape is not None:
            description = f"each length in the shape of {self.name} (those that vary count in ragged_rank)"
            lengths = self.shape if isinstance(self.shape, Iterable) else [self.shape]
            object.__setattr__(self, "shape", tuple(require_int(description, length, 1) for length in lengths))
        if self.dtype is not None:
            try:
                object.__setattr__(self, "dtype", tf.as_dtype(self.dtype))
            except TypeError:
                raise UsageError(f"the dtype of {self.name} is one of TensorFlow's, not {self.dtype!r}") from None


@dataclass(frozen=True)
class LeafRows:
    """Some rows of one leaf, as flat values with the lengths of the lists around them."""

    values: Array
    lengths: list[Array]  # The list lengths of each level, outermost first.
    nulls: list[Array | None]  # A null mask for the lists of each level, followed by one for the values.


def describe_field(field: Field) -> str:
    return f"{field.dtype.name} with ragged_rank={field.ragged_rank} and shape={field.shape or ()}"


def default_row(field: Field) -> LeafRows | None:
    """Returns the field's default as one row, or None if it has no default.

    If the default is a single value, a dense row is filled with that value, and a ragged row is empty.
    """
    if field.default is None:
        return None
    shape = tuple(field.shape or ())
    row = field.default
    if not _is_list(row):
        _default_values(field, [row])  # Checks the value, even if the row will be empty.
        row = [] if field.ragged_rank else np.full(shape, row, object).tolist()
    items = [row]
    lengths = []
    for size in [None] * field.ragged_rank + list(shape):
        if not all(_is_list(item) and size in (None, len(item)) for item in items):
            raise _invalid_default_error(field)
        lengths.append(np.array([len(item) for item in items], np.int64))
        items = [inner for item in items for inner in item]
    return LeafRows(_default_values(field, items), lengths, [None] * (len(lengths) + 1))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(np.ndim(value))


def _default_values(field: Field, items: list[Any]) -> Array:
    """Converts the items of a default to the field's dtype. Only floats may be rounded."""
    try:
        if field.dtype == tf.string:
            return np.array([tf.compat.as_bytes(item) for item in items], object)
        values = np.array(items, field.dtype.as_numpy_dtype)
    except (TypeError, ValueError, OverflowError):
        raise _invalid_default_error(field) from None
    if values.ndim != 1 or (not field.dtype.is_floating and values.tolist() != items):
        raise _invalid_default_error(field)
    return values


def _invalid_default_error(field: Field) -> UsageError:
    return UsageError(f"the default of {field.name} is {field.default!r}, which is not {describe_field(field)}")


def apply_field(rows: LeafRows, field: Field, default: LeafRows | None) -> Array | Ragged:
    """Replaces nulls with the default, and turns the inner lists of fixed length into dense dimensions."""
    values, lengths = rows.values, rows.lengths
    for level, nulls in enumerate(rows.nulls):
        is_leaf = level == len(lengths)
        if nulls is None or not nulls.any():
            continue
        if default is None or (is_leaf and _is_list(field.default)):
            raise _row_error(lengths[:level], nulls, field, "it holds a null; give its Field one value as a default")
        if is_leaf:
            values = np.where(nulls, _default_values(field, [field.default]), values)
    if default and lengths and rows.nulls[0] is not None and rows.nulls[0].any():
        values, lengths = _insert_default_rows(values, lengths, rows.nulls[0], default)
    shape = tuple(field.shape or ())
    for level, size in enumerate(shape, field.ragged_rank):
        wrong = lengths[level] != size
        if wrong.any():
            cause = f"a list has {lengths[level][wrong][0]} elements, and its Field is {describe_field(field)}"
            raise _row_error(lengths[:level], wrong, field, cause)
    values = values.reshape(-1, *shape)
    return Ragged(values, tuple(map(offsets_of, lengths[: field.ragged_rank]))) if field.ragged_rank else values


def _insert_default_rows(
    values: Array, lengths: list[Array], nulls: Array, default: LeafRows
) -> tuple[Array, list[Array]]:
    """Returns the values and the lengths with each null row replaced by `default`.

    Null rows are empty, so at each level the default's items are inserted where the null row would start.
    """
    (starts,) = nulls.nonzero()
    filled = [np.where(nulls, default.lengths[0], lengths[0])]
    # The items of a level are the lengths of the next level's lists. The items of the last level are the values.
    levels = zip(lengths, [*lengths[1:], values], [*default.lengths[1:], default.values], strict=True)
    for outer_lengths, items, default_items in levels:
        starts = offsets_of(outer_lengths)[starts]
        filled.append(np.insert(items, np.repeat(starts, len(default_items)), np.tile(default_items, len(starts))))
    return filled[-1], filled[:-1]


def _row_error(outer_lengths: list[Array], wrong: Array, field: Field, cause: str) -> RowError:
    """Returns an error for the row that contains the first true entry of the mask `wrong`."""
    position = int(wrong.argmax())
    for lengths in reversed(outer_lengths):
        position = int(np.searchsorted(lengths.cumsum(), position, "right"))
    return RowError(position, field.name, cause)
