"""Opens files for reading. For a remote file, the bytes that will be needed are fetched ahead of time."""

import io
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import pyarrow as pa

from readers import threads
from readers.storage.locations import Location, MissingFileError
from readers.storage.partitions import PartitionValues
from readers.storage.stores.client import MAX_REQUESTS, Stamp
from seqcodecs import Error

T = TypeVar("T")

_SEQUENTIAL_RANGE_BYTES = 2 << 20
_SEQUENTIAL_AHEAD_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class OpenedFile:
    """A data file as it was when it was opened."""

    location: Location
    partition: PartitionValues
    stamp: Stamp
    digest: bytes  # Covers what was read to open it.


class ByteRange(NamedTuple):
    """The bytes of one request."""

    start: int
    stop: int
    wanted: int  # How many of them will be read. The others are gaps that are not worth a second request.


class ReadPlan(NamedTuple):
    """A file, and the ranges that will be read from it, in the likely order. Other bytes can be read too."""

    location: Location
    stamp: Stamp
    ranges: Sequence[ByteRange]
    fallback: Location | None = None  # Where the file may be moved while it is read.

    def fetch(self, start: int, stop: int) -> bytes:
        data, _ = with_fallback(lambda at: at.read_range(start, stop - start, self.stamp), self.location, self.fallback)
        return data


def with_fallback(read: Callable[[Location], T], location: Location, fallback: Location | None) -> T:
    """Returns `read(location)`, or `read(fallback)` if the file is missing."""
    try:
        return read(location)
    except MissingFileError:
        if fallback is None:
            raise
    try:
        return read(fallback)
    except MissingFileError:
        raise Error(
            f"{location} is missing, though the spec lists it. If a later write replaced it, load the dataset again;"
            " writes with --keep let running readers go on, except for delete"
        ) from None


@dataclass
class _Fetch:
    range: ByteRange
    unread: int  # When this reaches 0, the bytes are dropped.
    result: Future[bytes] | None = None


@dataclass
class _PlannedFile:
    plan: ReadPlan
    fetches: list[_Fetch] = field(default_factory=list)  # Sorted by position.


class Prefetcher:
    """Opens the files of some plans, one after the other. It holds up to `max_bytes` of this file and later ones."""

    def __init__(self, plans: Iterable[ReadPlan], max_bytes: int) -> None:
        self._plans = iter(plans)
        self._max_bytes = max_bytes
        self._scope = threads.Scope()
        self._unopened: deque[_PlannedFile] = deque()
        self._waiting: deque[tuple[ReadPlan, _Fetch]] = deque()
        self._held_bytes = 0
        self._held_count = 0
        self._is_peeking = False

    def close(self) -> None:
        self._scope.cancelled = True

    @contextmanager
    def open_next(self) -> Iterator[pa.NativeFile]:
        if not self._unopened:
            self._plan_next()
        planned = self._unopened.popleft()
        location = planned.plan.location
        if location.is_local:
            with with_fallback(_open_local, location, planned.plan.fallback) as file:
                yield file
            return
        self._start_fetches()
        remote_file = _RemoteFile(self, planned)
        try:
            yield pa.PythonFile(remote_file, "r")
        except Exception:
            # pyarrow's Parquet reader may turn the failure of a read into an error about the file's content.
            if remote_file.failure:
                raise remote_file.failure from None
            raise
        finally:
            for fetch in planned.fetches:
                self._count_read(fetch, fetch.unread)

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """Keeps the bytes that are read in this block, because they will be read again."""
        self._is_peeking = True
        try:
            yield
        finally:
            self._is_peeking = False

    def _plan_next(self) -> bool:
        plan = next(self._plans, None)
        if plan is None:
            return False
        fetches = [] if plan.location.is_local else [_Fetch(range_, range_.wanted) for range_ in plan.ranges]
        self._waiting += [(plan, fetch) for fetch in fetches]
        self._unopened.append(_PlannedFile(plan, sorted(fetches, key=lambda fetch: fetch.range)))
        return True

    def _start_fetches(self) -> None:
        while self._held_bytes < self._max_bytes and self._held_count < MAX_REQUESTS:
            if not self._waiting:
                if len(self._unopened) >= MAX_REQUESTS or not self._plan_next():
                    return
                continue
            plan, fetch = self._waiting.popleft()
            if fetch.unread > 0:
                start, stop, _ = fetch.range
                fetch.result = self._scope.submit(partial(plan.fetch, start, stop))
                self._held_bytes += stop - start
                self._held_count += 1

    def _count_read(self, fetch: _Fetch, count: int) -> None:
        fetch.unread -= count
        if fetch.unread <= 0 and fetch.result:
            fetch.result = None
            self._held_bytes -= fetch.range.stop - fetch.range.start
            self._held_count -= 1

    def read(self, planned: _PlannedFile, start: int, stop: int) -> bytes | memoryview:
        threads.require_same_process(self._scope.pid)
        chunks: list[bytes | memoryview] = []
        while start < stop:
            index = bisect_right(planned.fetches, start, key=lambda fetch: fetch.range.start) - 1
            fetch = planned.fetches[index] if index >= 0 and start < planned.fetches[index].range.stop else None
            end = min(stop, fetch.range.stop) if fetch else stop
            if fetch and fetch.result:
                result, offset = fetch.result, fetch.range.start
            else:  # This may be a thread of pyarrow's, which has no scope and so would never be cancelled.
                result, offset = self._scope.submit(partial(planned.plan.fetch, start, end)), start
            threads.wait_for_any([result])
            chunks.append(memoryview(result.result())[start - offset : end - offset])
            if fetch and not self._is_peeking:
                self._count_read(fetch, end - start)
                self._start_fetches()
            if len(chunks[-1]) < end - start:  # The file is shorter than its stamp says.
                break
            start = end
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)


def _open_local(location: Location) -> pa.NativeFile:
    with location.translate_errors():
        return pa.OSFile(location.path)


class _RemoteFile(io.RawIOBase):
    """The Python file through which pyarrow reads from a Prefetcher."""

    def __init__(self, prefetcher: Prefetcher, planned: _PlannedFile) -> None:
        self._prefetcher = prefetcher
        self._planned = planned
        self._size = planned.plan.stamp.size
        self._position = 0
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes | memoryview:
        stop = self._size if size < 0 else min(self._position + size, self._size)
        try:
            data = self._prefetcher.read(self._planned, self._position, stop)
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(data)
        return data


@contextmanager
def open_file(
    location: Location, stamp: Stamp, sequential: range = range(0), fallback: Location | None = None
) -> Iterator[pa.NativeFile]:
    """Opens a file. `sequential` has the offsets that will be read from start to end.

    If `stamp` has a version, no bytes of another version come from a remote file. For a local file, the caller must
    call `check_local_file` before it uses what it has read.
    """
    starts = sequential[::_SEQUENTIAL_RANGE_BYTES]
    stops = [min(start + _SEQUENTIAL_RANGE_BYTES, sequential.stop) for start in starts]
    ranges = [ByteRange(start, stop, stop - start) for start, stop in zip(starts, stops, strict=True)]
    prefetcher = Prefetcher([ReadPlan(location, stamp, ranges, fallback)], _SEQUENTIAL_AHEAD_BYTES)
    with closing(prefetcher), prefetcher.open_next() as file:
        yield file


def check_local_file(location: Location, stamp: Stamp) -> None:
    """Raises an error if a local file is no longer the one that `stamp` describes."""
    if location.is_local and stamp.version is not None:
        location.check_unchanged(stamp, location.stamp())
