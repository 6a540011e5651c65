"""Tells the tasks of a job, through its store, that one of them has failed."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from readers.storage.locations import Location
from readers.storage.upload import publish_bytes
from seqcodecs import Error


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
        return ((self.folder / names[0]).read() or b"").decode() if names else None

    def set(self, text: str = "") -> bool:
        """Returns whether the text could be stored."""
        with suppress(Error):
            publish_bytes(text.encode(), self.folder / uuid.uuid4().hex, self.folder.parent)
            return True
        return False
