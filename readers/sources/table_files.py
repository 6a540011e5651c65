"""What the sources of Parquet and of Arrow IPC files have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from readers.ipc.blocks import BlockRange
from readers.parquet.footers import ParquetFile
from readers.parquet.row_groups import RowRange
from readers.sources.base import Rows, identity_with_types
from readers.sources.decoders import ArrowDecoder
from readers.sources.pushdown import ChooseFiles
from readers.storage.files import OpenedFile
from readers.tfrecord.shards import DamagePolicy
from readers.threads import lazy_property
from seqcodecs import Spec
from seqcodecs.columns import Array, offsets_of
from seqcodecs.plan import Plan
from seqcodecs.profile import Profile

MAX_HASHED_BYTES = 64 << 20  # Files up to this total size are identified by all their bytes.
HASHED_PIECE_BYTES = 1 << 16  # Hashing all of larger files would take as long as an epoch.


@dataclass(frozen=True, eq=False)
class TableFilesSource(ABC):
    format_name: ClassVar[str]
    group_offsets = None
    damage = DamagePolicy()  # Only records can be skipped.

    opened: Any  # What was read from the footers or headers of the files.
    plan: Plan
    declared: Profile  # The shapes and nulls that the user declared.
    exhaustive: bool = False  # Infer shapes and nulls from all rows, not from a sample.
    counts_dictionaries: bool = False  # See `loops/block_sizes.py`.

    @property
    @abstractmethod
    def files(self) -> Sequence[ParquetFile | OpenedFile]: ...

    @property
    @abstractmethod
    def blocks(self) -> Sequence[RowRange | BlockRange]: ...

    @property
    @abstractmethod
    def stored_bytes(self) -> Array:
        """About how many bytes of each block, as it is stored, are in the selected columns."""

    @property
    @abstractmethod
    def block_bytes(self) -> Array: ...

    @property
    @abstractmethod
    def sends_requests(self) -> bool: ...

    @abstractmethod
    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]: ...

    @abstractmethod
    def sample(self) -> tuple[Profile, bool]:
        """Returns the shapes and nulls of some rows, and whether those are all rows."""

    @abstractmethod
    def with_files(self, positions: Sequence[int]) -> Self: ...

    @abstractmethod
    def describe_content(self) -> object:
        """Returns the sizes, partitions and digests of the files. Resume states have a digest of its `repr`."""

    @lazy_property
    def decoder(self) -> ArrowDecoder:
        return _InferringDecoder(self, self.plan)

    @lazy_property
    def block_rows(self) -> Array:
        return np.fromiter(map(len, self.blocks), np.int64)

    @lazy_property
    def _block_offsets(self) -> Array:
        """The number of each block's first row, followed by the total number of rows."""
        return offsets_of(self.block_rows)

    @lazy_property
    def _file_offsets(self) -> dict[ParquetFile | OpenedFile, int]:
        """The number of each file's first row."""
        pairs = zip(self.blocks, self._block_offsets.tolist(), strict=False)
        return {block.file: offset - block.first_row for block, offset in pairs}

    @property
    def rows(self) -> int:
        return int(self._block_offsets[-1])

    def first_number(self, rows: RowRange | BlockRange) -> int:
        return self._file_offsets[rows.file] + rows.first_row + rows.start

    @lazy_property
    def content_digest(self) -> str:
        return hashlib.sha256(repr(self.describe_content()).encode()).hexdigest()

    @property
    def identity(self) -> str:
        return identity_with_types(self.content_digest, self.plan.types)

    def project(self, columns: Sequence[str]) -> Self:
        return replace(self, plan=self.plan.with_schema(pa.schema([self.plan.schema.field(name) for name in columns])))

    def select_files(self, choose: ChooseFiles) -> Self:
        keys = pa.schema([field for field in self.plan.schema if field.name in self.opened.folder_columns])
        rows = dict.fromkeys(self.files, 0)
        for block in self.blocks:
            rows[block.file] += len(block)
        chosen = choose([file.partition for file in rows], list(rows.values()), keys)
        return self if len(chosen) == len(rows) else self.with_files(chosen.tolist())

    def locate_row(self, number: int) -> str:
        file = self.blocks[int(np.searchsorted(self._block_offsets, number, "right")) - 1].file
        return f"{file.location}, row {number - self._file_offsets[file]}"


@dataclass(frozen=True, eq=False)
class _InferringDecoder(ArrowDecoder):
    """Infers its spec from the files when that is first needed."""

    source: TableFilesSource
    plan: Plan

    @lazy_property
    def spec(self) -> Spec:
        profile, is_complete = self.source.sample()
        profile = profile.finalized(self.plan, self.source.declared)
        return Spec(
            self.schema, self.plan.layout, profile, self.source.rows, inferred="scan" if is_complete else "sample"
        )
