"""Opens a Table, or the files that `discovery` found, as a Source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from posixpath import basename
from typing import Any

import pyarrow as pa

from readers.ipc.index import index_files
from readers.parquet.footers import read_footers
from readers.sources.base import Source, warn_if_not_pinned
from readers.sources.discovery import IPC, Discovered, StoredDataset, discover
from readers.sources.ipc import IpcSource
from readers.sources.parquet import ParquetSource
from readers.sources.pinning import find_pinned_shards
from readers.sources.records import RecordSource
from readers.sources.table import TableSource
from readers.storage import layout, partitions
from readers.storage.cache import Cache
from readers.storage.listing import File
from readers.storage.locations import Location
from readers.storage.stores import retry
from readers.tfrecord.infer import infer_spec
from readers.tfrecord.shards import DamagePolicy, ShardFile
from readers.udf.frames import as_table, is_frame
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError
from seqcodecs.merge import merge_specs
from seqcodecs.plan import Plan, make_plan
from seqcodecs.profile import Profile, declare
from seqcodecs.schema import schemas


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
    cache: Cache | None = None
    retry_seconds: float = retry.DEFAULT_SECONDS
    exclude: Callable[[Location], bool] | None = None  # Tells which files to leave out, such as a conversion's output.

    def declared_profile(self, full_schema: pa.Schema, plan: Plan) -> Profile:
        """Returns the shapes and nulls that the user declared in `spec`, `shapes` and `nullable`.

        Names are looked up in `full_schema`, because `shapes` may name columns that `plan` does not read.
        """
        profile = Profile() if self.spec is None else self.spec.profile.finalized(plan)
        if self.shapes or self.nullable:
            overrides = declare(make_plan(full_schema, plan.layout), self.shapes or {}, self.nullable)
            profile.lengths |= overrides.lengths
            profile.nulls |= overrides.nulls
        return profile


def open_source(source: Any, options: LoadOptions, filesystem: Any = None) -> Source:
    """Opens anything that `load` accepts."""
    if is_frame(source):
        _refuse_cache(options, "a table in memory needs none")
        return _open_table(as_table(source), options)
    allow_missing_spec = options.spec is not None
    discovered = discover(
        source,
        filesystem,
        allow_missing_spec=allow_missing_spec,
        retry_seconds=options.retry_seconds,
        exclude=options.exclude,
    )
    if discovered.files:
        _refuse_cache(options, f"{discovered.files[0].location} could change without getting a new name; convert it")
    if discovered.table_format == IPC:
        return _open_ipc(discovered, options)
    return _open_parquet(discovered, options) if discovered.table_format else open_records(discovered, options)


def open_records(discovered: Discovered, options: LoadOptions) -> RecordSource:
    """Opens converted datasets, or other tools' TFRecord files."""
    if discovered.datasets:
        return _open_datasets(discovered.datasets, options)
    return _open_foreign(discovered.files, options)


def _refuse_cache(options: LoadOptions, reason: str) -> None:
    if options.cache:
        raise UsageError(f"cache is only for converted datasets: {reason}")


def _open_table(data: pa.Table | pa.RecordBatch, options: LoadOptions) -> Source:
    if options.where is not None:
        raise Error("where chooses among key=value folders; to choose rows of a table, use its filter")
    full_schema = schemas.normalize(schemas.without_index(data.schema)) if options.spec is None else options.spec.schema
    plan = make_plan(full_schema if options.columns is None else schemas.select(full_schema, options.columns))
    table = data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    return TableSource(table, plan, options.declared_profile(full_schema, plan))


def _open_parquet(discovered: Discovered, options: LoadOptions) -> Source:
    files = [file for file in discovered.files if file.size or file.named]
    keys = partitions.infer([file.partition for file in files])
    selected = _filter_files(files, keys, options.where)
    columns = options.columns
    if columns is None and options.spec is not None:
        columns = options.spec.schema.names
    # If `where` selects no file, the source has no rows, and its schema comes from the first file.
    parquet_files = read_footers(selected or files[:1], keys, columns)
    schema = parquet_files.schema if options.spec is None else options.spec.view(columns).schema
    plan = make_plan(schema)
    if not selected:
        parquet_files = replace(parquet_files, footers=[])
    source = ParquetSource(parquet_files, plan, options.declared_profile(schema, plan), options.scan)
    if options.spec is not None:
        warn_if_not_pinned(options.spec, source.rows)
    return source


def _open_ipc(discovered: Discovered, options: LoadOptions) -> Source:
    files = [file for file in discovered.files if file.size or file.named]
    keys = partitions.infer([file.partition for file in files])
    selected = _filter_files(files, keys, options.where)
    columns = options.spec.schema.names if options.columns is None and options.spec else options.columns
    # If `where` selects no file, the source has no rows, and its schema comes from the first file.
    ipc_files = index_files(selected or files[:1], keys, columns)
    if not selected:
        ipc_files = replace(ipc_files, files=[], blocks=[])
    plan = make_plan(ipc_files.schema if options.spec is None else options.spec.view(columns).schema)
    shaped = schemas.top_level(ipc_files.full_schema, [*(options.shapes or ()), *options.nullable])
    full_schema = pa.schema([*plan.schema, *(field for field in shaped if field.name not in plan.schema.names)])
    source = IpcSource(ipc_files, plan, options.declared_profile(full_schema, plan), options.scan)
    if options.spec is not None:
        warn_if_not_pinned(options.spec, source.rows)
    return source


def _open_foreign(files: list[File], options: LoadOptions) -> RecordSource:
    """Opens TFRecord files that belong to no converted dataset."""
    keys = partitions.infer([file.partition for file in files])
    selected = _filter_files(files, keys, options.where)
    # If `where` selects no file, the source has no rows, and its spec is inferred from all files.
    shards = [ShardFile(file.location, file.size) for file in selected or files]
    spec = options.spec or infer_spec(shards, options.damage, scan=options.scan)
    return _make_record_source(shards if selected else [], spec, spec, options)


def _open_datasets(datasets: list[StoredDataset], options: LoadOptions) -> RecordSource:
    """Opens one or more converted datasets as one source."""
    stored = merge_specs({str(dataset.folder): dataset.spec for dataset in datasets})
    selected = [(dataset, shard) for dataset in datasets for shard in dataset.shards]
    has_kept_shards = False
    if options.spec is not None:
        selected, has_kept_shards = find_pinned_shards(options.spec, datasets)
        if has_kept_shards:  # The current spec may describe other columns.
            stored = options.spec
    if options.where is not None:
        values = [dataset.partition + partitions.parse(shard.path) for dataset, shard in selected]
        keys = partitions.infer(values)
        if has_kept_shards:  # The pin may have other keys than the datasets have now.
            keys = pa.schema(
                [stored.schema.field(key.name) if key.name in stored.schema.names else key for key in keys]
            )
        else:
            keys = _partition_keys(datasets, stored, keys)
        selected = [selected[i] for i in partitions.matching(values, keys, options.where)]
    for dataset, shard in selected:
        if options.cache and not layout.SHARD.fullmatch(basename(shard.path)):
            _refuse_cache(options, f"the name of {dataset.folder / shard.path} has no digest of its content")
    files = [ShardFile.in_dataset(dataset.folder, shard) for dataset, shard in selected]
    shards = tuple(shard for _, shard in selected)
    full_spec = replace(options.spec or stored, shards=shards, rows=sum(shard.rows for shard in shards))
    # A spec that was saved after `columns` lacks some keys of the records.
    return _make_record_source(files, stored, full_spec, options, strict=not has_kept_shards)


def _make_record_source(
    shards: list[ShardFile], stored: Spec, full_spec: Spec, options: LoadOptions, *, strict: bool = True
) -> RecordSource:
    """Applies the user's `columns`, `shapes` and `nullable` to `full_spec`, and returns a source with that spec."""
    spec = full_spec.view(options.columns)
    if options.shapes or options.nullable:
        declared = options.declared_profile(full_spec.schema, spec.plan)
        spec = replace(spec, profile=spec.profile.finalized(spec.plan, declared))
    return RecordSource(shards, stored, spec, options.damage, strict=strict, cache=options.cache)


def _filter_files(files: list[File], keys: pa.Schema, where: Any) -> list[File]:
    if where is None:
        return files
    return [files[i] for i in partitions.matching([file.partition for file in files], keys, where)]


def _partition_keys(datasets: list[StoredDataset], stored: Spec, folder_keys: pa.Schema) -> pa.Schema:
    """Returns the keys that `where` can use: those inside the datasets, and then those of the folders above them."""
    inner_names = dict.fromkeys(name for dataset in datasets for name in dataset.spec.partition_by)
    for dataset in datasets:
        if set(dataset.spec.partition_by) != set(inner_names):
            raise Error(f"where needs all datasets to have the same partition keys, and {dataset.folder} has others")
    inner_keys = [stored.schema.field(name) for name in inner_names]
    return pa.schema(inner_keys + [key for key in folder_keys if key.name not in inner_names])
