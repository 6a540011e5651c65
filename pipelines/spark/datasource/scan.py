"""Reads one TFRecord file from start to end, as Arrow batches of exactly the types that Spark asked for."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from readers.storage import partitions
from readers.tfrecord.shards import DamagePolicy, ShardFile, check_size, read_shard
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


@dataclass(frozen=True, slots=True)
class Unit:
    file: ShardFile
    keys: partitions.PartitionValues


def loose_spec(spec: Spec) -> Spec:
    """Spark's arrays have any length, and a task needs no list of all shards."""
    return replace(
        spec, profile=Profile(categories=spec.profile.categories).finalized(spec.plan), shards=(), appends=()
    )


@dataclass(frozen=True)
class Scan:
    stored: Spec | None  # None if the records are wanted as bytes.
    inferred: bool  # Then a key that the schema lacks is an error, not a column that was left out.
    wanted: pa.Schema  # With ML vectors as lists.
    sent: pa.Schema
    keys: set[str]  # The columns that come from key=value folders.

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.wanted)

    @cached_property
    def nullable(self) -> set[NodeId]:
        """The fields of a null struct count as null themselves."""
        places: set[NodeId] = set()
        for node in self.plan.nodes:
            parent = self.plan.nodes[node.parent] if node.parent >= 0 else None
            if node.field.nullable or (parent and parent.type is Type.STRUCT and parent.id in places):
                places.add(node.id)
        return places

    @cached_property
    def decoder(self) -> Decoder | None:
        if self.stored is None:
            return None
        held, wanted = self.stored.schema.names, set(self.wanted.names)
        view = self.stored.view([name for name in held if name in wanted] or held[:1])
        return Decoder(self.stored, view, strict=self.inferred, check_profile=False)

    def remedy(self, error: MismatchError) -> str:
        sampled = self.inferred and self.stored and self.stored.layout.foreign
        cause = "the schema was inferred from a sample" if sampled else "the schema does not fit this record"
        return f"{cause}; supply one that does with .schema(...)"


def read_unit(scan: Scan, unit: Unit) -> Iterator[pa.RecordBatch]:
    file, seen = unit.file, 0
    check_size(file, DamagePolicy())
    for read in read_shard(file, DamagePolicy()):
        with read.locate_errors(scan.remedy, _ADVICE):
            batches = _decoded(scan, read.records).to_batches() if len(read.records) else []
        first = 0
        for batch in batches:
            with read.locate_errors(scan.remedy, _ADVICE, first):
                yield _as_wanted(scan, _with_keys(scan, batch, unit))
            first += len(batch)
        seen += len(read.records)
    if file.rows not in (None, seen):
        raise Error(f"{file.location} holds {seen} records, and the spec says {file.rows}")


def _decoded(scan: Scan, records: Records) -> pa.Table:
    if scan.decoder:
        return scan.decoder.table(records)
    name = next(name for name in scan.wanted.names if name not in scan.keys)
    values = map(ctypes.string_at, records.addresses.tolist(), records.lengths.tolist())
    return pa.table({name: pa.array(values, pa.binary())})


def _with_keys(scan: Scan, batch: pa.RecordBatch, unit: Unit) -> pa.RecordBatch:
    for key, text in unit.keys:
        if key in scan.keys and key in scan.wanted.names:
            type_ = scan.wanted.field(key).type
            try:
                column = pa.repeat(partitions.cast_values([text], type_)[0], len(batch))
            except pa.ArrowException:
                raise Error(f"the folder {key}={text} cannot be read as {type_}") from None
            batch = batch.drop_columns([key] if key in batch.schema.names else []).append_column(key, column)
    return batch


def _as_wanted(scan: Scan, batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = flatten(batch, scan.plan, finite=True)
    try:
        check(columns, {}, scan.nullable)
    except NullError as error:
        raise MismatchError(error.row, error.column, "it is null or missing, and is declared as not nullable") from None
    arrays = map(vectors.from_lists, rebuild(columns, {}).columns, scan.sent.types)
    return pa.RecordBatch.from_arrays(list(arrays), schema=scan.sent)
