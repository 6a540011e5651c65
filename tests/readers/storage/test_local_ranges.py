"""Ranges of a local file are read in one native call."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers.storage.stores import local
from seqcodecs import _native

CONTENT = bytes(range(200))


@given(st.lists(st.tuples(st.integers(0, 250), st.integers(0, 250)), max_size=6))
def test_the_ranges_follow_each_other_as_far_as_the_file_has_them(ranges):
    starts, sizes = [start for start, _ in ranges], [size for _, size in ranges]
    memory = bytearray(sum(sizes))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "file")).write_bytes(CONTENT)
        count, stamp = local.read_ranges(str(path), memoryview(memory), starts, sizes)
    assert memory[:count] == b"".join(CONTENT[start : start + size] for start, size in ranges)
    assert stamp.size == len(CONTENT)


def test_a_failed_read_raises_the_error_of_the_system(tmp_path):
    with pytest.raises(IsADirectoryError):
        local.read_ranges(str(tmp_path), memoryview(bytearray(1)), [0], [1])


@pytest.mark.parametrize(
    ("starts", "sizes", "error"), [([0, 0], [3, 2], _native.Fault), ([0], [-1], OverflowError), ([0], [], IndexError)]
)
def test_nothing_is_written_outside_the_memory(starts, sizes, error):
    with pytest.raises(error):
        local.read_ranges(os.devnull, memoryview(bytearray(4)), starts, sizes)
