"""Tells the driver how many rows the tasks have finished. Each task leaves an empty file, whose name says so."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from readers.storage.locations import Location
from readers.storage.upload import publish_bytes
from readers.threads import Cancelled, Scope
from seqcodecs import Error
from seqrecords.tasks.engine import OnRows

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.5, 10


@dataclass(frozen=True)
class Progress:
    folder: Location | None

    def report(self, task: str, rows: int) -> None:
        """A task that runs twice writes the same name, so it counts once."""
        if self.folder:
            with suppress(Error):
                publish_bytes(b"", self.folder / f"{task}-{rows}", self.folder.parent)

    @contextmanager
    def counting(self, task: str) -> Iterator[OnRows]:
        """Reports the rows that the block has counted, unless it fails."""
        counts: list[int] = []
        yield counts.append
        self.report(task, sum(counts))


UNWATCHED = Progress(None)


@contextmanager
def watch_progress(work: Location | None, on_rows: OnRows, stages: int = 1) -> Iterator[Progress]:
    """Passes on what the tasks report, if they have a work folder. Each row is reported by `stages` tasks."""
    if work is None:
        yield UNWATCHED
        return
    folder, ended = work / f"progress-{uuid.uuid4().hex}", threading.Event()

    def watch() -> None:
        shown = 0
        while not ended.wait(_LOCAL_POLL_SECONDS if folder.is_local else _REMOTE_POLL_SECONDS):
            with suppress(Error, Cancelled):
                rows = sum(int(name.rpartition("-")[2]) for name in folder.list()) // stages
                on_rows(rows - shown)
                shown = rows

    scope = Scope()
    watcher = scope.thread(watch)
    watcher.start()
    try:
        yield Progress(folder)
    finally:
        ended.set()
        scope.interrupted = True  # The watcher then does not wait for a stalled request.
        watcher.join()
