"""Selecting rows gives the same batch as Arrow's own take."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqcodecs.arrow import take

NUMBERS = st.sampled_from([pa.int8(), pa.uint16(), pa.float32(), pa.int64(), pa.float64()])


@st.composite
def lists_of_numbers(draw):
    """Draws lists that are sliced at every level. A null row may have elements."""
    array = pa.array(np.arange(1000) % 100).cast(draw(NUMBERS))
    for level in reversed(range(draw(st.integers(1, 3)))):
        array = array[draw(st.integers(0, 1)) :]
        offsets = sorted(draw(st.lists(st.integers(0, len(array)), min_size=4, max_size=9)))
        nulls = st.lists(st.booleans(), min_size=len(offsets) - 1, max_size=len(offsets) - 1)
        mask = pa.array(draw(nulls)) if level == 0 else None
        field = pa.field("element", array.type, nullable=draw(st.booleans()))
        kind, type_ = draw(st.sampled_from([(pa.ListArray, pa.list_), (pa.LargeListArray, pa.large_list)]))
        array = kind.from_arrays(offsets, array, type=type_(field), mask=mask)
    return array[draw(st.integers(0, 2)) :]


@given(lists_of_numbers(), st.data())
def test_long_lists_are_copied_by_row(lists, data):
    positions = np.array(data.draw(st.lists(st.integers(0, len(lists) - 1), min_size=1)))
    batch = pa.record_batch({"lists": lists, "text": list(map(str, range(len(lists))))}, metadata={"a": "b"})
    assert take._take_lists_of_numbers(lists, positions) is not None
    taken = take.take_rows(batch, positions)
    taken.validate(full=True)
    assert taken.equals(batch.take(positions), check_metadata=True)


@pytest.mark.parametrize(
    "rows", [[[1] * 99 + [None], []], [[[1] * 99, None], [[2]]], [[True] * 99, []], [[], []], [[[]], None], [1, 2]]
)
@pytest.mark.parametrize("positions", [[1, 0, 0], []])
def test_other_columns_are_left_to_arrow(rows, positions):
    taken = take.take_rows(pa.record_batch({"x": rows}), np.array(positions, np.int64))
    assert taken["x"].to_pylist() == [rows[i] for i in positions]


def test_a_position_after_the_last_row_is_refused():
    with pytest.raises(IndexError):
        take.take_rows(pa.record_batch({"x": [[1] * 99]}), np.array([1]))
