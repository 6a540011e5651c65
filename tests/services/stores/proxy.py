"""Records, delays and fails the HTTP requests that a client sends to a server on loopback."""

import math
import re
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

HOST = "127.0.0.1"
FAULTS = ("refuse", "deny", "miss", "cut", "lose", "stall", "damage")

_STATUS_LINES = {
    "refuse": b"HTTP/1.1 503 Service Unavailable",
    "deny": b"HTTP/1.1 403 Forbidden",
    "miss": b"HTTP/1.1 404 Not Found",
}
_PIECE_BYTES = 1 << 18
_MAX_IDLE_SECONDS = 2  # A server may close a connection that has been idle for longer.


@dataclass
class Request:
    """One request. Times are those of `time.monotonic`."""

    number: int  # Counts from 0. It is the index in `Proxy.requests`.
    method: str
    target: str  # The path and the query, as they were sent.
    range: str | None  # For example "bytes=0-99".
    started: float
    ended: float | None = None  # None while the request is in progress.


def round_trips(requests):
    """Returns the length of the longest chain of requests in which each starts after the previous one has ended."""
    spans = sorted((math.inf if request.ended is None else request.ended, request.started) for request in requests)
    length, chain_end = 0, -math.inf
    for ended, started in spans:
        if started >= chain_end:
            length, chain_end = length + 1, ended
    return length


class Proxy:
    """An HTTP/1.1 proxy with a thread for each connection. Use it in a `with` block.

    `latency` is the seconds that each request waits. `fault` is None, or a function that is called with each `Request`,
    from many threads. Both can be changed at any time. The function returns None, or one of these:

    - "refuse", "deny", "miss": the reply is a 503, a 403 or a 404, and the server never sees the request.
    - "cut": the connection is closed halfway through. A request with a body never reaches the server, but a resumable
      upload keeps that half. Any other request does, and the client gets half of the reply's body, or no reply if that
      has no body.
    - "damage": one bit in the middle of the request's body changes.
    - "lose": the server does the request, and the connection is closed with no reply.
    - "stall": the request waits. `release` sends it on to the server, and closing the proxy drops it.

    The threads need Python's lock, so a client in this process hangs for good if it holds that lock during a request.
    pyarrow does so in the first call of any method of a GCS file from `open_input_file`. `ProxyProcess` does not
    have this limit.
    """

    def __init__(self, server_port, latency=0.0, fault=None):
        self.server_port = server_port
        self.latency = latency
        self.fault = fault
        self.requests = []
        self._listener = socket.create_server((HOST, 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._released = threading.Event()
        self._connections = set()
        self._errors = []
        self._uploads = _ResumableUploads()
        self._acceptor = threading.Thread(target=self._accept, name="proxy", daemon=True)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *exception):
        self.close()

    def clear(self):
        """Forgets the requests so far. The next one has the number 0."""
        with self._lock:
            self.requests.clear()

    def release(self):
        """Lets the requests that are stalled now go on."""
        with self._lock:
            self._released.set()
            self._released = threading.Event()

    def close(self):
        """Closes all connections. Raises the first error of `fault`, if it had one."""
        if self._closed.is_set():
            return
        self._closed.set()
        self.release()
        with suppress(OSError):
            socket.create_connection((HOST, self.port)).close()  # Wakes the acceptor.
        self._acceptor.join()
        _shut_down(self._listener)
        self._listener.close()
        with self._lock:
            for connection in self._connections:
                _shut_down(connection.socket)
        if self._errors:
            raise self._errors[0]

    def _accept(self):
        while not self._closed.is_set():
            with suppress(ConnectionError):
                client = _Connection(self._listener.accept()[0])
                with self._lock:
                    self._connections.add(client)
                threading.Thread(target=self._serve, args=(client,), name="proxy", daemon=True).start()

    def _serve(self, client):
        upstream = _Upstream(self.server_port)
        try:
            while self._serve_request(client, upstream):
                pass
        except OSError:
            pass  # The client or the server has closed its connection.
        except Exception as error:
            self._errors.append(error)
        finally:
            with self._lock:
                self._connections.remove(client)
            client.close()
            upstream.close()

    def _serve_request(self, client, upstream):
        """Serves one request, and returns whether the connection stays open."""
        head = client.read_head()
        method, target, _ = head.first_line.decode("latin-1").split(" ")
        byte_range = head.get(b"range") or head.get(b"x-ms-range")
        with self._lock:
            request = Request(len(self.requests), method, target, byte_range.decode() or None, time.monotonic())
            self.requests.append(request)
            released = self._released
        try:
            choose_fault = self.fault
            fault = choose_fault(request) if choose_fault else None
            if fault is not None and fault not in FAULTS:
                raise ValueError(f"{fault!r} is not one of {FAULTS}")
            # Without a body, the reply could arrive together with this line, which makes pyarrow hang on Azure.
            if head.get(b"expect").lower() == b"100-continue" and (head.length or head.chunked):
                client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            is_resumable = method == "PUT" and "uploadType=resumable" in target
            if fault == "cut" and (head.chunked or head.length):
                half = client.read(head.length // 2)
                if is_resumable:
                    self._uploads.keep(target, head, half)
                return False
            body = b"".join(client.read_body(head))
            if fault == "damage":
                middle = len(body) // 2
                body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
            if fault == "stall" and not self._closed.is_set():
                released.wait()
            if self._closed.wait(self.latency):
                return False
            if fault in _STATUS_LINES:
                reply = _Reply(_Head([_STATUS_LINES[fault], b"Content-Length: 0"]))
            elif is_resumable:
                reply = self._uploads.put(target, head, body, upstream)
            else:
                reply = upstream.forward(method, head, body)
            stays_open = self._send_reply(request, fault, reply, client)
            return stays_open and not head.closes
        finally:
            if request.ended is None:
                request.ended = time.monotonic()

    def _send_reply(self, request, fault, reply, client):
        """Sends a reply to the client, and returns whether the connection stays open."""
        # The Location of a resumable upload to GCS names the server.
        server_url, proxy_url = (f"//{HOST}:{port}/".encode() for port in (self.server_port, self.port))
        pending = bytes(reply.head).replace(server_url, proxy_url)
        if fault in ("cut", "lose"):
            body = b"".join(reply.pieces)
            if fault == "cut" and body:
                client.send(pending + body[: len(body) // 2])
            return False
        for piece in reply.pieces:
            client.send(pending)
            pending = piece
        request.ended = time.monotonic()  # Before the last piece, or the client's next request might start earlier.
        client.send(pending)
        return not reply.closes


class _Head:
    """The first line and the headers of a request or a reply."""

    def __init__(self, lines):
        self.first_line, *self._header_lines = lines
        pairs = (line.partition(b":") for line in self._header_lines)
        self._headers = {name.lower(): value.strip() for name, _, value in pairs}
        self.length = int(self.get(b"content-length") or 0)
        self.chunked = b"chunked" in self.get(b"transfer-encoding").lower()
        self.closes = self.get(b"connection").lower() == b"close"

    def __bytes__(self):
        return b"\r\n".join([self.first_line, *self._header_lines, b"", b""])

    def get(self, name):
        return self._headers.get(name, b"")

    def replacing(self, headers):
        """Returns this head with other values for some headers. None removes a header."""
        kept = [line for line in self._header_lines if line.partition(b":")[0].lower() not in headers]
        added = [name + b": " + value for name, value in headers.items() if value is not None]
        return _Head([self.first_line, *kept, *added])


@dataclass(frozen=True)
class _Reply:
    head: _Head
    pieces: Iterable[bytes] = ()  # The body.
    closes: bool = False  # Whether the connection ends after this reply.

    @property
    def status(self):
        return int(self.head.first_line.split()[1])


class _ResumableUploads:
    """Collects the parts of uploads to GCS as the real service does, and gives each upload to the server whole.

    fake-gcs-server takes a question about an upload's progress for the end of that upload, and stores a truncated
    object. It also appends a repeated part twice, forgets a finished upload, and verifies no checksum after the first
    part.
    """

    def __init__(self):
        self._stored = {}  # The bytes of each unfinished upload.
        self._last_replies = {}  # Of the finished ones.

    def keep(self, target, head, body):
        """Adds the bytes that the upload does not have yet, and returns all that it has."""
        stored = self._stored.setdefault(target, bytearray())
        if (start := re.match(rb"bytes (\d+)-", head.get(b"content-range"))) and int(start[1]) <= len(stored):
            stored += body[len(stored) - int(start[1]) :]
        return stored

    def put(self, target, head, body, upstream):
        if target in self._last_replies:
            return self._last_replies[target]
        stored = self.keep(target, head, body)
        size = b"%d" % len(stored)
        if head.get(b"content-range").rpartition(b"/")[2] != size:
            progress = [b"Range: bytes=0-%d" % (len(stored) - 1)] if stored else []
            return _Reply(_Head([b"HTTP/1.1 308 Resume Incomplete", b"Content-Length: 0", *progress]))
        whole = head.replacing({b"content-range": None, b"content-length": size})
        reply = upstream.forward("PUT", whole, self._stored.pop(target))
        self._last_replies[target] = replace(reply, pieces=list(reply.pieces))
        return self._last_replies[target]


class _Connection:
    """A socket that carries HTTP messages. Reading raises `ConnectionError` if the other side has closed it."""

    def __init__(self, connected):
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.reader = connected.makefile("rb")

    def send(self, data):
        if data:
            self.socket.sendall(data)

    def read(self, size):
        data = self.reader.read(size)
        if len(data) < size:
            raise ConnectionError("the connection ended inside a body")
        return data

    def read_line(self):
        line = self.reader.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection ended")
        return line

    def read_head(self):
        return _Head([line.rstrip(b"\r\n") for line in iter(self.read_line, b"\r\n")])

    def read_body(self, head):
        """Yields the body in pieces, as it was sent. So chunks keep their framing."""
        if not head.chunked:
            for start in range(0, head.length, _PIECE_BYTES):
                yield self.read(min(_PIECE_BYTES, head.length - start))
            return
        while True:
            size_line = self.read_line()
            size = int(size_line.partition(b";")[0], 16)
            if not size:
                break
            yield size_line + self.read(size + 2)
        trailers = b"".join(iter(self.read_line, b"\r\n"))
        yield size_line + trailers + b"\r\n"

    def close(self):
        _shut_down(self.socket)
        self.reader.close()
        self.socket.close()


class _Upstream:
    """The connection to the server that belongs to one connection of a client."""

    def __init__(self, port):
        self._port = port
        self._connection = None
        self._last_used = -math.inf

    def forward(self, method, head, body):
        """Sends a request to the server, and returns its reply. The reply's body is read lazily."""
        if time.monotonic() - self._last_used > _MAX_IDLE_SECONDS:
            self.close()
            self._connection = _Connection(socket.create_connection((HOST, self._port)))
        self._last_used = time.monotonic()
        server = self._connection
        server.send(bytes(head.replacing({b"expect": None})))
        server.send(body)
        reply = _Reply(server.read_head())
        if method == "HEAD" or reply.status in (204, 304):
            return replace(reply, closes=reply.head.closes)
        if reply.head.chunked or reply.head.get(b"content-length"):
            return replace(reply, pieces=server.read_body(reply.head), closes=reply.head.closes)
        return replace(reply, pieces=[server.reader.read()], closes=True)

    def close(self):
        if self._connection:
            self._connection.close()


def _shut_down(connected):
    """Ends a connection even if a forked child has a copy of its socket, which `close` alone does not."""
    with suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
