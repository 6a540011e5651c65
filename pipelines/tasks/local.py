"""The local engine. Its tasks run in parallel on threads, because decoding and encoding release the GIL."""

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


def engine(job: Job, inputs: Sequence[Location], beam_options: Sequence[str]) -> RunTasks:
    return partial(_run_tasks, job)


def _run_tasks(job: Job, tasks: Sequence[Task], on_rows: Callable[[int], object]) -> list[Receipt]:
    """Runs the tasks. If one fails, waits for the others to stop, so that nothing is written after the clean-up."""
    stopped = threading.Event()
    progress_lock = threading.Lock()

    def report_rows(rows: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with progress_lock:
            on_rows(rows)

    def run(task: Task) -> list[Receipt]:
        try:
            return [] if stopped.is_set() else run_task(job, task, report_rows)
        except CancelledError:
            return []
        except BaseException:
            stopped.set()
            raise

    with ThreadPoolExecutor(job.options.workers or cpu_count(), thread_name_prefix="seqrecords") as pool:
        try:
            return [receipt for receipts in pool.map(run, tasks) for receipt in receipts]
        finally:
            stopped.set()
