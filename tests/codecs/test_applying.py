"""The native lookup tables and scaling, against plain Python."""

import numpy as np
import pyarrow as pa
import pytest

from seqcodecs.arrow.flatten import flatten
from seqcodecs.plan import make_plan
from seqcodecs.preprocess.applying import Applier
from seqcodecs.preprocess.figures import Vocabulary
from tests.helpers.preprocess.plain import plain_standardized, scaling, vocabulary

RANDOM = np.random.default_rng(0)
WORDS = [
    *(byte * size for byte in (b"\0", b"a", b"\xff") for size in range(1, 35)),
    *(b"x" * before + bytes([byte]) + b"x" * after for before in (0, 7, 8, 16) for after in (0, 8) for byte in b"01"),
    *(RANDOM.bytes(size) for size in RANDOM.integers(0, 20, 3000)),
]
VALUES = {
    "strings": list(dict.fromkeys(WORDS)),
    "close integers": RANDOM.permutation(np.arange(-500, 3000, 3)).tolist(),
    "close to the limits": [2**63 - 1, 2**63 - 2, 2**63 - 4, -(2**63), 2**63 - 3, -(2**63) + 1],
    "far integers": [0, -1, 2**63 - 1, 1, -(2**63), *RANDOM.integers(-(2**63), 2**63, 3000).tolist()],
}


def apply(transform, array):
    batch = pa.record_batch({"x": array})
    return Applier({"x": transform}).apply(flatten(batch, make_plan(batch.schema))).nodes[-1].values


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("known", [slice(0), slice(1), slice(0, 3), slice(0, None, 2), slice(None)], ids=str)
def test_each_value_gets_its_id_and_no_other_value_does(name, known):
    values = VALUES[name]
    ids = {value: id_ for id_, value in enumerate(values[known], 2)} | {None: 0}
    asked = [None, *reversed(values), None, *values[:5]]
    found = apply(vocabulary("x", values[known], "binary" if name == "strings" else "int64"), pa.array(asked))
    assert found.tolist() == [ids.get(value, 1) for value in asked]


@pytest.mark.parametrize("count", [2**16 - 2, 2**16 - 1])
def test_ids_around_the_limit_of_16_bits(count):
    numbers = np.arange(count + 1)
    assert apply(vocabulary("x", numbers[:-1], "int64"), numbers).tolist() == [*range(2, count + 2), 1]
    assert numbers[0] == 0  # Arrow's memory is not overwritten.


def test_a_vocabulary_may_be_a_slice():
    sliced = Vocabulary(("x",), "binary", pa.array([b"a", b"a long value", b"c", b"d"], pa.large_binary())[1:3])
    assert apply(sliced, pa.array(["a", "a long value", "c", "d"])).tolist() == [1, 2, 3, 1]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64"])
@pytest.mark.parametrize("width", [1, 3, 300])
def test_each_position_is_standardized_with_its_own_figures(kernels, dtype, width):
    means, deviations = RANDOM.normal(size=width).tolist(), (10 ** RANDOM.uniform(-45, 45, width)).tolist()
    values = RANDOM.normal(0, 100, 2100).astype(dtype)
    nulls = RANDOM.random(len(values)) < 0.1
    lists = pa.FixedSizeListArray.from_arrays(pa.array(values, mask=nulls), width)
    expected = [plain_standardized(x, means[i % width], deviations[i % width]) for i, x in enumerate(values.tolist())]
    found = apply(scaling("x", means, deviations), lists)
    assert found.tobytes() == np.where(nulls, 0, expected).astype(np.float32).tobytes()


@pytest.mark.parametrize("deviation", [49.0, 0.1, 1e-310, 1.7e308])
def test_quotients_near_the_middle_of_two_floats_are_rounded_as_after_a_division(kernels, deviation):
    middles = np.concatenate([0.5 + (2 * np.arange(30) + 1) * 2.0**-25, [2.0**-126 - 2.0**-150]]) * deviation
    for value in np.concatenate([middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)]).tolist():
        found = apply(scaling("x", 0.0, deviation), pa.array([value] * 20))
        assert found.tolist() == [plain_standardized(value, 0.0, deviation)] * 20
