"""The Beam steps that exchange the runs of a shuffled conversion, and write their shards."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from seqrecords.beam.counters import count_receipts
from seqrecords.beam.transport import Distribute, Payload
from seqrecords.job.job import Job
from seqrecords.job.options import Options
from seqrecords.remote.guard import Failure, Guard
from seqrecords.shuffle.encoding import encode_part, in_pieces, place_parts
from seqrecords.shuffle.groups import Groups, Summary
from seqrecords.shuffle.runs import Run
from seqrecords.shuffle.writing import combine_receipts, write_received
from seqrecords.tasks.plan import Task


class WriteShuffled(beam.PTransform):
    """Takes the runs and summaries that the parts have encoded, and outputs one list of all receipts.

    `job` is a Payload of the job, or a side input with one. With a guard, the failures of the input and of the writing
    are the output instead. Without one, an error is raised where it happens.
    """

    def __init__(self, job: Any, guard: Guard | None = None) -> None:
        super().__init__()
        self._job = job
        self._guard = guard

    def expand(self, encoded: beam.PCollection) -> beam.PCollection:
        runs, others = encoded | beam.Partition(lambda element, _: 0 if isinstance(element, Run) else 1, 2)
        summary = others | "Merge" >> beam.CombineGlobally(_merge)
        groups = beam.pvalue.AsSingleton(summary | "Divide" >> beam.Map(_divide, self._job))
        pieces = runs | "Cut" >> beam.FlatMap(_cut, groups).with_output_types(tuple[int, Any]) | beam.GroupByKey()
        written = pieces | "Write" >> beam.FlatMap(_write, self._job, groups, self._guard)
        return summary | "Receipts" >> beam.FlatMap(_combine, beam.pvalue.AsIter(written), self._guard)


def shuffle_tasks(
    pipeline: beam.Pipeline, job: Any, tasks: Sequence[Task], guard: Guard | None = None
) -> beam.PCollection:
    """Adds the steps that encode the tasks, and then WriteShuffled."""
    encoded = pipeline | "Tasks" >> Distribute(place_parts(tasks)) | "Encode" >> beam.FlatMap(_encode, job, guard)
    return encoded | WriteShuffled(job, guard)


def _encode(part: bytes, job: Payload[Job], guard: Any) -> Iterable[Any]:
    return _guarded(guard, lambda: in_pieces(encode_part(job.open(), pickle.loads(part))))


def _guarded(guard: Guard | None, task: Callable[[], Iterable[Any]]) -> Iterable[Any]:
    return guard.run(task) if guard else task()


def _merge(summaries: Iterable[Any]) -> Any:
    """Returns the sum of the summaries, or a failure among them."""
    total = Summary()
    for summary in summaries:
        if isinstance(summary, Failure):
            return summary
        total.add(summary)
    return total


def _divide(summary: Any, job: Payload[Job]) -> Groups:
    """After a failure there are no groups, so nothing more is moved or written."""
    if isinstance(summary, Failure):
        return Groups(Summary(), Options())
    return Groups(summary, job.open().options)


def _cut(run: Any, groups: Groups) -> Iterator[tuple[int, Any]]:
    return groups.cut(run)


def _write(pieces: tuple[int, Iterable[Any]], job: Payload[Job], groups: Groups, guard: Any) -> Iterable[Any]:
    number, runs = pieces
    return _guarded(guard, lambda: [write_received(job.open(), groups.all[number], runs)])


def _combine(summary: Any, written: Any, guard: Any) -> Iterable[Any]:
    failures = [result for result in (summary, *written) if isinstance(result, Failure)]
    return failures or _guarded(guard, lambda: [count_receipts(combine_receipts(summary, written))])
