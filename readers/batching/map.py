"""Applies a user's function to rows, and infers the spec of its results."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from readers.batching.draws import Draws
from readers.sources.base import RowDecoder, Rows
from readers.sources.decoders import ArrowDecoder, quote_name
from readers.udf.dependence import Dependence, find_dependence
from readers.udf.function import Function
from seqcodecs import Error, Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch, join
from seqcodecs.columns import Array
from seqcodecs.errors import MismatchError, ShapeError, UsageError
from seqcodecs.merge import first_loss
from seqcodecs.plan import Node, Plan, Type, make_plan
from seqcodecs.profile import Profile, declare
from seqcodecs.schema import schemas
from seqcodecs.wire.encoder import estimate_record_bytes

_TYPE_FUNCTIONS = {"halffloat": "float16", "float": "float32", "double": "float64", "bool": "bool_"}


@dataclass(frozen=True)
class Map(ArrowDecoder):
    """The operation of `Dataset.map`.

    A map keeps the rows and their order. So it can run after all other operations, on only the rows that are used.
    """

    function: Function
    plan: Plan
    result_spec: Spec
    row_bytes: float  # The average size of a row that the function returns.
    declared_columns: frozenset[str]  # The columns whose types the user gave.
    draws: Draws | None  # Gives the seeds of the rows, if the function takes them.
    random_columns: frozenset[str]  # Those that two calls on the sample gave other values.

    @property
    def spec(self) -> Spec:
        return self.result_spec

    def apply(self, rows: Rows, input_decoder: RowDecoder, epoch: int | Array) -> Rows:
        try:
            table = input_decoder.table(rows)
        except MismatchError as error:
            raise error.with_remedy(input_decoder.remedy(error)) from None
        seeds = self.draws.of(rows.numbers, epoch) if self.draws else None
        result = _call_and_check_rows(self.function, table, seeds)
        del table  # Frees the input before the result is copied.
        batches = _cast_result(self.function, result, self.concat_plan, self.spec)
        # An inferred type may differ from that of the first call, but only if the cast loses nothing.
        changed_fields = [
            field
            for field in result.schema
            if field.name not in self.declared_columns and field != self.schema.field(field.name)
        ]
        if changed_fields:
            loss = first_loss(make_plan(pa.schema(changed_fields)), self.plan)
            if loss:
                raise Error(
                    f"unlike the first time, {self.function} returned {loss}; give a type that holds all its results in"
                    " map(..., schema=...)"
                )
        return Rows(join(batches) if len(batches) > 1 else batches[0], rows.numbers)

    def remedy(self, error: MismatchError) -> str:
        if not isinstance(error, ShapeError):
            return f"declare it with map(..., nullable=[{quote_name(error.column)}])"
        return f"that shape is of the first rows that {self.function} returned; {_schema_advice(self.spec, error)}"


def _schema_advice(spec: Spec, error: MismatchError) -> str:
    """Returns the `schema=` with which the list that `error` is about may have any length."""
    nodes = spec.plan.nodes_named(error.column or "")
    depth = error.depth if isinstance(error, ShapeError) else None

    def type_code(node: Node) -> str:
        children = spec.plan.children.get(node.index, [])
        if node.type is Type.STRUCT:
            fields = ", ".join(f"({quote_name(child.field.name)}, {type_code(child)})" for child in children)
            return f"pa.struct([{fields}])"
        if node.type is not Type.LIST:
            return _leaf_type_code(node.arrow)
        if isinstance(node.arrow, pa.MapType):
            return f"pa.map_({', '.join(map(type_code, spec.plan.children[children[0].index]))})"
        varies = node in nodes and depth in (None, node.depth)
        length = None if varies else spec.profile.lengths[node.id]
        return f"pa.list_({type_code(children[0])}{f', {length}' if length else ''})"

    column = spec.plan.nodes_named(nodes[0].column)[0]
    return f"for any length, pass map(..., schema=pa.schema({{{quote_name(column.name)}: {type_code(column)}}}))"


def _leaf_type_code(type_: pa.DataType) -> str:
    """Returns the Python code for a type, such as `pa.float32()`."""
    name = re.match(r"[a-z_\d]+", str(type_))
    assert name
    if pa.types.is_decimal(type_):
        return f"pa.{name[0]}({type_.precision}, {type_.scale})"
    if pa.types.is_fixed_size_binary(type_):
        return f"pa.binary({type_.byte_width})"
    arguments = ", ".join(quote_name(value) for value in (getattr(type_, key, None) for key in ("unit", "tz")) if value)
    return f"pa.{_TYPE_FUNCTIONS.get(name[0], name[0])}({arguments})"


def make_map(
    input_decoder: RowDecoder,
    sample: pa.Table,
    function: Function,
    schema: pa.Schema | None,
    nullable: Iterable[str],
    draws: Draws | None,
    per_batch: bool,
) -> Map:
    """Returns the Map for a function. It calls the function on `sample` to infer the spec of the results."""
    if schema is not None and not isinstance(schema, pa.Schema):
        raise UsageError(f"schema is a pyarrow Schema of some or all of the columns, not {type(schema).__name__}")

    def call(rows: pa.Table, start: int) -> pa.Table:
        return _call_and_check_rows(function, rows, draws.at(start + np.arange(len(rows)), 0) if draws else None)

    result = call(sample, 0)
    result_schema = result.schema if schema is None else _override_types(function, result.schema, schema)
    plan = make_plan(schemas.normalize(result_schema))
    batches = _cast_result(function, result, plan)
    dependence = Dependence() if per_batch else find_dependence(call, sample, result, may_reorder=False)
    if dependence.difference:
        raise Error(dependence.explain(function, "per_batch=True"))

    result_profile = _profile_batches(batches, plan)
    sample_profile = _profile_batches(sample.to_batches(), input_decoder.spec.plan)
    # An input column may have nulls or varying lengths that the sample does not show. Then the result for the sample
    # cannot show them either, so assume that the output column of the same name has them too.
    result_profile.nulls |= input_decoder.spec.profile.nulls - sample_profile.nulls
    for node_id, length in input_decoder.spec.profile.lengths.items():
        if length is None and result_profile.lengths.get(node_id) == sample_profile.lengths.get(node_id):
            result_profile.lengths[node_id] = None

    declared = declare(plan, {}, [nullable] if isinstance(nullable, str) else nullable)
    declared_columns = [] if schema is None else schema.names
    for name in declared_columns:
        # In a declared type, only a fixed-size list has a fixed length, whatever the sample shows.
        lists = (node for node in plan.subtree(plan.nodes_named(name)[0]) if node.type is Type.LIST)
        declared.lengths |= {node.id: getattr(node.arrow, "list_size", None) or None for node in lists}

    spec = Spec(
        plan.schema, plan.layout, result_profile.finalized(plan, declared), input_decoder.spec.rows, inferred="sample"
    )
    row_bytes = sum(map(estimate_record_bytes, batches)) / max(sample.num_rows, 1)
    return Map(function, plan, spec, row_bytes, frozenset(declared_columns), draws, dependence.random_columns)


def _call_and_check_rows(function: Function, table: pa.Table, seeds: Array | None) -> pa.Table:
    """Calls the function, and checks that it returns as many rows as it was given."""
    result = function(table) if seeds is None else function(table, seeds)
    if result.num_rows != table.num_rows:
        raise Error(
            f"{function} returned {result.num_rows} rows for {table.num_rows}, and map must keep the rows; to"
            " drop some, use filter, or convert the data with --transform"
        )
    return result


def _cast_result(function: Function, result: pa.Table, plan: Plan, spec: Spec | None = None) -> list[pa.RecordBatch]:
    """Casts a result to the schema of `plan`, which comes from the first result or from the user."""
    if sorted(result.column_names) != sorted(plan.schema.names):
        raise Error(f"{function} returned the columns {result.column_names}, and {plan.schema.names} the first time")
    try:
        return [cast_batch(batch, plan) for batch in result.to_batches() if len(batch)]
    except Error as error:
        advice = "give a type that holds them all in map(..., schema=...)"
        if spec and isinstance(error, MismatchError) and error.cause.startswith("a list is not"):
            advice = _schema_advice(spec, error)
        raise Error(f"{function} returned values that its schema cannot hold: {error}; {advice}") from None


def _override_types(function: Function, inferred: pa.Schema, declared: pa.Schema) -> pa.Schema:
    """Replaces inferred fields with the fields that the user declared. A complete schema also sets their order."""
    if missing := set(declared.names) - set(inferred.names):
        raise Error(f"the schema has a column {min(missing)!r}, but {function} returned only {inferred.names}")
    if len(declared) == len(inferred):
        return declared
    overrides = {field.name: field for field in declared}
    return pa.schema([overrides.get(field.name, field) for field in inferred])


def _profile_batches(batches: list[pa.RecordBatch], plan: Plan) -> Profile:
    profile = Profile()
    for batch in batches:
        profile.observe(flatten(batch, plan))
    return profile
