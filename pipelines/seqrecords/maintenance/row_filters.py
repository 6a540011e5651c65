"""Decides which rows a delete is for: by conditions such as user=17, or by a pyarrow expression."""

import operator
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.derived import filtering
from readers.storage import partitions
from readers.storage.partitions import PartitionValues
from seqcodecs import Error, Spec
from seqcodecs.columns import Array
from seqcodecs.errors import UsageError
from seqcodecs.schema import arrow_types
from seqrecords.job.conditions import (
    OPERATORS,
    Conditions,
    compare_texts,
    parse_value,
    select_partitions,
    split_condition,
)

# For each shard, calling a kernel is much faster than evaluating an expression.
_KERNELS = {
    operator.eq: "equal",
    operator.ne: "not_equal",
    operator.lt: "less",
    operator.le: "less_equal",
    operator.gt: "greater",
    operator.ge: "greater_equal",
}


@dataclass(frozen=True)
class _Comparison:
    condition: str
    path: tuple[str, ...]  # The column, and the fields of its structs.
    symbol: str
    text: str
    value: pa.Scalar | None  # None stands for null.

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def mask(self, table: pa.Table) -> Array:
        column = reduce(pc.struct_field, ([name] for name in self.path[1:]), table[self.path[0]])
        compare = OPERATORS[self.symbol]
        if self.value is None:
            return _to_mask(column.is_valid() if self.symbol == "!=" else column.is_null())
        column = column.cast(self.value.type)
        if self.value.type == pa.large_string() and self.symbol[0] in "<>":
            chosen = compare_texts(self.condition, compare, pc.unique(column).drop_null().to_pylist(), self.text)
            return _to_mask(pc.is_in(column, pa.array(chosen, column.type)))
        return _to_mask(pc.call_function(_KERNELS[compare], [column, self.value]))


@dataclass(frozen=True)
class RowFilter:
    where: Conditions
    columns: tuple[str, ...]  # Those that it reads.
    schema: pa.Schema
    comparisons: tuple[_Comparison, ...] = ()  # Those of `where`, unless it is an expression.

    def mask(self, table: pa.Table) -> Array:
        """Returns True for the rows to delete. Null counts as false."""
        if isinstance(self.where, pc.Expression):
            return filtering.row_mask(self.where, table, "delete")
        mask: Array = np.logical_and.reduce([comparison.mask(table) for comparison in self.comparisons])
        return mask

    def possible_partitions(self, keys: pa.Schema, among: Collection[PartitionValues]) -> set[PartitionValues]:
        """Returns the partitions that may have such rows. If `keys` has all its columns, all their rows are such."""
        among = list(among)
        if not isinstance(self.where, pc.Expression):
            on_keys = tuple(each.condition for each in self.comparisons if each.name in keys.names)
            return select_partitions(on_keys, keys, among)
        if set(self.columns) <= set(keys.names):
            return select_partitions(self.where, keys, among)
        return {among[i] for i in filtering.possible_files(self.where, self.schema, among, None, keys)}

    def names_value(self, column: str, text: str) -> bool:
        """Returns whether the filter may be asking for this very value, as a folder's name has it."""
        with suppress(Error, pa.ArrowException):
            if isinstance(self.where, pc.Expression):
                values = partitions.as_table([((column, text),)], map(self.schema.field, self.columns))
                return filtering.evaluate(self.where, values)[0].as_py() is not False
            equal = (each for each in self.comparisons if each.name == column and each.symbol in ("=", "=="))
            return any(text == each.text or (each.value and _same(text, each.value)) for each in equal)
        return False

    @property
    def has_not_equal(self) -> bool:
        return any(comparison.symbol == "!=" for comparison in self.comparisons)


def make_filter(where: Conditions, spec: Spec) -> RowFilter:
    if isinstance(where, pc.Expression):
        columns = filtering.find_columns(where, spec.schema, "delete")
        if not columns:
            raise UsageError(f"{where} names no column, so it would delete all rows or none")
        return RowFilter(where, tuple(columns), spec.schema)
    scalars = {".".join(path): (path, type_) for column in spec.schema for path, type_ in _scalars(column)}
    if not scalars:
        raise UsageError("conditions need a column that is no list; pass a pyarrow expression to delete_rows")
    comparisons = []
    for condition in where:
        name, symbol, text = split_condition(condition, list(scalars), "scalar columns")
        path, type_ = scalars[name]
        value = None if text == partitions.NULL else _parse_value(condition, text, type_)
        comparisons.append(_Comparison(condition, path, symbol, text, value))
    equal = [comparison.name for comparison in comparisons if comparison.symbol in ("=", "==")]
    if repeated := [name for name in equal if equal.count(name) > 1]:
        raise UsageError(
            f"all conditions must hold, so {repeated[0]} cannot have two values. Delete one after the other, or pass"
            f" where=pyarrow.compute.field({repeated[0]!r}).isin(values) to delete_rows"
        )
    return RowFilter(where, tuple(dict.fromkeys(each.name for each in comparisons)), spec.schema, tuple(comparisons))


def _scalars(field: pa.Field, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """Yields the path and the type of each leaf that is in no list."""
    if pa.types.is_struct(field.type):
        for child in field.type:
            yield from _scalars(child, (*above, field.name))
    elif not arrow_types.plain(field.type).num_fields:
        yield (*above, field.name), field.type


def _parse_value(condition: str, text: str, type_: pa.DataType) -> pa.Scalar:
    """Returns the value in a type that pyarrow can compare, and to which it can cast the column."""
    plain = arrow_types.plain(type_)
    if type_ == pa.uuid():
        with suppress(ValueError):
            return pa.scalar(uuid.UUID(text).bytes, plain)
    if plain in arrow_types.STRINGS or plain == pa.null():
        return pa.scalar(text, pa.large_string())
    value = parse_value(condition, text, pa.large_binary() if plain in arrow_types.BINARIES else plain)
    return value.cast(pa.float32()) if plain == pa.float16() else value


def _same(text: str, value: pa.Scalar) -> bool:
    return bool(partitions.cast_values([text], value.type)[0] == value)


def _to_mask(result: pa.ChunkedArray) -> Array:
    mask: Array = result.fill_null(False).to_numpy(zero_copy_only=False)
    return mask
