"""Adds the values of key=value folders to decoded records, as columns."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from readers.storage import partitions
from readers.tfrecord.shards import ShardFile
from seqcodecs import Spec
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import cast_batch
from seqcodecs.arrow.take import take_rows
from seqcodecs.columns import Columns
from seqcodecs.profile import check
from seqcodecs.wire.records import Records


class _Decoder(Protocol):
    def columns(self, records: Records) -> Columns: ...

    def table(self, records: Records) -> pa.Table: ...


class FolderColumnsDecoder:
    """If there are several shards, the tag of each record must be the position of its shard."""

    def __init__(self, inner: _Decoder | None, view: Spec, shards: Sequence[ShardFile]) -> None:
        """`inner` decodes the other columns of `view`, if it has any."""
        self._inner = inner
        self._view = view
        self._keys = view.view([name for name in view.schema.names if name in view.folder_columns])
        table = partitions.as_table([shard.partition for shard in shards] or [()], self._keys.schema)
        self._by_shard = cast_batch(table.to_batches()[0], self._keys.plan)

    def columns(self, records: Records) -> Columns:
        keys = flatten(self._values(records), self._keys.plan)
        check(keys, {}, self._keys.profile.nulls)
        parts = [keys, self._inner.columns(records)] if self._inner else [keys]
        by_id = {node.id: column for part in parts for node, column in zip(part.plan.nodes, part.nodes, strict=True)}
        plan = self._view.plan
        return Columns(plan, len(records), [by_id[node.id] for node in plan.nodes], parts[-1].categories)

    def table(self, records: Records) -> pa.Table:
        parts = [self._values(records), self._inner.table(records)] if self._inner else [self._values(records)]
        by_name = {name: part[name] for part in parts for name in part.schema.names}
        return pa.table([by_name[name] for name in self._view.schema.names], self._view.schema)

    def _values(self, records: Records) -> pa.RecordBatch:
        is_one_shard = len(self._by_shard) == 1 or not len(records)
        positions = np.zeros(len(records), np.int64) if is_one_shard else records.tags
        assert positions is not None
        return take_rows(self._by_shard, positions)
