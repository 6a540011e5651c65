"""Background threads that keep results in order, run a bounded way ahead, and stop when told."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_IO_THREADS = 16
_PATIENCE = 1.0


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """For many small requests to a store."""
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(_IO_THREADS, "seqrecords-io")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


class _Stopped(Exception):
    """Unwinds a thread that was waiting for an earlier stage."""


class _Stage(Generic[T]):
    def __init__(self, jobs: Iterable[Callable[[], T]], threads: int, ahead: int) -> None:
        self._jobs: Iterator[Callable[[], T]] = iter(jobs)
        self._turn = threading.Lock()
        self._room = threading.Semaphore(ahead)
        self._results: SimpleQueue[Future[T] | None] = SimpleQueue()
        self._stopped = False
        self.threads = [threading.Thread(target=self._work, name="seqrecords", daemon=True) for _ in range(threads)]

    def _work(self) -> None:
        while self._room.acquire() and not self._stopped and self._run_next():
            pass
        self._room.release()  # For the next thread to find that there is no more.

    def _run_next(self) -> bool:
        result: Future[T] = Future()
        try:
            with self._turn:
                self._results.put(result)
                job = next(self._jobs)
            result.set_result(job())
        except BaseException as error:
            result.set_exception(error)
            return False
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        result = self._results.get()
        if result is None or self._stopped:
            raise _Stopped
        try:
            return result.result()  # The jobs' own StopIteration ends this too.
        finally:
            del result  # An exception's traceback would keep it in a cycle.
            self._room.release()

    def stop(self) -> None:
        self._stopped = True
        self._room.release()
        self._results.put(None)


class ThreadGroup:
    """The threads of one pass over a dataset. Leaving its `with` block ends them."""

    def __init__(self) -> None:
        self._stages: list[_Stage[Any]] = []
        _thread_groups.add(self)

    def run(self, jobs: Iterable[Callable[[], T]], *, threads: int, ahead: int) -> Iterator[T]:
        """The jobs' results. `jobs` itself is advanced in the background, and may draw on an earlier `run`."""
        self._stages.append(_Stage((_guarded(job) for job in jobs), threads, ahead))
        for thread in self._stages[-1].threads:  # Only now, so that an interrupt finds the stage and stops it.
            thread.start()
        return self._stages[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stages, self._stages = self._stages, []
        for stage in stages:
            stage.stop()
        deadline = time.monotonic() + _PATIENCE  # A thread in a user's function or a slow request ends by itself.
        for thread in (thread for stage in stages for thread in stage.threads):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))


def _guarded(job: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        try:
            return job()
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError("a function raised StopIteration") from error

    return run


_thread_groups: weakref.WeakSet[ThreadGroup] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Python kills threads that outlive it, which native code does not survive."""
    for thread_group in list(_thread_groups):
        thread_group.__exit__()
