"""Converts a stream. The calling thread reads it, other threads encode it, and the records keep their order."""

from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import pyarrow as pa

from readers.discovery.discover import Discovered
from readers.discovery.formats import IPC
from readers.sources.factory import LoadOptions, open_discovered
from readers.sources.table_files import TableFilesSource
from readers.storage.listing import File
from readers.storage.locations import locate
from readers.storage.upload import temporary_spool
from readers.threads import Scope, check_cancelled, cpu_count, wait_for_any
from seqcodecs.columns import Array
from seqcodecs.wire.batches import regroup
from seqcodecs.wire.encoder import Encoded
from seqrecords.job.job import Job, Receipt, sum_receipts
from seqrecords.tasks.inputs import Input, table_files_input
from seqrecords.tasks.run import RowEncoder
from seqrecords.tasks.shard_set import Destination, ShardSet
from seqrecords.tasks.stream import NAME, Stream

_INTERRUPT_WAIT_SECONDS = 1

AddRecords = Callable[[Destination, Encoded, Array], Iterable[Callable[[], object]]]
"""Takes records and the numbers of their rows, in order. Returns work for which the next records need not wait."""

_Turn = Future[tuple[Receipt, int]]
"""The sum of all receipts so far with the number of the next row, or the error of the first group that failed."""


def write_stream(job: Job, stream: Stream, on_rows: Callable[[int], object]) -> Receipt:
    """Writes the stream as one part."""
    shards = ShardSet(job, 0)

    def add(destination: Destination, records: Encoded, numbers: Array) -> list[Callable[[], object]]:
        return [partial(shards.publish, full_shard) for full_shard in shards.add(destination, records)]

    try:
        receipt = encode_stream(job, stream, add, on_rows)
        return replace(receipt, shards=shards.close(job.options.workers or cpu_count()))
    finally:
        shards.discard()


def encode_stream(job: Job, stream: Stream, add: AddRecords, on_rows: Callable[[int], object]) -> Receipt:
    """Returns a receipt without shards. When this raises an error, no thread writes any more."""
    threads = job.options.workers or cpu_count()
    scope = Scope()
    running: set[Future[int]] = set()
    last_turn: _Turn = Future()
    last_turn.set_result((Receipt(), 0))

    def wait_until_fewer_than(count: int) -> None:
        while len(running) >= count:
            done = wait_for_any(running)
            assert done
            running.remove(done)
            on_rows(done.result())

    try:
        first_row = 0
        # With --bad-rows, batches are not cast yet, so they may differ in their types.
        runs = groupby(stream.batches(job.source_plan), lambda batch: batch.schema)
        for group in chain.from_iterable(regroup(run) for _, run in runs):
            wait_until_fewer_than(threads)
            previous_turn, last_turn = last_turn, Future()
            running.add(scope.submit(partial(_write_group, job, add, group, first_row, previous_turn, last_turn)))
            first_row += sum(map(len, group))
        wait_until_fewer_than(1)
        return last_turn.result()[0]
    except BaseException as error:
        scope.cancelled = True
        scope.interrupted = isinstance(error, KeyboardInterrupt)
        futures.wait(running, _INTERRUPT_WAIT_SECONDS if scope.interrupted else None)
        raise


def _write_group(
    job: Job, add: AddRecords, group: list[pa.RecordBatch], first_row: int, previous_turn: _Turn, own_turn: _Turn
) -> int:
    """Encodes some batches, and adds their records after the previous group's. Returns their rows."""
    try:
        routed: list[tuple[Destination, Encoded, Array]] = []
        encoder = RowEncoder(job, 0, lambda *route: routed.append(route))
        try:
            for batch in group:
                encoder.add(batch, NAME, first_row + encoder.receipt.rows_read)
        finally:
            total, first = previous_turn.result()
        check_cancelled()
        later = [work for folder, records, numbers in routed for work in add(folder, records, first + numbers)]
        own_turn.set_result((sum_receipts([total, encoder.receipt]), first + encoder.next_number))
    except BaseException as error:
        own_turn.set_exception(error)
        raise
    for work in later:
        work()
    return encoder.receipt.rows_read


@contextmanager
def spool_stream(job: Job, stream: Stream) -> Iterator[Input]:
    """Saves the stream in a temporary Arrow file, for a conversion that must count its rows."""
    with temporary_spool(job.work) as spool:
        (location,) = locate([spool])
        with location.translate_errors("write"):
            writer = pa.ipc.new_stream(spool, stream.schema)
        with writer:
            for batch in chain.from_iterable(regroup(stream.batches(replace(job.source_plan, casts_later=False)))):
                with location.translate_errors("write"):
                    writer.write(pa.concat_batches([batch]))  # pyarrow 19 writes wrong offsets for some slices.
        file = File(replace(location, display_path=NAME), location.stamp().size)
        source = open_discovered(Discovered(files=[file], table_format=IPC), LoadOptions())
        assert isinstance(source, TableFilesSource)
        yield replace(table_files_input(source, []), schema=stream.schema, files=None)
