"""The interface between a conversion and the engine that runs its tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from readers.storage.locations import Location

from ..job.job import Job, Receipt
from .plan import Task

RunTasks = Callable[[Sequence[Task], Callable[[int], object]], list[Receipt]]
"""Maps `run_task`, tells the callback of rows as they are done, and returns each part's receipt once."""


@dataclass(frozen=True)
class Deferred:
    """An engine's answer when it only builds a job. That job begins and commits by itself, if it is ever run."""

    build: Callable[[Any, Sequence[Task]], None]  # Takes the Transaction and all tasks.


Engine = Callable[[Job, Sequence[Location], Sequence[str]], RunTasks | Deferred]
"""Takes the job, its input files and Beam's options. It refuses what it cannot run, before anything is written."""
