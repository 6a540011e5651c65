"""Runs work in background threads that keep results in order, run a limited way ahead, and can be stopped."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from seqcodecs import Error

T = TypeVar("T")
U = TypeVar("U")

IO_THREADS = 16
_JOIN_TIMEOUT_SECONDS = 1.0
_POLL_SECONDS = 0.1

_thread_groups: weakref.WeakSet["ThreadGroup"] = weakref.WeakSet()
_current_scope: ContextVar["Scope | None"] = ContextVar("seqrecords_scope", default=None)


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def reading_threads() -> int:
    """Returns how many threads should read and decompress local files."""
    return min(max(cpu_count() // 2, 1), 8)


class Cancelled(BaseException):
    """Unwinds a thread whose result is no longer needed."""


@dataclass
class Scope:
    """Starts threads that can be cancelled together. Cancelling a scope also cancels the scopes made in its threads.

    The threads are daemons, so a stalled request never keeps the process from ending.
    """

    cancelled: bool = False
    interrupted: bool = False  # The user pressed Ctrl-C, so not even a write is waited for.
    parent: "Scope | None" = field(default_factory=_current_scope.get)
    pid: int = field(default_factory=os.getpid)

    def thread(self, function: Callable[[], object]) -> threading.Thread:
        """Returns a thread of this scope that is not started yet."""

        def run() -> None:
            _current_scope.set(self)
            function()

        return threading.Thread(target=run, name="seqrecords", daemon=True)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Calls the function in a new thread of this scope."""
        result: Future[T] = Future()
        self.thread(partial(call_into, result, function)).start()
        return result


def call_into(result: Future[T], function: Callable[[], T]) -> None:
    """Gives `result` what the function returns or raises."""
    try:
        result.set_result(function())
    except BaseException as error:
        result.set_exception(error)


def check_cancelled(*, only_if_interrupted: bool = False) -> None:
    """Raises Cancelled if this thread's scope is cancelled."""
    scope = _current_scope.get()
    while scope:
        if scope.interrupted or (scope.cancelled and not only_if_interrupted):
            raise Cancelled
        scope = scope.parent


def wait_for_any(
    pending: Collection[Future[T]], seconds: float = float("inf"), *, only_if_interrupted: bool = False
) -> Future[T] | None:
    """Returns a future that is done, or None after `seconds`. The wait ends early as `check_cancelled` describes."""
    deadline = time.monotonic() + seconds
    while (remaining := deadline - time.monotonic()) > 0:
        done, _ = futures.wait(pending, min(remaining, _POLL_SECONDS), futures.FIRST_COMPLETED)
        if done:
            return done.pop()
        check_cancelled(only_if_interrupted=only_if_interrupted)
    return None


def sleep(seconds: float) -> None:
    """Sleeps, unless this thread's scope is cancelled meanwhile."""
    check_cancelled()
    wait_for_any([Future()], seconds)


def require_same_process(pid: int) -> None:
    """Raises an error in a forked child of the process `pid`, because a fork does not copy threads."""
    if pid != os.getpid():
        raise Error("this iterator was started before its process was forked; start a new loop in the child process")


def parallel_map(function: Callable[[T], U], items: Sequence[T], threads: int = IO_THREADS) -> list[U]:
    """Returns `function(item)` for each item, computed in threads.

    If a call fails, the others are cancelled. Its error is raised when they have ended, so that none of them still
    writes while the caller cleans up. If several calls fail, the error of the first item is raised.
    """
    if len(items) < 2 or threads < 2:
        return [function(item) for item in items]
    scope = Scope()
    remaining = enumerate(items)
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    def work() -> None:
        for index, item in remaining:
            try:
                check_cancelled()
                results[index] = function(item)
            except BaseException as error:
                errors[index] = error
                scope.cancelled = True
                return

    # If Ctrl-C interrupts `Thread.join`, Python before 3.13 takes that thread for ended. So this waits for futures.
    ends: list[Future[None]] = [Future() for _ in range(min(threads, len(items)))]
    workers = [scope.thread(partial(call_into, end, work)) for end in ends]
    try:
        for worker in workers:
            worker.start()
        futures.wait(ends)
    except BaseException:
        scope.interrupted = True
        _join_briefly(workers)
        raise
    if errors:
        raise errors[min(errors, key=lambda index: (isinstance(errors[index], Cancelled), index))]
    return results


def _join_briefly(threads: Iterable[threading.Thread]) -> None:
    """Waits a moment for cancelled threads. One that is in a user's function ends by itself later."""
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


class lazy_property(Generic[T]):
    """Works like `functools.cached_property`, but takes no lock.

    In Python 3.11, all instances share that lock. A slow request would block them all, and in a forked child for good.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __set_name__(self, owner: Any, name: str) -> None:
        """Makes pickle take a copy of the attributes, because another thread may add this one while they are read."""
        if owner.__getstate__ is object.__getstate__:
            owner.__getstate__ = lambda instance: vars(instance).copy()

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:  # It was asked of the class.
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def without_keys(attributes: dict[str, Any], *names: str) -> dict[str, Any]:
    """Returns an object's attributes without some of them, for pickling. Another thread may be adding a lazy one."""
    return {name: value for name, value in attributes.copy().items() if name not in names}


class ThreadGroup:
    """Owns the threads of one pass over a dataset. Leaving its `with` block stops them."""

    def __init__(self) -> None:
        self._stages: list[_Stage[Any]] = []
        self._scope = Scope()
        _thread_groups.add(self)

    def run(self, work_items: Iterable[Callable[[], T]], *, threads: int, ahead: int) -> Iterator[T]:
        """Runs the work items in the background, and returns an iterator over their results, in order.

        At most `ahead` work items are running or waiting to be consumed. `work_items` is itself iterated in the
        background, and may consume the results of an earlier `run`.
        """
        stage = _Stage(work_items, self._scope, threads, ahead)
        # The threads start only after the stage is registered, so that an interrupt finds the stage and stops it.
        self._stages.append(stage)
        if self._scope.cancelled:  # A background thread is adding the stage, and the group has ended meanwhile.
            raise Cancelled
        for thread in stage.threads:
            thread.start()
        return stage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _join_briefly(self.cancel())

    def cancel(self) -> list[threading.Thread]:
        """Tells the threads to stop, and returns them."""
        self._scope.cancelled = True
        stages, self._stages = self._stages, []
        if self._scope.pid != os.getpid():  # The threads, and any locks that they hold, belong to the parent.
            return []
        for stage in stages:
            stage.stop()
        return [thread for stage in stages for thread in stage.threads]


class _Stage(Generic[T]):
    """Runs work items in threads, and iterates over their results in order."""

    def __init__(self, work_items: Iterable[Callable[[], T]], scope: Scope, threads: int, ahead: int) -> None:
        self._pid = scope.pid
        self._work_items: Iterator[Callable[[], T]] = iter(work_items)
        self._order_lock = threading.Lock()
        # A work item takes a slot until its result is consumed. A queue costs the consumer less than a Semaphore.
        self._free_slots: SimpleQueue[None] = SimpleQueue()
        for _ in range(ahead):
            self._free_slots.put(None)
        # Each work item gets a queue, which will hold its result and its error. That costs less than a Future.
        self._results: SimpleQueue[SimpleQueue[tuple[Any, BaseException | None]] | None] = SimpleQueue()
        self._stopped = False
        self.threads = [scope.thread(self._work) for _ in range(threads)]

    def _work(self) -> None:
        while True:
            self._free_slots.get()
            if self._stopped or not self._run_next():
                break
        self._free_slots.put(None)  # Wakes the next thread, so that it also finds that the work has ended.

    def _run_next(self) -> bool:
        """Runs the next work item. Returns False if it failed, or if there are no more."""
        result: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        work_item = None
        try:
            with self._order_lock:
                self._results.put(result)
                work_item = next(self._work_items)
            result.put((work_item(), None))
        except BaseException as error:
            if work_item and isinstance(error, StopIteration):  # The consumer would mistake it for the end of the data.
                cause, error = error, RuntimeError("a function raised StopIteration")
                error.__cause__ = cause
            result.put((None, error))
            return False
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        require_same_process(self._pid)
        result = self._results.get()
        if result is None or self._stopped:
            raise Cancelled
        value, error = result.get()
        self._free_slots.put(None)
        try:
            if error is not None:
                raise error  # After the last work item, this is the StopIteration of their iterator.
        finally:
            del error  # Otherwise its traceback would keep it in a reference cycle.
        return value

    def stop(self) -> None:
        self._stopped = True
        self._free_slots.put(None)
        self._results.put(None)


@atexit.register
def _stop_all() -> None:
    """Stops all threads at exit. Otherwise Python kills them, which crashes those that are in native code."""
    _join_briefly([thread for thread_group in list(_thread_groups) for thread in thread_group.cancel()])
