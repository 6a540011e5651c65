"""Streams a source's rows in a given order, reading ahead in the background."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from readers.batching.order import ShuffleBuffer
from readers.sources.base import Rebatcher, Rows, Source
from readers.storage.stores.client import MAX_REQUESTS
from readers.threads import ThreadGroup, cpu_count, reading_threads
from seqcodecs.columns import Array

T = TypeVar("T")

_CHUNK_BYTES = 16 << 20  # The permuted rows of a shuffle buffer are returned in chunks of about this size.


def decoding_threads() -> int:
    """Returns how many threads should decode. More than a few threads would only compete for the GIL."""
    return min(max(cpu_count() - 1, 2), 8)


def read_rows(
    source: Source, buffers_by_epoch: Callable[[], Iterator[list[ShuffleBuffer]]], thread_group: ThreadGroup | None
) -> Iterator[Rows]:
    """Returns the rows of each epoch's shuffle buffers. Without a thread group, rows are read only on demand.

    `buffers_by_epoch` is called twice. Reading runs ahead of permuting, so each of them needs its own iterator.
    """
    read_items = (
        work_item
        for epoch_buffers in buffers_by_epoch()
        if epoch_buffers
        for work_item in source.scan(np.concatenate([buffer.spans for buffer in epoch_buffers]))
    )
    buffers = itertools.chain.from_iterable(buffers_by_epoch())
    first_buffer = next(buffers, None)
    if first_buffer is None:
        return iter(())
    threads = MAX_REQUESTS if source.sends_requests else reading_threads()
    rows_read = _run(read_items, thread_group, threads=threads, ahead=threads + 2)
    if not first_buffer.selections:  # Then no buffer has selections, and the rows are already in order.
        return rows_read
    rebatcher = Rebatcher(rows_read)
    fill_items = (partial(_fill_buffer, rebatcher, buffer) for buffer in itertools.chain([first_buffer], buffers))
    filled_buffers = _run(fill_items, thread_group, threads=1, ahead=1)
    return _permute_in_chunks(filled_buffers)


class SizedRebatcher:
    """Like `Rebatcher`, but it can also stop at a number of bytes."""

    def __init__(self, stream: Iterable[Rows]) -> None:
        self._stream = iter(stream)
        self._leftover: Rows | None = None
        self._row_bytes = 1.0  # The mean size of a row in the current chunk.

    def take(self, count: int, max_bytes: float = math.inf) -> list[Rows]:
        """Returns the next `count` rows as chunks. Returns fewer rows if one more would exceed `max_bytes`."""
        chunks = []
        while count:
            if not self._leftover:
                self._leftover = next(self._stream)
                self._row_bytes = self._leftover.size_in_bytes() / max(len(self._leftover), 1)
                continue
            rows = self._leftover
            taken = int(min(count, len(rows), max_bytes / self._row_bytes))
            if not taken:
                break
            taken_bytes = taken * self._row_bytes
            # The mean can be far off, as for the windows of a large row. Only Arrow data is slow to measure again.
            if not isinstance(rows.data, pa.RecordBatch):
                while (taken_bytes := rows[:taken].size_in_bytes()) > 2 * max_bytes and taken > 1:
                    taken //= 2
            chunks.append(rows[:taken] if taken < len(rows) else rows)
            self._leftover = rows[taken:] if taken < len(rows) else None
            count -= taken
            max_bytes = max(max_bytes - taken_bytes, 0)
        return chunks


def in_whole_batches(stream: Iterable[Rows], size: int, max_steps: int, max_bytes: float) -> Iterator[list[Rows]]:
    """Regroups a stream of unknown length. Each group but the last has a multiple of `size` rows."""
    waiting: deque[Rows] = deque()
    rebatcher = Rebatcher(iter(waiting.popleft, None))
    count, size_in_bytes = 0, 0.0
    for rows in stream:
        waiting.append(rows)
        count += len(rows)
        size_in_bytes += rows.size_in_bytes()
        while count >= max_steps * size or (count >= size and size_in_bytes >= max_bytes):
            taken = min(count // size, max_steps) * size
            yield rebatcher.take(taken)
            size_in_bytes *= 1 - taken / count
            count -= taken
    if count:
        yield rebatcher.take(count)


def _run(
    work_items: Iterable[Callable[[], T]], thread_group: ThreadGroup | None, *, threads: int, ahead: int
) -> Iterator[T]:
    """Returns the results of the work items, which run in the thread group or, without one, on demand."""
    if thread_group is None:
        return (work_item() for work_item in work_items)
    return thread_group.run(work_items, threads=threads, ahead=ahead)


def _fill_buffer(rebatcher: Rebatcher, buffer: ShuffleBuffer) -> tuple[Rows, Array]:
    """Returns all rows that a shuffle buffer reads, and the positions of the rows that it gives, in order."""
    return Rows.join(rebatcher.take(buffer.rows_read)), buffer.positions()


def _permute_in_chunks(filled_buffers: Iterable[tuple[Rows, Array]]) -> Iterator[Rows]:
    for rows, positions in filled_buffers:
        chunk_rows = max(1, _CHUNK_BYTES * len(rows) // max(rows.size_in_bytes(), 1))
        for start in range(0, len(positions), chunk_rows):
            yield rows[positions[start : start + chunk_rows]]
        del rows  # Free this shuffle buffer before the next one arrives.
