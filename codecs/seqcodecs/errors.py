"""The errors that a user can cause."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """Something is wrong with the input, the output or the request. The message says where, and what to do."""


class UsageError(Error, ValueError):
    """An option or argument that is wrong whatever the data."""


class TransientError(Error):
    """The store or a user's function failed, so trying again may help."""


class RowError(Error):
    """One row of a batch is wrong. Whoever knows where the batch came from says so with `at`."""

    def __init__(self, row: int, column: str | None, cause: str) -> None:
        super().__init__(row, column, cause)
        self.row, self.column, self.cause = row, column, cause

    def at(self, place: str) -> Error:
        return Error(f"{place}, column {self.column}: {self.cause}" if self.column else f"{place}: {self.cause}")

    def __str__(self) -> str:
        return str(self.at(f"row {self.row}"))


class MismatchError(RowError):
    """A sound row that is not as the spec says. The remedy depends on where the spec came from."""

    def with_remedy(self, remedy: str) -> RowError:
        return RowError(self.row, self.column, f"{self.cause}; {remedy}")


class ShapeError(MismatchError):
    """A list has another length than the spec's."""

    def __init__(self, row: int, column: str | None, cause: str, depth: int = 0) -> None:
        super().__init__(row, column, cause)
        self.depth = depth


class NullError(MismatchError):
    """A null stands where the spec has none."""


def require_int(name: str, value: Any, least: int | None) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or (least is not None and value < least):
        raise UsageError(f"{name} is a whole number{'' if least is None else f' of at least {least}'}, not {value!r}")
    return operator.index(value)


class MissingExtraError(Error, ImportError):
    """A framework is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error}; install seqrecords with its extra [{extra}]") from error


def as_names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
