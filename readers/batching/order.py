"""The order of rows, as a pure function of the blocks, the steps applied to a dataset, and the epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from readers.sources.base import Blocks
from seqcodecs.columns import Array, offsets_of

_FEW_ROWS_A_BLOCK = 4


def _size_of(spans: Array, blocks: Blocks) -> Array:
    return blocks.block_bytes[spans[:, 0]] * ((spans[:, 2] - spans[:, 1]) / blocks.block_rows[spans[:, 0]])


@dataclass(frozen=True)
class Slice:
    start: int
    stop: int


@dataclass(frozen=True)
class Shuffle:
    seed: int
    buffer_bytes: int


@dataclass(frozen=True)
class WorkerShare:
    index: int
    count: int

    def of(self, rows: int) -> Slice:
        each, extra = divmod(rows, self.count)
        start = self.index * each + min(self.index, extra)
        return Slice(start, start + each + (self.index < extra))


Ordering = Slice | Shuffle | WorkerShare
Seed = tuple[int, ...]


@dataclass(frozen=True)
class ShuffleBuffer:
    """Rows that are read as `spans` (block, start, stop), and then permuted (by a seed) or cut by each pick."""

    spans: Array
    rows: int  # That it gives.
    picks: tuple[Seed | Slice | Array, ...] = ()

    @property
    def rows_read(self) -> int:
        return int((self.spans[:, 2] - self.spans[:, 1]).sum())

    def positions(self) -> Array:
        """Of the rows that it gives, among those that are read."""
        positions = np.arange(self.rows_read)
        for pick in self.picks:
            if isinstance(pick, tuple):
                positions = _random(pick).permutation(positions)
            else:
                positions = positions[pick.start : pick.stop] if isinstance(pick, Slice) else positions[pick]
        return positions


def _random(seed: Seed) -> np.random.RandomState:
    """NumPy promises never to change these two, as it does not for its newer Generator."""
    # Words of one width, and their count: NumPy would take (2**32, 0) for (0, 1), and ignore zeros at the end.
    words = [len(seed), *(word for part in seed for word in divmod(part % 2**64, 2**32))]
    return np.random.RandomState(np.random.PCG64(words))


def permutation(seed: Seed, count: int) -> Array:
    return _random(seed).permutation(count)


def count_rows(rows: int, operations: Sequence[Ordering]) -> tuple[int, int, int]:
    """How many rows the steps leave to this worker, and the fewest and most that they leave to any."""
    fewest = most = rows
    for operation in operations:
        if isinstance(operation, WorkerShare):
            part = operation.of(rows)
            rows, fewest, most = part.stop - part.start, fewest // operation.count, -(-most // operation.count)
        elif isinstance(operation, Slice):
            rows = fewest = most = operation.stop - operation.start
    return rows, fewest, most


def epoch_buffers(blocks: Blocks, operations: Sequence[Ordering], epoch: int) -> list[ShuffleBuffer]:
    """One epoch's order. Either no window has picks, or all have."""
    spans = np.stack([np.arange(len(blocks.block_rows)), np.zeros_like(blocks.block_rows), blocks.block_rows], axis=1)
    order = [ShuffleBuffer(spans, int(blocks.block_rows.sum()))] if len(spans) else []
    # A slice must hold the same rows in every epoch, so it freezes the shuffles before it.
    frozen = max((at for at, operation in enumerate(operations) if isinstance(operation, Slice)), default=0)
    unmixed: tuple[Seed, int] | None = None
    for at, operation in enumerate(operations):
        # Workers take their shares before rows are mixed, so that each reads only its own blocks.
        if unmixed and not isinstance(operation, WorkerShare):
            order, unmixed = _mix(order, blocks, *unmixed), None
        if isinstance(operation, Shuffle):
            unmixed = (
                (operation.seed, epoch if at >= frozen else 0, sum(isinstance(s, Shuffle) for s in operations[:at])),
                operation.buffer_bytes,
            )
            order = _scatter(order, blocks, *unmixed)
        else:
            order = slice_buffers(
                order,
                operation.of(sum(buffer.rows for buffer in order)) if isinstance(operation, WorkerShare) else operation,
            )
    return [_narrowed(buffer) for buffer in (_mix(order, blocks, *unmixed) if unmixed else order)]


def _narrowed(buffer: ShuffleBuffer) -> ShuffleBuffer:
    """Without the blocks that a few rows of a shuffled window do not need. More rows need nearly all."""
    if not buffer.picks or buffer.rows > _FEW_ROWS_A_BLOCK * len(buffer.spans) or buffer.rows == buffer.rows_read:
        return buffer
    positions, lengths = buffer.positions(), buffer.spans[:, 2] - buffer.spans[:, 1]
    firsts = offsets_of(lengths)
    homes = np.searchsorted(firsts, positions, "right") - 1
    needed, new_homes = np.unique(homes, return_inverse=True)
    chosen = positions - firsts[homes] + offsets_of(lengths[needed])[new_homes]
    return ShuffleBuffer(buffer.spans[needed], buffer.rows, (chosen,))


def slice_buffers(order: list[ShuffleBuffer], part: Slice) -> list[ShuffleBuffer]:
    kept, first = [], 0
    for buffer in order:
        start, stop = max(part.start - first, 0), min(part.stop - first, buffer.rows)
        first += buffer.rows
        if start < stop and buffer.picks:
            kept.append(ShuffleBuffer(buffer.spans, stop - start, (*buffer.picks, Slice(start, stop))))
        elif start < stop:
            kept += _split(buffer.spans, [start, stop])
    return kept


def _split(spans: Array, edges: list[int]) -> Iterator[ShuffleBuffer]:
    firsts = offsets_of(spans[:, 2] - spans[:, 1])
    for start, stop in pairwise(edges):
        low, high = np.searchsorted(firsts, start, "right") - 1, np.searchsorted(firsts, stop)
        part = spans[low:high].copy()
        part[0, 1] += start - firsts[low]
        part[-1, 2] -= firsts[high] - stop
        yield ShuffleBuffer(part, stop - start)


def _count_buffers(sizes: Array, buffer_bytes: int) -> int:
    return max(1, int(np.ceil(np.cumsum(sizes)[-1] / buffer_bytes)))


def _scatter(order: list[ShuffleBuffer], blocks: Blocks, seed: Seed, buffer_bytes: int) -> list[ShuffleBuffer]:
    """Permutes the blocks as cards are dealt: each window gets one from every stretch of the data."""
    random = _random(seed)
    if not order or order[0].picks:
        return [order[i] for i in random.permutation(len(order))]
    spans = order[0].spans
    hands = min(len(spans), _count_buffers(_size_of(spans, blocks), buffer_bytes))
    dealt = random.random_sample((-(-len(spans) // hands), hands)).argsort(axis=1, kind="stable").ravel()[: len(spans)]
    return [replace(order[0], spans=spans[np.argsort(dealt + random.random_sample(len(spans)), kind="stable")])]


def _mix(order: list[ShuffleBuffer], blocks: Blocks, seed: Seed, buffer_bytes: int) -> list[ShuffleBuffer]:
    """Cuts the rows into windows of equal bytes, and permutes each."""
    if order and not order[0].picks:
        spans, rows = order[0].spans, order[0].rows
        sizes = _size_of(spans, blocks)
        ends = np.concatenate([[0], np.cumsum(sizes)])
        count, lengths = min(rows, _count_buffers(sizes, buffer_bytes)), spans[:, 2] - spans[:, 1]
        # One operation at a time, and sums in order: np.interp and np.sum may round otherwise on another processor.
        targets = np.arange(count) * (ends[-1] / count)
        at = np.searchsorted(ends, targets, "right") - 1
        edges = offsets_of(lengths)[at] + ((targets - ends[at]) / sizes[at] * lengths[at]).round().astype(np.int64)
        order = list(_split(spans, np.unique(np.append(edges, rows)).tolist()))
    return [replace(w, picks=(*w.picks, (*seed, *w.spans[0].tolist()))) for w in order]
