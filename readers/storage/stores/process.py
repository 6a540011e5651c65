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

from readers import threads
from seqcodecs import Error

SPAWN_ADVICE = "start the workers with 'spawn', as in DataLoader(..., multiprocessing_context='spawn')"

_FORK_WAIT_SECONDS = 60  # A stalled request to S3 ends sooner, but a transfer on a slow network may not.
_EXIT_WAIT_SECONDS = 0.2


@dataclass
class _State:
    inherited_clients: bool = False  # A parent process made native clients before it forked this one.
    inherited_request: bool = False  # A parent process forked this one during a request, so its lock stays held.
    inherited_java: bool = False  # A parent process started a Java VM for HDFS.
    made_clients: bool = False
    started_java: bool = False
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


def prepare_java() -> None:
    """Call this before a process uses HDFS. It raises an error if that would hang."""
    if _state.inherited_java:
        raise Error(f"HDFS needs a Java VM, which does not work in a forked process; {SPAWN_ADVICE}")
    _state.started_java = True


def require_free_lock() -> None:
    """Raises an error if making a client for S3 would wait forever."""
    if _state.inherited_request:
        raise Error(
            f"this process was forked during a request that had not ended after {_FORK_WAIT_SECONDS} s, so it cannot"
            f" use S3; {SPAWN_ADVICE}"
        )


def keep_forever(value: object) -> None:
    """Keeps an object from being freed, even when Python ends, because its native destructor would do harm."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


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
    _state = _State(
        inherited_clients=_state.inherited_clients or _state.made_clients,
        inherited_java=_state.inherited_java or _state.started_java,
        inherited_request=_state.inherited_request or bool(_state.busy_threads - {threading.get_ident()}),
    )


os.register_at_fork(before=lambda: _pause(_FORK_WAIT_SECONDS), after_in_parent=_resume, after_in_child=_reset_in_child)


@atexit.register  # It runs before pyarrow's own function, because that was registered earlier.
def _skip_shutdown_that_would_hang() -> None:
    """Skips the shutdown of the native clients if it would wait for a stalled request, or for a parent's threads."""
    threads.stop_all()  # Otherwise a loop that is still open could start a request after this check.
    idle = _pause(_EXIT_WAIT_SECONDS)
    _resume()  # Other functions that run at exit may still use a store.
    if idle and not _state.inherited_clients:
        return
    if finalize_s3 := getattr(fs, "ensure_s3_finalized", None):
        atexit.unregister(finalize_s3)
    # After Python has finished, glibc calls `_Exit` with the exit code, instead of the destructors of C++.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._Exit, None)
