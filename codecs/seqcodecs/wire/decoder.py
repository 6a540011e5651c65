"""Records to Columns and Arrow tables."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow.rebuild import TooManyRowsError, rebuild
from seqcodecs.columns import Column, Columns
from seqcodecs.errors import Error, MismatchError, RowError
from seqcodecs.plan import Node, Type
from seqcodecs.profile import check
from seqcodecs.schema import arrow_types
from seqcodecs.spec import Spec
from seqcodecs.wire.records import Records, group_by_size

_WIRE_DTYPES = {Type.INT: np.int64, Type.FLOAT: np.float32}


class Decoder:
    """Decodes the part `wanted` (a view) of records that `stored` describes.

    Unless `strict`, keys that neither has are passed over. Unless `check_profile`, any list length and any null will do.
    """

    def __init__(self, stored: Spec, wanted: Spec, *, strict: bool = True, check_profile: bool = True) -> None:
        self.spec, self._check_profile = wanted, check_profile
        names = {key.name for key in wanted.plan.keys}
        self._native = wanted.plan.compile(tuple(k for k in stored.plan.keys if k.name not in names), strict=strict)
        self._dtypes = [_WIRE_DTYPES.get(node.type, np.float64) for node in wanted.plan.nodes]
        self._retyped = [node for node in wanted.plan.leaves if node.type in _WIRE_DTYPES and _needs_retyping(node)]

    def columns(self, records: Records) -> Columns:
        try:
            parts = _native.decode(self._native, records.addresses, records.lengths)
        except _native.Fault:
            raise self._first_fault(records) from None
        columns = Columns(self.spec.plan, len(records), list(map(Column.from_native, parts, self._dtypes)))
        for node in self._retyped:
            _retype(columns, node)
        if self._check_profile:
            check(columns, self.spec.profile.lengths, self.spec.profile.nulls)
        return columns

    def table(self, records: Records) -> pa.Table:
        columns = self.columns(records)
        if self.spec.layout.foreign:
            _require_text(columns)
        try:
            return pa.Table.from_batches([rebuild(columns, self.spec.profile.categories)])
        except TooManyRowsError:
            if (half := len(records) // 2) == 0:
                raise
            return pa.concat_tables([self.table(records[:half]), self.table(records[half:])])

    def _first_fault(self, records: Records) -> RowError:
        """Finds the record by halving, which keeps the counting of rows out of the fast loops."""
        start, stop, fault = 0, len(records), None
        while fault is None or stop - start > 1:
            middle = (start + stop + 1) // 2
            try:
                _native.decode(self._native, records.addresses[start:middle], records.lengths[start:middle])
                start, fault = middle, None
            except _native.Fault as found:
                stop, fault = middle, found
        cause, key, _, mismatch = fault.args
        return (MismatchError if mismatch else RowError)(start, key.decode(errors="backslashreplace") or None, cause)


def _needs_retyping(node: Node) -> bool:
    return (
        node.arrow == pa.null()
        or node.arrow.bit_width < (64 if node.type is Type.INT else 32)
        or node.dtype.kind == "u"
    )


def _retype(columns: Columns, node: Node) -> None:
    column = columns.nodes[node.index]
    wide = column.values
    if node.arrow == pa.uint64():
        columns.nodes[node.index] = column._replace(values=wide.view(np.uint64))
        return
    if node.arrow == pa.null():
        values, lost = wide, np.ones(len(wide), np.bool_) if column.nulls is None else ~column.nulls
    elif node.type is Type.FLOAT:
        with np.errstate(all="ignore"):
            values = wide.astype(node.dtype)
            lost = (values != wide) & ~np.isnan(wide)
    else:
        narrow = wide.astype(np.int32 if pa.types.is_temporal(node.arrow) else node.dtype)
        values, lost = narrow if narrow.dtype == node.dtype else wide, narrow != wide
    if lost.any():
        entry = int(lost.argmax())
        raise MismatchError(columns.row_of(node, entry), node.name, f"{wide[entry]} does not fit the type {node.arrow}")
    columns.nodes[node.index] = column._replace(values=values)


def _require_text(columns: Columns) -> None:
    """Other tools' records may hold any bytes, and Arrow's strings must be UTF-8."""
    for node in columns.plan.leaves:
        if node.arrow in arrow_types.STRINGS:
            column = columns.nodes[node.index]
            buffers = [None, pa.py_buffer(column.offsets), pa.py_buffer(column.text)]
            try:
                pa.Array.from_buffers(pa.large_string(), len(column.offsets) - 1, buffers).validate(full=True)
            except pa.ArrowInvalid:
                entry = next(i for i, s in enumerate(column.strings()) if s.decode(errors="replace").encode() != s)
                raise MismatchError(columns.row_of(node, entry), node.name, "its bytes are not UTF-8 text") from None


def decode(records: Iterable[bytes], spec: Spec) -> pa.Table:
    """The table of some serialized records. A column that a record leaves out is null."""
    if isinstance(records, bytes):
        raise Error("decode takes a list of records; put a single one in a list")
    held = Records.copy_of(list(records))
    decoder = Decoder(spec, spec, check_profile=False)
    tables = []
    for run in group_by_size(held.lengths, 64 << 20) or [slice(0, 0)]:
        try:
            tables.append(decoder.table(held[run]))
        except RowError as error:
            raise error.at(f"record {run.start + error.row}") from None
    return pa.concat_tables(tables)
