"""Makes the pool of connections in Azure's library safe to use after a fork.

All Azure clients of a process share that pool, so a new client is not enough for a forked child. There are two dangers:

- The child would take its parent's sockets from the pool, and get replies that are meant for another process.
- The pool has a thread, which ends after a minute or two without requests. The next request joins that thread. In a
  child, this aborts the process. So the thread must be running at the moment of the fork.
"""

import os
import re
import socket
import stat
import time
import urllib.request
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from readers import threads
from readers.storage.stores import process
from seqcodecs import Error

_IDLE_SECONDS = 45  # The pool keeps an unused connection, and with it the thread, for at least 60 s.
_WAKE_WAIT_SECONDS = 15


@dataclass
class _State:
    last_reply: float | None = None  # When this process last got a reply from Azure.
    wake: Callable[[], object] | None = None  # Sends a small request.
    thread_may_be_lost: bool = False
    inherited_sockets: dict[int, os.stat_result] = field(default_factory=dict)  # By descriptor.


_state = _State()


def note_reply(wake: Callable[[], object]) -> None:
    """Notes that a request succeeded. `wake` sends another one, and calls this function again."""
    _state.last_reply = time.monotonic()
    _state.wake = wake


def prepare(authorities: Iterable[str]) -> None:
    """Call this before a process uses a client. `authorities` are the store's hosts, each with an optional port."""
    if _state.thread_may_be_lost:
        raise Error(
            "Azure did not answer when this process was forked, so its library cannot be used here; try again, or"
            f" {process.SPAWN_ADVICE}"
        )
    # The pool does not say which sockets are its own, so all that go to the store, to a token server or to a proxy are
    # disconnected. They go on working in the parent. The pool drops a connection that fails, and opens a new one.
    proxies = urllib.request.getproxies_environment()
    addresses = [*authorities, *(proxies.get(scheme, "") for scheme in ("http", "https", "all"))]
    ports = {80, 443, *(int(match[1]) for address in addresses if (match := re.search(r":(\d+)/?$", address)))}
    for descriptor, status in _state.inherited_sockets.items():
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)) and _peer_port(descriptor) in ports:
                _disconnect(descriptor)


def _peer_port(descriptor: int) -> int | None:
    # With this type, Python does not apply its default timeout, which would make the shared socket non-blocking.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    connection = socket.socket(type=kind, fileno=descriptor)
    try:
        return connection.getpeername()[1] if connection.family in (socket.AF_INET, socket.AF_INET6) else None
    finally:
        connection.detach()


def _disconnect(descriptor: int) -> None:
    """Closing the descriptor instead would give its number to another file, to which the pool would then write."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        os.dup2(ours.fileno(), descriptor, inheritable=False)


def _is_idle() -> bool:
    return _state.last_reply is not None and time.monotonic() - _state.last_reply > _IDLE_SECONDS


def _wake_before_fork() -> None:
    if _is_idle() and _state.wake:
        wake, _state.wake = _state.wake, None  # If the store is gone, it does not delay every later fork too.
        threads.wait_for_any([threads.Scope().submit(wake)], _WAKE_WAIT_SECONDS)


def _reset_in_child() -> None:
    global _state
    sockets = {}
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):  # The descriptor of the listing itself is closed by now.
                if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                    sockets[descriptor] = status
    _state = _State(thread_may_be_lost=_state.thread_may_be_lost or _is_idle(), inherited_sockets=sockets)


process.call_before_pause(_wake_before_fork)
os.register_at_fork(after_in_child=_reset_in_child)
