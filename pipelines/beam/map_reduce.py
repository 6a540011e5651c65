"""Runs a MapReduce on Beam. A pipeline returns nothing, so each task writes a file, and the driver merges them."""

import pickle
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, StandardOptions
from apache_beam.runners.runner import PipelineState

from readers.storage.delete import remove_scratch_folder
from readers.storage.locations import Location, locate
from readers.storage.upload import make_folder, publish_bytes
from readers.threads import cpu_count
from readers.udf.function import Function
from seqcodecs import Error
from seqcodecs.errors import TransientError, UsageError

from ..remote import package
from ..remote.map_reduce import MapReduce, make_outcome, open_outcome
from .engine import translate_errors
from .runners import configure_runner, is_build_only, is_local, stage_package
from .transport import Distribute, Payload

T = TypeVar("T")


def run_on_beam(
    job: MapReduce[T],
    functions: Sequence[Function],
    workers: int | None,
    inputs: Sequence[Location],
    arguments: Sequence[str],
) -> T:
    """`functions` are the user's functions that the job calls, and `inputs` are the files that it reads."""
    runner, options = configure_runner(arguments, workers)
    if is_build_only(options) or options.view_as(StandardOptions).no_wait_until_finish:
        raise UsageError(
            "this job's result is needed at once; leave out --dry_run, --template_location and --no_wait_until_finish"
        )
    remote = not is_local(runner)
    parent = options.view_as(GoogleCloudOptions).temp_location if remote else tempfile.gettempdir()
    if not parent:
        raise UsageError(f"{type(runner).__name__} needs --temp_location: a folder that its workers can write to")
    sources = {path: text for function in functions for path, text in package.user_sources(function.call).items()}
    payload = Payload.of(job, sources)
    scratch_parent = locate([parent])[0]
    stage_package(runner, options, inputs if scratch_parent.is_local else [*inputs, scratch_parent])
    try:
        pipeline = beam.Pipeline(runner, options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    tasks = job.max_tasks if remote else min(job.max_tasks, workers or cpu_count())
    with _scratch_folder(scratch_parent) as folder:
        _ = pipeline | "Tasks" >> Distribute(range(tasks)) | "Run" >> beam.Map(_run, tasks, payload, folder, remote)
        with translate_errors(pipeline):
            state = pipeline.run().wait_until_finish()
        if state != PipelineState.DONE:
            raise TransientError(f"the Beam job ended as {state}")
        return job.merge(_read_result(folder / str(task)) for task in range(tasks))


@contextmanager
def _scratch_folder(parent: Location) -> Iterator[Location]:
    folder = parent / f"seqrecords-{uuid.uuid4().hex}"
    make_folder(folder, folder.parent)
    try:
        yield folder
    finally:
        with suppress(Error):  # A failure here must hide neither the result nor an earlier error.
            remove_scratch_folder(folder.with_brief_retries())


def _run(pickled_task: bytes, tasks: int, job: Payload[MapReduce[Any]], folder: Location, remote: bool) -> None:
    task = pickle.loads(pickled_task)
    outcome = make_outcome(lambda: job.open().run(task, tasks), retry=remote)
    publish_bytes(outcome, folder / str(task), folder)


def _read_result(file: Location) -> Any:
    outcome = file.read()
    if outcome is None:
        raise TransientError(f"the job is done, but {file} is not there; do all workers see that folder?")
    return open_outcome(outcome)
