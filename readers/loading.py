"""Finds out what a source holds, and opens it as a dataset."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from readers.batching.chain import Chain
from readers.dataset import Dataset
from readers.sources.factory import (
    LoadOptions,
    open_source,
)
from readers.storage import layout
from readers.storage.locations import PathLike, locate
from readers.tfrecord.shards import DamagePolicy
from seqcodecs import Spec
from seqcodecs.errors import UsageError, as_names


def load(
    source: PathLike | Sequence[PathLike] | bytes | pa.Table,
    *,
    columns: Sequence[str] | None = None,
    where: Any = None,
    spec: Spec | PathLike | Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    nullable: Iterable[str] = (),
    on_error: str = "raise",
    filesystem: Any = None,
) -> Dataset:
    """Opens converted datasets, other tools' TFRecords, or Parquet.

    source: a path, URL or glob, a list of them, a file's bytes, or a pyarrow Table.
    columns: the columns to read, or fields of them such as `events.kind`.
    where: a pyarrow expression over partition keys, which chooses the folders to read.
    spec: a Spec, its JSON or its file. For a converted dataset, only the shards that it lists are read.
    shapes, nullable: each column's list lengths (None for any), and the columns that may hold nulls.
    on_error: "skip" passes over damaged records, and counts them in `Dataset.skipped`.
    filesystem: one of pyarrow or fsspec, for stores that a URL does not describe.
    """
    if on_error not in ("raise", "skip"):
        raise UsageError(f'on_error is "raise" or "skip", not {on_error!r}')
    options = LoadOptions(
        as_names(columns) if columns is not None else None,
        where,
        _as_spec(spec),
        shapes or {},
        as_names(nullable),
        DamagePolicy(skip=on_error == "skip"),
    )
    return Dataset(Chain(open_source(source, options, filesystem)))


def _as_spec(spec: Spec | PathLike | Mapping[str, Any] | None) -> Spec | None:
    if isinstance(spec, Mapping):
        return Spec.from_json(json.dumps(spec))
    if isinstance(spec, str) and spec.lstrip().startswith("{"):
        return Spec.from_json(spec)
    return layout.find_spec(locate([spec])[0]) if isinstance(spec, str | os.PathLike) else spec
