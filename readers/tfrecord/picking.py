"""Reads single records of local files that are not compressed, without reading their blocks each time."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from readers.storage.locations import Location
from readers.storage.stores.client import Stamp
from readers.tfrecord.decompress import Chunk
from readers.tfrecord.index import BLOCK_BYTES, Index
from readers.tfrecord.shards import ShardFile
from seqcodecs.columns import Array, offsets_of
from seqcodecs.wire.records import FRAME_BYTES, Records, allocate, split_frames

_MAX_REMEMBERED_BYTES = 64 << 20
_BYTES_PER_ENTRY = 600  # What Python needs to remember a block, besides its offsets.
_MAX_BLOCK_BYTES = 16 * BLOCK_BYTES


class _ShardBlocks(NamedTuple):
    """Where each block of a shard starts, followed by where the last one ends."""

    rows: memoryview
    bytes: memoryview
    stamp: Stamp


class RecordPicker:
    """Reads records by their numbers, and checks their checksums.

    An index says only where blocks start. So the first record that is needed from a block costs a read of that block,
    whose frames are then remembered. It takes no lock: at worst, two threads find the frames of the same block.
    """

    def __init__(
        self,
        shards: Sequence[ShardFile],
        shard_offsets: Array,
        find_indexes: Callable[[range], list[Index]],
        tags: bool,
    ) -> None:
        self._tags = tags  # Whether to tag each record with the position of its shard.
        self._shards = shards
        self._shard_offsets = shard_offsets.data
        self._find_indexes = find_indexes
        self._blocks: dict[int, _ShardBlocks] = {}
        self._frames: OrderedDict[tuple[int, int], memoryview] = OrderedDict()  # By shard and block, oldest first.
        self._remembered_bytes = 0

    def can_pick_all(self) -> bool:
        """Returns whether no file is compressed. This reads all indexes."""
        return not any(index.compression for index in self._find_indexes(range(len(self._shards))))

    def pick(self, numbers: Sequence[int]) -> Records | None:
        """Returns the records, or None if they have to be read with their blocks.

        That is so for compressed files and for any sign of damage, which the reader of blocks reports or skips.
        """
        picked = []
        for after, group in groupby(numbers, partial(bisect_right, self._shard_offsets)):
            first_row = self._shard_offsets[after - 1]
            records = self._pick_in_shard(after - 1, [number - first_row for number in group])
            if records is None:
                return None
            picked.append(replace(records, tags=np.full(len(records), after - 1)) if self._tags else records)
        return picked[0] if len(picked) == 1 else Records.join(picked)

    def _pick_in_shard(self, position: int, rows: list[int]) -> Records | None:
        blocks = self._blocks.get(position) or self._find_blocks(position)
        if blocks is None:
            return None
        starts, sizes = [], []
        for row in rows:
            block = bisect_right(blocks.rows, row) - 1
            frames = self._frames.get((position, block)) or self._find_frames(position, blocks, block)
            if frames is None:
                return None
            frame = row - blocks.rows[block]
            starts.append(blocks.bytes[block] + frames[frame])
            sizes.append(frames[frame + 1] - frames[frame])
        memory = self._read(position, blocks.stamp, starts, sizes)
        if memory is None:
            return None
        found = split_frames(memory, last=True)
        if found.lengths.tolist() != [size - FRAME_BYTES for size in sizes] or min(sizes) < FRAME_BYTES:
            return None
        return Chunk(memory, found, 0).records()

    def _find_blocks(self, position: int) -> _ShardBlocks | None:
        (index,) = self._find_indexes(range(position, position + 1))
        if index.compression:
            return None
        stamp = index.stamp or Stamp(self._shards[position].size)
        blocks = _ShardBlocks(offsets_of(index.blocks[:, 2]).data, offsets_of(index.blocks[:, 0]).data, stamp)
        self._blocks[position] = blocks
        return blocks

    def _find_frames(self, position: int, blocks: _ShardBlocks, block: int) -> memoryview | None:
        """Returns where each frame of a block starts in it, followed by the block's size."""
        size = blocks.bytes[block + 1] - blocks.bytes[block]
        rows = blocks.rows[block + 1] - blocks.rows[block]
        if size > _MAX_BLOCK_BYTES:
            return None
        if rows == 1:
            return np.array([0, size]).data
        memory = self._read(position, blocks.stamp, [blocks.bytes[block]], [size])
        if memory is None:
            return None
        found = split_frames(memory, last=True, check_records=False)
        if len(found.lengths) != rows or found.lengths.min() < 0:
            return None
        frames = np.empty(len(found.offsets) + 1, np.int32)
        frames[:-1], frames[-1] = found.offsets, size
        self._remember((position, block), frames.data)
        return frames.data

    def _remember(self, key: tuple[int, int], frames: memoryview) -> None:
        if self._frames.setdefault(key, frames) is frames:
            self._remembered_bytes += frames.nbytes + _BYTES_PER_ENTRY
        with suppress(KeyError):  # Another thread has removed the last entry.
            while self._remembered_bytes > _MAX_REMEMBERED_BYTES:
                _, oldest = self._frames.popitem(last=False)
                self._remembered_bytes -= oldest.nbytes + _BYTES_PER_ENTRY

    def _read(self, position: int, stamp: Stamp, starts: list[int], sizes: list[int]) -> Array | None:
        """Returns the bytes of the ranges, one after the other, or None if the file has another size."""
        memory = allocate(sum(sizes))

        def read(location: Location) -> tuple[int, Stamp]:
            return location.read_local_ranges(memory, starts, sizes, stamp)

        count, now = self._shards[position].read(read)
        return memory if count == len(memory) and now.size == stamp.size else None
