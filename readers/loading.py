"""Defines `load`, which opens a source as a Dataset."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from readers.batching.chain import Chain
from readers.dataset import Dataset
from readers.sources.factory import LoadOptions, open_source
from readers.storage import committed
from readers.storage.cache import Cache
from readers.storage.locations import PathLike, locate, parse_retry_seconds
from readers.tfrecord.shards import DamagePolicy
from seqcodecs import Spec
from seqcodecs.errors import UsageError, as_names, require_int
from seqcodecs.schema.leaf_types import parse_types


def load(
    source: PathLike | Sequence[PathLike] | bytes | pa.Table | Any,
    *,
    columns: Sequence[str] | None = None,
    where: Any = None,
    spec: Spec | PathLike | Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    nullable: Iterable[str] = (),
    on_error: str = "raise",
    filesystem: Any = None,
    cache: PathLike | None = None,
    cache_bytes: int | None = None,
    retry_seconds: float = 300,
    types: Mapping[str, pa.DataType | str] | None = None,
    split: str | None = None,
    version: int | None = None,
) -> Dataset:
    """Opens converted datasets, other tools' TFRecords, TFDS folders, Parquet, Arrow IPC or a table as a `Dataset`.

    The kind of source is detected from the content of the files.

    Args:
        source: A path, URL or glob, a list of these, the bytes of one file, a pyarrow Table, a pandas or polars
            DataFrame, or a dict of columns.
        columns: The columns to read, or struct fields such as "events.kind". The default is all columns.
        where: A pyarrow expression on the keys of key=value folders. It selects files, and never filters the rows
            inside a file.
        spec: A `Spec`, its JSON as text or as a dict, the path of its file, or a dataset's folder. For a converted
            dataset, only the shards that this spec lists are read. For other tools' TFRecords, it replaces
            inference. For Parquet and Tables, it gives the types and shapes.
        shapes: The list lengths of each column, where None means any length: `{"frames": (None, 128)}`. A shape
            with more lengths than the column has lists folds the innermost list.
        nullable: The columns that may contain nulls.
        on_error: What to do with a damaged record. "raise" raises an error. "skip" skips the record with a warning,
            and counts it in `Dataset.skipped`.
        filesystem: A pyarrow or fsspec file system, for a store that a URL cannot describe.
        cache: A local folder in which to keep the records of a converted dataset, so that they are fetched only once.
            Processes may share it.
        cache_bytes: The maximum size of that folder. The default is no limit.
        retry_seconds: How long a failed or stalled request to a remote store is tried again. It counts anew for each
            outage, and 0 switches retries off.
        types: The Arrow type to which to cast a leaf or a folder key, by its name: `{"user": pa.int64()}`. A float may
            be rounded to a narrower float. Any other loss is an error that names its row.
        split: The split to read, of a folder that has several. "all" mixes them.
        version: The commit of a converted dataset to read, as `seqrecords describe --history` numbers them. Its shards
            must still be there, or kept.
    """
    if version is not None and spec is not None:
        raise UsageError("version and spec both choose the shards; give one of them")
    if on_error not in ("raise", "skip"):
        raise UsageError(f'on_error is "raise" or "skip", not {on_error!r}')
    try:
        retry_seconds = parse_retry_seconds(retry_seconds)
    except ValueError as error:
        raise UsageError(f"retry_seconds: {error}") from None
    try:
        chosen_types = {} if types is None else parse_types(types)
    except ValueError as error:
        raise UsageError(f"types: {error}") from None
    options = LoadOptions(
        columns=as_names(columns) if columns is not None else None,
        where=where,
        spec=_resolve_spec(spec, retry_seconds),
        shapes=shapes or {},
        nullable=as_names(nullable),
        damage=DamagePolicy(skip=on_error == "skip"),
        cache=_open_cache(cache, cache_bytes),
        retry_seconds=retry_seconds,
        types=chosen_types,
        split=split,
        version=None if version is None else require_int("version", version, 1),
    )
    opened = open_source(source, options, filesystem)
    return Dataset(Chain(opened.source), options.columns, opened)


def _open_cache(folder: PathLike | None, max_bytes: int | None) -> Cache | None:
    if folder is None:
        if max_bytes is not None:
            raise UsageError("cache_bytes limits the folder that cache names, so it needs cache")
        return None
    (location,) = locate([folder])
    if not location.is_local:
        raise UsageError(f"cache is a folder on this machine, not {location}")
    cache = Cache(Path(location.path), None if max_bytes is None else require_int("cache_bytes", max_bytes, 0))
    with location.translate_errors("make the cache"):
        cache.trim()
    return cache


def _resolve_spec(spec: Spec | PathLike | Mapping[str, Any] | None, retry_seconds: float) -> Spec | None:
    if isinstance(spec, Mapping):
        return Spec.from_json(json.dumps(spec))
    if isinstance(spec, str) and spec.lstrip().startswith("{"):
        return Spec.from_json(spec)
    if isinstance(spec, str | os.PathLike):
        return committed.find_spec(locate([spec], retry_seconds=retry_seconds)[0])
    return spec
