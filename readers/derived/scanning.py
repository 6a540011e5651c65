"""Reads some columns of a chain once, as `filter`, `windows`, `pack` and `max_elements` must before an epoch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from readers.batching.chain import Chain
from readers.batching.order import Shuffle, Slice, contiguous_range
from readers.derived.base import find_cache
from readers.derived.selection import prepare_for_shuffle, take_rows
from readers.sources import pushdown
from readers.sources.base import RowDecoder, Rows
from seqcodecs.columns import Array, offsets_of
from seqcodecs.errors import UsageError
from seqcodecs.plan import Node
from seqcodecs.wire.records import group_by_size

T = TypeVar("T")

# The lengths of this much data are one entry of the cache. Other processes wait for an entry, but not for long.
_CACHED_PART_BYTES = 128 << 20


def require_fixed_rows(chain: Chain, name: str) -> None:
    """Checks that the chain has the same rows in every epoch and on every worker. `name` is the next operation."""
    if "mix" in chain.origins:
        raise UsageError(f"{name} cannot follow mix; apply it to the sources: seqrecords.mix([a.{name}(...), ...])")
    earlier = None
    if chain.is_share:
        earlier = "shard"
    elif chain.ordering and isinstance(chain.ordering[-1], Shuffle):
        earlier = "shuffle"
    elif any(operation.draws for operation in chain.maps):
        earlier = "map"
    if earlier:
        shown = "a map with a seed" if earlier == "map" else earlier
        raise UsageError(f"{name} cannot follow {shown}; call it first: data.{name}(...).{earlier}(...)")


def without_shuffles(chain: Chain) -> Chain:
    """Returns a chain with the same rows that has only slices, and so an order that does not depend on its columns."""
    return take_rows(chain, np.arange(chain.rows)) if chain.has_shuffle else chain


def first_row_of(chain: Chain) -> int:
    """Returns the number in the source of the first row of a chain without shuffles."""
    selected = contiguous_range(chain.source.rows, chain.ordering)
    assert selected
    return selected.start


def scan_columns(
    chain: Chain, columns: Sequence[str], name: str, inspect: Callable[[RowDecoder, Rows], T]
) -> Iterator[T]:
    """Calls `inspect` on the valid rows of a chain without shuffles, in the order that is fastest to read.

    The decoder that `inspect` gets has at least the top-level `columns`.
    """
    chain = _prepare(chain, columns)

    def inspect_and_count(rows: Rows) -> tuple[T, int]:
        if chain.list_positions is not None:
            rows = Rows(rows.data, chain.list_positions[rows.numbers])
        return inspect(chain.decoder, rows), len(rows)

    with _progress_bar(chain, name) as bar:
        for result, count in chain.stream(inspect_and_count, background=True):
            yield result
            bar.update(count)


def scan_lengths(
    chain: Chain, nodes: Sequence[Node], name: str, measure: Callable[[RowDecoder, Rows], Array]
) -> Iterator[tuple[Array, Array]]:
    """Yields the positions and the lengths of the valid rows of a chain without shuffles, some at a time.

    `measure` returns the length that all `nodes`, which are lists or strings, have in each row.
    """
    columns, first_row = list(dict.fromkeys(node.column for node in nodes)), first_row_of(chain)
    cache = find_cache(chain)
    if not cache:
        yield from scan_columns(chain, columns, name, lambda by, rows: (rows.numbers - first_row, measure(by, rows)))
        return
    chain = _prepare(chain, columns)
    # The layout and the types tell whether `shapes` has folded a list.
    key = repr(([(node.name, str(node.arrow)) for node in nodes], chain.decoder.spec.layout, chain.source.identity))

    def scan_part(start: int, stop: int) -> bytes:
        lengths = chain.then(Slice(start, stop)).stream(partial(measure, chain.decoder), background=True)
        return b"".join(some.astype("<i4").tobytes() for some in lengths)

    first_blocks = [part.start for part in group_by_size(chain.source.block_bytes, _CACHED_PART_BYTES)]
    edges = offsets_of(chain.source.block_rows)[[*first_blocks, -1]] - first_row
    with _progress_bar(chain, name) as bar:
        for start, stop in pairwise(np.unique(edges.clip(0, chain.rows)).tolist()):
            part_key = f"lengths {key} {first_row + start}:{first_row + stop}"
            lengths = np.frombuffer(cache.get(part_key, partial(scan_part, start, stop), lambda _: True), "<i4")
            positions = np.arange(start, stop) if chain.list_positions is None else chain.list_positions[start:stop]
            yield positions, lengths.astype(np.int64)
            bar.update(stop - start)


def _prepare(chain: Chain, columns: Sequence[str]) -> Chain:
    """Returns a chain that is faster to read. If its rows are in another order, it has `list_positions`."""
    chain = prepare_for_shuffle(replace(chain, list_positions=None))
    if chain.maps:  # A map may need any column.
        return chain
    return replace(chain, source=pushdown.project(chain.source, columns or chain.decoder.schema.names[:1]))


def _progress_bar(chain: Chain, name: str) -> Any:
    return tqdm(total=chain.rows, desc=name, unit=" rows", unit_scale=True, leave=False, disable=None)
