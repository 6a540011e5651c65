"""A source with a user's function applied to its rows, as they are decoded."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from readers.sources.arrow import checked_columns, concat_safe_plan, quoted
from readers.sources.base import Rows, Source, no_rows
from readers.udf.function import Function
from seqcodecs import Error, Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch, cast_table, join
from seqcodecs.columns import Array, Columns
from seqcodecs.errors import MismatchError, ShapeError, UsageError
from seqcodecs.merge import first_loss
from seqcodecs.plan import Plan, Type, make_plan
from seqcodecs.profile import Profile, declare
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.wire.encoder import decoded_size


@dataclass(frozen=True)
class MappedSource:
    """It reads and orders as its base does. The function runs only on the rows that are about to be used."""

    base: Source
    function: Function
    spec: Spec
    row_bytes: float  # Of the function's result.
    declared: frozenset[str]  # The columns whose types were given.

    @property
    def schema(self) -> pa.Schema:
        return self.spec.schema

    @property
    def rows(self) -> int:
        return self.base.rows

    @property
    def block_rows(self) -> Array:
        return self.base.block_rows

    @property
    def block_bytes(self) -> Array:
        return self.base.block_bytes

    @property
    def identity(self) -> str:
        return self.base.identity

    @property
    def remote(self) -> bool:
        return self.base.remote

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        return self.base.scan(spans)

    @cached_property
    def _concat_plan(self) -> Plan:
        return concat_safe_plan(self.spec.plan)

    def apply(self, rows: Rows) -> Rows:
        if not len(rows):
            return no_rows(False, self._concat_plan.schema)
        result = _same_rows(self.function, table_of(self.base, rows))
        batches = _conformed(self.function, result, self._concat_plan)
        changed = [f for f in result.schema if f.name not in self.declared and f != self.schema.field(f.name)]
        if changed and (loss := first_loss(make_plan(pa.schema(changed)), self.spec.plan)):
            raise Error(
                f"unlike the first time, {self.function} returned {loss}; give a type that holds all its results in"
                " map(..., schema=...)"
            )
        return Rows(join(batches) if len(batches) > 1 else batches[0], rows.numbers)

    def columns(self, rows: Rows, view: Spec) -> Columns:
        return checked_columns(rows, view)

    def table(self, rows: Rows) -> pa.Table:
        return cast_table(rows.data, self.spec.plan, self.spec.profile.categories)

    def locate_row(self, number: int) -> str:
        return self.base.locate_row(number)

    def remedy(self, error: MismatchError) -> str:
        if not isinstance(error, ShapeError):
            return f"declare it with map(..., nullable=[{quoted(error.column)}])"
        column = self.spec.plan.named(error.column or "")[0].column
        return (
            f"that shape is of the first rows that {self.function} returned; for any lengths, give {column} the type"
            f" {arrow_types.format_type(self.schema.field(column).type)} in map(..., schema=...)"
        )


def prepared(source: Source, rows: Rows) -> Rows:
    """Scanned rows, ready for the source's `columns` and `table`."""
    return source.apply(rows) if isinstance(source, MappedSource) else rows


def table_of(source: Source, rows: Rows) -> pa.Table:
    rows = prepared(source, rows)
    try:
        return source.table(rows)
    except MismatchError as error:
        raise error.with_remedy(source.remedy(error)) from None


def base_of(source: Source) -> Source:
    return base_of(source.base) if isinstance(source, MappedSource) else source


def _same_rows(function: Function, table: pa.Table) -> pa.Table:
    result = function(table)
    if result.num_rows != table.num_rows:
        raise Error(
            f"{function} returned {result.num_rows} rows for {table.num_rows}, and map must keep the rows; to"
            " drop some, convert the data with --transform"
        )
    return result


def _conformed(function: Function, result: pa.Table, plan: Plan) -> list[pa.RecordBatch]:
    """A result with the schema that the first had, or that was given."""
    if sorted(result.column_names) != sorted(plan.schema.names):
        raise Error(f"{function} returned the columns {result.column_names}, and {plan.schema.names} the first time")
    try:
        return [cast_batch(batch, plan) for batch in result.to_batches() if len(batch)]
    except Error as error:
        raise Error(
            f"{function} returned values that its schema cannot hold: {error}; give a type that holds them all in"
            " map(..., schema=...)"
        ) from None


def _overridden(function: Function, inferred: pa.Schema, given: pa.Schema) -> pa.Schema:
    if lacking := set(given.names) - set(inferred.names):
        raise Error(f"the schema has a column {min(lacking)!r}, but {function} returned only {inferred.names}")
    fields = {field.name: field for field in given}
    return given if len(given) == len(inferred) else pa.schema([fields.get(field.name, field) for field in inferred])


def map_source(
    base: Source, sample: pa.Table, function: Function, schema: pa.Schema | None, nullable: Iterable[str]
) -> MappedSource:
    """Infers what the function returns by calling it on a sample."""
    if schema is not None and not isinstance(schema, pa.Schema):
        raise UsageError(f"schema is a pyarrow Schema of some or all of the columns, not {type(schema).__name__}")
    result = _same_rows(function, sample)
    plan = make_plan(
        schemas.normalize(result.schema if schema is None else _overridden(function, result.schema, schema))
    )
    batches = _conformed(function, result, plan)
    seen, given = _profile(batches, plan), _profile(sample.to_batches(), base.spec.plan)
    # What the sample does not show of an input column, it cannot show of the output of that name.
    known = base.spec.profile
    seen.nulls |= known.nulls - given.nulls
    for place, length in known.lengths.items():
        if length is None and seen.lengths.get(place) == given.lengths.get(place):
            seen.lengths[place] = None
    declared = declare(plan, {}, [nullable] if isinstance(nullable, str) else nullable)
    for name in [] if schema is None else schema.names:
        lists = (node for node in plan.subtree(plan.named(name)[0]) if node.type is Type.LIST)
        declared.lengths |= {node.id: getattr(node.arrow, "list_size", None) or None for node in lists}
    spec = Spec(plan.schema, plan.layout, seen.finalized(plan, declared), base.spec.rows, inferred="sample")
    row_bytes = sum(map(decoded_size, batches)) / max(sample.num_rows, 1)
    return MappedSource(base, function, spec, row_bytes, frozenset(() if schema is None else schema.names))


def _profile(batches: list[pa.RecordBatch], plan: Plan) -> Profile:
    profile = Profile()
    for batch in batches:
        profile.observe(flatten(batch, plan))
    return profile
