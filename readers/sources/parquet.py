"""Reads Parquet files as a source. A block is a row group, which can be read only from its start."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from readers.parquet.footers import ParquetFiles
from readers.parquet.infer import Sample, sample
from readers.parquet.row_groups import RowGroupReader, RowRange, list_row_groups, merge_adjacent
from readers.sources.arrow import ArrowDecoder
from readers.sources.base import Rows
from readers.storage.listing import File
from readers.threads import cpu_count, parallel_map
from seqcodecs import Spec
from seqcodecs.columns import Array, offsets_of
from seqcodecs.plan import Plan
from seqcodecs.profile import Profile

_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class ParquetSource(ArrowDecoder):
    files: ParquetFiles
    plan: Plan
    declared: Profile  # The shapes and nulls that the user declared.
    exhaustive: bool = False  # Infer shapes and nulls from all rows, not from a sample.

    @property
    def remote(self) -> bool:
        return any(not footer.file.location.is_local for footer in self.files.footers)

    @cached_property
    def _row_groups(self) -> list[tuple[RowRange, int]]:
        """Each row group that has rows, with its size in bytes according to the footer."""
        return list(list_row_groups(self.files))

    @cached_property
    def _block_offsets(self) -> Array:
        """The number of each block's first row, followed by the total number of rows."""
        return offsets_of(np.array([group.stop for group, _ in self._row_groups], np.int64))

    @cached_property
    def _file_offsets(self) -> dict[File, int]:
        """The number of each file's first row."""
        pairs = zip(self._row_groups, self._block_offsets.tolist(), strict=False)
        return {group.file: offset - group.first_row for (group, _), offset in pairs}

    @property
    def rows(self) -> int:
        return int(self._block_offsets[-1])

    @cached_property
    def _sample(self) -> Sample:
        return sample(self._row_groups, self.plan, self.exhaustive)

    @cached_property
    def spec(self) -> Spec:
        profile = self._sample.profile.finalized(self.plan, self.declared)
        inferred = "scan" if self._sample.complete else "sample"
        return Spec(self.schema, self.plan.layout, profile, self.rows, inferred=inferred)

    @cached_property
    def block_rows(self) -> Array:
        return np.diff(self._block_offsets)

    @cached_property
    def block_bytes(self) -> Array:
        footer_bytes = np.array([size for _, size in self._row_groups], np.int64)
        estimate_from_sample = self.block_rows * self._sample.row_bytes
        estimate_from_footer = footer_bytes * self.files.column_fraction
        # Adding 1 ensures that no block has the size 0.
        return np.maximum(estimate_from_sample, estimate_from_footer).astype(np.int64) + 1

    @cached_property
    def identity(self) -> str:
        # The end of a file contains its footer, whose sizes and statistics change with nearly any change of the data.
        files = [footer.file for footer in self.files.footers]
        description = [(file.size, file.partition) for file in files] + parallel_map(_hash_tail, files)
        return hashlib.sha256(repr(description).encode()).hexdigest()

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        reader = RowGroupReader(self.concat_plan, threads=cpu_count() > 2)
        row_ranges = (self._row_groups[block][0].slice(start, stop) for block, start, stop in spans.tolist())
        for row_range in merge_adjacent(row_ranges):
            first_row = self._file_offsets[row_range.file] + row_range.first_row + row_range.start
            for batch in reader.read(row_range):
                yield partial(Rows, batch, np.arange(first_row, first_row + len(batch)))
                first_row += len(batch)

    def locate_row(self, number: int) -> str:
        block = int(np.searchsorted(self._block_offsets, number, "right")) - 1
        group, _ = self._row_groups[block]
        return f"{group.file.location}, row {group.first_row + number - self._block_offsets[block]}"


def _hash_tail(file: File) -> bytes:
    with file.location.translate_errors(), file.location.open() as handle:
        tail = handle.read_at(min(file.size, _TAIL_BYTES), max(file.size - _TAIL_BYTES, 0))
        return hashlib.sha256(tail).digest()
