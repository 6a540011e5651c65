"""Runs work in background threads that keep results in order, run a limited way ahead, and can be stopped."""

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
_JOIN_TIMEOUT_SECONDS = 1.0

_thread_groups: weakref.WeakSet["ThreadGroup"] = weakref.WeakSet()


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Returns `function(item)` for each item, computed in threads. It is meant for many small requests to a store."""
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(_IO_THREADS, "seqrecords-io")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


class ThreadGroup:
    """Owns the threads of one pass over a dataset. Leaving its `with` block stops them."""

    def __init__(self) -> None:
        self._stages: list[_Stage[Any]] = []
        _thread_groups.add(self)

    def run(self, work_items: Iterable[Callable[[], T]], *, threads: int, ahead: int) -> Iterator[T]:
        """Runs the work items in the background, and returns an iterator over their results, in order.

        At most `ahead` work items are running or waiting to be consumed. `work_items` is itself iterated in the
        background, and may consume the results of an earlier `run`.
        """
        self._stages.append(_Stage((_guard_stop_iteration(item) for item in work_items), threads, ahead))
        # The threads start only after the stage is registered, so that an interrupt finds the stage and stops it.
        for thread in self._stages[-1].threads:
            thread.start()
        return self._stages[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stages, self._stages = self._stages, []
        for stage in stages:
            stage.stop()
        # Wait only briefly. A thread that is in a user's function or a slow request ends by itself later.
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for stage in stages:
            for thread in stage.threads:
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join(max(0, deadline - time.monotonic()))


class _Stopped(Exception):
    """Unwinds a thread that was waiting for an earlier stage."""


class _Stage(Generic[T]):
    """Runs work items in threads, and iterates over their results in order."""

    def __init__(self, work_items: Iterable[Callable[[], T]], threads: int, ahead: int) -> None:
        self._work_items: Iterator[Callable[[], T]] = iter(work_items)
        self._order_lock = threading.Lock()
        self._free_slots = threading.Semaphore(ahead)  # A work item takes a slot until its result is consumed.
        self._results: SimpleQueue[Future[T] | None] = SimpleQueue()
        self._stopped = False
        self.threads = [threading.Thread(target=self._work, name="seqrecords", daemon=True) for _ in range(threads)]

    def _work(self) -> None:
        while True:
            self._free_slots.acquire()
            if self._stopped or not self._run_next():
                break
        self._free_slots.release()  # Wakes the next thread, so that it also finds that the work has ended.

    def _run_next(self) -> bool:
        """Runs the next work item. Returns False if it failed, or if there are no more."""
        result: Future[T] = Future()
        try:
            with self._order_lock:
                self._results.put(result)
                work_item = next(self._work_items)
            result.set_result(work_item())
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
            return result.result()  # After the last work item, this raises the StopIteration of their iterator.
        finally:
            del result  # Otherwise an exception's traceback would keep the future in a reference cycle.
            self._free_slots.release()

    def stop(self) -> None:
        self._stopped = True
        self._free_slots.release()
        self._results.put(None)


def _guard_stop_iteration(work_item: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        try:
            return work_item()
        except StopIteration as error:  # The consumer would mistake it for the end of the data.
            raise RuntimeError("a function raised StopIteration") from error

    return run


@atexit.register
def _stop_all() -> None:
    """Stops all threads at exit. Otherwise Python kills them, which crashes those that are in native code."""
    for thread_group in list(_thread_groups):
        thread_group.__exit__()
