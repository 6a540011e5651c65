"""A source that has a row for each window of the lists in another source's rows."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.derived.scanning import (
    find_cache,
    first_row_of,
    require_fixed_rows,
    require_undamaged,
    scan_lengths,
    without_shuffles,
)
from readers.derived.window_rows import Windowing, WindowRows, decode_batch, find_lists, windowed_spec
from readers.sources import pushdown
from readers.sources.base import RowDecoder, Rows, merge_adjacent_spans
from readers.sources.decoders import ArrowDecoder
from readers.storage.cache import Cache
from readers.tfrecord.shards import DamagePolicy
from readers.threads import lazy_property
from seqcodecs import Error, Spec
from seqcodecs.columns import Array, Columns, concatenate_ranges, offsets_of
from seqcodecs.errors import MismatchError
from seqcodecs.plan import Plan, make_plan

_BYTES_PER_WINDOW = 24  # A window is three numbers until it is decoded. Shuffles depend on this value.


def cut_windows(chain: Chain, columns: list[str], size: int, stride: int, keep_short: bool) -> Chain:
    require_fixed_rows(chain, "windows")
    plan = make_plan(chain.decoder.schema)
    lists = find_lists(plan, columns, "windows")
    windowing = Windowing(tuple(node.name for node in lists), size, stride, keep_short)
    chain = without_shuffles(chain)
    offsets = np.zeros(chain.rows + 1, np.int64)  # A damaged record keeps its count of 0.
    for positions, lengths in scan_lengths(chain, lists, "windows", windowing.measure_rows):
        offsets[positions + 1] = windowing.count(lengths)
    np.cumsum(offsets, out=offsets)
    source = Windows(Chain(chain.source, tuple(chain.maps)), windowing, first_row_of(chain), offsets)
    return Chain(source, origins=chain.origins)


@dataclass(frozen=True, eq=False)
class _WindowDecoder(ArrowDecoder):
    """Cuts WindowRows out of their rows, and decodes them."""

    base: RowDecoder
    windowing: Windowing
    rows: int

    @lazy_property
    def spec(self) -> Spec:
        return replace(windowed_spec(self.base.spec, self.windowing), rows=self.rows)

    @lazy_property
    def plan(self) -> Plan:
        return make_plan(self.spec.schema)

    def empty_rows(self) -> Rows:
        empty = super().empty_rows()
        return Rows(WindowRows(self.windowing, empty.data, empty.numbers, empty.numbers, empty.numbers), empty.numbers)

    def columns(self, rows: Rows, view: Spec) -> Columns:
        return super().columns(self._cut(rows, view.schema.names), view)

    def table(self, rows: Rows) -> pa.Table:
        return super().table(self._cut(rows, self.schema.names))

    def _cut(self, rows: Rows, columns: Sequence[str]) -> Rows:
        assert isinstance(rows.data, WindowRows)
        return Rows(rows.data.cut(columns), rows.numbers)

    def remedy(self, error: MismatchError) -> str:
        return self.base.remedy(error)


@dataclass(frozen=True, eq=False)
class Windows:
    """The windows of a range of rows. A block has the windows of one block of the base.

    A row is decoded once, when it is read. Its windows refer to it, and are copied only when they are decoded.
    """

    base: Chain  # It has maps, but no ordering.
    windowing: Windowing
    first_row: int  # The number of the first row of the range in the base.
    group_offsets: Array  # The number of each row's first window, followed by the total number of windows.

    @lazy_property
    def decoder(self) -> _WindowDecoder:
        return _WindowDecoder(self.base.decoder, self.windowing, self.rows)

    @property
    def rows(self) -> int:
        return int(self.group_offsets[-1])

    @lazy_property
    def _base_offsets(self) -> Array:
        return offsets_of(self.base.source.block_rows)

    @lazy_property
    def _windows_by_base_block(self) -> Array:
        return np.diff(self.group_offsets.take(self._base_offsets - self.first_row, mode="clip"))

    @lazy_property
    def block_rows(self) -> Array:
        return self._windows_by_base_block[self._windows_by_base_block > 0]

    @lazy_property
    def block_bytes(self) -> Array:
        return self.base.source.block_bytes[self._windows_by_base_block > 0] + _BYTES_PER_WINDOW * self.block_rows

    @lazy_property
    def identity(self) -> str:
        digest = hashlib.sha256(f"{self.windowing} {self.base.source.identity} {self.first_row}".encode())
        digest.update(np.ascontiguousarray(self.group_offsets, "<i8").data)
        return digest.hexdigest()

    @property
    def sends_requests(self) -> bool:
        return self.base.source.sends_requests

    @property
    def damage(self) -> DamagePolicy:
        return self.base.source.damage

    @property
    def cache(self) -> Cache | None:
        return find_cache(self.base)

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        blocks, starts, stops = merge_adjacent_spans(spans).T
        block_starts = offsets_of(self.block_rows)[blocks]
        starts, stops = block_starts + starts, block_starts + stops
        first_rows, last_rows = (self._row_of(numbers) for numbers in (starts, stops - 1))
        base_blocks = np.flatnonzero(self._windows_by_base_block)[blocks]
        shifts = self.first_row - self._base_offsets[base_blocks]
        base_spans = np.column_stack([base_blocks, first_rows + shifts, last_rows + 1 + shifts])
        for group in _without_shared_rows(first_rows, last_rows):
            by_start = group.start + np.argsort(starts[group])
            wanted = _Wanted(first_rows[by_start], starts[by_start], stops[by_start])
            for read in self.base.source.scan(base_spans[group]):
                yield partial(self._read, read, wanted)

    def _row_of(self, numbers: Array) -> Array:
        """Returns the row of each window, counted from `first_row`."""
        return np.searchsorted(self.group_offsets, numbers.astype(self.group_offsets.dtype), "right") - 1

    def _read(self, read: Callable[[], Rows], wanted: "_Wanted") -> Rows:
        base_rows = read()
        rows = base_rows.numbers - self.first_row
        span = np.searchsorted(wanted.first_rows, rows, "right") - 1
        starts = np.maximum(self.group_offsets[rows], wanted.starts[span])
        counts = np.minimum(self.group_offsets[rows + 1], wanted.stops[span]) - starts
        if not counts.any():
            return self.decoder.empty_rows()
        if not counts.all():
            used = counts.nonzero()[0]
            base_rows, rows, starts, counts = base_rows[used], rows[used], starts[used], counts[used]
        batch, lengths = self._decode(base_rows)
        if not np.array_equal(self.windowing.count(lengths), self.group_offsets[rows + 1] - self.group_offsets[rows]):
            raise Error("a map gave lists of other lengths than when they were measured; it must be deterministic")
        numbers = concatenate_ranges(starts, counts)
        list_starts = (numbers - np.repeat(self.group_offsets[rows], counts)) * self.windowing.stride
        window_bytes = self.windowing.window_bytes(batch, lengths)
        batch_rows = np.repeat(np.arange(len(batch)), counts)
        return Rows(WindowRows(self.windowing, batch, window_bytes, batch_rows, list_starts), numbers)

    def _decode(self, rows: Rows) -> tuple[pa.RecordBatch, Array]:
        """Returns the rows after the maps, and the length of the lists in each row."""
        require_undamaged(self.base, rows)
        with self.base.locate_errors(rows):
            batch = decode_batch(self.base.decoder, self.base.apply_maps(rows), self.decoder.concat_plan)
            return batch, self.windowing.measure(pa.Table.from_batches([batch]))

    def project(self, columns: Sequence[str]) -> Self:
        if self.base.maps:
            return self
        list_columns = [self.decoder.plan.nodes_named(name)[0].column for name in self.windowing.lists]
        projected = pushdown.project(self.base.source, list(dict.fromkeys([*columns, *list_columns])))
        return replace(self, base=Chain(projected))

    def locate_row(self, number: int) -> str:
        (row,) = self._row_of(np.array([number]))
        return f"{self.base.source.locate_row(self.first_row + int(row))}, window {number - self.group_offsets[row]}"


@dataclass(frozen=True)
class _Wanted:
    """The windows `start:stop` of each span that a scan reads, in ascending order, and the first row of each span."""

    first_rows: Array
    starts: Array
    stops: Array


def _without_shared_rows(first_rows: Array, last_rows: Array) -> Iterator[slice]:
    """Divides spans into groups in which no two spans have windows of the same row."""
    start = 0
    seen: set[int] = set()
    for i, edge_rows in enumerate(zip(first_rows.tolist(), last_rows.tolist(), strict=True)):
        if not seen.isdisjoint(edge_rows):
            yield slice(start, i)
            start = i
            seen = set()
        seen.update(edge_rows)
    yield slice(start, len(first_rows))
