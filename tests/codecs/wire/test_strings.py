"""Arrays of bytes objects, and large strings that are decoded without being copied."""

import random
import sys

import numpy as np
import pyarrow as pa
import pytest

from seqcodecs.columns import Column, offsets_of
from seqcodecs.wire.decoder import Decoder
from seqcodecs.wire.records import Records
from tests.helpers.specs import spec_of
from tests.helpers.tfrecords import example

LARGE = [bytes([n]) * (2048 + n) for n in range(3)]


def column_of(strings):
    return Column(
        offsets=offsets_of(np.array(list(map(len, strings)))), text=np.frombuffer(b"".join(strings), np.uint8)
    )


@pytest.mark.parametrize("positions", [[], [9, 9], [0, 1, 2, 3, 4], [5, 2, 5, 5, 3, 4], [1, 5, 4, 5]])
def test_positions_choose_strings_and_padding(positions):
    strings = [b"ab", LARGE[0], b"ab", b"", b"ab"]
    found = column_of(strings).strings(np.array(positions, np.int64), b"fill")
    assert found.tolist() == [strings[position] if position < 5 else b"fill" for position in positions]


def test_each_cell_owns_one_reference_also_after_it_is_changed():
    fill, other = bytes(range(9)), object()
    counts = sys.getrefcount(fill), sys.getrefcount(other)
    found = column_of([b"word"] * 5000).strings(np.arange(6000), fill)
    word, view = found[0], found[10:]
    assert (sys.getrefcount(word), sys.getrefcount(fill)) == (5002, counts[0] + 1000)
    view[4000:5500] = other
    del found
    assert view[[0, 4000, -1]].tolist() == [b"word", other, fill]
    del view
    assert (sys.getrefcount(word), sys.getrefcount(fill), sys.getrefcount(other)) == (2, *counts)


def test_few_large_strings_are_kept_for_the_heap():
    (first,) = column_of(LARGE[:1]).strings()
    for _ in range(16):
        column_of(LARGE).strings()
    assert sys.getrefcount(first) == 2


@pytest.mark.parametrize("first", [LARGE[0], b"small"])
@pytest.mark.parametrize("seed", range(5))
def test_borrowed_strings_equal_copied_ones(first, seed):
    rng = random.Random(seed)

    def record():
        one, many = rng.choice([None, b"", *LARGE]), rng.choices([b"", b"x", *LARGE], k=rng.randrange(4))
        return example(one=one, many=many or None)

    # Two records in a row are one record that repeats its keys, and protobuf keeps the last values.
    serialized = [example(one=None), example(one=first, many=[first]), *(record() + record() for _ in range(40))]
    spec = spec_of(pa.table({"one": [b"", None], "many": [[b""], None]}))
    decoder, records = Decoder(spec, spec, check_profile=False), Records.copy_of(serialized)
    borrowed, copied = decoder.columns(records, borrow_strings=True), decoder.columns(records)
    for leaf in spec.plan.leaves:
        assert (borrowed.nodes[leaf.index].text is None) == (first != b"small")
        assert borrowed.nodes[leaf.index].strings().tolist() == copied.nodes[leaf.index].strings().tolist()
