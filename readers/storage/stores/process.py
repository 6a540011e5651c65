"""Keeps the requests of pyarrow's native clients from hanging a fork, or the end of the process.

pyarrow holds a global lock during each request to S3. It needs that lock to make a client, and to shut down at exit.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pyarrow import fs

_FORK_WAIT_SECONDS = 15  # This is longer than the timeout of a request to S3.
_EXIT_WAIT_SECONDS = 0.2


@dataclass
class _State:
    inherited_clients: bool = False  # A parent process made native clients before it forked this one.
    made_clients: bool = False
    paused: bool = False  # No new request may start.
    busy_threads: set[int] = field(default_factory=set)
    changed: threading.Condition = field(default_factory=threading.Condition)


_state = _State()


@contextmanager
def native_request() -> Iterator[None]:
    """Marks this thread as being inside a native client. Calls may be nested."""
    state = _state
    thread = threading.get_ident()
    if thread in state.busy_threads:
        yield
        return
    with state.changed:
        state.changed.wait_for(lambda: not state.paused)
        state.busy_threads.add(thread)
        state.made_clients = True
    try:
        yield
    finally:
        with state.changed:
            state.busy_threads.remove(thread)
            state.changed.notify_all()


def _pause(seconds: float) -> bool:
    """Stops new requests, and waits for the running ones. Returns whether they have all ended."""
    with _state.changed:
        _state.paused = True
        return _state.changed.wait_for(lambda: _state.busy_threads <= {threading.get_ident()}, seconds)


def _resume() -> None:
    with _state.changed:
        _state.paused = False
        _state.changed.notify_all()


def _reset_in_child() -> None:
    global _state
    _state = _State(inherited_clients=_state.inherited_clients or _state.made_clients)


os.register_at_fork(before=lambda: _pause(_FORK_WAIT_SECONDS), after_in_parent=_resume, after_in_child=_reset_in_child)


@atexit.register  # It runs before pyarrow's own function, because that was registered earlier.
def _skip_shutdown_that_would_hang() -> None:
    """Skips the shutdown of the native clients if it would wait for a stalled request, or for a parent's threads."""
    idle = _pause(_EXIT_WAIT_SECONDS)
    _resume()  # Other functions that run at exit may still use a store.
    if idle and not _state.inherited_clients:
        return
    if finalize_s3 := getattr(fs, "ensure_s3_finalized", None):
        atexit.unregister(finalize_s3)
    # After Python has finished, glibc calls `_exit` with the exit code, instead of the destructors of C++.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
