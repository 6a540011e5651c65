"""The Beam steps that exchange the runs of a shuffled conversion, and write their shards."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from seqrecords.beam.counters import count_receipts
from seqrecords.beam.transport import Distribute, Payload
from seqrecords.job.job import Job
from seqrecords.job.options import Options
from seqrecords.remote.progress import UNWATCHED, Progress
from seqrecords.remote.runner import Failure, TaskRunner
from seqrecords.shuffle.encoding import encode_part, in_pieces, place_parts
from seqrecords.shuffle.groups import Groups, Summary
from seqrecords.shuffle.runs import Run
from seqrecords.shuffle.writing import combine_receipts, write_received
from seqrecords.tasks.plan import Task


class WriteShuffled(beam.PTransform):
    """Takes the runs and summaries that the parts have encoded, and outputs one list of all receipts.

    `job` is a Payload of the job, or a side input with one. With a runner, the failures of the input and of the writing
    are the output instead. Without one, an error is raised where it happens.
    """

    def __init__(self, job: Any, runner: TaskRunner | None = None, progress: Progress = UNWATCHED) -> None:
        super().__init__()
        self._job = job
        self._runner = runner
        self._progress = progress

    def expand(self, encoded: beam.PCollection) -> beam.PCollection:
        runs, others = encoded | beam.Partition(lambda element, _: 0 if isinstance(element, Run) else 1, 2)
        summary = others | "Merge" >> beam.CombineGlobally(_merge)
        groups = beam.pvalue.AsSingleton(summary | "Divide" >> beam.Map(_divide, self._job))
        pieces = runs | "Cut" >> beam.FlatMap(_cut, groups).with_output_types(tuple[int, Any]) | beam.GroupByKey()
        written = pieces | "Write" >> beam.FlatMap(_write, self._job, groups, self._runner, self._progress)
        return summary | "Receipts" >> beam.FlatMap(_combine, beam.pvalue.AsIter(written), self._runner)


def shuffle_tasks(
    pipeline: beam.Pipeline,
    job: Any,
    tasks: Sequence[Task],
    runner: TaskRunner | None = None,
    progress: Progress = UNWATCHED,
) -> beam.PCollection:
    """Adds the steps that encode the tasks, and then WriteShuffled."""
    parts = pipeline | "Tasks" >> Distribute(place_parts(tasks))
    return parts | "Encode" >> beam.FlatMap(_encode, job, runner, progress) | WriteShuffled(job, runner, progress)


def _encode(pickled: bytes, job: Payload[Job], runner: Any, progress: Progress) -> Iterable[Any]:
    def encode() -> Iterator[Any]:
        placed = pickle.loads(pickled)
        with progress.counting(f"part-{placed[0].number}") as on_rows:
            yield from in_pieces(encode_part(job.value, placed, on_rows))

    return _run(runner, encode)


def _run(runner: TaskRunner | None, task: Callable[[], Iterable[Any]]) -> Iterable[Any]:
    return runner.run(task) if runner else task()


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
    return Groups(summary, job.value.options)


def _cut(run: Any, groups: Groups) -> Iterator[tuple[int, Any]]:
    return groups.cut(run)


def _write(
    pieces: tuple[int, Iterable[Any]], job: Payload[Job], groups: Groups, runner: Any, progress: Progress
) -> Iterable[Any]:
    def write() -> Iterator[Any]:
        number, runs = pieces
        receipt = write_received(job.value, groups.all[number], runs)
        progress.report(f"group-{number}", sum(shard.rows for _, shard in receipt.shards))
        yield receipt

    return _run(runner, write)


def _combine(summary: Any, written: Any, runner: Any) -> Iterable[Any]:
    failures = [result for result in (summary, *written) if isinstance(result, Failure)]
    return failures or _run(runner, lambda: [count_receipts(combine_receipts(summary, written))])
