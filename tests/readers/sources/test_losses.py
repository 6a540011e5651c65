"""Batches have whole decimals as int64, and a value that does not fit its type in a batch is an error."""

import math
from decimal import Decimal

import pyarrow as pa
import pytest
import tensorflow as tf

import readers
import readers.tensorflow
import seqcodecs
import seqrecords
from tests.helpers.converting import convert, parquet
from tests.helpers.training import as_list

IDS = [1400000000000000001, 1400000000000000002]
LIMITS = [2**63 - 1, -(2**63), 2**63 - 10, 2**53 + 1, -7, 0]


def decimals(values, precision=38, scale=0):
    return pa.array([value and Decimal(value) for value in values], pa.decimal128(precision, scale))


@pytest.fixture(params=["parquet", "records", "map", "parse"])
def first_batch(request, tmp_path):
    def run(column, **options):
        table = pa.table({"other": [0.5] * len(column), "x": column})
        source = parquet(tmp_path / "in.parquet", table)
        if request.param in ("records", "parse"):
            convert(source, source := tmp_path / "out")
        data = seqrecords.load(source)
        if request.param == "parse":
            return readers.tensorflow.parse(seqcodecs.encode(table, data.spec), data.spec, **options)
        if request.param == "map":
            data = data.map(lambda table: table)
        return next(iter(data.batches(len(column), **options)))

    return run


@pytest.mark.parametrize(
    ("column", "floats", "expected"),
    [
        (decimals([None, *IDS, *LIMITS]), None, [0, *IDS, *LIMITS]),
        (decimals([2**24 + 1, None], 9), "float32", [2**24 + 1, 0]),
        (pa.ListArray.from_arrays([0, 0, 2], decimals(IDS)), "float32", [[], IDS]),
        (decimals(["19.99", "0.100000000000000001"], 38, 18), None, [19.99, 0.1]),
        (decimals(["12345678.91"], 10, 2), "float32", [12345679.0]),
        (pa.array([math.inf, -math.inf, 1e-300, 0.5]), "float32", [math.inf, -math.inf, 0.0, 0.5]),
        (pa.array([4e200]), None, [4e200]),
    ],
)
def test_values_that_fit_are_exact_or_rounded(first_batch, column, floats, expected):
    assert repr(as_list(first_batch(column, floats=floats)["x"])) == repr(expected)


@pytest.mark.parametrize(
    ("column", "floats", "message"),
    [
        (decimals([1, 2**63]), None, "x: .* does not fit int64"),
        (decimals([1, -(2**63) - 1]), "float32", "x: .* does not fit int64"),
        (decimals([None, 10**30]), None, "x: .* does not fit int64.*types={.*x.*: .*string"),
        (decimals([1, IDS[0]], 38, 9), None, "x: .* is too large for float64"),
        (pa.array([math.inf, 1e39]), "float32", "x: .* does not fit float32"),
        (pa.array([[{"a": None}], [{"a": -4e200}]]), "float32", "x.a: .* does not fit float32"),
        (pa.array([0, Decimal(10**40)], pa.decimal256(50, 1)), "float32", "x: .* does not fit float32"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error_that_names_its_row(first_batch, column, floats, message):
    with pytest.raises((seqcodecs.Error, tf.errors.InvalidArgumentError), match=f"(row|record) 1.*, column {message}"):
        first_batch(column, floats=floats)


def test_a_standardized_decimal_may_be_large(first_batch):
    column = decimals([10**30, 3 * 10**30])
    preprocess = seqrecords.fit_preprocessor(pa.table({"x": column}), standardize=["x"], quiet=True)
    assert as_list(first_batch(column, preprocess=preprocess)["x"]) == pytest.approx([-1, 1])


def test_every_framework_gets_the_ids(tmp_path):
    import jax

    source = parquet(tmp_path / "in.parquet", pa.table({"x": decimals(IDS)}))
    convert(source, tmp_path / "out")
    batches = seqrecords.load(tmp_path / "out").batches(2)
    with jax.enable_x64():
        loaders = [
            batches.to_torch(),
            batches.to_jax(),
            batches.to_tensorflow(),
            batches.to_tensorflow(decoder="graph"),
        ]
        loaders += [
            readers.tensorflow.parquet_dataset(str(source), 2, [f])
            for f in ("x", readers.tensorflow.Field("x", tf.int64))
        ]
        assert [[as_list(batch["x"]) for batch in loader] for loader in loaders] == [[IDS]] * len(loaders)


def test_a_conversion_to_float32_does_not_round_ids(tmp_path):
    table = pa.table({"x": decimals([2**24, *IDS])})
    with pytest.raises(seqcodecs.Error, match=r"row 1, column x: float32 would round .* --types x=int64"):
        convert(table, tmp_path, doubles="float32")
    convert(table, tmp_path, doubles="float32", types={"x": "int64"})
    assert seqrecords.load(tmp_path).to_arrow()["x"].to_pylist() == [2**24, *IDS]
