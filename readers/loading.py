"""Defines `load`, which opens a source as a Dataset."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from readers.batching.chain import Chain
from readers.dataset import Dataset
from readers.sources.factory import LoadOptions, open_source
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
    """Opens converted datasets, other tools' TFRecord files, Parquet files or a Table as a `Dataset`.

    The kind of source is detected from the content of the files.

    Args:
        source: A path, URL or glob, a list of these, the bytes of one file, or a pyarrow Table.
        columns: The columns to read, or struct fields such as "events.kind". The default is all columns.
        where: A pyarrow expression on the keys of key=value folders. It selects files, and never filters the rows
            inside a file.
        spec: A `Spec`, its JSON as text or as a dict, the path of its file, or a dataset's folder. For a converted
            dataset, only the shards that this spec lists are read. For other tools' TFRecords, it replaces
            inference. For Parquet and Tables, it gives the types and shapes.
        shapes: The list lengths of each column, where None means any length: `{"frames": (None, 128)}`.
        nullable: The columns that may contain nulls.
        on_error: What to do with a damaged record. "raise" raises an error. "skip" skips the record with a warning,
            and counts it in `Dataset.skipped`.
        filesystem: A pyarrow or fsspec file system, for a store that a URL cannot describe.
    """
    if on_error not in ("raise", "skip"):
        raise UsageError(f'on_error is "raise" or "skip", not {on_error!r}')
    options = LoadOptions(
        columns=as_names(columns) if columns is not None else None,
        where=where,
        spec=_resolve_spec(spec),
        shapes=shapes or {},
        nullable=as_names(nullable),
        damage=DamagePolicy(skip=on_error == "skip"),
    )
    return Dataset(Chain(open_source(source, options, filesystem)))


def _resolve_spec(spec: Spec | PathLike | Mapping[str, Any] | None) -> Spec | None:
    if isinstance(spec, Mapping):
        return Spec.from_json(json.dumps(spec))
    if isinstance(spec, str) and spec.lstrip().startswith("{"):
        return Spec.from_json(spec)
    if isinstance(spec, str | os.PathLike):
        return layout.find_spec(locate([spec])[0])
    return spec
