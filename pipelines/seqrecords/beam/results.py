"""Sends the results of tasks to the driver. A pipeline returns nothing, so each result is a file."""

import hmac
import pickle
import secrets
import uuid
from collections.abc import Iterator
from typing import Any

from readers.storage.locations import Location
from readers.storage.upload import publish_bytes
from readers.threads import IO_THREADS, parallel_map
from seqcodecs.errors import TransientError

_SIGNATURE_BYTES = 32


class Results:
    """The files of one run. Each is named after the number of its task."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._prefix = f"result-{uuid.uuid4().hex}-"
        self._key = secrets.token_bytes()  # Others may write to the folder, and a pickle can run code.

    def write(self, number: int, result: Any) -> None:
        pickled = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        publish_bytes(self._sign(pickled) + pickled, self._folder / f"{self._prefix}{number}", self._folder)

    def read(self, count: int, *, are_small: bool) -> Iterator[Any]:
        step = 64 * IO_THREADS if are_small else 1
        for start in range(0, count, step):
            yield from parallel_map(self._read, range(start, min(start + step, count)))

    def _read(self, number: int) -> Any:
        file = self._folder / f"{self._prefix}{number}"
        if (data := file.read()) is None:
            raise TransientError(f"the job is done, but {self._folder} lacks results; do all workers see that folder?")
        signature, pickled = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(pickled)):
            raise TransientError(f"{file} was changed after a task had written it")
        return pickle.loads(pickled)

    def _sign(self, data: bytes) -> bytes:
        return hmac.digest(self._key, data, "sha256")
