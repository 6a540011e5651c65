"""Streams a source's rows in a given order, reading ahead in the background."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np

from readers.batching.order import Window
from readers.sources.base import Regrouper, Rows, Source
from readers.threads import Crew, cores
from seqcodecs.columns import Array
from seqcodecs.errors import MisfitError, RowError

_PORTION_BYTES = 16 << 20


def decoding_threads() -> int:
    """Beyond a few, they only contend for Python's lock."""
    return min(max(cores() - 1, 2), 8)


def feed(source: Source, orders: Callable[[], Iterator[list[Window]]], crew: Crew | None) -> Iterator[Rows]:
    """The rows of each order's windows. Without a crew, they are read as they are asked for.

    The reading runs ahead of the mixing, so each calls `orders` for its own copy.
    """
    reads = (job for order in orders() if order for job in source.scan(np.concatenate([w.spans for w in order])))
    windows = chain.from_iterable(orders())
    if (first := next(windows, None)) is None:
        return iter(())
    threads = 16 if source.remote else min(max(cores() // 2, 1), 8)
    pieces = crew.run(reads, threads=threads, ahead=threads + 2) if crew else (job() for job in reads)
    if not first.picks:
        return pieces
    gathers = _gathers(Regrouper(pieces), chain([first], windows))
    gathered = crew.run(gathers, threads=1, ahead=1) if crew else (job() for job in gathers)
    return _portions(gathered, max(1, int(_PORTION_BYTES * source.rows / source.block_bytes.sum())))


def _gathers(pieces: Regrouper, windows: Iterable[Window]) -> Iterator[Callable[[], tuple[Rows, Array]]]:
    for window in windows:
        yield partial(lambda window: (Rows.join(pieces.take(window.rows_read)), window.positions()), window)


def _portions(gathered: Iterable[tuple[Rows, Array]], size: int) -> Iterator[Rows]:
    for rows, positions in gathered:
        for start in range(0, len(positions), size):
            yield rows[positions[start : start + size]]
        del rows  # Before the next window arrives.


@contextmanager
def placing(source: Source, rows: Rows) -> Iterator[None]:
    """Gives an error about one of the rows its file and position."""
    try:
        yield
    except RowError as error:
        error = error.advise(source.remedy(error)) if isinstance(error, MisfitError) else error
        raise error.at(source.place(int(rows.numbers[error.row]))) from None
