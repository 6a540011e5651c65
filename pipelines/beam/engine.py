"""The Beam engine: runs the tasks as a pipeline, and reads back the receipts that they leave in the output."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import apache_beam as beam
from apache_beam.options.pipeline_options import StandardOptions
from apache_beam.runners.runner import PipelineState

from readers.storage.locations import Location
from readers.threads import parallel_map
from seqcodecs import Error
from seqcodecs.errors import TransientError, UsageError

from ..commit.transaction import Transaction
from ..job.job import Job, Receipt
from ..remote import package
from ..remote.errors import MARK, from_text
from ..tasks.engine import Deferred, RunTasks
from ..tasks.plan import Task
from . import steps
from .runners import configure, is_dataflow, is_local, only_builds, stage
from .transport import Payload


def engine(job: Job, inputs: Sequence[Location], arguments: Sequence[str]) -> RunTasks | Deferred:
    runner, options = configure(arguments, job.options.workers)
    sources = package.user_sources(job.transform.call) if job.transform else {}
    payload = Payload.of(job, sources)
    stage(runner, options, [*inputs, job.output])
    try:
        pipeline = beam.Pipeline(runner, options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if is_dataflow(runner) and (only_builds(options) or options.view_as(StandardOptions).no_wait_until_finish):
        return Deferred(partial(_build, pipeline, sources))
    return partial(_run_tasks, pipeline, job, payload)


def _build(
    pipeline: beam.Pipeline, sources: Mapping[str, bytes], transaction: Transaction, tasks: Sequence[Task]
) -> None:
    steps.add_conversion(pipeline, transaction, tasks, sources)
    with _explaining(pipeline):
        result = pipeline.run()
    if not transaction.job.options.quiet:
        done = "Built a job" if only_builds(pipeline.options) else f"Submitted the job {result.job_id()}"
        print(f"{done}, which writes {transaction.job.output} when it runs.")


def _run_tasks(
    pipeline: beam.Pipeline, job: Job, payload: Payload[Job], tasks: Sequence[Task], on_rows: Callable[[int], object]
) -> list[Receipt]:
    stop = job.work / f"stop-{uuid.uuid4().hex}"
    steps.add_tasks(pipeline, payload, tasks, stop, remote=not is_local(pipeline.runner))
    rows = {f"{part.number}.json": part.rows for task in tasks for part in task}
    with _watching(job.work, dict(rows), on_rows), _explaining(pipeline):
        try:
            state = pipeline.run().wait_until_finish()
        except KeyboardInterrupt:
            steps.signal(stop)
            raise
        except Exception:
            _raise_noted(stop)
            raise
    _raise_noted(stop)
    if state != PipelineState.DONE:
        raise TransientError(f"the Beam job ended as {state}")
    return parallel_map(partial(_read_receipt, job), list(rows))


def _raise_noted(stop: Location) -> None:
    if error := from_text((stop.read() or b"").decode()):
        raise error from None


def _read_receipt(job: Job, name: str) -> Receipt:
    if (text := (job.work / name).read()) is None:
        raise TransientError(f"the job is done, but {job.work / name} is not there; do all workers see {job.output}?")
    return Receipt.from_json(text, job.contract.spec.plan)


@contextmanager
def _explaining(pipeline: beam.Pipeline) -> Iterator[None]:
    try:
        with unlogged():
            yield
    except Error:
        raise
    except Exception as error:
        if ours := from_text(str(error)):
            raise ours from None
        if is_local(pipeline.runner):
            raise
        raise TransientError(f"the Beam job failed: {error}") from error


@contextmanager
def _watching(work: Location, awaited: dict[str, int], on_rows: Callable[[int], object]) -> Iterator[None]:
    """Reports the rows of each part as its receipt appears."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.5 if work.is_local else 10):
            with suppress(Error):
                on_rows(sum(awaited.pop(name, 0) for name in work.list(recursive=False)))

    watcher = threading.Thread(target=watch, name="seqrecords-progress", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    on_rows(sum(awaited.values()))


@contextmanager
def unlogged() -> Iterator[None]:
    """Keeps Beam from logging the tracebacks of errors that the user is about to be told of."""

    def is_news(record: logging.LogRecord) -> bool:
        return MARK not in record.getMessage()

    handlers = list(logging.getLogger().handlers)
    for handler in handlers:
        handler.addFilter(is_news)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_news)
