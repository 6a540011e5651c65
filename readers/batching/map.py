"""Applies a user's function to rows, and infers the spec of its results."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from readers.sources.arrow import ArrowDecoder, quoted
from readers.sources.base import Rows
from readers.udf.function import Function
from seqcodecs import Error, Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch, join
from seqcodecs.columns import Array
from seqcodecs.errors import MismatchError, ShapeError, UsageError
from seqcodecs.merge import first_loss
from seqcodecs.plan import Plan, Type, make_plan
from seqcodecs.profile import Profile, declare
from seqcodecs.schema import arrow_types, schemas
from seqcodecs.wire.encoder import decoded_size


@dataclass(frozen=True)
class Map(ArrowDecoder):
    """The operation of `Dataset.map`. It keeps the order, so it runs last, on only the rows that will be used."""

    function: Function
    plan: Plan
    result_spec: Spec
    row_bytes: float  # The average size of a row that the function returns.
    declared: frozenset[str]  # The columns whose types the user gave.

    @property
    def spec(self) -> Spec:
        return self.result_spec

    def apply(self, table: pa.Table, numbers: Array) -> Rows:
        result = _same_rows(self.function, table)
        batches = _conformed(self.function, result, self.concat_plan)
        changed = [f for f in result.schema if f.name not in self.declared and f != self.schema.field(f.name)]
        if changed and (loss := first_loss(make_plan(pa.schema(changed)), self.plan)):
            raise Error(
                f"unlike the first time, {self.function} returned {loss}; give a type that holds all its results in"
                " map(..., schema=...)"
            )
        return Rows(join(batches) if len(batches) > 1 else batches[0], numbers)

    def remedy(self, error: MismatchError) -> str:
        if not isinstance(error, ShapeError):
            return f"declare it with map(..., nullable=[{quoted(error.column)}])"
        column = self.plan.named(error.column or "")[0].column
        return (
            f"that shape is of the first rows that {self.function} returned; for any lengths, give {column} the type"
            f" {arrow_types.format_type(self.schema.field(column).type)} in map(..., schema=...)"
        )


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


def make_map(
    base: Spec, sample: pa.Table, function: Function, schema: pa.Schema | None, nullable: Iterable[str]
) -> Map:
    """Infers what the function returns by calling it on a sample."""
    if schema is not None and not isinstance(schema, pa.Schema):
        raise UsageError(f"schema is a pyarrow Schema of some or all of the columns, not {type(schema).__name__}")
    result = _same_rows(function, sample)
    plan = make_plan(
        schemas.normalize(result.schema if schema is None else _overridden(function, result.schema, schema))
    )
    batches = _conformed(function, result, plan)
    seen, given = _profile(batches, plan), _profile(sample.to_batches(), base.plan)
    # What the sample does not show of an input column, it cannot show of the output of that name.
    known = base.profile
    seen.nulls |= known.nulls - given.nulls
    for place, length in known.lengths.items():
        if length is None and seen.lengths.get(place) == given.lengths.get(place):
            seen.lengths[place] = None
    declared = declare(plan, {}, [nullable] if isinstance(nullable, str) else nullable)
    for name in [] if schema is None else schema.names:
        lists = (node for node in plan.subtree(plan.named(name)[0]) if node.type is Type.LIST)
        declared.lengths |= {node.id: getattr(node.arrow, "list_size", None) or None for node in lists}
    spec = Spec(plan.schema, plan.layout, seen.finalized(plan, declared), base.rows, inferred="sample")
    row_bytes = sum(map(decoded_size, batches)) / max(sample.num_rows, 1)
    return Map(function, plan, spec, row_bytes, frozenset(() if schema is None else schema.names))


def _profile(batches: list[pa.RecordBatch], plan: Plan) -> Profile:
    profile = Profile()
    for batch in batches:
        profile.observe(flatten(batch, plan))
    return profile
