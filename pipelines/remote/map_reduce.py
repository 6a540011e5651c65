"""Describes a job whose tasks only read, and whose results are merged into one. Spark and Beam can run it."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from seqcodecs import Error
from seqcodecs.errors import TransientError

from .errors import as_text, from_text

T = TypeVar("T")


@dataclass(frozen=True)
class MapReduce(Generic[T]):
    run: Callable[[int, int], T]  # It takes the number of a task, and the number of tasks.
    merge: Callable[[Iterable[T]], T]  # It takes the results in any order.
    max_tasks: int


def make_outcome(compute: Callable[[], object], *, retry: bool) -> bytes:
    """Returns the result of `compute`, or the text of its error, pickled.

    With `retry`, a transient error is raised instead, so that the engine runs the task again.
    """
    try:
        return pickle.dumps((compute(), ""), pickle.HIGHEST_PROTOCOL)
    except Error as error:
        if retry and isinstance(error, TransientError):
            raise RuntimeError(as_text(error)) from error
        return pickle.dumps((None, as_text(error)))


def open_outcome(outcome: bytes) -> Any:
    """Returns the result that `make_outcome` packed, or raises its error."""
    result, text = pickle.loads(outcome)
    if error := from_text(text):
        raise error
    return result
