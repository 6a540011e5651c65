"""Assigns each row to its split and partition."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from readers.storage import partitions
from seqcodecs import Error, Spec
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.categories import dictionary_encode
from seqcodecs.columns import SPLITMIX_STEP, Array, mix_bits, offsets_of
from seqcodecs.errors import RowError
from seqcodecs.plan import make_plan
from seqcodecs.schema import arrow_types
from seqcodecs.wire.encoder import Encoded, Encoder
from seqrecords.job.options import Options

_MAX_FOLDER_NAME_BYTES = 255


class Route(NamedTuple):
    """The records of a batch that go to one folder, in row order."""

    split: str
    partition_path: str  # The key=value/ folders.
    records: Encoded
    rows: Array | slice  # Their rows in the batch.


class Router:
    """Groups the records of a batch by their split and partition."""

    def __init__(self, spec: Spec, options: Options, store_kind: str) -> None:
        self._escape_final_dot = store_kind == "abfs"  # Azure would remove it from the name of the folder.
        # The splits are sorted by name, so that the order in which the user gave them does not matter.
        names = sorted(options.split)
        self._splits = names or [""]
        self._split_by = options.split_by
        self._salt = np.uint64((options.split_seed or 0) * SPLITMIX_STEP % 2**64)
        self._split_boundaries = np.cumsum([options.split[name] for name in names])[:-1]

        # The hash of a split key is the checksum of a record that has only the key, with numbers as column names.
        # So neither the names of the key's columns nor the width of its integers changes the hash.
        key_types = {str(i): spec.schema.field(name).type for i, name in enumerate(options.split_by)}
        self._key_encoder = Encoder(make_plan(pa.schema(key_types))) if key_types else None

        self._partition_keys = [
            pa.field(name, arrow_types.without_view(arrow_types.plain(spec.schema.field(name).type)))
            for name in spec.partition_by
        ]
        self._partition_plan = make_plan(pa.schema(self._partition_keys)) if self._partition_keys else None

    def route(self, batch: pa.RecordBatch, records: Encoded, hashes: Array) -> Iterator[Route]:
        """`hashes` is the result of `hash_keys`."""
        if not self._key_encoder and not self._partition_plan:
            yield Route("", "", records, slice(None))
            return
        split_indices = np.zeros(len(batch), np.int64)
        if self._key_encoder:
            split_indices = np.searchsorted(self._split_boundaries, hashes, "right")
        keys = cast_batch(batch, self._partition_plan) if self._partition_plan else batch.select([])
        group_ids = _number_groups(split_indices, keys.columns)
        sizes = np.bincount(group_ids)
        order = np.argsort(group_ids.astype(np.min_scalar_type(len(sizes))), kind="stable")  # Narrow types sort faster.
        records = records.take(order)
        edges = np.unique(offsets_of(sizes))
        first_rows = order[edges[:-1]]
        texts = [column.take(first_rows).cast(pa.string()) for column in keys.columns]
        for group, (start, stop) in enumerate(pairwise(edges.tolist())):
            row = int(first_rows[group])
            path = "".join(
                self._folder(key, text[group], row) for key, text in zip(self._partition_keys, texts, strict=True)
            )
            yield Route(self._splits[split_indices[row]], path, records[start:stop], order[start:stop])

    def hash_keys(self, batch: pa.RecordBatch) -> Array:
        """Returns, for each row, the number in [0, 1) that decides its split. Without splits, the result is empty.

        docs/orders.md describes this hash, which never changes.
        """
        if not self._key_encoder:
            return np.zeros(0)
        missing = [name for name in self._split_by if name not in batch.schema.names]
        columns = [pa.nulls(len(batch)) if name in missing else batch[name] for name in self._split_by]
        keys = self._key_encoder.flatten(pa.record_batch(columns, self._key_encoder.plan.schema.names))
        hashes = mix_bits(self._key_encoder.encode(keys).checksums.astype(np.uint64) + self._salt)
        return (hashes >> np.uint64(11)) / 2.0**53  # The top 53 bits give a double in [0, 1).

    def _folder(self, key: pa.Field, text: pa.Scalar, row: int) -> str:
        try:
            return f"{_folder_name(key.name, key.type, text.as_py(), self._escape_final_dot)}/"
        except UnicodeDecodeError:
            raise RowError(row, key.name, "its text is not UTF-8, so it cannot name a folder") from None
        except Error as error:
            raise RowError(row, key.name, str(error)) from None


def _number_groups(split_indices: Array, keys: list[pa.Array]) -> Array:
    """Returns a small number for each row. It is the same for rows that have the same split and the same keys."""
    group_ids = split_indices
    for column in keys:
        codes, values = dictionary_encode(column)
        pairs = group_ids.astype(np.int64) * (len(values) + 1) + codes.fill_null(len(values)).to_numpy()
        group_ids = pa.array(pairs).dictionary_encode().indices.to_numpy()  # Numbering them anew prevents an overflow.
    return group_ids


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
