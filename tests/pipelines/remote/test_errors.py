"""An error keeps its class and its message when a worker can send it only as text."""

import pytest

from seqcodecs.errors import Error, TransientError, UsageError
from seqrecords.remote.errors import MARK, as_text, from_text


@pytest.mark.parametrize("kind", [Error, TransientError, UsageError])
@pytest.mark.parametrize("message", ["plain", 'two\nlines, "quotes" and größe', f'{MARK}["usage", "another"]', MARK])
def test_an_error_is_found_inside_a_traceback(kind, message):
    error = from_text(f"Traceback: {MARK}no JSON\nRuntimeError: {as_text(kind(message))} [while running 'Convert']")
    assert (type(error), str(error)) == (kind, message)


def test_other_text_gives_no_error():
    assert from_text(f"RuntimeError: {MARK}[1, 2]") is None
