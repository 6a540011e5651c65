"""The errors that a user can cause, and the checks of arguments and imports that raise them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """Something is wrong with the input, the output or the request. The message says where, and what to do."""


class UsageError(Error, ValueError):
    """An option or argument is wrong, regardless of the data."""


class NoSuchColumnError(Error):
    """A name is not among the columns."""


class TransientError(Error):
    """The store or a user's function failed, so trying again may help."""


class MissingExtraError(Error, ImportError):
    """An optional framework is not installed."""


class LibraryError(Error, ImportError):
    """A library that seqrecords needs is missing or too old."""


class LocatedRowError(Error):
    """A RowError whose message says where the row is in its file or table."""


class RowError(Error):
    """One row of a batch is wrong. Code that knows where the batch came from calls `with_location`."""

    # If the check can tell, this returns an error for each row of the batch that fails it, with this row among them.
    others: "Callable[[], Iterable[RowError]] | None" = None

    def __init__(self, row: int, column: str | None, cause: str) -> None:
        super().__init__(row, column, cause)
        self.row = row
        self.column = column
        self.cause = cause

    def with_location(self, location: str) -> Error:
        """Returns an Error whose message starts with `location` instead of the row's index in the batch."""
        if self.column:
            return LocatedRowError(f"{location}, column {self.column}: {self.cause}")
        return LocatedRowError(f"{location}: {self.cause}")

    def __str__(self) -> str:
        return str(self.with_location(f"row {self.row}"))


class MismatchError(RowError):
    """A row is valid, but does not match the spec. The remedy depends on where the spec came from."""

    def with_remedy(self, remedy: str) -> RowError:
        return RowError(self.row, self.column, f"{self.cause}; {remedy}")


class ShapeError(MismatchError):
    """The length of a list differs from the length in the spec."""

    def __init__(self, row: int, column: str | None, cause: str, depth: int = 0) -> None:
        super().__init__(row, column, cause)
        self.depth = depth


class NullError(MismatchError):
    """A value is null, but the spec does not allow nulls there."""


@contextmanager
def rows_start_at(first_row: int) -> Iterator[None]:
    """Corrects the row of an error that comes from a slice of a batch."""
    try:
        yield
    except RowError as error:
        error.row += first_row
        error.args = (error.row, *error.args[1:])
        raise


@contextmanager
def locate_rows(origin: object, first_row: int = 0) -> Iterator[None]:
    """Makes the error of a batch's row name the file or table `origin`, and the number of the row there."""
    try:
        yield
    except RowError as error:
        raise error.with_location(f"{origin}, row {first_row + error.row}") from None


def require_int(name: str, value: Any, minimum: int | None) -> int:
    """Returns the argument `name` as an int. NumPy integers are accepted, but bools are not."""
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or (minimum is not None and value < minimum):
        limit = "" if minimum is None else f" of at least {minimum}"
        raise UsageError(f"{name} is a whole number{limit}, not {value!r}")
    return operator.index(value)


def as_names(names: Iterable[str]) -> list[str]:
    """Returns the names as a list. A single string counts as one name."""
    return [names] if isinstance(names, str) else list(names)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import into an error that says which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error}; install seqrecords with its extra [{extra}]") from error
