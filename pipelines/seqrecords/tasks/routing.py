"""Assigns each row to its split and partition."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from readers.storage import partitions
from seqcodecs import Error, Spec
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.columns import Array, mix_bits
from seqcodecs.errors import RowError
from seqcodecs.plan import make_plan
from seqcodecs.schema import arrow_types
from seqcodecs.wire.encoder import Encoded, Encoder
from seqrecords.job.options import Options

_MAX_FOLDER_NAME_BYTES = 255
_SEED_STEP = 0x9E3779B97F4A7C15  # That of SplitMix64. docs/orders.md has the hash, which never changes.


class Router:
    """Groups the records of a batch by their split and partition."""

    def __init__(self, spec: Spec, options: Options, store_kind: str) -> None:
        self._escape_final_dot = store_kind == "abfs"  # Azure would remove it from the name of the folder.
        # The splits are sorted by name, so that the order in which the user gave them does not matter.
        names = sorted(options.split)
        self._splits = names or [""]
        self._split_by = options.split_by
        self._salt = np.uint64((options.split_seed or 0) * _SEED_STEP % 2**64)
        self._split_boundaries = np.cumsum([options.split[name] for name in names])[:-1]

        # The hash of a split key is the checksum of a record that has only the key, with numbers as column names.
        # So neither the names of the key's columns nor the width of its integers changes the hash.
        key_types = {str(i): spec.schema.field(name).type for i, name in enumerate(options.split_by)}
        self._key_encoder = Encoder(make_plan(pa.schema(key_types))) if key_types else None

        partition_types = {name: arrow_types.plain(spec.schema.field(name).type) for name in spec.partition_by}
        self._partition_plan = make_plan(pa.schema(partition_types)) if partition_types else None

    def route(
        self, batch: pa.RecordBatch, records: Encoded, hashes: Array
    ) -> Iterator[tuple[str, str, Encoded, Array]]:
        """Yields (split, path of key=value/ folders, records, their rows in the batch) for each group, in row order.

        `hashes` is the result of `hash_keys`.
        """
        if not self._key_encoder and not self._partition_plan:
            yield "", "", records, np.arange(len(records))
            return
        split_indices = np.zeros(len(batch), np.int64)
        if self._key_encoder:
            split_indices = np.searchsorted(self._split_boundaries, hashes, "right")
        partition_texts = self._partition_texts(batch)

        # Two rows get the same group id if they have the same split and the same text in every partition column.
        group_ids = split_indices
        for column in partition_texts:
            codes = column.dictionary_encode(null_encoding="encode").indices.to_numpy()
            # Renumbering the ids from 0 after each column prevents an overflow.
            group_ids = np.unique(group_ids * len(batch) + codes, return_inverse=True)[1]

        order = np.argsort(group_ids, kind="stable")
        records = records.take(order)
        group_starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1)).tolist()
        for start, stop in pairwise([*group_starts, len(order)]):
            row = int(order[start])
            path = self._partition_path(partition_texts, row)
            yield self._splits[split_indices[row]], path, records[start:stop], order[start:stop]

    def hash_keys(self, batch: pa.RecordBatch) -> Array:
        """Returns, for each row, the number in [0, 1) that decides its split. Without splits, the result is empty."""
        if not self._key_encoder:
            return np.zeros(0)
        missing = [name for name in self._split_by if name not in batch.schema.names]
        columns = [pa.nulls(len(batch)) if name in missing else batch[name] for name in self._split_by]
        keys = self._key_encoder.flatten(pa.record_batch(columns, self._key_encoder.plan.schema.names))
        hashes = mix_bits(self._key_encoder.encode(keys).checksums.astype(np.uint64) + self._salt)
        return (hashes >> np.uint64(11)) / 2.0**53  # The top 53 bits give a double in [0, 1).

    def _partition_texts(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """Returns the partition columns as strings."""
        if not self._partition_plan:
            return []
        return [column.cast(pa.string()) for column in cast_batch(batch, self._partition_plan).columns]

    def _partition_path(self, partition_texts: list[pa.Array], row: int) -> str:
        """Returns the key=value/ folders of a row."""
        if not self._partition_plan:
            return ""
        path = ""
        for key, column in zip(self._partition_plan.schema, partition_texts, strict=True):
            try:
                name = _folder_name(key.name, key.type, column[row].as_py(), self._escape_final_dot)
            except UnicodeDecodeError:
                raise RowError(row, key.name, "its text is not UTF-8, so it cannot name a folder") from None
            except Error as error:
                raise RowError(row, key.name, str(error)) from None
            path += f"{name}/"
        return path


@lru_cache(4096)
def _folder_name(key: str, type_: pa.DataType, text: str | None, escape_final_dot: bool) -> str:
    """Returns the name key=value, after checking that the value can be read back and that the name is not too long."""
    try:
        partitions.cast_values([text], type_)
    except pa.ArrowInvalid:
        raise Error(f"{text} cannot name a folder, since it would not be read back; filter it out") from None
    name = partitions.folder_name(key, text)
    if escape_final_dot and name.endswith("."):
        name = f"{name[:-1]}%2E"
    if len(name) > _MAX_FOLDER_NAME_BYTES:
        raise Error(f"its folder's name would take {len(name)} bytes, and the limit is {_MAX_FOLDER_NAME_BYTES}")
    return name
