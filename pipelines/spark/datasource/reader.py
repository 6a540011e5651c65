"""The data source's reader: finds the files and their schema, and deals them out to Spark's tasks."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, InputPartition

from readers.sources.discovery import discover
from readers.storage import partitions
from readers.tfrecord.infer import infer_spec
from readers.tfrecord.shards import DamagePolicy, ShardFile
from seqcodecs import Error, Spec
from seqcodecs.arrow import vectors
from seqcodecs.merge import merge_specs
from seqcodecs.plan import Layout, Plan, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema import arrow_types
from seqcodecs.schema.casts import cast_loss
from seqcodecs.wire.records import group_by_size

from ..bootstrap import Deployment
from ..shipping import ShippedObject
from ..types import sent_schema, spark_schema
from .options import is_byte_array, paths_of, require_only_connectors
from .scan import Scan, Unit, loose_spec, read_unit

# Spark's own defaults for files: how much a task reads, and what opening a file counts for.
_TASK_BYTES, _OPENING_BYTES = 128 << 20, 4 << 20
_MIN_TASKS = 8


def infer_schema(given: Mapping[str, str]) -> Any:
    units, stored = _find(given)
    schema = pa.schema({"byteArray": pa.binary()}) if is_byte_array(given) else (stored or _sample(units)).schema
    keys = partitions.infer([unit.keys for unit in units])
    return spark_schema(pa.schema([*schema, *(key for key in keys if key.name not in schema.names)]))


def make_reader(deployment: Deployment, given: Mapping[str, str], schema: Any, inferred: bool) -> Any:
    units, stored = _find(given)
    sent = sent_schema(schema)
    wanted = vectors.as_lists(sent, schema.json())
    keys = {key for unit in units for key, _ in unit.keys}
    if is_byte_array(given):
        held = [field for field in wanted if field.name not in keys]
        if [field.type for field in held] != [pa.binary()]:
            raise Error(f"ByteArray records are read into one binary column, not {schema.simpleString()}")
        return _Reader(deployment, Scan(None, False, wanted, sent, keys), units)
    if stored is None:
        sampled = None
        with suppress(Error):  # A schema may be supplied just because none can be inferred.
            sampled = _sample(units)
        keys -= set(sampled.schema.names if sampled else ())
        _require_same_case(wanted, sampled.plan.by_name if sampled else ())
        stored = _foreign_spec(pa.schema([field for field in wanted if field.name not in keys] or wanted), sampled)
    else:
        keys -= set(stored.schema.names)
        _require_same_case(wanted, stored.plan.by_name)
        _require_same_meaning(wanted, stored.plan)
    return _Reader(deployment, Scan(stored, inferred, wanted, sent, keys), units)


def _require_same_case(wanted: pa.Schema, held: Collection[str]) -> None:
    """Spark overlooks case, and keys do not. Such a column would be all null."""
    folded = {name.casefold(): name for name in held}
    for name in make_plan(wanted).by_name:
        if name not in held and name.casefold() in folded:
            raise Error(f"the schema has {name}, and the records have {folded[name.casefold()]}; spell it as they do")


def _require_same_meaning(wanted: pa.Schema, stored: Plan) -> None:
    for leaf in make_plan(wanted).leaves:
        for held in stored.by_name.get(leaf.name, [])[-1:]:
            if cast_loss(held.arrow, leaf.arrow) == "meaning":
                raise Error(
                    f"column {leaf.name} is {held.arrow}, which {leaf.arrow} cannot hold; read it, then cast it"
                )


def _find(given: Mapping[str, str]) -> tuple[list[Unit], Spec | None]:
    """The files, and their spec if they are converted datasets."""
    require_only_connectors(given, "reading")
    found = discover(paths_of(given))
    if found.is_parquet:
        raise Error(f"{found.files[0].location} is Parquet, not TFRecord; use spark.read.parquet")
    if not found.datasets:
        return [Unit(ShardFile(file.location, file.size), file.partition) for file in found.files], None
    units = [
        Unit(ShardFile(dataset.folder / shard.path, shard.bytes, shard.rows), dataset.partition)
        for dataset in found.datasets
        for shard in dataset.shards
    ]
    return units, loose_spec(merge_specs({str(dataset.folder): dataset.spec for dataset in found.datasets}))


def _sample(units: list[Unit]) -> Spec:
    return infer_spec([unit.file for unit in units], DamagePolicy())


def _foreign_spec(schema: pa.Schema, sampled: Spec | None) -> Spec:
    """As in the connectors, a plain array may stand for a feature list that has one value in each step."""
    schema = pa.schema(map(_nullable, schema))  # So that what is missing is found out, and does not pass for a zero.
    plan = make_plan(schema, Layout(foreign=True))
    in_feature_lists = {key.name: key.in_feature_lists for key in sampled.plan.keys} if sampled else {}
    for leaf in plan.leaves:
        if leaf.name in in_feature_lists and leaf.depth != 1 and in_feature_lists[leaf.name] != bool(leaf.depth):
            found = "a feature list" if in_feature_lists[leaf.name] else "a plain feature"
            shown = arrow_types.format_type(schema.field(leaf.column).type)
            raise Error(f"column {leaf.name} is {found} in the records, which cannot be read as {shown}")
    sequence = sorted({leaf.column for leaf in plan.leaves if leaf.depth == 1 and in_feature_lists.get(leaf.name)})
    return loose_spec(Spec(schema, Layout(sequence=tuple(sequence), foreign=True), Profile()))


def _nullable(field: pa.Field) -> pa.Field:
    inner = [] if pa.types.is_map(field.type) else list(map(_nullable, arrow_types.children(field.type)))
    return pa.field(field.name, arrow_types.with_children(field.type, inner) if inner else field.type)


@dataclass(frozen=True)
class _Reader(ShippedObject, DataSourceReader):
    scan: Scan
    units: list[Unit]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"units": []}  # A task is sent only its own.

    def partitions(self) -> list[InputPartition]:
        sizes = np.array([unit.file.size + _OPENING_BYTES for unit in self.units], np.int64)
        most = int(np.clip(sizes.sum() // _MIN_TASKS, 4 * _OPENING_BYTES, _TASK_BYTES))
        return [InputPartition(self.units[run]) for run in group_by_size(sizes, most)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        for unit in partition.value or ():
            yield from read_unit(self.scan, unit)
