"""A source that has a row for each window of the lists in another source's rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.derived.base import Measured, identity_of
from readers.derived.scanning import first_row_of, require_fixed_rows, scan_lengths, without_shuffles
from readers.derived.window_rows import Windowing, WindowRows, decode_batch, find_lists
from readers.sources.base import RowDecoder, Rows
from readers.sources.decoders import ArrowDecoder
from readers.threads import lazy_property
from seqcodecs import Error, Spec
from seqcodecs.columns import Array, Columns, concatenate_ranges
from seqcodecs.errors import MismatchError
from seqcodecs.plan import Plan, make_plan
from seqcodecs.profile import Profile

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
    source = Windows(Chain(chain.source, tuple(chain.maps)), first_row_of(chain), windowing, offsets)
    return Chain(source, origins=chain.origins)


@dataclass(frozen=True, eq=False)
class _WindowDecoder(ArrowDecoder):
    """Cuts WindowRows out of their rows, and decodes them."""

    base: RowDecoder
    windowing: Windowing
    rows: int

    @lazy_property
    def spec(self) -> Spec:
        spec, windowing, known = self.base.spec, self.windowing, self.base.spec.profile
        list_ids = {(name, 0) for name in windowing.lists}
        lengths = known.lengths | dict.fromkeys(list_ids, None if windowing.keep_short else windowing.size)
        profile = Profile(lengths, known.nulls if windowing.keep_short else known.nulls - list_ids, known.categories)
        schema = pa.schema(windowing.change_fields(spec.schema, lambda other: other))
        return replace(spec, schema=schema, profile=profile, rows=self.rows, shards=())

    @lazy_property
    def plan(self) -> Plan:
        return make_plan(self.spec.schema)

    def empty_rows(self) -> Rows:
        empty = super().empty_rows()
        return Rows(WindowRows(self.windowing, empty.data, empty.numbers, empty.numbers, empty.numbers), empty.numbers)

    def columns(self, rows: Rows, view: Spec) -> Columns:
        return super().columns(_cut(rows, view.schema.names), view)

    def table(self, rows: Rows) -> pa.Table:
        return super().table(_cut(rows, self.schema.names))

    def remedy(self, error: MismatchError) -> str:
        return self.base.remedy(error)


def _cut(rows: Rows, columns: Sequence[str]) -> Rows:
    assert isinstance(rows.data, WindowRows)
    return Rows(rows.data.cut(columns), rows.numbers)


@dataclass(frozen=True, eq=False)
class Windows(Measured):
    """The windows of a range of rows. A block has the windows of one block of the base.

    A row is decoded once, when it is read. Its windows refer to it, and are copied only when they are decoded.
    """

    windowing: Windowing
    group_offsets: Array  # The number of each row's first window, followed by the total number of windows.

    @lazy_property
    def decoder(self) -> _WindowDecoder:
        return _WindowDecoder(self.base.decoder, self.windowing, self.rows)

    @property
    def rows(self) -> int:
        return int(self.group_offsets[-1])

    @lazy_property
    def _block_sizes(self) -> tuple[Array, Array]:
        counts = np.diff(self.group_offsets.take(self._base_offsets - self.first_row, mode="clip"))
        return counts[counts > 0], self.base.source.block_bytes[counts > 0] + _BYTES_PER_WINDOW * counts[counts > 0]

    @lazy_property
    def identity(self) -> str:
        text = f"{self.windowing} {self.base.source.identity} {self.first_row}"
        return identity_of(text, self.group_offsets.astype("<i8", copy=False))

    @property
    def sends_requests(self) -> bool:
        return self.base.source.sends_requests

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        starts, stops = self._row_ranges(spans)
        first_rows, last_rows = self._row_of(starts), self._row_of(stops - 1)
        base_blocks = np.searchsorted(self._base_offsets, self.first_row + first_rows, "right") - 1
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
        mapped = self._apply_maps(base_rows)
        with self.base.locate_errors(mapped):
            batch = decode_batch(self.base.decoder, mapped, self.decoder.concat_plan)
            lengths = self.windowing.measure(pa.Table.from_batches([batch]))
        if not np.array_equal(self.windowing.count(lengths), self.group_offsets[rows + 1] - self.group_offsets[rows]):
            raise Error("a map gave lists of other lengths than when they were measured; it must be deterministic")
        numbers = concatenate_ranges(starts, counts)
        list_starts = (numbers - np.repeat(self.group_offsets[rows], counts)) * self.windowing.stride
        window_bytes = self.windowing.window_bytes(batch, lengths)
        batch_rows = np.repeat(np.arange(len(batch)), counts)
        return Rows(WindowRows(self.windowing, batch, window_bytes, batch_rows, list_starts), numbers)

    def project(self, columns: Sequence[str]) -> Self:
        return self._with_columns([*columns, *self.windowing.columns_in(self.decoder.plan)])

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
