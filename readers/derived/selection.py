"""A source that has chosen rows of another source, for `filter` and for a list of positions."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from readers.batching import order
from readers.batching.chain import Chain
from readers.batching.steps.grouping import GroupedRows
from readers.derived.base import Derived, identity_of
from readers.derived.window_rows import WindowRows
from readers.sources import pushdown
from readers.sources.base import RowDecoder, Rows, Source
from readers.storage.cache import Cache
from readers.tfrecord.shards import DamagePolicy
from readers.threads import lazy_property
from seqcodecs.columns import Array, concatenate_ranges, offsets_of
from seqcodecs.wire.records import Records, group_by_size

# The blocks below are part of the order of a shuffle, so these two values must never change.
_UNSORTED_BLOCK_BYTES = 128 << 20
_MIN_UNCOPIED_FRACTION = 0.25  # Chosen records that take less of their block are copied, so that it can be freed.

_PICK_COST_BYTES = 16 << 10  # Picking a record takes about as long as scanning this many more bytes.
_MAX_PICKED_BYTES = 8 << 20  # By one work item.


@dataclass(frozen=True, eq=False)
class Selection(Derived):
    """The rows of `base` that have these `numbers`. They may be in any order, and may repeat.

    If they are in the order of `base`, a block has the chosen rows of one block of `base`. Otherwise it has
    about 128 MB of rows, which are collected in one pass over `base`.
    """

    base: Source
    numbers: Array

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @lazy_property
    def is_sorted(self) -> bool:
        return bool((self.numbers[1:] >= self.numbers[:-1]).all())

    @lazy_property
    def _is_sorted_without_repeats(self) -> bool:
        return bool((self.numbers[1:] > self.numbers[:-1]).all())

    @lazy_property
    def _base_offsets(self) -> Array:
        return offsets_of(self.base.block_rows)

    @lazy_property
    def _block_sizes(self) -> tuple[Array, Array]:
        base_rows, base_bytes = self.base.block_rows, self.base.block_bytes
        if self.is_sorted:
            counts = np.diff(np.searchsorted(self.numbers, self._base_offsets))
            fractions = counts / base_rows
            held_fractions = np.where(fractions < _MIN_UNCOPIED_FRACTION, fractions, np.maximum(fractions, 1))
            if self.base.group_offsets is not None:  # Even a few windows may hold, or repeat, all of their rows.
                held_fractions = np.maximum(fractions, 1)
            return counts[counts > 0], (base_bytes * held_fractions).astype(np.int64)[counts > 0] + 1
        row_bytes = -(-int(base_bytes.sum()) // self.base.rows)  # Rounds up.
        counts = np.diff([*range(0, self.rows, max(_UNSORTED_BLOCK_BYTES // row_bytes, 1)), self.rows])
        return counts, counts * row_bytes

    @property
    def group_offsets(self) -> Array | None:
        offsets = self.base.group_offsets
        return np.searchsorted(self.numbers, offsets) if offsets is not None and self.is_sorted else None

    @lazy_property
    def identity(self) -> str:
        return identity_of(f"selection {self.base.identity}", self.numbers.astype("<i8", copy=False))

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        starts, stops = self._row_ranges(spans)
        if self._is_sorted_without_repeats:
            yield from self._read_chosen(self.numbers, starts, stops)
        else:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                yield from self._collect(start, stop)

    def _read_chosen(self, numbers: Array, starts: Array, stops: Array) -> Iterator[Callable[[], Rows]]:
        """Yields work items for `numbers[start:stop]` of each pair, which must be in one block of the base.

        The numbers must ascend. Their positions become the numbers of the rows.
        """
        blocks = np.searchsorted(self._base_offsets, numbers[starts], "right") - 1
        counts, block_bytes = stops - starts, self.base.block_bytes[blocks]
        chosen_bytes = block_bytes * (counts / self.base.block_rows[blocks])
        picker = pushdown.find_picker(self.base)
        is_sparse = (chosen_bytes + _PICK_COST_BYTES * counts).sum() < block_bytes.sum()
        if not (is_sparse and picker and picker.can_pick_all()):
            yield from (partial(_read_and_choose, read, numbers) for read in self._scan_base(numbers, starts, stops))
            return

        def pick(starts: Array, stops: Array) -> Rows:
            positions = concatenate_ranges(starts, stops - starts)
            if records := picker.pick(numbers[positions].tolist()):
                return Rows(records, positions)
            return Rows.join([_read_and_choose(read, numbers) for read in self._scan_base(numbers, starts, stops)])

        # A block may have to be read to find its records, so it counts a little too.
        for group in group_by_size((chosen_bytes + block_bytes / 32).astype(np.int64), _MAX_PICKED_BYTES):
            yield partial(pick, starts[group], stops[group])

    def _scan_base(self, numbers: Array, starts: Array, stops: Array) -> Iterator[Callable[[], Rows]]:
        """Scans from `numbers[start]` to `numbers[stop - 1]` for each pair."""
        blocks = np.searchsorted(self._base_offsets, numbers[starts], "right") - 1
        block_starts = self._base_offsets[blocks]
        return self.base.scan(
            np.column_stack([blocks, numbers[starts] - block_starts, numbers[stops - 1] + 1 - block_starts])
        )

    def _collect(self, start: int, stop: int) -> Iterator[Callable[[], Rows]]:
        """Yields work items that read the rows `start:stop`. The last one returns them all, and the others none."""
        distinct, positions = np.unique(self.numbers[start:stop], return_inverse=True)
        edges = np.unique(np.searchsorted(distinct, self._base_offsets))
        results: list[Future[Rows]] = []

        def read_into(result: Future[Rows], read: Callable[[], Rows]) -> Rows:
            try:
                result.set_result(read())
            except BaseException as error:
                result.set_exception(error)
                raise
            return self.decoder.empty_rows()

        def finish() -> Rows:
            # Work items start in order, so all others are already running or finished.
            collected = Rows.join([rows for result in results if len(rows := result.result())])
            results.clear()
            return Rows(collected[positions].data, np.arange(start, stop))

        for read in self._read_chosen(distinct, edges[:-1], edges[1:]):
            results.append(Future())
            yield partial(read_into, results[-1], read)
        yield finish

    def project(self, columns: Sequence[str]) -> "Selection":
        return replace(self, base=pushdown.project(self.base, columns))

    def locate_row(self, number: int) -> str:
        return self.base.locate_row(int(self.numbers[number]))

    @property
    def decoder(self) -> RowDecoder:
        return self.base.decoder

    @property
    def sends_requests(self) -> bool:
        return self.base.sends_requests and self.is_sorted  # Many unsorted blocks at a time would fill the memory.

    @property
    def cache(self) -> Cache | None:
        return pushdown.find_cache(self.base)

    @property
    def damage(self) -> DamagePolicy:
        return self.base.damage


def _read_and_choose(read: Callable[[], Rows], numbers: Array) -> Rows:
    """Returns the rows whose numbers are among the ascending `numbers`. Their positions there become their numbers."""
    rows = read()
    positions = np.searchsorted(numbers, rows.numbers)
    is_chosen = numbers.take(positions, mode="clip") == rows.numbers
    chosen = rows if is_chosen.all() else rows[is_chosen.nonzero()[0]]
    return Rows(_copy_if_sparse(chosen).data, positions[is_chosen])


def _copy_if_sparse(rows: Rows) -> Rows:
    """Copies rows that take only a small part of the memory which they hold, so that it can be freed."""
    data = rows.data
    if isinstance(data, Records):
        held_bytes = sum(buffer.nbytes for buffer in data.memory)
        if data.lengths.sum() < _MIN_UNCOPIED_FRACTION * held_bytes:
            data = data.copy()
    elif isinstance(data, WindowRows) and data.size_in_bytes() < _MIN_UNCOPIED_FRACTION * data.batch.nbytes:
        data = data.copy()
    elif isinstance(data, GroupedRows):
        data = replace(data, members=_copy_if_sparse(data.members))
    return Rows(data, rows.numbers)


def take_rows(chain: Chain, positions: Array) -> Chain:
    """Returns a chain with the rows at these positions of the first epoch."""
    return select_numbers(chain, order.row_numbers(chain.source, chain.ordering, 0, positions))


def select_numbers(chain: Chain, numbers: Array) -> Chain:
    """Returns a chain with the rows of the source that have these numbers, and with the same maps."""
    maps = tuple(
        replace(operation, draws=operation.draws.after_selection(numbers)) if operation.draws else operation
        for operation in chain.maps
    )
    source = chain.source
    if isinstance(source, Selection):
        numbers = source.numbers[numbers]
        source = source.base
    return Chain(Selection(source, numbers), maps, chain.origins | {"shard"} if chain.is_share else chain.origins)


def prepare_for_shuffle(chain: Chain) -> Chain:
    """Sorts an unsorted selection whose order a shuffle is about to replace, so that each block is read only once."""
    source = chain.source
    if chain.ordering or not isinstance(source, Selection) or source.is_sorted:
        return chain
    list_positions = np.argsort(source.numbers, kind="stable")
    return replace(select_numbers(chain, list_positions), list_positions=list_positions)
