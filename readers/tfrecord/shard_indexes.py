"""Reads the indexes of some shards when they are first needed, and keeps them for all threads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from readers.storage.cache import Cache
from readers.storage.stores.client import MAX_REQUESTS
from readers.tfrecord.index import Index
from readers.tfrecord.shards import DamagePolicy, ShardFile, find_index, read_and_index
from readers.threads import IO_THREADS, lazy_property, parallel_map
from seqcodecs.columns import Array, offsets_of
from seqcodecs.wire.records import Records


@dataclass(frozen=True, eq=False)
class ShardIndexes:
    """It takes no lock. Two threads may read the same index, but both then get the one that was stored first."""

    shards: Sequence[ShardFile]
    damage: DamagePolicy
    cache: Cache | None = None
    known: dict[int, Index] = field(default_factory=dict)  # By the position of the shard. Entries are only added.

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies `known`, because another thread may add to it while it is pickled."""
        return ShardIndexes, (self.shards, self.damage, self.cache, self.known.copy())

    @lazy_property
    def are_remote(self) -> bool:
        return any(not shard.location.is_local for shard in self.shards)

    @lazy_property
    def have_row_counts(self) -> bool:
        """Whether seqrecords wrote all shards."""
        return all(shard.rows is not None for shard in self.shards)

    @lazy_property
    def are_counted(self) -> bool:
        """Whether the number of rows in each shard is known without its index."""
        return all(shard.expected_rows is not None for shard in self.shards)

    @lazy_property
    def offsets(self) -> Array:
        """The number of each shard's first row, followed by the total number of rows."""
        if self.are_counted:
            return offsets_of(np.array([shard.expected_rows for shard in self.shards], np.int64))
        return offsets_of(np.array([index.blocks[:, 2].sum() for index in self.find()], np.int64))

    def find(self, positions: range | None = None) -> list[Index]:
        """Returns the indexes of the shards at these positions, or of all shards."""
        positions = range(len(self.shards)) if positions is None else positions
        unread = [position for position in positions if position not in self.known]
        # Scanning a file needs much more memory than reading its index.
        parallel_map(self._read, unread, MAX_REQUESTS if self.are_remote and self.have_row_counts else IO_THREADS)
        return [self.known[position] for position in positions]

    def scan(self, position: int) -> Iterator[Records]:
        """Yields all records of another tool's file, and then keeps its index."""

        def keep(index: Index) -> None:
            if self.known.setdefault(position, index).digest != index.digest:
                raise self.shards[position].location.changed_error()

        return read_and_index(self.shards[position], self.damage, keep)

    def _read(self, position: int) -> None:
        self.known.setdefault(position, find_index(self.shards[position], self.damage, self.cache))
