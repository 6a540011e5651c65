"""Opens what `discovery` found as a Source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from readers.parquet.footers import read_footers
from readers.sources.base import Source
from readers.sources.discovery import Discovered, StoredDataset, discover
from readers.sources.parquet import ParquetSource
from readers.sources.records import RecordSource
from readers.sources.table import TableSource
from readers.storage import layout, partitions
from readers.storage.listing import File
from readers.storage.locations import Location
from readers.tfrecord.infer import infer_spec
from readers.tfrecord.shards import DamagePolicy, ShardFile
from seqcodecs import Error, Spec
from seqcodecs.merge import merge_specs
from seqcodecs.plan import Plan, make_plan
from seqcodecs.profile import Profile, declare
from seqcodecs.schema import schemas
from seqcodecs.spec import Shard


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load`."""

    columns: list[str] | None = None
    where: Any = None
    spec: Spec | None = None
    shapes: Mapping[str, Sequence[int | None]] | None = None
    nullable: Sequence[str] = ()
    damage: DamagePolicy = DamagePolicy()  # noqa: RUF009
    scan: bool = False  # Infer from all rows, not from a sample.

    def declared(self, whole: pa.Schema, plan: Plan) -> Profile:
        """Shapes may name columns that are not being read."""
        chosen = Profile() if self.spec is None else self.spec.profile.finalized(plan)
        if self.shapes or self.nullable:
            given = declare(make_plan(whole, plan.layout), self.shapes or {}, self.nullable)
            chosen.lengths |= given.lengths
            chosen.nulls |= given.nulls
        return chosen


def open_source(source: Any, options: LoadOptions, filesystem: Any = None) -> Source:
    if isinstance(source, pa.Table | pa.RecordBatch):
        if options.where is not None:
            raise Error("where chooses among key=value folders; to choose rows of a table, use its filter")
        whole = schemas.normalize(schemas.without_index(source.schema)) if options.spec is None else options.spec.schema
        plan = make_plan(whole if options.columns is None else schemas.select(whole, options.columns))
        table = source if isinstance(source, pa.Table) else pa.Table.from_batches([source])
        return TableSource(table, plan, options.declared(whole, plan))
    found = discover(source, filesystem, unfinished_ok=options.spec is not None)
    return _open_parquet(found, options) if found.is_parquet else open_records(found, options)


def open_records(found: Discovered, options: LoadOptions) -> RecordSource:
    return _open_datasets(found.datasets, options) if found.datasets else _open_foreign(found.files, options)


def _chosen(files: list[File], keys: pa.Schema, where: Any) -> list[File]:
    return (
        files if where is None else [files[i] for i in partitions.matching([f.partition for f in files], keys, where)]
    )


def _open_parquet(found: Discovered, options: LoadOptions) -> Source:
    files = [file for file in found.files if file.size or file.named]
    keys = partitions.infer([file.partition for file in files])
    chosen = _chosen(files, keys, options.where)
    columns = options.columns if options.columns is not None or options.spec is None else options.spec.schema.names
    table = read_footers(chosen or files[:1], keys, columns)
    schema = table.schema if options.spec is None else options.spec.view(columns).schema
    plan = make_plan(schema)
    return ParquetSource(
        table if chosen else replace(table, footers=[]), plan, options.declared(schema, plan), options.scan
    )


def _records(shards: list[ShardFile], stored: Spec, described: Spec, options: LoadOptions) -> RecordSource:
    wanted = described.view(options.columns)
    if options.shapes or options.nullable:
        wanted = replace(
            wanted, profile=wanted.profile.finalized(wanted.plan, options.declared(described.schema, wanted.plan))
        )
    return RecordSource(shards, stored, wanted, options.damage)


def _open_foreign(files: list[File], options: LoadOptions) -> RecordSource:
    chosen = _chosen(files, partitions.infer([file.partition for file in files]), options.where)
    shards = [ShardFile(file.location, file.size) for file in chosen or files]
    spec = options.spec or infer_spec(shards, options.damage, scan=options.scan)
    return _records(shards if chosen else [], spec, spec, options)


def _name(shard: Shard) -> str:
    """It holds a digest of the records, and is the same whether the spec is that of one split or of all."""
    return shard.path.rpartition("/")[2]


def _pinned(given: Spec, stored: Spec, place: Location) -> set[str]:
    if not given.shards and given.rows != 0:
        raise Error(f"the given spec lists no shards, so it is not one that {place} had; leave it out")
    pinned = set(map(_name, given.shards))
    if gone := pinned - set(map(_name, stored.shards)):
        raise Error(
            f"the given spec lists the shard {min(gone)}, which {place} does not have: it is another dataset's spec,"
            " or the data was overwritten"
        )
    return pinned


def _open_datasets(datasets: list[StoredDataset], options: LoadOptions) -> RecordSource:
    stored = merge_specs({str(dataset.folder): dataset.spec for dataset in datasets})
    listed = [(dataset, shard) for dataset in datasets for shard in dataset.shards]
    if options.spec is not None:
        pinned = _pinned(options.spec, stored, datasets[0].folder)
        listed = [(dataset, shard) for dataset, shard in listed if _name(shard) in pinned]
    if options.where is not None:
        outer = partitions.infer([dataset.partition for dataset, _ in listed])
        inner = dict.fromkeys(key for dataset in datasets for key in dataset.spec.partition_by)
        if lacking := next((d for d in datasets if set(d.spec.partition_by) != set(inner)), None):
            raise Error(f"where needs all datasets to have the same partition keys, and {lacking.folder} has others")
        keys = pa.schema(
            [*(stored.schema.field(key) for key in inner), *(key for key in outer if key.name not in inner)]
        )
        texts = [dataset.partition + partitions.parse(shard.path) for dataset, shard in listed]
        listed = [listed[i] for i in partitions.matching(texts, keys, options.where)]
    files = [ShardFile(d.folder / s.path, s.bytes, s.rows, d.folder / layout.index_path(s.path)) for d, s in listed]
    shards = tuple(shard for _, shard in listed)
    described = replace(options.spec or stored, shards=shards, rows=sum(shard.rows for shard in shards))
    return _records(files, stored, described, options)
