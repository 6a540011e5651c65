"""Applies vocabularies and scaling to Columns, in the native core."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from seqcodecs import _native
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import RowError
from seqcodecs.plan import Node
from seqcodecs.preprocess.figures import UNKNOWN_ID, Scaling, Vocabulary, column_of
from seqcodecs.preprocess.matching import Transform, has_other_sign, means_of, wrong_width

_MIN_FIGURES = 256  # Fewer figures are repeated, so that the native loop is long enough for vector instructions.

_NativeBuffer = type(_native.allocate(0))
_tables: WeakKeyDictionary[Vocabulary, object] = WeakKeyDictionary()


class Applier:
    """Transforms the leaves of Columns. Threads and forked processes share its tables, and unpickling rebuilds them."""

    def __init__(self, transforms: Mapping[str, Transform]) -> None:
        """`transforms` is a result of `match`."""
        self._transforms = transforms
        self._functions = {name: _prepare(transform) for name, transform in transforms.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Applier, (self._transforms,)

    def apply(self, columns: Columns) -> Columns:
        """Returns the columns with ids or standardized values. Their plan still has the types from before.

        The given columns must not be used again, because their values may be overwritten.
        """
        nodes = list(columns.nodes)
        for name, function in self._functions.items():
            leaf = columns.plan.by_name[name][-1]
            column = nodes[leaf.index]
            transform = self._transforms[name]
            if isinstance(transform, Scaling) and transform.width:
                _check_width(columns, leaf, transform.width)
            nodes[leaf.index] = Column(function(leaf, column), nulls=column.nulls)
        return replace(columns, nodes=nodes)


def _check_width(columns: Columns, leaf: Node, width: int) -> None:
    """The spec has no length for lists that may be null. A null list is empty, so it shifts no later value."""
    lists = columns.plan.nodes[leaf.lists[-1]]
    lengths = np.diff(columns.nodes[lists.index].offsets)
    wrong = (lengths != width) & (lengths != 0)
    if wrong.any():
        raise RowError(columns.row_of(lists, int(wrong.argmax())), leaf.name, wrong_width(width))


def _prepare(transform: Transform) -> Callable[[Node, Column], Array]:
    if isinstance(transform, Scaling):
        repeats = math.ceil(_MIN_FIGURES / len(transform.means))
        return partial(_standardize, np.tile(means_of(transform), repeats), np.tile(transform.deviations, repeats))
    table = _tables.get(transform)
    if table is None:
        values = column_of(transform)
        table = _tables[transform] = _native.make_table(values.values, values.offsets, values.text)
    return partial(_look_up, transform, table)


def _look_up(vocabulary: Vocabulary, table: object, leaf: Node, column: Column) -> Array:
    numbers = column.values
    if numbers is not None:
        numbers = numbers.view(np.int64) if numbers.itemsize == 8 else numbers.astype(np.int64)
    cannot_match = numbers < 0 if has_other_sign(vocabulary, leaf) else None
    ids = _room_for_result(column, np.dtype(np.int64))
    _native.look_up(table, numbers, column.offsets, column.text, column.nulls, ids)
    if cannot_match is not None:
        ids[cannot_match] = UNKNOWN_ID
    return ids


def _standardize(means: Array, deviations: Array, leaf: Node, column: Column) -> Array:
    values = column.values if column.values.dtype == np.float32 else column.values.astype(np.float64, copy=False)
    floats = _room_for_result(column, np.dtype(np.float32))
    _native.standardize(values, column.nulls, means, deviations, floats)
    return floats


def _room_for_result(column: Column, dtype: np.dtype[Any]) -> Array:
    """Reuses the values if the native core has just made them. Arrow's buffers may belong to the user."""
    values = column.values
    if values is not None and values.dtype == dtype and type(values.base) is _NativeBuffer:
        return values
    count = len(column.offsets) - 1 if values is None else len(values)
    return np.frombuffer(_native.allocate(count * dtype.itemsize), dtype)
