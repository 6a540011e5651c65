"""A Ragged can be indexed and iterated by row."""

import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import as_list, sequences

BATCHES = seqrecords.load(sequences(9), columns=["ids", "pairs", "frames"]).batches(9, floats="float32")


@pytest.mark.parametrize("framework", [None, "torch", "jax"])
def test_rows_and_slices_have_the_values_of_the_lists(framework):
    (batch,) = getattr(BATCHES, f"to_{framework}")() if framework and pytest.importorskip(framework) else BATCHES
    for ragged in batch.values():
        expected = ragged.to_list()
        assert list(map(as_list, ragged)) == expected
        assert as_list(ragged[-2]) == expected[-2]
        assert [ragged[cut].to_list() for cut in (slice(2, 7), slice(7, 2))] == [expected[2:7], []]
        assert type(ragged[:1]) is type(ragged)


def test_a_missing_row_and_a_stride_are_refused():
    (batch,) = BATCHES
    with pytest.raises(IndexError):
        batch["ids"][9]
    with pytest.raises(Error, match="no step"):
        batch["ids"][::2]
