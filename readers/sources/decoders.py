"""Decodes the two kinds of rows that sources return: Arrow data, and serialized records."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from readers.sources.base import RowDecoder, Rows
from readers.tfrecord.blocks import placeholder_records
from readers.tfrecord.folder_columns import FolderColumnsDecoder
from readers.tfrecord.infer import SAMPLE_REMEDY, sample
from readers.tfrecord.shards import DamagePolicy, ShardFile
from readers.threads import lazy_property, without_keys
from seqcodecs import Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_table
from seqcodecs.columns import Columns
from seqcodecs.errors import MismatchError, NullError, ShapeError
from seqcodecs.plan import Plan
from seqcodecs.profile import check, is_ordered
from seqcodecs.schema import schemas
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.mixed_types import MixedTypesDecoder
from seqcodecs.wire.records import Records

AnyDecoder = Decoder | MixedTypesDecoder | FolderColumnsDecoder

_MEASURED_ROWS = 4
_MAX_CACHED_DECODERS = 4


class ArrowDecoder(RowDecoder):
    """A RowDecoder for Arrow data. A subclass must provide `plan` and `spec`."""

    plan: Plan

    @property
    def expanded_row_bytes(self) -> float:
        return 0

    @property
    def schema(self) -> pa.Schema:
        return self.plan.schema

    @lazy_property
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

    @lazy_property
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


@dataclass(frozen=True, eq=False)
class RecordDecoder:
    """A RowDecoder for records."""

    stored: Spec  # Everything that the records contain.
    spec: Spec  # The columns to decode.
    strict: bool = True  # If False, the records may also contain keys that `stored` lacks.
    shards: Sequence[ShardFile] = ()  # Where the records are from.
    stored_by_shard: Sequence[Spec] = ()  # The spec of each shard, if a leaf that is cast has several stored types.
    check_profile: bool = True

    def __getstate__(self) -> dict[str, Any]:
        return without_keys(vars(self), "_by_view")

    @property
    def schema(self) -> pa.Schema:
        return self.spec.schema

    @lazy_property
    def folder_keys(self) -> list[pa.Field]:
        return [column for column in self.schema if column.name in self.spec.folder_columns]

    @property
    def needs_tags(self) -> bool:
        """Whether each record must be tagged with the position of its shard."""
        return bool(self.stored_by_shard) or (bool(self.folder_keys) and len(self.shards) > 1)

    @lazy_property
    def expanded_row_bytes(self) -> float:
        """If tensors are compressed inside the records, this decodes a few rows to measure them."""
        if not any(placement.tensor and placement.tensor.zlib for placement in self.spec.plan.placements.values()):
            return 0
        for first in sample(self.shards, DamagePolicy(skip=True), scan=False):
            with first.locate_errors(self.remedy):
                columns = self._for_view(self.spec).columns(first.records[:_MEASURED_ROWS])
            return sum(array.nbytes for column in columns.nodes for array in column if array is not None) / columns.rows
        return 0

    @lazy_property
    def _by_view(self) -> dict[int, tuple[Spec, AnyDecoder]]:
        """The newest decoders, by the id of their view. The view is kept alive, so that its id is not reused."""
        return {}

    def _for_view(self, view: Spec) -> AnyDecoder:
        entry = self._by_view.get(id(view))
        if entry is None:
            entry = self._by_view[id(view)] = view, self._make_decoder(view)
            for old in list(self._by_view)[:-_MAX_CACHED_DECODERS]:
                self._by_view.pop(old, None)  # Another thread may have been faster.
        return entry[1]

    def _make_decoder(self, view: Spec) -> AnyDecoder:
        names = set(view.schema.names)
        if not names.isdisjoint(view.folder_columns):
            inner = None if names.issubset(view.folder_columns) else self._make_decoder(view.without_folder_columns())
            return FolderColumnsDecoder(inner, view, self.shards)
        if self.stored_by_shard:
            return MixedTypesDecoder(self.stored_by_shard, view, strict=self.strict)
        return Decoder(self.stored, view, strict=self.strict, check_profile=self.check_profile)

    def empty_rows(self) -> Rows:
        return Rows(placeholder_records(0), np.zeros(0, np.int64))

    def columns(self, rows: Rows, view: Spec, *, borrow_strings: bool = False) -> Columns:
        assert isinstance(rows.data, Records)
        decoder = self._for_view(view)
        if isinstance(decoder, Decoder):
            return decoder.columns(rows.data, borrow_strings=borrow_strings)
        return decoder.columns(rows.data)

    def table(self, rows: Rows) -> pa.Table:
        assert isinstance(rows.data, Records)
        return self._for_view(self.spec).table(rows.data)

    def remedy(self, error: MismatchError) -> str:
        if any(error.column in (placement.leaf, *placement.keys) for placement in self.stored.layout.placements):
            remedy = "features.json, or the spec, types or shapes that were given, do not describe this record"
            return f"{remedy}; if it is optional, name it in nullable=" if isinstance(error, NullError) else remedy
        if self.stored.inferred == "sample":
            return SAMPLE_REMEDY
        return "the spec or the shapes that were given do not describe this record"


def quote_name(name: str | None) -> str:
    return json.dumps(name, ensure_ascii=False)
