"""A source in which the rows of several chains take turns."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from fractions import Fraction
from functools import cache, partial
from numbers import Real

import numpy as np

from readers.batching import order
from readers.batching.chain import Chain, Segment, Segments
from readers.derived.base import Derived, identity_of
from readers.derived.mixed_rows import MixDecoder, MixedRows
from readers.sources.base import Rebatcher, Rows, merge_adjacent_spans
from readers.tfrecord.shards import DamagePolicy
from readers.threads import ThreadGroup, lazy_property
from seqcodecs import _native
from seqcodecs.columns import Array
from seqcodecs.errors import UsageError

_MAX_SOURCES = 4096
_MAX_ROWS = 10**15
_MAX_TURNS_PER_CALL = 1 << 16  # A native call cannot be interrupted.
_CHUNK_BYTES = 8 << 20
_MAX_SEGMENTS_AHEAD = 256
_MAX_RANGES_AHEAD = 4096
# The weights and the blocks are hashed for resume states, so these three values must never change.
_WEIGHT_SCALE = 2**48
_MIN_BLOCK_ROWS = 4096
_MAX_BLOCKS = 1 << 16


def mix_chains(chains: Sequence[Chain], weights: Sequence[float] | None, rows: int | None) -> Chain:
    if len(chains) > _MAX_SOURCES:
        raise UsageError(f"a mix has at most {_MAX_SOURCES} sources, not {len(chains)}")
    for i, chain in enumerate(chains):
        if chain.is_share:
            raise UsageError(
                f"source {i} of the mix is a share; shard the mix instead: seqrecords.mix([...]).shard(...)"
            )
        if not chain.rows:
            raise UsageError(f"source {i} of the mix has no rows; leave it out")
    if rows and rows > _MAX_ROWS:
        raise UsageError(f"a mix has at most {_MAX_ROWS:,} rows in an epoch; for more, use batches(..., epochs=None)")
    lengths = [chain.rows for chain in chains]
    turns = Turns(lengths if weights is None else _check_weights(weights, len(chains)))
    source = Mix(tuple(chains), turns, rows or sum(lengths))
    _ = source.decoder.spec  # Schemas that cannot be merged are refused now.
    return MixChain(source, origins=frozenset({"mix"}))


def _check_weights(weights: Sequence[float], count: int) -> list[float]:
    numbers = list(weights) if isinstance(weights, Sequence | np.ndarray) else []
    are_valid = all(isinstance(number, Real) and 0 <= number < math.inf for number in numbers)
    if len(numbers) != count or not are_valid or not any(numbers):
        raise UsageError(f"weights has {count} numbers of at least 0, which are not all 0, and is not {weights!r}")
    return [float(number) for number in numbers]


class Turns:
    """Decides which source gives each row. The rule is Tijdeman's, and docs/orders.md describes it.

    A resumed run must get the same order in every later release, so never change the rule or the rounding.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        fractions = [Fraction(weight) for weight in weights]
        total = sum(fractions)
        self.weights = [math.floor(fraction / total * _WEIGHT_SCALE) for fraction in fractions]

    def counts_before(self, position: int) -> list[int]:
        """Returns how many of the first `position` rows each source gives."""
        credits = self.credits_at(position).tolist()
        total = sum(self.weights)
        return [(position * weight - credit) // total for weight, credit in zip(self.weights, credits, strict=True)]

    def credits_at(self, position: int) -> Array:
        """Returns the state from which `take` goes on at `position`.

        The position fixes each credit, except for whether the source has had its current turn yet. The rule serves
        the earliest deadline first, so a wrong guess about that has no effect once all those deadlines have passed.
        They pass within one period of the rarest source. So this starts that much earlier, with a guess.
        """
        total = sum(self.weights)
        start = max(position - total // min(filter(None, self.weights)) - 1, 0)
        guess = [start * weight % total for weight in self.weights]
        credits = np.array(guess, np.int64)
        credits[np.argsort(-credits)[: sum(guess) // total]] -= total  # Credits always add up to 0.
        for passed in range(start, position, _MAX_TURNS_PER_CALL):
            self.take(credits, min(position - passed, _MAX_TURNS_PER_CALL))
        return credits

    def take(self, credits: Array, count: int) -> Array:
        """Returns the sources of the next `count` rows, and updates `credits`."""
        return np.frombuffer(_native.take_turns(np.array(self.weights, np.int64), credits, count), np.uint16)


@dataclass(frozen=True, eq=False)
class Mix(Derived):
    """The turns are the same in each epoch. A row's number is its position, plus `rows` for each earlier epoch.

    `scan` gives the first epoch. Its blocks are equal ranges of rows, so that a list of rows can skip most of them.
    """

    chains: tuple[Chain, ...]
    turns: Turns
    rows: int
    group_offsets = None
    sends_requests = False  # The chains read in their own threads.

    @lazy_property
    def decoder(self) -> MixDecoder:
        return MixDecoder(self.chains, np.array(self.turns.weights) / sum(self.turns.weights), self.rows)

    @lazy_property
    def _block_sizes(self) -> tuple[Array, Array]:
        size = max(-(-self.rows // _MAX_BLOCKS), _MIN_BLOCK_ROWS)
        rows = np.diff(np.append(np.arange(0, self.rows, size), self.rows))
        return rows, np.ceil(np.minimum(rows * self.decoder.row_bytes, 2**62 // _MAX_BLOCKS)).astype(np.int64)

    @lazy_property
    def identity(self) -> str:
        sources = [
            (chain.data_digest(), [astuple(operation) for operation in chain.ordering], order.describe(chain.ordering))
            for chain in self.chains
        ]
        return identity_of(repr((sources, self.turns.weights, self.rows)))

    @property
    def damage(self) -> DamagePolicy:
        """A copy that combines the policies of the chains."""
        policies = list({id(policy := chain.source.damage): policy for chain in self.chains}.values())
        skipped = {number * len(policies) + i for i, policy in enumerate(policies) for number in list(policy.skipped)}
        return DamagePolicy(any(policy.skip for policy in policies), skipped)

    def scan(self, spans: Array) -> Iterator[Callable[[], Rows]]:
        starts, stops = self._row_ranges(spans)
        ranges = merge_adjacent_spans(np.column_stack([np.zeros_like(starts), starts, stops]))
        # The segments of one `read` must be in ascending order.
        for ascending in np.split(ranges, np.flatnonzero(ranges[1:, 1] < ranges[:-1, 2]) + 1):
            segments = [Segment(0, start, stop) for _, start, stop in ascending.tolist()]
            with ThreadGroup() as thread_group:
                for rows in self.read(partial(iter, segments), thread_group):
                    yield partial(Rows.join, [rows])  # The rows are already read, so this only returns them.

    def read(self, segments: Segments, thread_group: ThreadGroup | None) -> Iterator[Rows]:
        counts_before = cache(self.turns.counts_before)

        def consumed(epoch: int, position: int) -> list[int]:
            """Returns how many rows each chain has given before a position of an epoch."""
            per_epoch = counts_before(self.rows) if epoch else [0] * len(self.chains)
            return [epoch * total + count for total, count in zip(per_epoch, counts_before(position), strict=True)]

        def read_chain(i: int) -> Iterator[Rows]:
            ranges = (
                range(consumed(epoch, start)[i], consumed(epoch, stop)[i]) for epoch, start, stop, _ in segments()
            )
            for own_segments in _own_segments(ranges, self.chains[i].rows):
                yield from self.chains[i].read(partial(iter, own_segments), thread_group)

        rebatchers = [Rebatcher(read_chain(i)) for i in range(len(self.chains))]
        chunk_rows = max(int(_CHUNK_BYTES // self.decoder.row_bytes), 1)
        for epoch, start, stop, _ in segments():
            given = consumed(epoch, start)
            credits = self.turns.credits_at(start)
            for chunk_start in range(start, stop, chunk_rows):
                sources = self.turns.take(credits, min(chunk_rows, stop - chunk_start))
                parts, epochs = [], []
                for i, count in enumerate(np.bincount(sources, minlength=len(self.chains)).tolist()):
                    parts.append(Rows.join(rebatchers[i].take(count) or [self.chains[i].source.decoder.empty_rows()]))
                    epochs.append(np.arange(given[i], given[i] + count) // self.chains[i].rows)
                    given[i] += count
                yield Rows(MixedRows(sources, parts, epochs), epoch * self.rows + chunk_start + np.arange(len(sources)))

    def locate_row(self, number: int) -> str:
        epoch, position = divmod(number, self.rows)
        (i,) = self.turns.take(self.turns.credits_at(position), 1).tolist()
        given = epoch * self.turns.counts_before(self.rows)[i] + self.turns.counts_before(position)[i]
        chain = self.chains[i]
        return chain.source.locate_row(chain.row_number(*divmod(given, chain.rows)))


def _own_segments(ranges: Iterator[range], rows: int) -> Iterator[list[Segment]]:
    """Turns ranges of a chain's endless rows into lists of its segments.

    A list ends at an empty range, because there may be only empty ones from there on.
    """
    segments: list[Segment] = []
    for count, numbers in enumerate(ranges, 1):
        for epoch in range(numbers.start // rows, -(-numbers.stop // rows)) if numbers else ():
            start, stop = max(numbers.start - epoch * rows, 0), min(numbers.stop - epoch * rows, rows)
            if segments and (segments[-1].epoch, segments[-1].stop) == (epoch, start):
                start = segments.pop().start
            segments.append(Segment(epoch, start, stop))
            if len(segments) > _MAX_SEGMENTS_AHEAD:
                yield segments
                segments = []
        if segments and (not numbers or count % _MAX_RANGES_AHEAD == 0):
            yield segments
            segments = []
    if segments:
        yield segments


class MixChain(Chain):
    """The chain of a Mix. It has no shuffles, and its source has other rows in each epoch."""

    source: Mix

    @property
    def shuffle_seeds(self) -> list[int]:
        return [seed for chain in self.source.chains for seed in chain.shuffle_seeds]

    @property
    def is_shuffled(self) -> bool:
        return not self._is_sliced and any(chain.is_shuffled for chain in self.source.chains)

    @property
    def differs_by_epoch(self) -> bool:
        return not self._is_sliced or super().differs_by_epoch

    @property
    def _is_sliced(self) -> bool:
        """Whether a slice keeps the rows of the first epoch."""
        return any(isinstance(operation, order.Slice) for operation in self.ordering)

    def read(self, segments: Segments, thread_group: ThreadGroup | None) -> Iterator[Rows]:
        return self.source.read(lambda: map(self._in_source, segments()), thread_group)

    def row_number(self, epoch: int, position: int) -> int:
        epoch, start, _, _ = self._in_source(Segment(epoch, position, position + 1))
        return epoch * self.source.rows + start

    def _in_source(self, segment: Segment) -> Segment:
        selected = order.contiguous_range(self.source.rows, self.ordering_for(segment.share))
        assert selected
        epoch = 0 if self._is_sliced else segment.epoch
        return Segment(epoch, selected.start + segment.start, selected.start + segment.stop)
