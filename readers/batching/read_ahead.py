"""Streams a source's rows in a given order, reading ahead in the background."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from readers.batching.order import ShuffleBuffer
from readers.sources.base import Rebatcher, Rows, Source
from readers.threads import ThreadGroup, cpu_count
from seqcodecs.columns import Array

_PORTION_BYTES = 16 << 20


def decoding_threads() -> int:
    """Beyond a few, they only contend for Python's lock."""
    return min(max(cpu_count() - 1, 2), 8)


def read_rows(
    source: Source, orders: Callable[[], Iterator[list[ShuffleBuffer]]], thread_group: ThreadGroup | None
) -> Iterator[Rows]:
    """The rows of each order's windows. Without a crew, they are read as they are asked for.

    The reading runs ahead of the mixing, so each calls `orders` for its own copy.
    """
    reads = (job for order in orders() if order for job in source.scan(np.concatenate([w.spans for w in order])))
    buffers = itertools.chain.from_iterable(orders())
    if (first := next(buffers, None)) is None:
        return iter(())
    threads = 16 if source.remote else min(max(cpu_count() // 2, 1), 8)
    pieces = thread_group.run(reads, threads=threads, ahead=threads + 2) if thread_group else (job() for job in reads)
    if not first.picks:
        return pieces
    gathers = _gathers(Rebatcher(pieces), itertools.chain([first], buffers))
    gathered = thread_group.run(gathers, threads=1, ahead=1) if thread_group else (job() for job in gathers)
    return _portions(gathered, max(1, int(_PORTION_BYTES * source.rows / source.block_bytes.sum())))


def _gathers(pieces: Rebatcher, buffers: Iterable[ShuffleBuffer]) -> Iterator[Callable[[], tuple[Rows, Array]]]:
    for buffer in buffers:
        yield partial(lambda buffer: (Rows.join(pieces.take(buffer.rows_read)), buffer.positions()), buffer)


def _portions(gathered: Iterable[tuple[Rows, Array]], size: int) -> Iterator[Rows]:
    for rows, positions in gathered:
        for start in range(0, len(positions), size):
            yield rows[positions[start : start + size]]
        del rows  # Before the next window arrives.
