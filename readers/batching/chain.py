"""Combines a source with the operations that have been applied to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import pyarrow as pa

from readers.batching.map import Map
from readers.batching.order import Ordering, Shuffle, ShuffleBuffer, Slice, epoch_buffers
from readers.batching.read_ahead import decoding_threads, read_rows
from readers.sources.base import RowDecoder, Rows, Source
from readers.threads import ThreadGroup
from seqcodecs.errors import MismatchError, RowError

T = TypeVar("T")

Operation = Ordering | Map


@dataclass(frozen=True, eq=False)
class Chain:
    """A source, and the slices, shuffles, shares and maps that were applied to it, in order."""

    source: Source
    operations: tuple[Operation, ...] = ()

    def then(self, operation: Operation) -> "Chain":
        return Chain(self.source, (*self.operations, operation))

    @cached_property
    def ordering(self) -> list[Ordering]:
        """The operations that select and order rows. If two shuffles are consecutive, only the second one is kept."""
        ordering: list[Ordering] = []
        for operation in self.operations:
            if isinstance(operation, Shuffle) and ordering and isinstance(ordering[-1], Shuffle):
                ordering.pop()
            if not isinstance(operation, Map):
                ordering.append(operation)
        return ordering

    @cached_property
    def maps(self) -> list[Map]:
        return [operation for operation in self.operations if isinstance(operation, Map)]

    @property
    def decoder(self) -> RowDecoder:
        """The decoder for the result of `apply_maps`."""
        return self.maps[-1] if self.maps else self.source

    def apply_maps(self, rows: Rows) -> Rows:
        if self.maps and not len(rows):
            return self.decoder.empty_rows()
        decoder: RowDecoder = self.source
        for operation in self.maps:
            rows = operation.apply(rows, decoder)
            decoder = operation
        return rows

    @contextmanager
    def locate_errors(self, rows: Rows) -> Iterator[None]:
        """Adds the file and the row's position to an error about one of `rows`."""
        try:
            yield
        except RowError as error:
            if isinstance(error, MismatchError):
                error = error.with_remedy(self.decoder.remedy(error))
            raise error.with_location(self.source.locate_row(int(rows.numbers[error.row]))) from None

    def stream(self, decode: Callable[[Rows], T], *, background: bool = False) -> Iterator[T]:
        """Calls `decode` on the valid rows of the first epoch, in order and a few megabytes at a time."""

        def process(rows: Rows) -> T:
            valid = rows.valid_mask()
            if valid is not None:
                rows = rows[valid.nonzero()[0]]
            with self.locate_errors(rows):
                return decode(self.apply_maps(rows))

        source, ordering = self._narrowed()
        buffers = epoch_buffers(source, ordering, 0)

        def epochs() -> Iterator[list[ShuffleBuffer]]:
            return iter([buffers])

        # Threads are not worth starting for a single block.
        if not (background or source.sends_requests) or sum(len(buffer.spans) for buffer in buffers) <= 1:
            yield from (process(rows) for rows in read_rows(source, epochs, None))
            return
        with ThreadGroup() as thread_group:
            rows_read = read_rows(source, epochs, thread_group)
            if background:
                work_items = (partial(process, rows) for rows in rows_read)
                yield from thread_group.run(work_items, threads=decoding_threads(), ahead=decoding_threads() + 1)
            else:
                yield from map(process, rows_read)

    def _narrowed(self) -> tuple[Source, list[Ordering]]:
        """Returns a source and an ordering that give the same rows. After slices alone, the source may be smaller."""
        slices = [operation for operation in self.ordering if isinstance(operation, Slice)]
        if not slices or len(slices) < len(self.ordering):
            return self.source, self.ordering
        start = sum(operation.start for operation in slices)
        stop = start + slices[-1].stop - slices[-1].start
        source, first_row = self.source.narrow(start, stop)
        return source, [Slice(start - first_row, stop - first_row)]

    def tables(self, *, background: bool = False) -> Iterator[pa.Table]:
        return self.stream(self.decoder.table, background=background)
