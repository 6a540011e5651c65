"""Converts a stream. The calling thread reads it, other threads encode it, and the records keep their order."""

from collections.abc import Callable, Iterator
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
from seqcodecs.wire.batches import regroup
from seqcodecs.wire.encoder import Encoded

from ..job.job import Job, Receipt, sum_receipts
from .inputs import Input, table_files_input
from .run import RowEncoder
from .shard_set import Destination, ShardSet
from .stream import NAME, Stream

_INTERRUPT_WAIT_SECONDS = 1


def write_stream(job: Job, stream: Stream, on_rows: Callable[[int], object]) -> Receipt:
    """Writes the stream as one part. When this raises an error, no thread writes any more."""
    threads = job.options.workers or cpu_count()
    shards = ShardSet(job, 0)
    scope = Scope()
    running: set[Future[int]] = set()
    last_turn: Future[Receipt] = Future()
    last_turn.set_result(Receipt())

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
            running.add(scope.submit(partial(_write_group, job, shards, group, first_row, previous_turn, last_turn)))
            first_row += sum(map(len, group))
        wait_until_fewer_than(1)
        return replace(last_turn.result(), shards=shards.close(threads))
    except BaseException as error:
        scope.cancelled = True
        scope.interrupted = isinstance(error, KeyboardInterrupt)
        futures.wait(running, _INTERRUPT_WAIT_SECONDS if scope.interrupted else None)
        shards.discard()
        raise


def _write_group(
    job: Job,
    shards: ShardSet,
    group: list[pa.RecordBatch],
    first_row: int,
    previous_turn: Future[Receipt],
    own_turn: Future[Receipt],
) -> int:
    """Encodes some batches, and adds their records to the shards after the previous group's. Returns their rows.

    The result of a turn is the sum of all receipts so far, or the error of the first group that failed.
    """
    try:
        routed: list[tuple[Destination, Encoded]] = []
        encoder = RowEncoder(job, 0, lambda destination, records: routed.append((destination, records)))
        try:
            for batch in group:
                encoder.add(batch, NAME, first_row + encoder.receipt.rows_read)
        finally:
            total = previous_turn.result()
        check_cancelled()
        full_shards = [shard for destination, records in routed for shard in shards.add(destination, records)]
        own_turn.set_result(sum_receipts([total, encoder.receipt]))
    except BaseException as error:
        own_turn.set_exception(error)
        raise
    for shard in full_shards:  # The next groups need not wait for compressing and uploading.
        shards.publish(shard)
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
