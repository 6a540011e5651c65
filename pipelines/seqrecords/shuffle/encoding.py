"""The stage before the exchange: encodes the input as runs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import pyarrow as pa

from seqcodecs.columns import Array
from seqcodecs.wire.encoder import Encoded
from seqrecords.commit.protocol import check_not_ended
from seqrecords.job.job import Job
from seqrecords.job.misfits import advising_on_casts
from seqrecords.shuffle.groups import Summary
from seqrecords.shuffle.order import Positions
from seqrecords.shuffle.runs import Run, RunBuffer
from seqrecords.tasks.engine import OnRows
from seqrecords.tasks.inputs import read_fragments
from seqrecords.tasks.plan import Part, Task
from seqrecords.tasks.run import RowEncoder, make_table_adder
from seqrecords.tasks.shard_set import Destination

PIECE_BYTES = 512 << 10  # The size of the runs that Spark and Beam move.

PlacedPart = tuple[Part, Positions]


class Collector:
    """Gives records their keys, counts them, and holds them."""

    def __init__(self, job: Job, positions: Positions) -> None:
        self._options = job.options
        self._positions = positions
        self.buffer = RunBuffer()
        self.summary = Summary()

    def add(self, destination: Destination, records: Encoded, numbers: Array) -> None:
        assert self._options.shuffle is not None
        keys = self._positions.keys(self._options.shuffle, numbers)
        run = Run.unsorted(destination, keys, records.data, records.offsets)
        self.summary.count(run, self._options)
        self.buffer.add(run)


class RunEncoder:
    """Encodes the rows of one part. Call `full_runs` after adding some to `rows`, and `close` at the end."""

    def __init__(self, job: Job, number: int, positions: Positions) -> None:
        self._job = job
        self._collector = Collector(job, positions)
        self.rows = RowEncoder(job, number, self._collector.add)

    def full_runs(self) -> Iterable[Run]:
        return self._collector.buffer.take() if self._collector.buffer.is_full else ()

    def close(self) -> Iterator[Run | Summary]:
        yield from self._collector.buffer.take()
        check_not_ended(self._job.output, self._job.work)
        yield Summary([self.rows.receipt], self._collector.summary.sizes)


def place_parts(tasks: Sequence[Task]) -> list[PlacedPart]:
    """Takes all tasks of a conversion."""
    parts = [part for task in tasks for part in task]
    *firsts, total = accumulate((part.rows for part in parts), initial=0)
    return [(part, Positions(first, part.rows, total)) for part, first in zip(parts, firsts, strict=True)]


def encode_part(job: Job, placed: PlacedPart, on_rows: OnRows = lambda rows: None) -> Iterator[Run | Summary]:
    part, positions = placed
    encoder = RunEncoder(job, part.number, positions)
    with advising_on_casts(job.options):
        for batch, origin, first_row in read_fragments(part.fragments, job.source_plan):
            encoder.rows.add(batch, origin, first_row)
            on_rows(len(batch))
            yield from encoder.full_runs()
    yield from encoder.close()


def encode_tables(job: Job, number: int, tables: Iterable[pa.RecordBatch], origin: str) -> Iterator[Run | Summary]:
    """Encodes tables that an engine has read by itself as one part. Their true positions are not known."""
    encoder = RunEncoder(job, number, Positions(number << 40))
    add_table = make_table_adder(job, encoder.rows.add, origin)
    for table in tables:
        add_table(table)
        yield from encoder.full_runs()
    yield from encoder.close()


def in_pieces(results: Iterable[Run | Summary]) -> Iterator[Run | Summary]:
    for result in results:
        yield from result.split(PIECE_BYTES) if isinstance(result, Run) else [result]
