"""Combines a source with the operations that have been applied to it."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from readers.batching.draws import Draws
from readers.batching.map import Map
from readers.batching.order import (
    Ordering,
    ProcessShare,
    Shuffle,
    ShuffleBuffer,
    Slice,
    WorkerShare,
    count_rows,
    epoch_buffers,
    row_numbers,
    select_ranges,
)
from readers.batching.read_ahead import decoding_threads, read_rows
from readers.ranks import Rank
from readers.sources import pushdown
from readers.sources.base import RowDecoder, Rows, Source
from readers.sources.records import RecordSource
from readers.threads import ThreadGroup, lazy_property
from seqcodecs.columns import Array
from seqcodecs.errors import MismatchError, RowError, UsageError

T = TypeVar("T")

Operation = Ordering | Map

_STREAM_BYTES = 16 << 20


class Segment(NamedTuple):
    """The rows at the positions `start:stop` of an epoch."""

    epoch: int
    start: int
    stop: int
    share: WorkerShare | None = None  # If given, the positions are in this share, instead of the chain's own.


Segments = Callable[[], Iterator[Segment]]
"""Gives a new iterator over the same segments each time. Those of one epoch and share are in ascending order."""


@dataclass(frozen=True, eq=False)
class Chain:
    """A source, and the slices, shuffles, shares and maps that were applied to it, in order."""

    source: Source
    operations: tuple[Operation, ...] = ()
    # "mix" or "shard", if the source is made from a chain that had one. Some operations may not follow these.
    origins: frozenset[str] = frozenset()
    # If a list of rows was sorted for a shuffle: the position that each row of the source had in that list.
    list_positions: Array | None = None

    def then(self, operation: Operation) -> Self:
        return replace(self, operations=(*self.operations, operation))

    @lazy_property
    def rows(self) -> int:
        rows, _, _ = count_rows(self.source.rows, self.ordering)
        return rows

    @property
    def shuffle_seeds(self) -> list[int]:
        return [operation.seed for operation in self.ordering if isinstance(operation, Shuffle)]

    @property
    def has_shuffle(self) -> bool:
        return any(isinstance(operation, Shuffle) for operation in self.ordering)

    @property
    def is_shuffled(self) -> bool:
        """Whether each epoch has a new order. A slice fixes the order of the shuffles before it."""
        return any(isinstance(operation, Shuffle) for operation in self.after_slices)

    @property
    def differs_by_epoch(self) -> bool:
        return self.is_shuffled or any(operation.draws for operation in self.maps)

    @property
    def after_slices(self) -> list[Ordering]:
        """The shuffles and shares that follow the last slice."""
        last_first = itertools.takewhile(lambda operation: not isinstance(operation, Slice), reversed(self.ordering))
        return list(last_first)[::-1]

    @property
    def up_to_last_slice(self) -> Self:
        """The chain without the operations of `after_slices`."""
        return replace(self, operations=(*self.ordering[: len(self.ordering) - len(self.after_slices)], *self.maps))

    @property
    def is_share(self) -> bool:
        """Whether `shard` has chosen the rows."""
        return "shard" in self.origins or any(isinstance(operation, WorkerShare) for operation in self.ordering)

    @property
    def worker_count(self) -> int:
        """The number of shares into which `shard` has divided the rows."""
        return math.prod(operation.count for operation in self.ordering if isinstance(operation, WorkerShare))

    @lazy_property
    def has_process_share(self) -> bool:
        return any(isinstance(operation, ProcessShare) for operation in self.operations)

    def for_rank(self, rank: Rank | None) -> Self:
        """Returns the chain with the share of this rank in place of `shard()`."""
        if not self.has_process_share:
            return self
        if rank is None and os.environ.get("TF_CONFIG"):
            raise UsageError("shard() does not know the ranks of tf.distribute; use shard(index, count)")
        operations = (
            WorkerShare(*(rank or astuple(operation))) if isinstance(operation, ProcessShare) else operation
            for operation in self.operations
        )
        return replace(self, operations=tuple(operations))

    def data_digest(self, state_version: int = 2) -> str:
        """Returns the digest by which a resume state recognizes the source and its blocks."""
        if state_version == 1 and hasattr(self.source, "identity_v1"):
            return self._digest_with(self.source.identity_v1)
        return self._digest

    @lazy_property
    def _digest(self) -> str:
        return self._digest_with(self.source.identity)

    def _digest_with(self, identity: str) -> str:
        digest = hashlib.sha256(identity.encode() + self.source.block_rows.tobytes())
        if self.has_shuffle:  # Only a shuffle uses the sizes.
            digest.update(self.source.block_bytes.tobytes())
        return digest.hexdigest()[:32]

    def row_number(self, epoch: int, position: int) -> int:
        """Returns the number in the source of the row at a position of an epoch."""
        return int(row_numbers(self.source, self.ordering, epoch, np.array([position]))[0])

    def make_draws(self, seed: int, use: int) -> Draws:
        """Returns random numbers for the rows that depend on their positions before any share or unfixed shuffle."""
        unsharded = list(itertools.takewhile(lambda operation: not isinstance(operation, WorkerShare), self.ordering))
        while unsharded and isinstance(unsharded[-1], Shuffle):
            unsharded.pop()
        lookups = () if unsharded or self.list_positions is None else (self.list_positions,)
        return Draws(seed, use, self.source, tuple(unsharded), lookups)

    def ordering_for(self, share: WorkerShare | None) -> list[Ordering]:
        """Returns the ordering, with `share` in place of the share that it ends with, if any."""
        if share is None:
            return self.ordering
        return [*(operation for operation in self.ordering if not isinstance(operation, WorkerShare)), share]

    def read(self, segments: Segments, thread_group: ThreadGroup | None) -> Iterator[Rows]:
        """Returns the rows of the segments, before any map. Without a thread group, they are read only on demand."""

        def buffers_by_epoch() -> Iterator[list[ShuffleBuffer]]:
            for (epoch, share), group in itertools.groupby(segments(), lambda segment: (segment.epoch, segment.share)):
                buffers = epoch_buffers(self.source, self.ordering_for(share), epoch)
                yield select_ranges(buffers, [Slice(segment.start, segment.stop) for segment in group])

        return read_rows(self.source, buffers_by_epoch, thread_group)

    @property
    def is_uncounted(self) -> bool:
        """Whether counting the rows would read them all, and `read_uncounted` may give them without that."""
        return not self.operations and isinstance(self.source, RecordSource) and self.source.is_uncounted

    def read_uncounted(self, thread_group: ThreadGroup) -> Iterator[Rows] | None:
        """Returns the rows of an epoch, or None if they are better counted first."""
        assert isinstance(self.source, RecordSource)
        return self.source.read_uncounted(thread_group) if self.is_uncounted else None

    @lazy_property
    def ordering(self) -> list[Ordering]:
        """The operations that select and order rows. If two shuffles are consecutive, only the second one is kept."""
        ordering: list[Ordering] = []
        for operation in self.operations:
            if isinstance(operation, Shuffle) and ordering and isinstance(ordering[-1], Shuffle):
                ordering.pop()
            if not isinstance(operation, Map):
                ordering.append(operation)
        return ordering

    @lazy_property
    def maps(self) -> list[Map]:
        return [operation for operation in self.operations if isinstance(operation, Map)]

    @property
    def decoder(self) -> RowDecoder:
        """The decoder for the result of `apply_maps`."""
        return self.maps[-1] if self.maps else self.source.decoder

    def apply_maps(self, rows: Rows, epoch: int | Array = 0) -> Rows:
        """Returns the result of the maps. `epoch` is that of all rows, or of each row."""
        if self.maps and not len(rows):
            return self.decoder.empty_rows()
        decoder = self.source.decoder
        for operation in self.maps:
            rows = operation.apply(rows, decoder, epoch)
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
        # Threads are not worth starting for a single block.
        uses_threads = (background or source.sends_requests) and sum(len(buffer.spans) for buffer in buffers) > 1
        with ThreadGroup() if uses_threads else nullcontext() as thread_group:
            rows_read = self._limit_size(read_rows(source, partial(iter, [buffers]), thread_group))
            if thread_group and background:
                work_items = (partial(process, rows) for rows in rows_read)
                yield from thread_group.run(work_items, threads=decoding_threads(), ahead=decoding_threads() + 1)
            else:
                yield from map(process, rows_read)

    def _limit_size(self, stream: Iterable[Rows]) -> Iterator[Rows]:
        """Halves rows that grow when they are decoded, as overlapping windows do. Leaves out empty results."""
        for rows in filter(len, stream):
            size = 0.0
            if rows.is_composite:
                size = max(rows.size_in_bytes(), len(rows) * self.source.decoder.expanded_row_bytes)
            if size > _STREAM_BYTES and (half := len(rows) // 2):
                yield from self._limit_size([rows[:half], rows[half:]])
            else:
                yield rows

    def _narrowed(self) -> tuple[Source, list[Ordering]]:
        """Returns a source and an ordering that give the same rows. After slices alone, the source may be smaller."""
        slices = [operation for operation in self.ordering if isinstance(operation, Slice)]
        if not slices or len(slices) < len(self.ordering):
            return self.source, self.ordering
        start = sum(operation.start for operation in slices)
        stop = start + slices[-1].stop - slices[-1].start
        source, first_row = pushdown.narrow(self.source, start, stop)
        return source, [Slice(start - first_row, stop - first_row)]

    def tables(self, *, background: bool = False) -> Iterator[pa.Table]:
        return self.stream(self.decoder.table, background=background)
