"""The native padding on its own, so that the sanitizers see it. tests/readers compares it with a reference."""

import numpy as np
import pytest

from seqcodecs import _native
from seqcodecs.dense import Dimension, Group, Items, pad_groups


def pad(group, edges, rows=None, truncate=None, max_bytes=1 << 20):
    return [result for [result] in pad_groups([group], edges, rows=rows, truncate=truncate, max_bytes=max_bytes)]


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_no_access_leaves_the_input_or_the_output(dtype):
    """The sizes pass through those that fill an allocation to its last byte."""
    for size in range(1, 200):
        values = np.arange(size + 1).astype(dtype)
        group = Group([Dimension(np.array([0, 1, size + 1]), None)], [Items(values, -1), Items(None)])
        [(shapes, (dense, mask))] = pad(group, [0, 2])
        assert shapes.tolist() == [[2, size]]
        assert dense.tolist() == [0, *[-1] * (size - 1), *values[1:]]
        assert mask.tolist() == [True, *[False] * (size - 1), *[True] * size]


def test_each_result_has_the_batches_that_fit_or_one_batch():
    group = Group([Dimension(np.array([0, 1, 2, 12, 13, 14]), None)], [Items(np.arange(14, dtype=np.int8))])
    results = pad(group, range(6), max_bytes=5)
    assert [result.arrays[0].tolist() for result in results] == [[0, 1], list(range(2, 12)), [12, 13]]


@pytest.mark.parametrize(
    ("offsets", "edges"),
    [([0, 1], [0, 2]), ([0, 4], [0, 1]), ([-1, 1], [0, 1]), ([0, 2, 1], [0, 2]), ([0, 1], [1, 0]), ([0, 1], [-1, 1])],
)
def test_offsets_and_edges_outside_their_arrays_are_refused(offsets, edges):
    with pytest.raises(_native.Fault):
        pad(Group([Dimension(np.array(offsets), None)], [Items(np.arange(3))]), edges)
