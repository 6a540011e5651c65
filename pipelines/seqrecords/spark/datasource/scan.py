"""Reads one TFRecord file from start to end, as Arrow batches of exactly the types that Spark asked for."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from readers.storage import partitions
from readers.tfrecord.shards import DamagePolicy, ShardFile, read_shard
from seqcodecs import Error, Spec
from seqcodecs.arrow import vectors
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import rebuild
from seqcodecs.errors import MismatchError, NullError
from seqcodecs.plan import NodeId, Plan, Type, make_plan
from seqcodecs.profile import Profile, check
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.records import Records

_ADVICE = "; supply a schema that fits with .schema(...)"


def relax_spec(spec: Spec) -> Spec:
    """Removes the fixed lengths, which Spark's arrays do not have, and the list of shards, which no task needs."""
    return replace(
        spec, profile=Profile(categories=spec.profile.categories).finalized(spec.plan), shards=(), appends=()
    )


@dataclass(frozen=True)
class Scan:
    """Describes how the records of all files are decoded."""

    stored: Spec | None  # It is None if the records are read as bytes.
    inferred: bool  # With an inferred schema, a key that is not in the schema is an error. Otherwise it is skipped.
    wanted: pa.Schema  # This is `output_schema` with ML vectors as lists.
    output_schema: pa.Schema  # The batches that are returned to Spark have this schema.
    partition_columns: set[str]  # These columns come from key=value folders.

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.wanted)

    @cached_property
    def nullable_nodes(self) -> set[NodeId]:
        """The nodes that may be null. They include the fields of a nullable struct, which are null when it is null."""
        node_ids: set[NodeId] = set()
        for node in self.plan.nodes:
            parent = self.plan.nodes[node.parent] if node.parent >= 0 else None
            if node.field.nullable or (parent and parent.type is Type.STRUCT and parent.id in node_ids):
                node_ids.add(node.id)
        return node_ids

    @cached_property
    def decoder(self) -> Decoder | None:
        if self.stored is None:
            return None
        stored_names = self.stored.schema.names
        wanted_names = set(self.wanted.names)
        # If no stored column is wanted, the first one is decoded, so that the table has the right number of rows.
        view = self.stored.view([name for name in stored_names if name in wanted_names] or stored_names[:1])
        return Decoder(self.stored, view, strict=self.inferred, check_profile=False)

    def remedy(self, error: MismatchError) -> str:
        sampled = self.inferred and self.stored and self.stored.layout.foreign
        cause = "the schema was inferred from a sample" if sampled else "the schema does not fit this record"
        return f"{cause}; supply one that does with .schema(...)"


def read_file(scan: Scan, shard: ShardFile) -> Iterator[pa.RecordBatch]:
    rows_read = 0
    for read in read_shard(shard, DamagePolicy()):
        with read.locate_errors(scan.remedy, _ADVICE):
            batches = _decode(scan, read.records).to_batches() if len(read.records) else []
        first_row = 0
        for batch in batches:
            with read.locate_errors(scan.remedy, _ADVICE, first_row):
                yield _cast_to_output(scan, _add_partition_columns(scan, batch, shard))
            first_row += len(batch)
        rows_read += len(read.records)
    if shard.expected_rows not in (None, rows_read):
        raise Error(shard.describe_wrong_count(rows_read))


def _decode(scan: Scan, records: Records) -> pa.Table:
    if scan.decoder:
        return scan.decoder.table(records)
    name = next(name for name in scan.wanted.names if name not in scan.partition_columns)
    values = map(ctypes.string_at, records.addresses.tolist(), records.lengths.tolist())
    return pa.table({name: pa.array(values, pa.binary())})


def _add_partition_columns(scan: Scan, batch: pa.RecordBatch, shard: ShardFile) -> pa.RecordBatch:
    values = tuple((key, text) for key, text in shard.partition if key in scan.partition_columns)
    stored = batch.select([name for name in batch.schema.names if name not in scan.partition_columns])
    return partitions.add_columns(stored, values, scan.plan)


def _cast_to_output(scan: Scan, batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = flatten(batch, scan.plan, check_overflow=True)
    try:
        check(columns, {}, scan.nullable_nodes)
    except NullError as error:
        raise MismatchError(error.row, error.column, "it is null or missing, and is declared as not nullable") from None
    arrays = map(vectors.from_lists, rebuild(columns, {}).columns, scan.output_schema.types)
    return pa.RecordBatch.from_arrays(list(arrays), schema=scan.output_schema)
