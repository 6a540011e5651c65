"""Runs a request to a remote store so that it survives an outage, and so that Ctrl-C does not have to wait for it."""

import contextvars
import functools
import os
import ssl
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from readers import threads
from readers.storage.stores.client import BadRequestError, importing
from seqcodecs import libraries

T = TypeVar("T")

DEFAULT_SECONDS = 300
BRIEF_SECONDS = 3  # The limit until a store has answered once, and while a failed command finds out what happened.
STALL_SECONDS = 15  # A small read that takes longer than this is sent again.
_QUIET_SECONDS = 1  # A shorter outage gives no warning.
_MAX_WAIT_SECONDS = 5  # The longest pause between two attempts.
_IDLE_SECONDS = 60  # A thread ends when it has had no request for this long.

_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError, BadRequestError)


class _Outage:
    """The requests of this process that are being tried again. Together they give one warning."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests: set[object] = set()
        self._warned = threading.Lock()  # It is held from the warning until the outage ends.

    def warn(self, request: object, message: str) -> None:
        self._requests.add(request)
        if self._warned.acquire(blocking=False):
            warnings.warn(message, stacklevel=2)

    def leave(self, request: object) -> None:
        if request in self._requests:
            self._requests.remove(request)
            if not self._requests:
                self._warned = threading.Lock()


_outage = _Outage()
os.register_at_fork(after_in_child=_outage.reset)  # The parent's requests would never leave.


_Work = tuple[Future[Any], Callable[[], Any]]
_idle_threads: list[SimpleQueue[_Work]] = []  # The inbox of each.
os.register_at_fork(after_in_child=_idle_threads.clear)


def _submit(request: Callable[[], T]) -> Future[T]:
    """Calls `request` in a daemon thread, which is cancelled together with this one.

    Threads are reused, because one that has used OpenSSL takes a global lock as it ends. A fork at that moment would
    hang the child's first request.
    """
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="store-request", daemon=True).start()
    result: Future[T] = Future()
    inbox.put((result, functools.partial(contextvars.copy_context().run, request)))
    return result


def _serve(inbox: SimpleQueue[_Work]) -> None:
    ssl.RAND_bytes(1)  # The first use takes the same lock. This call holds the GIL, so no fork comes in between.
    while True:
        try:
            threads.call_into(*inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # Another thread has just taken the inbox, and is about to fill it.
                _idle_threads.remove(inbox)
                return
        else:
            _idle_threads.append(inbox)


_stored_parts: contextvars.ContextVar[set[int]] = contextvars.ContextVar("stored_parts")


def stored_parts() -> set[int]:
    """Returns the set to which the running upload adds the position of each part that the store has confirmed.

    A new part shows that an outage has ended. So the failures of a long upload do not count as one long outage.
    """
    return _stored_parts.get(set())


def run(request: Callable[[], T], seconds: float, stall_seconds: float | None, explain: Callable[[OSError], str]) -> T:
    """Calls `request` until it succeeds, or until it has been failing for `seconds`. `explain` describes a failure.

    With `stall_seconds`, a slow attempt also counts as a failure. It goes on beside the next attempt, because it may
    only be on a slow network. So that is for reads only. Without it, the request is never given up before it ends.
    """
    _import_tenacity()
    import tenacity

    running: list[Future[T]] = []
    first_failure: float | None = None
    parts: set[int] = set()
    parts_at_first_failure = 0

    def request_with_parts() -> T:
        _stored_parts.set(parts)
        return request()

    def attempt() -> T:
        running.append(_submit(request_with_parts))
        limit = stall_seconds * len(running) if stall_seconds and seconds else float("inf")
        finished = threads.wait_for_any(running, limit, only_if_interrupted=stall_seconds is None)
        if finished is None:
            raise TimeoutError(f"the store did not answer within {limit:.0f} s")
        running.remove(finished)
        return finished.result()

    def should_stop(state: tenacity.RetryCallState) -> bool:
        nonlocal first_failure, parts_at_first_failure
        if first_failure is None or len(parts) > parts_at_first_failure:
            first_failure, parts_at_first_failure = time.monotonic(), len(parts)
        if time.monotonic() - first_failure >= seconds:
            return True
        assert state.outcome
        error = state.outcome.exception()
        if time.monotonic() - state.start_time >= _QUIET_SECONDS and seconds > BRIEF_SECONDS:
            assert isinstance(error, OSError)
            _outage.warn(attempt, f"{explain(error)}; trying again for up to {seconds:g} s")
        return False

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=should_stop,
        wait=tenacity.wait_random_exponential(0.1, max=min(_MAX_WAIT_SECONDS, seconds / 4)),
        sleep=threads.sleep,
        reraise=True,
    )
    try:
        return retrying(attempt)
    finally:
        _outage.leave(attempt)


@functools.cache
def _import_tenacity() -> None:
    with importing(libraries.FOR_REMOTE_STORES):
        import tenacity  # noqa: F401


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and not isinstance(error, _PERMANENT_ERRORS)
