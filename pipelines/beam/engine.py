"""The Beam engine: runs a conversion's tasks as a pipeline, and reads the receipts that they write."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import apache_beam as beam
from apache_beam.options.pipeline_options import StandardOptions
from apache_beam.runners.runner import PipelineState

from readers.storage.locations import Location, locate
from readers.threads import Cancelled, Scope, parallel_map, wait_for_any
from seqcodecs import Error
from seqcodecs.errors import TransientError, UsageError

from ..job.job import Job, Receipt
from ..modes.transaction import Transaction
from ..remote import package
from ..remote.errors import from_text
from ..remote.stop import StopSignal
from ..tasks.engine import DeferredJob, RunTasks
from ..tasks.plan import Task
from . import steps
from .runners import configure_runner, is_build_only, is_dataflow, is_local, stage_package
from .transport import Payload

_STOP_WAIT_SECONDS = 1


def engine(job: Job, inputs: Sequence[Location], arguments: Sequence[str]) -> RunTasks | DeferredJob:
    """Sets up the runner. Returns a DeferredJob if the driver will not wait for the job to run."""
    runner, options = configure_runner(arguments, job.options.workers)
    sources = package.user_sources(job.transform.call) if job.transform else {}
    Payload.of(job, sources)  # This refuses a job that cannot be sent, before anything is written.
    stage_package(
        runner, options, [*inputs, job.output, *locate([job.options.bad_rows] if job.options.bad_rows else [])]
    )
    try:
        pipeline = beam.Pipeline(runner, options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if is_dataflow(runner) and (is_build_only(options) or options.view_as(StandardOptions).no_wait_until_finish):
        return DeferredJob(partial(_submit, pipeline, sources))
    return partial(_run_tasks, pipeline, sources)


def _submit(
    pipeline: beam.Pipeline, sources: Mapping[str, bytes], transaction: Transaction, tasks: Sequence[Task]
) -> None:
    """Builds or submits a job that commits by itself, and does not wait for it."""
    steps.add_conversion(pipeline, transaction, tasks, sources)
    with translate_errors(pipeline):
        result = pipeline.run()
    if not transaction.job.options.quiet:
        action = "Built a job" if is_build_only(pipeline.options) else f"Submitted the job {result.job_id()}"
        print(f"{action}, which writes {transaction.job.output} when it runs.")


def _run_tasks(
    pipeline: beam.Pipeline,
    sources: Mapping[str, bytes],
    job: Job,
    tasks: Sequence[Task],
    on_rows: Callable[[int], object],
) -> list[Receipt]:
    stop = StopSignal.new(job.work)
    steps.add_tasks(pipeline, Payload.of(job, sources), tasks, stop, remote=not is_local(pipeline.runner))
    rows_by_receipt = {f"{part.number}.json": part.rows for task in tasks for part in task}
    with _report_progress(job.work, dict(rows_by_receipt), on_rows), translate_errors(pipeline):
        try:
            state = pipeline.run().wait_until_finish()
        except KeyboardInterrupt:
            # The store may be stalled, and Ctrl-C must not wait for it.
            wait_for_any([Scope().submit(stop.set)], _STOP_WAIT_SECONDS)
            raise
        except Exception:
            _raise_worker_error(stop)
            raise
    _raise_worker_error(stop)
    if state != PipelineState.DONE:
        raise TransientError(f"the Beam job ended as {state}")
    return parallel_map(partial(_read_receipt, job), list(rows_by_receipt))


def _raise_worker_error(stop: StopSignal) -> None:
    """Raises the error that a worker has stored, if there is one."""
    if error := from_text(stop.read_reason()):
        raise error from None


def _read_receipt(job: Job, name: str) -> Receipt:
    text = (job.work / name).read()
    if text is None:
        raise TransientError(f"the job is done, but {job.work / name} is not there; do all workers see {job.output}?")
    return Receipt.from_json(text, job.contract.spec.plan)


@contextmanager
def translate_errors(pipeline: beam.Pipeline) -> Iterator[None]:
    """Raises the seqrecords error that a runner's exception contains. Other remote failures count as transient."""
    try:
        with _hide_tracebacks():
            yield
    except Error:
        raise
    except Exception as error:
        if original := from_text(str(error)):
            raise original from None
        if is_local(pipeline.runner):
            raise
        raise TransientError(f"the Beam job failed: {error}") from error


@contextmanager
def _report_progress(work: Location, pending_rows: dict[str, int], on_rows: Callable[[int], object]) -> Iterator[None]:
    """Reports the rows of each part when its receipt appears. The keys of `pending_rows` are the receipts' names."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.5 if work.is_local else 10):
            with suppress(Error, Cancelled):
                on_rows(sum(pending_rows.pop(name, 0) for name in work.list(recursive=False)))

    scope = Scope()
    watcher = scope.thread(watch)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        scope.interrupted = True  # The watcher then does not wait for a stalled request.
        watcher.join()
    on_rows(sum(pending_rows.values()))


@contextmanager
def _hide_tracebacks() -> Iterator[None]:
    """Stops Beam from logging the tracebacks of seqrecords errors, because the driver raises those errors itself."""

    def should_log(record: logging.LogRecord) -> bool:
        return from_text(record.getMessage()) is None

    handlers = list(logging.getLogger().handlers)
    for handler in handlers:
        handler.addFilter(should_log)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(should_log)
