"""Sends the results of tasks to the driver. A pipeline returns nothing, so each result is a file."""

import hmac
import pickle
import secrets
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from readers.storage.locations import Location
from readers.storage.upload import publish_bytes
from readers.threads import IO_THREADS, Cancelled, Scope, parallel_map
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqrecords.tasks.engine import OnRows

_SIGNATURE_BYTES = 32


class Results:
    """The files of one run. Each is named after the number of its task and the rows that this has finished."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._prefix = f"result-{uuid.uuid4().hex}-"
        self._key = secrets.token_bytes()  # Others may write to the folder, and a pickle can run code.

    def write(self, number: int, rows: int, result: Any) -> None:
        pickled = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        publish_bytes(self._sign(pickled) + pickled, self._folder / f"{self._prefix}{number}-{rows}", self._folder)

    def read(self, count: int, *, are_small: bool) -> Iterator[Any]:
        found = list(self._list().items())
        if len(found) < count:
            raise TransientError(f"the job is done, but {self._folder} lacks results; do all workers see that folder?")
        step = 64 * IO_THREADS if are_small else 1
        for start in range(0, count, step):
            yield from parallel_map(lambda item: self._read(*item), found[start : start + step])

    @contextmanager
    def watched(self, on_rows: OnRows) -> Iterator[None]:
        """Reports the rows of each task when its result appears."""
        ended = threading.Event()

        def watch() -> None:
            reported = 0
            while not ended.wait(0.5 if self._folder.is_local else 10):
                with suppress(Error, Cancelled):
                    rows = sum(self._list().values())
                    on_rows(rows - reported)
                    reported = rows

        scope = Scope()
        watcher = scope.thread(watch)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            scope.interrupted = True  # The watcher then does not wait for a stalled request.
            watcher.join()

    def _list(self) -> dict[int, int]:
        names = [name for name in self._folder.list(recursive=False) if name.startswith(self._prefix)]
        return {int(number): int(rows) for *_, number, rows in (name.split("-") for name in names)}

    def _read(self, number: int, rows: int) -> Any:
        file = self._folder / f"{self._prefix}{number}-{rows}"
        data = file.read() or b""
        signature, pickled = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(pickled)):
            raise TransientError(f"{file} was removed or changed after a task had written it")
        return pickle.loads(pickled)

    def _sign(self, data: bytes) -> bytes:
        return hmac.digest(self._key, data, "sha256")
