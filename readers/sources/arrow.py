"""Helpers for rows that are Arrow data: those of Parquet, of a Table and of `map`."""

import json

from readers.sources.base import Rows
from seqcodecs import Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.columns import Columns
from seqcodecs.errors import MismatchError, ShapeError
from seqcodecs.plan import Plan, make_plan
from seqcodecs.profile import check
from seqcodecs.schema import schemas


def concat_safe_plan(plan: Plan) -> Plan:
    """The plan of rows on their way to batches, when they are joined and shuffled."""
    schema = schemas.concat_safe(plan.schema)
    return plan if schema.equals(plan.schema) else make_plan(schema)


def checked_columns(rows: Rows, view: Spec) -> Columns:
    columns = flatten(rows.data, view.plan)
    check(columns, view.profile.lengths, view.profile.nulls)
    return columns


def quoted(name: str | None) -> str:
    return json.dumps(name, ensure_ascii=False)


def how_to_declare(error: MismatchError, spec: Spec) -> str:
    """The argument of `load` that would let the row through."""
    if not isinstance(error, ShapeError):
        return f"nullable=[{quoted(error.column)}]"
    node = spec.plan.named(error.column or "")[-1]
    shape = tuple(None if depth == error.depth else length for depth, length in enumerate(spec.shape(node)))
    return f"shapes={{{quoted(error.column)}: {shape}}}"
