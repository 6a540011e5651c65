"""A column of Parquet files as a user declares it, and how the files' values are held to that."""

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
    """Must be the files' own. With None, it is taken from them, as is a shape that is not given."""
    ragged_rank: int = 0
    """How many lists of varying length a row has, from the outermost."""
    shape: Sequence[int] | None = None
    """The lengths of the lists inside those."""
    default: Any = None
    """For nulls, and for files that lack the column: one value, or a whole row as nested lists."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise UsageError(f"a Field's name is a string, not {self.name!r}")
        require_int(f"the ragged_rank of {self.name}", self.ragged_rank, 0)
        if self.shape is not None:
            what = f"each length in the shape of {self.name} (those that vary count in ragged_rank)"
            lengths = self.shape if isinstance(self.shape, Iterable) else [self.shape]
            object.__setattr__(self, "shape", tuple(require_int(what, length, 1) for length in lengths))
        if self.dtype is not None:
            try:
                object.__setattr__(self, "dtype", tf.as_dtype(self.dtype))
            except TypeError:
                raise UsageError(f"the dtype of {self.name} is one of TensorFlow's, not {self.dtype!r}") from None


@dataclass(frozen=True)
class Nested:
    """Some rows of a leaf."""

    values: Array
    lengths: list[Array]  # Of each level's lists, outermost first.
    nulls: list[Array | None]  # Of each level's lists, and at last of the values.


def describe(field: Field) -> str:
    return f"{field.dtype.name} with ragged_rank={field.ragged_rank} and shape={field.shape or ()}"


def default_row(field: Field) -> Nested | None:
    """One value stands for a dense row that is full of it, and for an empty ragged one."""
    if field.default is None:
        return None
    shape, row = tuple(field.shape or ()), field.default
    if not _is_list(row):
        _as_values(field, [row])
        row = [] if field.ragged_rank else np.full(shape, row, object).tolist()
    items, lengths = [row], []
    for size in [None] * field.ragged_rank + list(shape):
        if not all(_is_list(item) and size in (None, len(item)) for item in items):
            raise _unfit_default(field)
        lengths.append(np.array([len(item) for item in items], np.int64))
        items = [inner for item in items for inner in item]
    return Nested(_as_values(field, items), lengths, [None] * (len(lengths) + 1))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(np.ndim(value))


def _as_values(field: Field, items: list[Any]) -> Array:
    try:
        if field.dtype == tf.string:
            return np.array([tf.compat.as_bytes(item) for item in items], object)
        values = np.array(items, field.dtype.as_numpy_dtype)
    except (TypeError, ValueError, OverflowError):
        raise _unfit_default(field) from None
    if values.ndim != 1 or (not field.dtype.is_floating and values.tolist() != items):
        raise _unfit_default(field)
    return values


def _unfit_default(field: Field) -> UsageError:
    return UsageError(f"the default of {field.name} is {field.default!r}, which is not {describe(field)}")


def apply_field(rows: Nested, field: Field, default: Nested | None) -> Array | Ragged:
    """Fills the nulls, and makes the inner lists dense."""
    values, lengths = rows.values, rows.lengths
    for level, nulls in enumerate(rows.nulls):
        is_leaf = level == len(lengths)
        if nulls is None or not nulls.any():
            continue
        if default is None or (is_leaf and _is_list(field.default)):
            raise _fault(lengths[:level], nulls, field, "it holds a null; give its Field one value as a default")
        if is_leaf:
            values = np.where(nulls, _as_values(field, [field.default]), values)
    if default and lengths and rows.nulls[0] is not None and rows.nulls[0].any():
        values, lengths = _with_default_rows(values, lengths, rows.nulls[0], default)
    shape = tuple(field.shape or ())
    for level, size in enumerate(shape, field.ragged_rank):
        if (wrong := lengths[level] != size).any():
            cause = f"a list has {lengths[level][wrong][0]} elements, and its Field is {describe(field)}"
            raise _fault(lengths[:level], wrong, field, cause)
    values = values.reshape(-1, *shape)
    return Ragged(values, tuple(map(offsets_of, lengths[: field.ragged_rank]))) if field.ragged_rank else values


def _with_default_rows(values: Array, lengths: list[Array], nulls: Array, row: Nested) -> tuple[Array, list[Array]]:
    """Null rows are empty, so the default's items go in where each would start."""
    (starts,) = nulls.nonzero()
    filled = [np.where(nulls, row.lengths[0], lengths[0])]
    for above, items, extra in zip(lengths, [*lengths[1:], values], [*row.lengths[1:], row.values], strict=True):
        starts = offsets_of(above)[starts]
        filled.append(np.insert(items, np.repeat(starts, len(extra)), np.tile(extra, len(starts))))
    return filled[-1], filled[:-1]


def _fault(above: list[Array], wrong: Array, field: Field, cause: str) -> RowError:
    position = int(wrong.argmax())
    for lengths in reversed(above):
        position = int(np.searchsorted(lengths.cumsum(), position, "right"))
    return RowError(position, field.name, cause)
