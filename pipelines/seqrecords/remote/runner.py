"""Runs a task on a worker, and turns its error into a result."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqrecords.remote.errors import as_text, from_text
from seqrecords.remote.stop import StopSignal


@dataclass(frozen=True)
class Failure:
    text: str  # A result of `as_text`.


@dataclass(frozen=True)
class TaskRunner:
    """Lets a job fail only after all of its tasks have ended, so that none still writes while the driver cleans up."""

    stop: StopSignal | None
    retries: bool  # Whether the engine runs a task again that has raised an error.
    check: Callable[[], None] | None = None  # It is called before each task, and may raise an error.

    def run(self, task: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Yields the results of the task, and a Failure for its error. Later tasks then yield only that Failure.

        If the engine retries, a transient error is raised instead. Any other would happen again.
        """
        try:
            text = self.stop.read() if self.stop else None
            if text is None:
                if self.check:
                    self.check()
                yield from task()
            elif text:  # The engine may discard the attempt that failed. The driver itself stops tasks with no text.
                yield Failure(text)
        except Error as error:
            if self.retries and isinstance(error, TransientError):
                raise RuntimeError(as_text(error)) from error
            if self.stop:
                self.stop.set(as_text(error))
            yield Failure(as_text(error))


def raise_failure(results: Iterable[Any]) -> Iterator[Any]:
    """Yields the results, and raises the error of the first Failure among them."""
    for result in results:
        if isinstance(result, Failure) and (error := from_text(result.text)):
            raise error
        yield result
