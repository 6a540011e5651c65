"""The Beam engine: runs tasks as a pipeline, and reads the results that they write."""

import logging
import pickle
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, StandardOptions
from apache_beam.runners.runner import PipelineState

from readers.storage.delete import remove_scratch_folder
from readers.storage.locations import Location, locate
from readers.storage.upload import make_folder
from readers.threads import Scope, cpu_count, wait_for_any
from readers.udf.function import Function
from seqcodecs import Error
from seqcodecs.errors import TransientError, UsageError
from seqrecords.beam import steps
from seqrecords.beam.counters import count_receipts
from seqrecords.beam.results import Results
from seqrecords.beam.runners import configure_runner, is_build_only, is_dataflow, is_local, stage_package
from seqrecords.beam.shuffle import shuffle_tasks
from seqrecords.beam.transport import Distribute, Payload
from seqrecords.job.job import Job, Receipt
from seqrecords.modes.transaction import Transaction
from seqrecords.remote import package
from seqrecords.remote.errors import from_text, unwrap_errors
from seqrecords.remote.progress import Progress, watch_progress
from seqrecords.remote.runner import Failure, TaskRunner
from seqrecords.remote.stop import StopSignal
from seqrecords.tasks.engine import DeferredJob, OnRows, T, Work
from seqrecords.tasks.plan import Task

_STOP_WAIT_SECONDS = 1


class BeamEngine:
    def __init__(
        self, workers: int | None, functions: Sequence[Function], locations: Sequence[Location], flags: Sequence[str]
    ) -> None:
        self._workers = workers
        self._runner, self._options = configure_runner(flags, workers)
        self._is_remote = not is_local(self._runner)  # The runner is a service, which retries a failed bundle.
        self._sources = package.user_sources(functions)
        Payload.of(functions, self._sources)  # This refuses a job that cannot be sent, before anything is written.
        stage_package(self._runner, self._options, locations)
        self._new_pipeline()  # So does this, if the runner lacks an option.
        never_waits = is_build_only(self._options) or self._options.view_as(StandardOptions).no_wait_until_finish
        self.deferred: DeferredJob | None = self._submit if never_waits and is_dataflow(self._runner) else None

    def slots(self) -> int:
        return sys.maxsize if self._is_remote else self._workers or cpu_count()

    def run(self, work: Work[T], tasks: Sequence[Any], on_rows: OnRows) -> T:
        if self.deferred:
            raise UsageError(
                "this job's result is needed at once; leave out --dry_run, --template_location and"
                " --no_wait_until_finish"
            )
        with nullcontext(work.folder) if work.folder else self._scratch_folder() as folder:
            stop, results = StopSignal.new(folder), Results(folder)
            with watch_progress(work.folder, on_rows) as progress:
                runner = TaskRunner(stop, retries=self._is_remote)
                run = beam.FlatMap(_run_task, Payload.of(work, self._sources), runner, results, progress)
                self._wait_for(self._new_pipeline() | "Tasks" >> Distribute(enumerate(tasks)) | "Run" >> run, stop)
            return work.merge(results.read(len(tasks), are_small=bool(work.folder)))

    def shuffle(self, job: Job, tasks: Sequence[Task], on_rows: OnRows) -> list[Receipt]:
        stop, results = StopSignal.new(job.work), Results(job.work)
        with watch_progress(job.work, on_rows, stages=2) as progress:
            runner = TaskRunner(stop, retries=self._is_remote)
            outcomes = shuffle_tasks(self._new_pipeline(), Payload.of(job, self._sources), tasks, runner, progress)
            self._wait_for(outcomes | "Result" >> beam.FlatMap(_write_result, runner, results), stop)
        return next(results.read(1, are_small=True))

    def _new_pipeline(self) -> beam.Pipeline:
        try:
            return beam.Pipeline(self._runner, self._options)
        except ValueError as error:
            raise UsageError(str(error)) from None

    def _submit(self, transaction: Transaction, tasks: Sequence[Task]) -> None:
        pipeline = self._new_pipeline()
        steps.add_conversion(pipeline, transaction, tasks, self._sources)
        with _translate_errors(pipeline):
            result = pipeline.run()
        if not transaction.job.options.quiet:
            action = "Built a job" if is_build_only(pipeline.options) else f"Submitted the job {result.job_id()}"
            print(f"{action}, which writes {transaction.job.output} when it runs.")

    def _wait_for(self, failures: beam.PCollection, stop: StopSignal) -> None:
        """Runs the pipeline, and raises the error of one of its failures."""
        texts = failures | "Errors" >> beam.Map(_key_text) | beam.GroupByKey()
        _ = texts | "Fail" >> beam.Map(_report_error, stop, self._is_remote)
        with _translate_errors(failures.pipeline):
            try:
                state = failures.pipeline.run().wait_until_finish()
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

    @contextmanager
    def _scratch_folder(self) -> Iterator[Location]:
        path = self._options.view_as(GoogleCloudOptions).temp_location if self._is_remote else tempfile.gettempdir()
        if not path:
            runner = type(self._runner).__name__
            raise UsageError(f"{runner} needs --temp_location: a folder that its workers can write to")
        folder = locate([path])[0] / f"seqrecords-{uuid.uuid4().hex}"
        if not folder.is_local:
            stage_package(self._runner, self._options, [folder])
        make_folder(folder, folder.parent)
        try:
            yield folder
        finally:
            with suppress(Error):  # A failure here must hide neither the result nor an earlier error.
                remove_scratch_folder(folder.with_brief_retries())


def _run_task(
    pickled: bytes, work: Payload[Work[Any]], runner: TaskRunner, results: Results, progress: Progress
) -> Iterator[Failure]:
    """Writes the result of a numbered task, or outputs its failure."""

    def run() -> Iterable[Any]:
        number, task = pickle.loads(pickled)
        with progress.counting(f"task-{number}") as on_rows:
            result = work.value.run(task, on_rows)
        if work.value.returns_receipts:
            count_receipts(result)
        results.write(number, result)
        return ()

    return runner.run(run)


def _write_result(outcome: Any, runner: TaskRunner, results: Results) -> Iterable[Any]:
    def write() -> Iterable[Any]:
        results.write(0, outcome)
        return ()

    return [outcome] if isinstance(outcome, Failure) else runner.run(write)


def _key_text(failure: Failure) -> tuple[int, str]:
    return 0, failure.text


def _report_error(group: tuple[int, Iterable[str]], stop: StopSignal, remote: bool) -> None:
    """Makes sure that the driver can read one of the errors.

    A remote job also fails, so that the service shows the error. A local job fails only if the error cannot be
    stored, because its workers would print a traceback.
    """
    _, errors = group
    text = min(errors)
    if not stop.set(text) or remote:
        raise RuntimeError(text)


def _raise_worker_error(stop: StopSignal) -> None:
    """Raises the error that a worker has stored, if there is one."""
    if error := from_text(stop.read() or ""):
        raise error from None


@contextmanager
def _translate_errors(pipeline: beam.Pipeline) -> Iterator[None]:
    """Raises the seqrecords error that a runner's exception contains. Other remote failures count as transient."""
    try:
        with unwrap_errors(), _hide_tracebacks():
            yield
    except Exception as error:
        if isinstance(error, Error) or is_local(pipeline.runner):
            raise
        raise TransientError(f"the Beam job failed: {error}") from error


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
