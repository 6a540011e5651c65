"""Defines what the sources that are made from other sources have in common."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from readers.batching.chain import Chain
from readers.sources import pushdown
from readers.sources.base import Rows, merge_adjacent_spans
from readers.storage.cache import Cache
from readers.tfrecord.shards import DamagePolicy
from readers.threads import lazy_property
from seqcodecs import Error
from seqcodecs.columns import Array, offsets_of


class Derived:
    """A source that is made from others."""

    @property
    def _block_sizes(self) -> tuple[Array, Array]:
        """The rows and the bytes of each block. They decide the order of a shuffle, so they must never change."""
        raise NotImplementedError

    @property
    def block_rows(self) -> Array:
        return self._block_sizes[0]

    @property
    def block_bytes(self) -> Array:
        return self._block_sizes[1]

    def _row_ranges(self, spans: Array) -> tuple[Array, Array]:
        """Returns the starts and the stops of the rows of these spans. Each range is in one block."""
        blocks, starts, stops = merge_adjacent_spans(spans).T
        block_starts = offsets_of(self.block_rows)[blocks]
        return block_starts + starts, block_starts + stops


@dataclass(frozen=True, eq=False)
class Measured(Derived):
    """A source that is made from a range of rows, by the lengths that a scan has found in them."""

    base: Chain  # It may have maps, but has no ordering.
    first_row: int  # The number of the first row of the range in the base.

    @property
    def damage(self) -> DamagePolicy:
        return self.base.source.damage

    @property
    def cache(self) -> Cache | None:
        return find_cache(self.base)

    @lazy_property
    def _base_offsets(self) -> Array:
        return offsets_of(self.base.source.block_rows)

    def _apply_maps(self, rows: Rows) -> Rows:
        """Takes rows of the base's source, which were all intact when they were measured."""
        if (valid := rows.valid_mask()) is not None:
            location = self.base.source.locate_row(int(rows.numbers[valid.argmin()]))
            raise Error(f"{location} was damaged after its lists were measured; load the data again")
        with self.base.locate_errors(rows):
            return self.base.apply_maps(rows)

    def _with_columns(self, columns: Sequence[str]) -> Self:
        """Returns the same source, with a base that has at least these columns."""
        if self.base.maps:  # A map may need any column.
            return self
        return replace(self, base=Chain(pushdown.project(self.base.source, list(dict.fromkeys(columns)))))


def find_cache(chain: Chain) -> Cache | None:
    """Returns the cache for what a scan finds. A function may have changed, and so may the records that are skipped."""
    return None if chain.maps or chain.source.damage.skip else pushdown.find_cache(chain.source)


def identity_of(text: str, *arrays: Array) -> str:
    """Returns a digest of the text and the bytes of the arrays. Resume states have it, so it must never change."""
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
