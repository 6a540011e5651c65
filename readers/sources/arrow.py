"""Decodes rows that are Arrow data. They come from Parquet, from a Table or from `map`."""

import json
from functools import cached_property

import numpy as np
import pyarrow as pa

from readers.sources.base import RowDecoder, Rows
from readers.tfrecord.shards import DamagePolicy
from seqcodecs import Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_table
from seqcodecs.columns import Columns
from seqcodecs.errors import MismatchError, ShapeError
from seqcodecs.plan import Plan
from seqcodecs.profile import check, is_ordered
from seqcodecs.schema import schemas


class ArrowDecoder(RowDecoder):
    """A RowDecoder for Arrow data. A subclass must provide `plan` and `spec`."""

    plan: Plan
    damage = DamagePolicy()  # Arrow data has no damaged records, so nothing is ever skipped.
    picker = None

    @property
    def schema(self) -> pa.Schema:
        return self.plan.schema

    @cached_property
    def concat_plan(self) -> Plan:
        """The plan of `Rows.data`. It uses only types that Arrow can concatenate and shuffle correctly."""
        schema = schemas.concat_safe(self.schema)
        return self.plan if schema.equals(self.schema) else self.plan.with_schema(schema)

    def empty_rows(self) -> Rows:
        schema = self.concat_plan.schema
        arrays = [pa.nulls(0, type_) for type_ in schema.types]
        return Rows(pa.RecordBatch.from_arrays(arrays, schema=schema), np.zeros(0, np.int64))

    def columns(self, rows: Rows, view: Spec) -> Columns:
        columns = flatten(rows.data, view.plan)
        check(columns, view.profile.lengths, view.profile.nulls)
        return columns

    @cached_property
    def _has_ordered_categories(self) -> bool:
        return any(map(is_ordered, self.plan.leaves))

    def table(self, rows: Rows) -> pa.Table:
        # Inferring the spec reads data, so the spec is used only if its categories are needed.
        categories = self.spec.profile.categories if self._has_ordered_categories else None
        return cast_table(rows.data, self.plan, categories)

    def remedy(self, error: MismatchError) -> str:
        if not isinstance(error, ShapeError):
            return f"declare it with load(..., nullable=[{quote_name(error.column)}])"
        node = self.spec.plan.nodes_named(error.column or "")[-1]
        shape = tuple(None if depth == error.depth else length for depth, length in enumerate(self.spec.shape(node)))
        return f"declare it with load(..., shapes={{{quote_name(error.column)}: {shape}}})"


def quote_name(name: str | None) -> str:
    return json.dumps(name, ensure_ascii=False)
