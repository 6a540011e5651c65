"""The data source's reader: finds the files and their schema, and assigns the files to Spark's tasks."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, InputPartition

from readers.discovery.discover import as_locations, discover
from readers.discovery.formats import PARQUET
from readers.sources.factory import LoadOptions, open_records
from readers.storage import partitions
from readers.tfrecord.infer import infer_spec
from readers.tfrecord.shards import DamagePolicy, ShardFile
from seqcodecs import Error, Spec
from seqcodecs.arrow import vectors
from seqcodecs.plan import Layout, Plan, make_plan
from seqcodecs.profile import Profile
from seqcodecs.schema import arrow_types
from seqcodecs.schema.casts import cast_loss
from seqcodecs.schema.conflicts import NameCaseError
from seqcodecs.wire.records import group_by_size
from seqrecords.spark.bootstrap import Deployment
from seqrecords.spark.datasource.options import check_option_names, is_byte_array, parse_paths
from seqrecords.spark.datasource.scan import Scan, read_file, relax_spec
from seqrecords.spark.shipping import ShippedObject
from seqrecords.spark.types import arrow_schema, spark_schema

# These two are Spark's defaults for its own file sources.
_MAX_TASK_BYTES = 128 << 20
_OPEN_COST_BYTES = 4 << 20  # Opening a file counts as reading this many bytes.
_MIN_TASKS = 8


def infer_schema(spark_options: Mapping[str, str]) -> Any:
    """Returns the Spark schema of the records, followed by the columns that come from key=value folders."""
    files, stored = _find_files(spark_options)
    if is_byte_array(spark_options):
        schema = pa.schema({"byteArray": pa.binary()})
    else:
        schema = (stored or infer_spec(files, DamagePolicy())).schema
    partition_fields = partitions.infer([file.partition for file in files])
    return spark_schema(pa.schema([*schema, *(field for field in partition_fields if field.name not in schema.names)]))


def make_reader(deployment: Deployment, spark_options: Mapping[str, str], schema: Any, inferred: bool) -> Any:
    """Checks the schema against the files, and returns their reader. `inferred` means that the user gave no schema."""
    files, stored = _find_files(spark_options)
    output_schema = arrow_schema(schema)
    wanted = vectors.as_lists(output_schema, schema.json())
    partition_columns = {key for file in files for key, _ in file.partition}
    if is_byte_array(spark_options):
        record_types = [field.type for field in wanted if field.name not in partition_columns]
        if record_types != [pa.binary()]:
            raise Error(f"ByteArray records are read into one binary column, not {schema.simpleString()}")
        stored = None
    elif stored is None:
        sampled = None
        try:
            sampled = infer_spec(files, DamagePolicy())
        except Error as error:  # The user may have supplied a schema because none can be inferred.
            if isinstance(error, NameCaseError) and not set(error.names).isdisjoint(wanted.names):
                raise
        # A column that is in both the records and the folder names is read from the records.
        partition_columns -= set(sampled.schema.names if sampled else ())
        _check_name_case(wanted, sampled.plan.by_name if sampled else ())
        record_fields = [field for field in wanted if field.name not in partition_columns]
        stored = _foreign_spec(pa.schema(record_fields or wanted), sampled)
    else:
        partition_columns -= set(stored.schema.names)
        _check_name_case(wanted, stored.plan.by_name)
        _check_casts(wanted, stored.plan)
    return _Reader(deployment, Scan(stored, inferred, wanted, output_schema, partition_columns), files)


def _check_name_case(wanted: pa.Schema, stored_names: Collection[str]) -> None:
    """Refuses a name that differs from a stored name only in case, because its column would be all null.

    Spark ignores case, but the keys of a record are case-sensitive.
    """
    folded = {name.casefold(): name for name in stored_names}
    for name in make_plan(wanted).by_name:
        if name not in stored_names and name.casefold() in folded:
            raise Error(f"the schema has {name}, and the records have {folded[name.casefold()]}; spell it as they do")


def _check_casts(wanted: pa.Schema, stored: Plan) -> None:
    """Refuses a type that would lose a part of every stored value, such as a date for a timestamp."""
    for leaf in make_plan(wanted).leaves:
        stored_nodes = stored.by_name.get(leaf.name)
        if not stored_nodes:
            continue
        stored_type = stored_nodes[-1].arrow  # A list and its elements have the same name. The last is the innermost.
        if cast_loss(stored_type, leaf.arrow) == "meaning":
            raise Error(f"column {leaf.name} is {stored_type}, which {leaf.arrow} cannot hold; read it, then cast it")


def _find_files(spark_options: Mapping[str, str]) -> tuple[list[ShardFile], Spec | None]:
    """Returns the files to read, and the spec of their records if they are converted datasets or a TFDS folder."""
    check_option_names(spark_options, "reading", "input_split")
    found = discover(as_locations(parse_paths(spark_options)), split=spark_options.get("input_split"))
    if found.table_format:
        remedy = "use spark.read.parquet" if found.table_format == PARQUET else "convert it first"
        raise Error(f"{found.files[0].location} is {found.table_format}, not TFRecord; {remedy}")
    if not found.datasets and not found.tfds:  # The user may give a schema, so none is inferred yet.
        return found.shards, None
    return found.shards, relax_spec(open_records(found, LoadOptions()).decoder.stored.without_folder_columns())


def _foreign_spec(schema: pa.Schema, sampled: Spec | None) -> Spec:
    """Returns the spec with which another tool's records are read as `schema`.

    As in the connectors, a flat array can also be read from a feature list that has one value in each time step.
    """
    # With nullable fields, a missing value is decoded as null and can be detected. Otherwise it would become a zero.
    schema = pa.schema(map(_make_nullable, schema))
    plan = make_plan(schema, Layout(foreign=True))
    in_feature_lists = {key.name: key.in_feature_lists for key in sampled.plan.keys} if sampled else {}
    for leaf in plan.leaves:
        # A scalar needs a plain feature, and a nested array needs a feature list. A flat array can be either.
        if leaf.name in in_feature_lists and leaf.depth != 1 and in_feature_lists[leaf.name] != (leaf.depth > 0):
            stored_as = "a feature list" if in_feature_lists[leaf.name] else "a plain feature"
            type_name = arrow_types.format_type(schema.field(leaf.column).type)
            raise Error(f"column {leaf.name} is {stored_as} in the records, which cannot be read as {type_name}")
    sequence = sorted({leaf.column for leaf in plan.leaves if leaf.depth == 1 and in_feature_lists.get(leaf.name)})
    return relax_spec(Spec(schema, Layout(sequence=tuple(sequence), foreign=True), Profile()))


def _make_nullable(field: pa.Field) -> pa.Field:
    """Makes the field and its nested fields nullable, except the fields inside a map."""
    children = [] if pa.types.is_map(field.type) else list(map(_make_nullable, arrow_types.children(field.type)))
    return pa.field(field.name, arrow_types.with_children(field.type, children) if children else field.type)


@dataclass(frozen=True)
class _Reader(ShippedObject, DataSourceReader):
    scan: Scan
    files: list[ShardFile]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"files": []}  # A task gets only its own files, in its InputPartition.

    def partitions(self) -> list[InputPartition]:
        sizes = np.array([file.size + _OPEN_COST_BYTES for file in self.files], np.int64)
        max_bytes = int(np.clip(sizes.sum() // _MIN_TASKS, 4 * _OPEN_COST_BYTES, _MAX_TASK_BYTES))
        return [InputPartition(self.files[group]) for group in group_by_size(sizes, max_bytes)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        for file in partition.value or ():
            yield from read_file(self.scan, file)
