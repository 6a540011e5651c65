"""The local engine: tasks on threads, which run side by side since decoding and encoding release Python's lock."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial

from readers.storage.locations import Location
from readers.threads import cpu_count

from ..job.job import Job, Receipt
from .engine import RunTasks
from .plan import Task
from .run import run_task


def engine(job: Job, inputs: Sequence[Location], arguments: Sequence[str]) -> RunTasks:
    return partial(_run_tasks, job)


def _run_tasks(job: Job, tasks: Sequence[Task], on_rows: Callable[[int], object]) -> list[Receipt]:
    """After a failure it waits for the other tasks to stop, so that nothing is written behind the clean-up."""
    stopped, counting = threading.Event(), threading.Lock()

    def advance(rows: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with counting:
            on_rows(rows)

    def run(task: Task) -> list[Receipt]:
        try:
            return [] if stopped.is_set() else run_task(job, task, advance)
        except CancelledError:
            return []
        except BaseException:
            stopped.set()
            raise

    with ThreadPoolExecutor(job.options.workers or cpu_count(), "seqrecords") as pool:
        try:
            return [receipt for receipts in pool.map(run, tasks) for receipt in receipts]
        finally:
            stopped.set()
