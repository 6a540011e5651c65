"""Parquet files as a source. A block is a row group, which can be read only from its start."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from readers.parquet.footers import ParquetFiles
from readers.parquet.infer import Sample, sample
from readers.parquet.row_groups import RowGroupReader, RowRange, merge_adjacent, whole_groups
from readers.sources.arrow import ArrowDecoder
from readers.sources.base import Rows
from readers.storage.listing import File
from readers.threads import cpu_count, parallel_map
from seqcodecs import Spec
from seqcodecs.columns import Array, offsets_of
from seqcodecs.plan import Plan
from seqcodecs.profile import Profile


@dataclass(frozen=True)
class ParquetSource(ArrowDecoder):
    files: ParquetFiles
    plan: Plan
    declared: Profile
    exhaustive: bool = False  # Find shapes and nulls from all rows, not from a sample.

    @property
    def remote(self) -> bool:
        return any(not footer.file.location.is_local for footer in self.files.footers)

    @cached_property
    def _groups(self) -> list[tuple[RowRange, int]]:
        return list(whole_groups(self.files))

    @cached_property
    def _firsts(self) -> Array:
        return offsets_of(np.array([run.stop for run, _ in self._groups], np.int64))

    @property
    def rows(self) -> int:
        return int(self._firsts[-1])

    @cached_property
    def _sample(self) -> Sample:
        return sample(self._groups, self.plan, self.exhaustive)

    @cached_property
    def spec(self) -> Spec:
        profile = self._sample.profile.finalized(self.plan, self.declared)
        return Spec(
            self.schema, self.plan.layout, profile, self.rows, inferred="scan" if self._sample.whole else "sample"
        )

    @cached_property
    def block_rows(self) -> Array:
        return np.diff(self._firsts)

    @cached_property
    def block_bytes(self) -> Array:
        sizes = np.array([size for _, size in self._groups], np.int64)
        return np.maximum(self.block_rows * self._sample.row_bytes, sizes * self.files.share).astype(np.int64) + 1

    @cached_property
    def identity(self) -> str:
        """A file's end has its footer, whose sizes and statistics change with nearly any change of the data."""
        files = [footer.file for footer in self.files.footers]
        return hashlib.sha256(
            repr([(f.size, f.partition) for f in files] + parallel_map(_tail_digest, files)).encode()
        ).hexdigest()

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        reader = RowGroupReader(self.concat_plan, threads=cpu_count() > 2)
        ranges = [self._groups[block][0].slice(start, stop) for block, start, stop in spans.tolist()]
        for rows in merge_adjacent(ranges):
            first = self._file_firsts[rows.file] + rows.first_row + rows.start
            for batch in reader.read(rows):
                yield partial(Rows, batch, np.arange(first, first + len(batch)))
                first += len(batch)

    @cached_property
    def _file_firsts(self) -> dict[File, int]:
        """The number of each file's first row."""
        firsts = zip(self._groups, self._firsts.tolist(), strict=False)
        return {group.file: first - group.first_row for (group, _), first in firsts}

    def locate_row(self, number: int) -> str:
        block = int(np.searchsorted(self._firsts, number, "right")) - 1
        run = self._groups[block][0]
        return f"{run.file.location}, row {run.first_row + number - self._firsts[block]}"


def _tail_digest(file: File) -> bytes:
    with file.location.translate_errors(), file.location.open() as handle:
        return hashlib.sha256(handle.read_at(min(file.size, 1 << 16), max(file.size - (1 << 16), 0))).digest()
