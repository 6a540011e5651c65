"""Divides the rows into parts, and tallies the named leaves in them. This is the work that an engine runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from readers.batching import order
from readers.batching.chain import Chain
from readers.derived.scanning import without_shuffles
from readers.derived.selection import prepare_for_shuffle
from readers.sources import pushdown
from readers.sources.base import Rows
from seqcodecs import Spec
from seqcodecs.columns import Array, Columns, offsets_of
from seqcodecs.errors import ShapeError
from seqcodecs.plan import Node
from seqcodecs.profile import Profile
from seqrecords.tally.counts import Counts, ValueCounter, valid_values
from seqrecords.tally.moments import MomentsBuilder, MomentsTree


@dataclass
class Tally:
    """What was found in some parts. Each mapping is keyed by the name of a leaf."""

    rows: int = 0
    entries: Counter[str] = field(default_factory=Counter)  # These include the nulls.
    counts: dict[str, Counts] = field(default_factory=dict)
    # These are keyed by the name and the width, which is None for all values together.
    moments: defaultdict[tuple[str, int | None], MomentsTree] = field(default_factory=lambda: defaultdict(MomentsTree))
    # For a leaf whose width the spec cannot give: each length of its innermost lists, or None for several.
    lengths: defaultdict[str, set[int | None]] = field(default_factory=lambda: defaultdict(set))

    def found_width(self, name: str) -> int | None:
        """Returns the length of the leaf's innermost lists, if all that are not null have the same."""
        return next(iter(self.lengths[name])) if len(self.lengths[name]) == 1 else None


def in_storage_order(chain: Chain, columns: Sequence[str]) -> Chain:
    """Returns a chain with the rows of the first epoch and no shuffle, which reads only these top-level columns."""
    ordering = list(chain.ordering)
    while ordering and isinstance(ordering[-1], order.Shuffle):  # It does not change which rows there are.
        ordering.pop()
    chain = prepare_for_shuffle(without_shuffles(replace(chain, operations=(*ordering, *chain.maps))))
    # A map may need any column.
    return chain if chain.maps else replace(chain, source=pushdown.project(chain.source, columns))


@dataclass(frozen=True)
class Scan:
    """One pass over a chain. It can be pickled, and its tasks can run anywhere and be merged in any order."""

    chain: Chain  # It has no ordering.
    edges: Sequence[int]  # The first row of each part, and then the end of the last part.
    view: Spec  # The spec of only the named leaves.
    value_types: Mapping[str, pa.DataType]  # The leaves to count, with the type of their vocabulary's values.
    widths: Mapping[str, int | None]  # The leaves to measure, with the width that the spec gives.
    nullable_lists: Collection[str]  # Those whose innermost lists may be null, so that only the data has the width.

    @property
    def parts(self) -> int:
        return len(self.edges) - 1

    def run(self, parts: range, on_rows: Callable[[int], object]) -> Tally:
        tally = Tally()
        counters = self._make_counters()
        for part in parts:
            builders: dict[tuple[str, int | None], MomentsBuilder] = {}
            chain = self.chain.then(order.Slice(self.edges[part], self.edges[part + 1]))
            for columns in chain.stream(self._decode):
                for leaf in columns.plan.leaves:
                    column = columns.nodes[leaf.index]
                    tally.entries[leaf.name] += columns.entries(leaf)
                    if leaf.name in counters:
                        counters[leaf.name].add_values(valid_values(column, self.value_types[leaf.name]))
                        continue
                    # A null keeps its position in the width. Like any NaN, it is left out of the figures.
                    values = column.values if column.nulls is None else np.where(column.nulls, np.nan, column.values)
                    for width in self._possible_widths(columns, leaf, tally):
                        builders.setdefault((leaf.name, width), MomentsBuilder(width or 1)).add(values)
                tally.rows += columns.rows
                on_rows(columns.rows)
            for key, builder in builders.items():
                tally.moments[key].add(part, builder.finish())
        tally.counts = {name: counter.table() for name, counter in counters.items()}
        return tally

    def _decode(self, rows: Rows) -> Columns:
        columns = self.chain.decoder.columns(rows, self.view)
        for leaf in columns.plan.leaves:
            if width := self.widths.get(leaf.name):
                lists, lengths, entries = _innermost_lists(columns, leaf)
                if (lengths != width).any():
                    wrong = int((lengths != width).argmax())
                    cause = f"a list has {lengths[wrong]} elements, where the shape says {width}"
                    raise ShapeError(columns.row_of(lists, entries[wrong]), leaf.name, cause, lists.depth)
        return columns

    def _possible_widths(self, columns: Columns, leaf: Node, tally: Tally) -> set[int | None]:
        """Returns the widths with which to measure the leaf. Adds the lengths of its lists to the tally."""
        if leaf.name not in self.nullable_lists:
            return {self.widths[leaf.name]}
        _, lengths, _ = _innermost_lists(columns, leaf)
        if not len(lengths):
            return {None}
        tally.lengths[leaf.name].add(int(lengths[0]) if 0 < lengths.min() == lengths.max() else None)
        return {None, tally.found_width(leaf.name)}

    def merge(self, tallies: Iterable[Tally]) -> Tally:
        total = Tally()
        counters = self._make_counters()
        for tally in tallies:
            total.rows += tally.rows
            total.entries += tally.entries
            for name, table in tally.counts.items():
                counters[name].add_table(table)
            for key, tree in tally.moments.items():
                total.moments[key].update(tree)
            for name, lengths in tally.lengths.items():
                total.lengths[name] |= lengths
        total.counts = {name: counter.table() for name, counter in counters.items()}
        return total

    def _make_counters(self) -> dict[str, ValueCounter]:
        return {name: ValueCounter(name, type_, len(self.value_types)) for name, type_ in self.value_types.items()}


def _innermost_lists(columns: Columns, leaf: Node) -> tuple[Node, Array, Array]:
    """Returns their node, and the lengths and the positions of those that are not null."""
    node = columns.plan.nodes[leaf.lists[-1]]
    _, offsets, _, nulls = columns.nodes[node.index]
    entries = np.arange(len(offsets) - 1) if nulls is None else np.flatnonzero(~nulls)
    return node, np.diff(offsets)[entries], entries


def plan_scan(chain: Chain, value_types: Mapping[str, pa.DataType], widths: Mapping[str, int | None]) -> Scan:
    """Takes a result of `in_storage_order`."""
    view = chain.decoder.spec.view([*value_types, *widths])
    in_lists = [leaf for leaf in view.plan.leaves if leaf.depth and leaf.name in widths]
    nullable = {leaf.name for leaf in in_lists if view.plan.nodes[leaf.lists[-1]].id in view.profile.nulls}
    # The scan checks the widths. A spec that comes from a sample may miss other lengths and nulls, which do no harm.
    profile = Profile(dict.fromkeys(view.profile.lengths), {node.id for node in view.plan.nodes})
    view = replace(view, profile=profile, shards=())
    return Scan(replace(chain, operations=tuple(chain.maps)), _divide(chain), view, value_types, widths, nullable)


def _divide(chain: Chain) -> list[int]:
    """Returns the edges of the parts. They depend only on the rows of the blocks, and so do the figures."""
    selected = order.contiguous_range(chain.source.rows, chain.ordering)
    assert selected
    if not chain.rows:
        return [0]
    block_edges = np.unique(offsets_of(chain.source.block_rows).clip(selected.start, selected.stop))
    # More data gets more parts, for more workers, and also larger ones, as each has a fixed cost.
    parts = 4 * math.isqrt(len(block_edges) - 1)
    even_edges = [selected.start + chain.rows * part // parts for part in range(parts + 1)]
    return np.unique(block_edges[np.searchsorted(block_edges, even_edges)]).tolist()
