"""Opens a Table, or what `discover` found, as a Source."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from posixpath import basename
from typing import Any

import pyarrow as pa

from readers.discovery.datasets import StoredDataset
from readers.discovery.discover import Discovered, as_locations, discover
from readers.discovery.formats import IPC
from readers.discovery.splits import MixedSplits, split_needs_folder
from readers.ipc.index import index_files
from readers.parquet.footers import read_footers
from readers.sources.base import Source
from readers.sources.decoders import RecordDecoder
from readers.sources.ipc import IpcSource
from readers.sources.parquet import ParquetSource
from readers.sources.pinning import (
    digest_request,
    find_pinned_shards,
    pin_files,
    require_pinned_files,
    require_types_as_written,
)
from readers.sources.records import RecordSource
from readers.sources.table import TableSource
from readers.sources.table_files import TableFilesSource
from readers.storage import layout, partitions
from readers.storage.cache import Cache
from readers.storage.stores import retry
from readers.tfds.folder import TfdsSplit
from readers.tfds.spec import read_spec
from readers.tfrecord.infer import SAMPLE_REMEDY, infer_spec
from readers.tfrecord.kinds import first_types, specs_by_file
from readers.tfrecord.shard_indexes import ShardIndexes
from readers.tfrecord.shards import DamagePolicy, ShardFile
from readers.udf.frames import as_table, is_frame
from seqcodecs import Error, Spec
from seqcodecs.errors import NoSuchColumnError, UsageError
from seqcodecs.merge import merge_specs
from seqcodecs.placements.declaring import fold_plan
from seqcodecs.plan import Plan, make_plan
from seqcodecs.profile import Profile, declare
from seqcodecs.schema import arrow_types, leaf_types, schemas
from seqcodecs.schema.conflicts import refuse_case_conflicts, refuse_conflicts
from seqcodecs.schema.folding import fold_schema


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
    types: leaf_types.LeafTypes = field(default_factory=dict)
    split: str | None = None
    version: int | None = None
    key_types: leaf_types.LeafTypes = field(default_factory=dict)  # For the folder keys that `types` does not name.

    @property
    def cast_types(self) -> leaf_types.LeafTypes:
        """`types`, and those with which the given spec was opened."""
        return {cast.name: cast.chosen for cast in self.spec.casts} | dict(self.types) if self.spec else self.types

    def folder_keys(self, values: Sequence[partitions.PartitionValues]) -> pa.Schema:
        folders = {tuple(key for key, _ in each): "/".join(f"{key}={text}" for key, text in each) for each in values}
        refuse_case_conflicts({f"the folder {path}": keys for keys, path in folders.items()}, self.columns)
        return partitions.infer(values, {**self.key_types, **self.cast_types})

    def folded_plan(self, schema: pa.Schema) -> Plan:
        """Returns the plan of Arrow data, with the lists that `shapes` adds."""
        return make_plan(fold_schema(schema, self.shapes or {}), types=self.cast_types)

    def declared_profile(self, full_schema: pa.Schema, plan: Plan) -> Profile:
        """Returns the shapes and nulls that the user declared in `spec`, `shapes` and `nullable`.

        Names are looked up in `full_schema`, because `shapes` may name columns that `plan` does not read.
        """
        shapes = self.shapes or {}
        profile = Profile()
        if self.spec is not None:
            profile = self.spec.view(plan.schema.names).folded(shapes).profile.finalized(plan)
        names = [*shapes, *self.nullable]
        named_fields = schemas.select(full_schema, names) if names else []  # This refuses an unknown name.
        if fields := [column for column in named_fields if column.name in plan.schema.names]:
            # A field that is not read can share a list with one that is read. Other columns do not matter.
            named_plan = make_plan(pa.schema(fields), self.spec.layout if self.spec else plan.layout)
            named, _ = fold_plan(named_plan, Profile(), shapes)
            shapes = {name: shape for name, shape in shapes.items() if name in named.by_name}
            overrides = declare(named, shapes, [name for name in self.nullable if name in named.by_name])
            profile.lengths |= overrides.lengths
            profile.nulls |= overrides.nulls
        return profile


@dataclass(frozen=True)
class Opened:
    """A source, with what the user asked for."""

    source: Source
    request: str = ""  # The result of `digest_request`, if the source is files that have no spec of their own.
    mixed_splits: MixedSplits | None = None
    split_rules: frozenset[tuple[str, str]] = frozenset()  # As in `Discovered`.

    def pin(self, spec: Spec) -> Spec:
        """Returns a spec of the source as users get it, to save it."""
        return pin_files(spec, self.source, self.request)

    def require_one_split(self, kept_columns: Container[str] | None = ()) -> None:
        """Keeps the rows that were held out from training. See `MixedSplits.refuse`."""
        if self.mixed_splits:
            self.mixed_splits.refuse(kept_columns)

    def filtered(self, expression: Any) -> "Opened":
        is_chosen = self.mixed_splits and self.mixed_splits.is_chosen_by(expression)
        return replace(self, mixed_splits=None) if is_chosen else self


def open_source(source: Any, options: LoadOptions, filesystem: Any = None) -> Opened:
    """Opens anything that `load` accepts."""
    if is_frame(source):
        _refuse_cache(options, "a table in memory needs none")
        if options.split not in (None, layout.ALL_SPLITS):
            raise split_needs_folder("a table in memory")
        if options.version is not None:
            raise UsageError("version is a commit of a converted dataset, and a table in memory has none")
        return Opened(_open_table(as_table(source, options.columns), options))
    sources = as_locations(source, filesystem, options.retry_seconds)
    spec = options.spec
    discovered = discover(sources, split=options.split, version=options.version, allow_missing_spec=spec is not None)
    opened = open_discovered(discovered.with_outer_keys(spec.folder_columns if spec else ()), options)
    if discovered.datasets or discovered.tfds:  # These list their shards.
        mixed = discovered.mixed_splits
        is_chosen = spec and mixed and _pins_some_splits(spec, mixed)
        return Opened(opened, "", None if is_chosen else mixed, discovered.split_rules).filtered(options.where)
    request = digest_request(sources, options.split, options.where)
    if spec:
        require_pinned_files(spec, opened, request, sources)
    is_given = spec is not None and not discovered.table_format  # Tables get a spec of their own.
    return Opened(opened, "" if is_given else request, discovered.mixed_splits).filtered(options.where)


def _pins_some_splits(spec: Spec, splits: MixedSplits) -> bool:
    if not splits.key:
        return bool(spec.split)
    return len({dict(partitions.parse(shard.path)).get(splits.key) for shard in spec.shards}) < len(splits.names)


def open_discovered(discovered: Discovered, options: LoadOptions) -> RecordSource | TableFilesSource:
    if discovered.files:
        _refuse_cache(options, f"{discovered.files[0].location} could change without getting a new name; convert it")
    return _open_table_files(discovered, options) if discovered.table_format else open_records(discovered, options)


def open_records(discovered: Discovered, options: LoadOptions) -> RecordSource:
    """Opens converted datasets, or other tools' TFRecord files."""
    if discovered.datasets:
        return _open_datasets(discovered.datasets, options)
    if discovered.tfds:
        return _open_tfds(discovered.tfds, options)
    return _open_foreign(discovered.shards, options)


def _refuse_cache(options: LoadOptions, reason: str) -> None:
    if options.cache:
        raise UsageError(f"cache is only for converted datasets: {reason}")


def _open_table(table: pa.Table, options: LoadOptions) -> Source:
    if options.where is not None:
        raise Error("where chooses among key=value folders; to choose rows of a table, use its filter")
    full_schema = (
        schemas.normalize(schemas.without_index(table.schema)) if options.spec is None else options.spec.schema
    )
    if options.spec is not None:
        refuse_conflicts([("the table", table.schema), ("the given spec", full_schema)], options.columns)
    leaf_types.require_leaves(options.types, full_schema)
    full_schema = leaf_types.with_types(full_schema, options.types)
    schema = full_schema if options.columns is None else schemas.select(full_schema, options.columns)
    plan = options.folded_plan(schema)
    return TableSource(table, plan, options.declared_profile(full_schema, plan))


def _open_table_files(discovered: Discovered, options: LoadOptions) -> TableFilesSource:
    """Opens Parquet or Arrow IPC files."""
    files = discovered.files
    keys = options.folder_keys([file.partition for file in files])
    selected = [files[i] for i in _matching([file.partition for file in files], keys, options.where)]
    columns = options.columns
    if columns is None and options.spec is not None:
        columns = options.spec.schema.names
    # If `where` selects no file, the source has no rows, and its schema comes from the first file.
    is_ipc = discovered.table_format == IPC
    opened: Any = (index_files if is_ipc else read_footers)(selected or files[:1], keys, columns, options.types)
    schema = opened.schema if options.spec is None else options.spec.view(columns).schema
    schema = leaf_types.with_types(schema, options.types)
    plan = options.folded_plan(schema)
    full_schema = (opened.all_columns or schema) if options.spec is None else options.spec.schema
    declared = options.declared_profile(full_schema, plan)
    if options.spec is not None:
        refuse_conflicts([("the input", opened.schema), ("the given spec", schema)])
    source = (IpcSource if is_ipc else ParquetSource)(opened, plan, declared, options.scan)
    return source if selected else source.with_files([])


def _open_foreign(shards: list[ShardFile], options: LoadOptions) -> RecordSource:
    """Opens TFRecord files that belong to no converted dataset."""
    values = [shard.partition for shard in shards]
    keys = options.folder_keys(values)
    selected = [shards[i] for i in _matching(values, keys, options.where)]
    # If `where` selects no file, the source has no rows, and its spec is inferred from all files.
    spec = options.spec or infer_spec(
        selected or shards, options.damage, scan=options.scan, columns=options.columns, cast=options.types
    )
    if options.spec:
        unmarked = [name for name in keys.names if name in spec.schema.names and name not in spec.folder_columns]
        in_records = first_types(max(shards, key=lambda shard: shard.size)) if unmarked else {}
        spec = replace(spec, folder_columns=(*spec.folder_columns, *(key for key in unmarked if key not in in_records)))
    try:
        leaf_types.require_leaves(options.types, spec.schema, partitions.key_names(one.location.path for one in shards))
        spec = _with_types_and_keys(spec, None if options.spec else keys, values, options)
        source = _make_record_source(selected, spec, spec, options, strict=options.columns is None)
    except NoSuchColumnError as error:
        if spec.inferred != "sample":
            raise
        raise Error(f"{error}. Later records may have that key, as {SAMPLE_REMEDY}") from None
    check_all = options.scan or options.spec is not None
    types = {name: type_ for name, type_ in options.cast_types.items() if name not in spec.folder_columns}
    return source.with_stored_specs(specs_by_file(source.shards, spec, types, check_all=check_all))


def _with_types_and_keys(
    spec: Spec, keys: pa.Schema | None, values: Sequence[partitions.PartitionValues], options: LoadOptions
) -> Spec:
    """Applies the user's types, and adds a column for each folder key that the records lack.

    `values` has the partition of each file. A folder's text is parsed as the column's type, so it needs no cast.
    """
    types = options.cast_types
    added = [key for key in keys or () if key.name not in spec.schema.names]
    parsed = {name: types[name] for name in spec.folder_columns if name in types}
    if added or parsed:
        columns = [*spec.schema, *(key.with_type(arrow_types.plain(key.type)) for key in added)]
        schema = leaf_types.with_types(pa.schema(columns), parsed)
        distinct = [dict(partition) for partition in set(values)]
        nulls = {(key.name, 0) for key in added if any(row.get(key.name) is None for row in distinct)}
        profile = spec.profile.finalized(make_plan(schema, spec.layout), Profile(nulls=nulls))
        names = (*spec.folder_columns, *(key.name for key in added))
        spec = replace(spec, schema=schema, profile=profile, folder_columns=names)
    return spec.with_types({name: type_ for name, type_ in types.items() if name not in spec.folder_columns})


def _open_tfds(split: TfdsSplit, options: LoadOptions) -> RecordSource:
    if options.where is not None:
        raise Error(f"where chooses among key=value folders, and the TFDS folder {split.folder} has none")
    spec = options.spec or read_spec(split, options.damage, scan=options.scan, columns=options.columns)
    leaf_types.require_leaves(options.types, spec.schema)
    spec = replace(spec.with_types(options.types), rows=split.rows, shards=())
    # TFDS ignores the keys that features.json does not describe.
    return _make_record_source(split.shards, spec, spec, options, strict=False)


def _open_datasets(datasets: list[StoredDataset], options: LoadOptions) -> RecordSource:
    """Opens one or more converted datasets as one source."""
    types = options.cast_types
    specs = {str(dataset.folder): dataset.spec.with_types(types) for dataset in datasets}
    stored = merge_specs(specs, suggest_types=True)
    pinned = options.spec and _with_types_and_keys(options.spec, None, (), options)
    selected = [(dataset, shard) for dataset in datasets for shard in dataset.shards]
    has_kept_shards = False
    if pinned is not None:
        selected, has_kept_shards = find_pinned_shards(pinned, datasets)
        is_split_key = options.split not in (None, layout.ALL_SPLITS) and not datasets[0].spec.split
        if is_split_key and pinned.shards and not selected:
            raise Error(f"the given spec lists no shard of the split {options.split}; pass the spec of all splits")
        require_types_as_written(pinned, stored, datasets[0].folder, has_kept_shards)
        if has_kept_shards:  # The current spec may describe other columns.
            stored = pinned
        else:  # An append may have widened the stored types.
            pinned = replace(pinned, casts=stored.casts)
    key_names = partitions.key_names(f"{dataset.folder.path}/" for dataset in datasets)
    leaf_types.require_leaves(options.types, stored.schema, key_names)
    if pinned is None:
        outer_values = [dataset.partition for dataset in datasets]
        if outer_keys := options.folder_keys(outer_values):
            with_keys = _with_types_and_keys(stored, outer_keys, outer_values, options)
            stored = replace(with_keys, casts=stored.casts)
    if options.where is not None:
        values = [dataset.partition + partitions.parse(shard.path) for dataset, shard in selected]
        keys = partitions.infer(values, types)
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
    files = [dataset.file_of(shard) for dataset, shard in selected]
    shards = tuple(shard for _, shard in selected)
    full_spec = replace(pinned or stored, shards=shards, rows=sum(shard.rows for shard in shards))
    # A spec that was saved after `columns` lacks some keys of the records.
    source = _make_record_source(files, stored, full_spec, options, strict=not has_kept_shards)
    if not has_kept_shards and any(spec.casts != stored.casts for spec in specs.values()):
        by_folder = {folder: replace(stored, casts=spec.casts, shards=()) for folder, spec in specs.items()}
        source = source.with_stored_specs([by_folder[str(dataset.folder)] for dataset, _ in selected])
    return source


def _make_record_source(
    shards: list[ShardFile], stored: Spec, full_spec: Spec, options: LoadOptions, *, strict: bool = True
) -> RecordSource:
    """Applies the user's `columns`, `shapes` and `nullable` to `full_spec`, and returns a source with that spec."""
    spec = full_spec.view(options.columns).folded(options.shapes or {})
    if options.shapes or options.nullable:
        declared = replace(options, spec=full_spec).declared_profile(full_spec.schema, spec.plan)
        spec = replace(spec, profile=spec.profile.finalized(spec.plan, declared))
    indexes = ShardIndexes(shards, options.damage, options.cache)
    return RecordSource(indexes, RecordDecoder(stored, spec, strict, shards), options.cast_types)


def _matching(values: Sequence[partitions.PartitionValues], keys: pa.Schema, where: Any) -> Iterable[int]:
    return range(len(values)) if where is None else partitions.matching(values, keys, where).tolist()


def _partition_keys(datasets: list[StoredDataset], stored: Spec, folder_keys: pa.Schema) -> pa.Schema:
    """Returns the keys that `where` can use: those inside the datasets, and then those of the folders above them."""
    inner_names = dict.fromkeys(name for dataset in datasets for name in dataset.spec.partition_by)
    for dataset in datasets:
        if set(dataset.spec.partition_by) != set(inner_names):
            raise Error(f"where needs all datasets to have the same partition keys, and {dataset.folder} has others")
    inner_keys = [stored.schema.field(name) for name in inner_names]
    return pa.schema(inner_keys + [key for key in folder_keys if key.name not in inner_names])
