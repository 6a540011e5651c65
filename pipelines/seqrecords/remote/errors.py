"""Sends an error from a worker to the driver. Spark and Beam pass on only its text, inside their own tracebacks."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from seqcodecs import Error
from seqcodecs.errors import LibraryError, TransientError, UsageError

MARK = "seqrecords failed: "
_KINDS = {"transient": TransientError, "usage": UsageError, "error": Error}
# A worker raises this error while it imports seqrecords, so no code of ours can catch it there.
_LIBRARY_ERROR = re.compile(rf"{LibraryError.__module__}\.{LibraryError.__name__}: (.*)")


def as_text(error: Error) -> str:
    kind = next(name for name, kind in _KINDS.items() if isinstance(error, kind))
    return MARK + json.dumps([kind, str(error)])


def from_text(text: str) -> Error | None:
    """Finds the result of `as_text`, or a LibraryError, in a longer text, such as a traceback."""
    for mark in re.finditer(re.escape(MARK), text):
        with suppress(ValueError, KeyError, TypeError):  # The same words may also occur in other text.
            kind, message = json.JSONDecoder().raw_decode(text, mark.end())[0]
            return _KINDS[kind](message)
    if match := _LIBRARY_ERROR.search(text):
        return TransientError(f"a worker cannot import seqrecords: {match[1]}")
    return None


@contextmanager
def unwrap_errors() -> Iterator[None]:
    """If a seqrecords error made a job fail, raises that error instead of the engine's, which has stack traces."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Error) and (original := from_text(str(error))):
            raise original from None
        raise
