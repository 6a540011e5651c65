"""Sends each row to its split and partition."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from readers.storage import partitions
from seqcodecs import Error, Spec
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.columns import Array
from seqcodecs.errors import RowError
from seqcodecs.plan import make_plan
from seqcodecs.schema import arrow_types
from seqcodecs.wire.encoder import Encoded, Encoder

_LONGEST_NAME = 255


def mix(values: Array) -> Array:
    """SplitMix64's finalizer, which spreads a checksum's bits evenly."""
    values = values.astype(np.uint64)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


@lru_cache(4096)
def _folder_name(key: str, type_: pa.DataType, text: str | None) -> str:
    try:
        partitions.cast_values([text], type_)
    except pa.ArrowInvalid:
        raise Error(f"{text} cannot name a folder, since it would not be read back; filter it out") from None
    if len(name := partitions.folder_name(key, text)) > _LONGEST_NAME:
        raise Error(f"its folder's name would take {len(name)} bytes, and the limit is {_LONGEST_NAME}")
    return name


class Router:
    def __init__(self, spec: Spec, shares: Mapping[str, float], split_by: Sequence[str]) -> None:
        # By name, so that the order in which they were given does not matter.
        self._splits, self._split_by = sorted(shares) or [""], list(split_by)
        self._limits = np.cumsum([shares[name] for name in sorted(shares)])[:-1]
        # A key is hashed as a record of its own, so that neither its column's name nor its integer width matters.
        keys = {str(at): spec.schema.field(name).type for at, name in enumerate(split_by)}
        self._hasher = Encoder(make_plan(pa.schema(keys))) if keys else None
        keys = {name: arrow_types.plain(spec.schema.field(name).type) for name in spec.partition_by}
        self._keys = make_plan(pa.schema(keys)) if keys else None

    def route(self, batch: pa.RecordBatch, records: Encoded) -> Iterator[tuple[str, str, Encoded]]:
        """For each place that gets rows: its split, its key=value/ folders, and those rows' records in order."""
        if not self._hasher and not self._keys:
            yield "", "", records
            return
        splits = groups = self._split_of(batch)
        texts = [column.cast(pa.string()) for column in cast_batch(batch, self._keys).columns] if self._keys else []
        for column in texts:
            codes = column.dictionary_encode(null_encoding="encode").indices.to_numpy()
            groups = np.unique(groups * len(batch) + codes, return_inverse=True)[1]
        order = np.argsort(groups, kind="stable")
        records = records.take(order)
        for start, stop in pairwise([*np.flatnonzero(np.diff(groups[order], prepend=-1)).tolist(), len(order)]):
            row = int(order[start])
            yield self._splits[splits[row]], self._folders(texts, row), records[start:stop]

    def _split_of(self, batch: pa.RecordBatch) -> Array:
        if not self._hasher:
            return np.zeros(len(batch), np.int64)
        absent = [name for name in self._split_by if name not in batch.schema.names]
        columns = [pa.nulls(len(batch)) if name in absent else batch[name] for name in self._split_by]
        keys = self._hasher.flatten(pa.record_batch(columns, self._hasher.plan.schema.names))
        fractions = (mix(self._hasher.encode(keys).checksums) >> np.uint64(11)) / 2.0**53
        return np.searchsorted(self._limits, fractions, "right")

    def _folders(self, texts: list[pa.Array], row: int) -> str:
        folders = ""
        for key, column in zip(self._keys.schema if self._keys else (), texts, strict=True):
            try:
                name = _folder_name(key.name, key.type, column[row].as_py())
            except UnicodeDecodeError:
                raise RowError(row, key.name, "its text is not UTF-8, so it cannot name a folder") from None
            except Error as error:
                raise RowError(row, key.name, str(error)) from None
            folders += f"{name}/"
        return folders
