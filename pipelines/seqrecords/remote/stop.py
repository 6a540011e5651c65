"""Tells the tasks of a job, through its store, that one of them has failed."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from readers.storage.locations import Location
from readers.storage.upload import publish_bytes
from seqcodecs import Error

_REASON = "reason"


@dataclass(frozen=True)
class StopSignal:
    """A folder in the work folder. When it has a file, no further task starts.

    Each task writes a file of its own, because GCS takes only one write a second to a name.
    """

    folder: Location

    @classmethod
    def new(cls, work: Location) -> "StopSignal":
        """Returns a signal that no earlier run in this work folder has set."""
        return cls(work / f"stop-{uuid.uuid4().hex}")

    def read(self) -> str | None:
        """Returns one of the texts with which it was set, or None if it is not set."""
        names = self.folder.first_files(1)
        return self._read(names[0]) if names else None

    def set(self, text: str = "") -> None:
        self._write(uuid.uuid4().hex, text)

    def write_reason(self, text: str) -> bool:
        """Stores the job's error for the driver, and returns whether it could. Only one task may call this."""
        return self._write(_REASON, text)

    def read_reason(self) -> str:
        return self._read(_REASON)

    def _read(self, name: str) -> str:
        return ((self.folder / name).read() or b"").decode()

    def _write(self, name: str, text: str) -> bool:
        with suppress(Error):
            publish_bytes(text.encode(), self.folder / name, self.folder.parent)
            return True
        return False
