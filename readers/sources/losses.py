"""Gives decimals their types in batches, and refuses the values that a batch would change by more than rounding."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
import pyarrow as pa

from readers.sources.base import RowDecoder, Rows
from readers.sources.decoders import quote_name
from seqcodecs import Spec
from seqcodecs.arrow.flatten import refuse_overflow
from seqcodecs.arrow.rebuild import unscaled_decimals
from seqcodecs.columns import Array, Column, Columns
from seqcodecs.errors import RowError
from seqcodecs.plan import Node, Type

MAX_WHOLE_DOUBLE = 2.0**53
"""From here on, a double stands for several whole numbers."""

FLOAT32_REMEDY = 'leave out floats="float32", or scale it'
_INT64_DIGITS = pa.decimal128(19, 0)


def decimal_loss(leaf: Node) -> str:
    """Returns the end of the message about a decimal that is too large for a batch."""
    name = quote_name(leaf.name)
    if leaf.is_whole_decimal:
        return f'does not fit int64, which batches have for {leaf.arrow}; use types={{{name}: "string"}}, or scale it'
    return (
        f'is too large for float64 to keep its whole part; use types={{{name}: "int64"}} or "string" to keep every'
        ' digit, or floats="float32" to round it'
    )


class LossChecker:
    """Finishes the decimals and narrowed floats of batches. `view` is the spec of those batches."""

    def __init__(self, decoder: RowDecoder, view: Spec, *, ignored: Container[str] = ()) -> None:
        self._decoder = decoder
        exact_types = {leaf.name: leaf.type for leaf in decoder.spec.plan.leaves}
        leaves = [leaf for leaf in view.plan.leaves if leaf.name not in ignored]
        self._decimals = [leaf for leaf in leaves if leaf.type is Type.DECIMAL]
        self._narrowed = [leaf for leaf in leaves if leaf.type is not exact_types[leaf.name]]
        self._exact_views: dict[str, Spec] = {}

    def check(self, rows: Rows, columns: Columns) -> Columns:
        """Returns `columns`, which were decoded from `rows`, with int64 for whole decimals. A loss is a RowError."""
        for leaf in self._narrowed:
            if np.isinf(columns.nodes[leaf.index].values).any():
                refuse_overflow(columns, leaf, self._decode_exactly(rows, leaf), FLOAT32_REMEDY)
        if not self._decimals:
            return columns
        nodes = list(columns.nodes)
        for leaf in self._decimals:
            nodes[leaf.index] = Column(_decimal_values(columns, leaf), nulls=nodes[leaf.index].nulls)
        return replace(columns, nodes=nodes)

    def _decode_exactly(self, rows: Rows, leaf: Node) -> Array:
        if leaf.name not in self._exact_views:
            self._exact_views[leaf.name] = self._decoder.spec.view([leaf.name])
        view = self._exact_views[leaf.name]
        return self._decoder.columns(rows, view).nodes[view.plan.nodes_named(leaf.name)[-1].index].values


def _decimal_values(columns: Columns, leaf: Node) -> Array:
    column = columns.nodes[leaf.index]
    too_large = ~(np.abs(column.values) < MAX_WHOLE_DOUBLE)
    if not too_large.any():
        return np.rint(column.values).astype(np.int64) if leaf.is_whole_decimal else column.values
    if leaf.is_whole_decimal:
        too_large = ~(np.abs(column.values) <= 2.0**63)
        if not too_large.any():  # Only the digits tell whether the values that round to 2**63 fit.
            low, high = np.frombuffer(unscaled_decimals(column, _INT64_DIGITS), np.int64).reshape(-1, 2).T
            too_large = high != low >> 63
            if not too_large.any():
                return low.copy()
    entry = int(too_large.argmax())
    digits = b"" if column.offsets is None else column.strings()[entry]
    cause = f"{digits.decode() or column.values[entry]} {decimal_loss(leaf)}"
    raise RowError(columns.row_of(leaf, entry), leaf.name, cause)
