"""Decodes serialized records into Columns and Arrow tables."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.arrow.rebuild import TooManyRowsError, cast_columns, rebuild
from seqcodecs.arrow.validity import find_invalid_text
from seqcodecs.columns import Column, Columns
from seqcodecs.errors import Error, MismatchError, RowError, rows_start_at
from seqcodecs.placements.nesting import nest
from seqcodecs.plan import Node, Type
from seqcodecs.profile import check
from seqcodecs.schema import arrow_types
from seqcodecs.spec import Spec
from seqcodecs.wire.records import Records, group_by_size

_MAX_CHUNK_BYTES = 64 << 20
"""How many bytes of records `decode` turns into one chunk of its table."""

_NATIVE_DTYPES: dict[Type, type] = {Type.FLOAT: np.float32, Type.BYTES: np.int64}
"""The types of the native decoder's values, where they are not those of the leaf. Strings may have their addresses."""


def decode(records: Iterable[bytes], spec: Spec) -> pa.Table:
    """Returns the serialized records as a table. A column that a record leaves out is null."""
    if isinstance(records, bytes):
        raise Error("decode takes a list of records; put a single one in a list")
    copied = Records.copy_of(list(records))
    decoder = Decoder(spec, spec, check_profile=False)
    tables = []
    # With no records, one empty range gives an empty table that has the spec's schema.
    for rows in group_by_size(copied.lengths, _MAX_CHUNK_BYTES) or [slice(0, 0)]:
        try:
            tables.append(decoder.table(copied[rows]))
        except RowError as error:
            raise error.with_location(f"record {rows.start + error.row}") from None
    return pa.concat_tables(tables)


class Decoder:
    """Decodes records that the spec `stored` describes. It returns only the columns of `view`, a view of that spec.

    With `strict`, a key that is in neither spec is an error. Otherwise, it is skipped.
    With `check_profile`, list lengths and nulls are checked against the profile of `view`.
    """

    def __init__(self, stored: Spec, view: Spec, *, strict: bool = True, check_profile: bool = True) -> None:
        self.spec = view = view.without_folder_columns()
        self._check_profile = check_profile
        self._plan = plan = view.as_stored().plan
        self._nested_plan = view.without_casts().plan
        self._chosen_types = {cast.name: cast.chosen for cast in view.casts}
        selected_names = {key.name for key in plan.keys}
        ignored_keys = tuple(key for key in stored.as_stored().plan.keys if key.name not in selected_names)
        self._native_plan = plan.compile(ignored_keys, strict=strict)
        self._dtypes = [_NATIVE_DTYPES.get(node.type, node.dtype) for node in plan.nodes]
        self._leaves_to_cast = [node for node in plan.leaves if node.arrow in (pa.null(), pa.float16())]

    def columns(self, records: Records, *, borrow_strings: bool = False) -> Columns:
        """With `borrow_strings`, large strings may stay in the records, which the caller must then keep."""
        borrow_strings &= not (self._nested_plan.placements or self._chosen_types)
        try:
            buffers = _native.decode(self._native_plan, records.addresses, records.lengths, borrow_strings)
        except _native.Fault:
            raise self._find_first_error(records) from None
        columns = Columns(self._plan, len(records), list(map(Column.from_native, buffers, self._dtypes)))
        for node in self._leaves_to_cast:
            _cast_from_wire(columns, node)
        if self._nested_plan.placements:
            columns = nest(columns, self._nested_plan)
        if self._chosen_types:
            columns = cast_columns(columns, self.spec.plan, self._chosen_types)
        if self._check_profile:
            check(columns, self.spec.profile.lengths, self.spec.profile.nulls)
        return columns

    def table(self, records: Records) -> pa.Table:
        columns = self.columns(records)
        if self.spec.layout.foreign:
            _check_utf8(columns)
        try:
            return pa.Table.from_batches([rebuild(columns, self.spec.profile.categories)])
        except TooManyRowsError:
            middle = len(records) // 2
            if middle == 0:
                raise
            first_half = self.table(records[:middle])
            with rows_start_at(middle):
                return pa.concat_tables([first_half, self.table(records[middle:])])

    def _find_first_error(self, records: Records) -> RowError:
        """Finds the first bad record by binary search, so that the native loops do not have to count rows."""
        start, stop = 0, len(records)
        fault = None
        while fault is None or stop - start > 1:
            middle = (start + stop + 1) // 2
            try:
                _native.decode(self._native_plan, records.addresses[start:middle], records.lengths[start:middle])
                start, fault = middle, None
            except _native.Fault as error:
                stop, fault = middle, error
        cause, key, _, is_mismatch = fault.args
        column = key.decode(errors="backslashreplace") or None
        error_class = MismatchError if is_mismatch else RowError
        return error_class(start, column, cause)


def _cast_from_wire(columns: Columns, node: Node) -> None:
    """Finishes a leaf of the type null or float16. Raises a MismatchError if a value does not fit."""
    column = columns.nodes[node.index]
    wide = column.values
    if node.arrow == pa.null():
        values = wide
        lost = np.ones(len(wide), np.bool_) if column.nulls is None else ~column.nulls
    else:
        with np.errstate(all="ignore"):
            values = wide.astype(node.dtype)
            lost = (values != wide) & ~np.isnan(wide)
    if lost.any():
        entry = int(lost.argmax())
        raise MismatchError(columns.row_of(node, entry), node.name, f"{wide[entry]} does not fit the type {node.arrow}")
    columns.nodes[node.index] = column._replace(values=values)


def _check_utf8(columns: Columns) -> None:
    """Checks that all strings are UTF-8, as Arrow requires. Other tools' records may contain any bytes."""
    for node in columns.plan.leaves:
        entry = find_invalid_text(columns.nodes[node.index]) if node.arrow in arrow_types.STRINGS else None
        if entry is not None:
            raise MismatchError(columns.row_of(node, entry), node.name, "its bytes are not UTF-8 text")
