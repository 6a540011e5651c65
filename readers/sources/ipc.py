"""Reads Arrow IPC files as a source."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from readers.ipc.blocks import BlockRange, merge_adjacent
from readers.ipc.index import IpcFiles
from readers.sources.base import Rows
from readers.sources.table_files import HASHED_PIECE_BYTES, MAX_HASHED_BYTES, TableFilesSource
from readers.storage.files import OpenedFile
from readers.threads import lazy_property, parallel_map
from seqcodecs.arrow.dictionaries import LARGE_DICTIONARY_BYTES
from seqcodecs.arrow.flatten import flatten
from seqcodecs.arrow.rebuild import join
from seqcodecs.columns import Array
from seqcodecs.profile import Profile
from seqcodecs.wire.encoder import BATCH_BYTES, estimate_record_bytes

_FULL_SCAN_BYTES = 4 << 20
_MAX_REQUEST_BYTES = 2_500_000


@dataclass(frozen=True, eq=False)
class IpcSource(TableFilesSource):
    format_name = "Arrow IPC"

    opened: IpcFiles

    @property
    def files(self) -> list[OpenedFile]:
        return self.opened.files

    @property
    def blocks(self) -> list[BlockRange]:
        return self.opened.blocks

    @lazy_property
    def sends_requests(self) -> bool:
        return any(not file.location.is_local for file in self.files)

    @lazy_property
    def _file_bytes(self) -> Array:
        return np.array([len(block.batches) for block in self.blocks], np.int64)

    @property
    def stored_bytes(self) -> Array:
        return self._file_bytes * (len(self.opened.schema) / max(len(self.opened.all_columns), 1))

    @lazy_property
    def _sample(self) -> tuple[Profile, bool, float]:
        """The profile of some blocks, whether they are all, and their size in memory for each byte in the file."""
        blocks = self.blocks
        if not self.exhaustive and self._file_bytes.sum() > _FULL_SCAN_BYTES:
            chosen = {blocks[len(blocks) // 2], blocks[-1], blocks[0], *self.opened.unusual}
            blocks = [block for block in blocks if block in chosen]
        profile = Profile()
        decoded_bytes = 0
        max_dictionary_bytes = math.inf if self.counts_dictionaries else LARGE_DICTIONARY_BYTES
        for block in merge_adjacent(blocks):
            for batch in block.decode(self.plan, max_dictionary_bytes):
                profile.observe(flatten(batch, self.plan, for_profile=True))
                decoded_bytes += estimate_record_bytes(batch, max_dictionary_bytes)
        growth = decoded_bytes / max(sum(len(block.batches) for block in blocks), 1)
        return profile, len(blocks) == len(self.blocks), growth

    def sample(self) -> tuple[Profile, bool]:
        return self._sample[:2]

    @lazy_property
    def block_bytes(self) -> Array:
        _, _, growth = self._sample
        return (self._file_bytes * growth).astype(np.int64) + 1  # Adding 1 ensures that no block has the size 0.

    def describe_content(self) -> object:
        is_small = sum(file.stamp.size for file in self.files) <= MAX_HASHED_BYTES
        last_blocks = {block.file: block for block in self.blocks}

        def hash_data(file: OpenedFile) -> bytes:
            stop = last_blocks[file].batches.stop if file in last_blocks else 0
            length = min(HASHED_PIECE_BYTES, stop)
            ranges = [(0, file.stamp.size)] if is_small else [(0, length), (stop - length, length)]
            pieces = (file.location.read_range(start, count, file.stamp)[0] for start, count in ranges)
            return hashlib.sha256(b"".join(pieces)).digest()

        description = [(file.stamp.size, file.partition, file.digest) for file in self.files]
        return description, parallel_map(hash_data, self.files)

    def with_files(self, positions: Sequence[int]) -> Self:
        files = [self.files[i] for i in positions]
        wanted = set(files)
        blocks = [block for block in self.blocks if block.file in wanted]
        return replace(self, opened=replace(self.opened, files=files, blocks=blocks))

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        ranges = (self.blocks[block].slice(start, stop) for block, start, stop in spans.tolist())
        max_bytes = _MAX_REQUEST_BYTES if self.sends_requests else BATCH_BYTES
        for block in merge_adjacent(ranges, max_bytes):
            first_row = self.first_number(block)
            if len(block.batches) <= max_bytes:
                yield partial(self._read_block, block, first_row)
                continue
            for batch in block.decode(self.decoder.concat_plan):  # Only one large block is read at a time.
                yield partial(_copy_rows, [batch], first_row)
                first_row += len(batch)

    def _read_block(self, block: BlockRange, first_row: int) -> Rows:
        return _copy_rows(list(block.decode(self.decoder.concat_plan)), first_row)


def _copy_rows(batches: list[pa.RecordBatch], first_row: int) -> Rows:
    """Copies the rows. Otherwise they would keep all of their block in memory, with the columns that are not read."""
    joined = join(batches)
    return Rows(joined, np.arange(first_row, first_row + len(joined)))
