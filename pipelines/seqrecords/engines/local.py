"""The local engine. Its tasks run in parallel on threads, because decoding and encoding release the GIL."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from readers.threads import check_cancelled, cpu_count, parallel_map
from seqcodecs.columns import Array
from seqcodecs.wire.encoder import Encoded
from seqrecords.job.job import Job, Receipt
from seqrecords.shuffle.encoding import Collector, PlacedPart, encode_part, place_parts
from seqrecords.shuffle.groups import Group, Groups, Summary
from seqrecords.shuffle.order import Positions
from seqrecords.shuffle.spill import Spill
from seqrecords.shuffle.writing import combine_receipts, write_group
from seqrecords.tasks.engine import DeferredJob, OnRows, T, Work, join_lists
from seqrecords.tasks.plan import Task
from seqrecords.tasks.shard_set import Destination
from seqrecords.tasks.stream import Stream
from seqrecords.tasks.stream_writer import encode_stream


@dataclass
class LocalEngine:
    workers: int | None
    deferred: DeferredJob | None = None

    def slots(self) -> int:
        return self.workers or cpu_count()

    def run(self, work: Work[T], tasks: Sequence[Any], on_rows: OnRows) -> T:
        progress_lock = threading.Lock()

        def report_rows(rows: int) -> None:
            check_cancelled()
            with progress_lock:
                on_rows(rows)

        return work.merge(parallel_map(lambda task: work.run(task, report_rows), tasks, self.slots()))

    def shuffle(self, job: Job, tasks: Sequence[Task], on_rows: OnRows) -> list[Receipt]:
        summary, summary_lock = Summary(), threading.Lock()

        def encode(part: PlacedPart, on_rows: OnRows) -> None:
            results = encode_part(job, part, on_rows)
            while not isinstance(result := next(results), Summary):
                spill.add([result])
                del result  # Its memory is needed for the next run.
            with summary_lock:
                summary.add(result)

        def report_half(rows: int) -> None:  # Each row passes two stages.
            on_rows(rows // 2)

        with Spill(job.work) as spill:
            self.run(Work(encode, lambda _: None), place_parts(tasks), report_half)
            return self._write_groups(job, spill, summary, report_half)

    def shuffle_stream(self, job: Job, stream: Stream, on_rows: OnRows) -> list[Receipt]:
        collector = Collector(job, Positions())

        def add(destination: Destination, records: Encoded, numbers: Array) -> list[Callable[[], object]]:
            collector.add(destination, records, numbers)
            return [partial(spill.add, collector.buffer.take())] if collector.buffer.is_full else []

        with Spill(job.work) as spill:
            receipt = encode_stream(job, stream, add, on_rows)
            spill.add(collector.buffer.take())
            return self._write_groups(job, spill, Summary([receipt], collector.summary.sizes), lambda rows: None)

    def _write_groups(self, job: Job, spill: Spill, summary: Summary, on_rows: OnRows) -> list[Receipt]:
        def write(group: Group, on_rows: OnRows) -> list[Receipt]:
            return [write_group(job, spill, group, on_rows)]

        spill.merge_runs(self.slots())
        written = self.run(Work(write, join_lists), Groups(summary, job.options).all, on_rows)
        return combine_receipts(summary, written)
