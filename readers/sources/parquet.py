"""Reads Parquet files as a source. A block is a row group, which can be read only from its start."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from readers.parquet.footers import ParquetFile, ParquetFiles, narrow_byte_ranges
from readers.parquet.infer import Sample, row_bytes_with_dictionaries, sample
from readers.parquet.row_groups import RowGroupReader, RowRange, list_row_groups, merge_adjacent
from readers.sources.base import Rows, identity_with_types
from readers.sources.table_files import HASHED_PIECE_BYTES, MAX_HASHED_BYTES, TableFilesSource
from readers.threads import cpu_count, lazy_property, parallel_map
from seqcodecs.columns import Array
from seqcodecs.profile import Profile


@dataclass(frozen=True, eq=False)
class ParquetSource(TableFilesSource):
    format_name = "Parquet"
    sends_requests = False  # `scan` itself fetches ahead.

    opened: ParquetFiles

    @property
    def files(self) -> list[ParquetFile]:
        return [footer.file for footer in self.opened.footers]

    @lazy_property
    def _row_groups(self) -> list[tuple[RowRange, int]]:
        """Each row group that has rows, with its size in bytes according to the footer."""
        return list(list_row_groups(self.opened))

    @lazy_property
    def blocks(self) -> list[RowRange]:
        return [group for group, _ in self._row_groups]

    @property
    def stored_bytes(self) -> Array:
        return np.array([size for _, size in self._row_groups], np.int64) * self.opened.column_fraction

    @lazy_property
    def _sample(self) -> Sample:
        return sample(self._row_groups, self.plan, self.exhaustive)

    def sample(self) -> tuple[Profile, bool]:
        return self._sample.profile, self._sample.complete

    @lazy_property
    def block_bytes(self) -> Array:
        row_bytes = self._sample.row_bytes
        if self.counts_dictionaries and self._sample.has_large_dictionaries:
            row_bytes = row_bytes_with_dictionaries(self._row_groups, self.plan)
        # Adding 1 ensures that no block has the size 0.
        return np.maximum(self.block_rows * row_bytes, self.stored_bytes).astype(np.int64) + 1

    @lazy_property
    def identity_v1(self) -> str:
        description = [(file.stamp.size, file.partition) for file in self.files] + self._hash_tails(HASHED_PIECE_BYTES)
        return identity_with_types(hashlib.sha256(repr(description).encode()).hexdigest(), self.plan.types)

    def describe_content(self) -> object:
        # The sizes and statistics in the footers of large files change with nearly any change of the data.
        is_small = sum(file.stamp.size for file in self.files) <= MAX_HASHED_BYTES
        description = [(file.stamp.size, file.partition, file.footer_digest) for file in self.files]
        return description, self._hash_tails(MAX_HASHED_BYTES if is_small else HASHED_PIECE_BYTES)

    def _hash_tails(self, length: int) -> list[bytes]:
        def hash_tail(file: ParquetFile) -> bytes:
            size = file.stamp.size
            tail, _ = file.location.read_range(max(size - length, 0), min(length, size), file.stamp)
            return hashlib.sha256(tail).digest()

        return parallel_map(hash_tail, self.files)

    def project(self, columns: Sequence[str]) -> Self:
        return replace(super().project(columns), opened=narrow_byte_ranges(self.opened, columns))

    def with_files(self, positions: Sequence[int]) -> Self:
        return replace(self, opened=replace(self.opened, footers=[self.opened.footers[i] for i in positions]))

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        reader = RowGroupReader(self.decoder.concat_plan, threads=cpu_count() > 2)
        row_ranges = (self.blocks[block].slice(start, stop) for block, start, stop in spans.tolist())
        for row_range, batches in reader.read_each(merge_adjacent(row_ranges)):
            first_row = self.first_number(row_range)
            for batch in batches:
                yield partial(Rows, batch, np.arange(first_row, first_row + len(batch)))
                first_row += len(batch)
