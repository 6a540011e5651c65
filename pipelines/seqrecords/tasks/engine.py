"""The interface between a command and the engine that runs its tasks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from readers.storage.locations import Location
from seqrecords.job.job import Job, Receipt
from seqrecords.modes.transaction import Transaction
from seqrecords.tasks.plan import Task

T = TypeVar("T")

OnRows = Callable[[int], object]
"""Takes the number of rows that were finished since its last call."""

DeferredJob = Callable[[Transaction, Sequence[Task]], None]
"""Builds a conversion that begins and commits by itself, if it is ever run."""


@dataclass(frozen=True)
class Work(Generic[T]):
    """What an engine does with each task, and with their results. It is pickled and sent to the workers."""

    run: Callable[[Any, OnRows], T]
    merge: Callable[[Iterable[T]], T]  # It takes the results in any order.
    folder: Location | None = None  # The work folder, if the tasks belong to a write. Their results are then small.
    input_bytes: int = 0  # What all tasks read, if that is known.
    returns_receipts: bool = False  # Whether each result is a list of receipts, which Beam reports as metrics.


def join_lists(lists: Iterable[list[T]]) -> list[T]:
    return [item for items in lists for item in items]


class Engine(Protocol):
    """Runs tasks on local threads, on Spark or on Beam."""

    deferred: DeferredJob | None  # It is set if the driver will not wait for a job, so that nothing else can be used.

    def slots(self) -> int:
        """Returns how many tasks can run at the same time."""

    def run(self, work: Work[T], tasks: Sequence[Any], on_rows: OnRows) -> T:
        """Returns the merged results. If a task fails, its error is raised once the others have stopped."""

    def shuffle(self, job: Job, tasks: Sequence[Task], on_rows: OnRows) -> list[Receipt]:
        """Encodes all tasks, brings each record to the worker of its group, and writes the groups there.

        Only the exchange differs among the engines. The package `shuffle` has the stages before and after it.
        """
