"""A list type in `types` reads the bytes of a leaf as little-endian numbers."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import feather

import readers
import readers.tensorflow
import seqrecords
from seqcodecs import Error, encode
from seqcodecs.errors import UsageError
from seqrecords.commands import convert as convert_command
from seqrecords.commands import describe, verify
from tests.helpers.converting import convert, parquet
from tests.helpers.tfrecords import example, framed, sequence_example
from tests.helpers.training import plain
from tests.services.spark_sessions import spark  # noqa: F401

WAVES = [[1, -2, 3, 4], None, [], [32767, -32768]]
BYTES = [None if wave is None else np.array(wave, "<i2").tobytes() for wave in WAVES]
TABLE = pa.table({"id": range(4), "wave": BYTES})
TYPES = {"wave": pa.list_(pa.int16())}


def values(source, name="wave", **options):
    return seqrecords.load(source, **options).to_arrow()[name].to_pylist()


@pytest.fixture(params=["table", "parquet", "ipc", "records", "foreign"])
def source(request, tmp_path):
    path = tmp_path / "in"
    if request.param == "parquet":
        parquet(path, TABLE)
    elif request.param == "ipc":
        feather.write_feather(TABLE, path)
    elif request.param == "records":
        convert(TABLE, path)
    elif request.param == "foreign":
        path.write_bytes(framed(*(example(**row) for row in TABLE.to_pylist())))
    return TABLE if request.param == "table" else str(path)


def test_bytes_become_numbers_in_rows_batches_and_conversions(source, tmp_path):
    data = pickle.loads(pickle.dumps(seqrecords.load(source, types=TYPES)))
    assert data.schema.field("wave").type == TYPES["wave"]
    assert data.to_arrow()["wave"].to_pylist() == [data[row]["wave"] for row in range(4)] == WAVES
    (batch,) = data.batches(4)
    assert batch["wave"].flat_values.dtype == np.int16
    assert batch["wave"].to_list() == [wave or [] for wave in WAVES]
    assert batch["wave.null0"].tolist() == [False, True, False, False]
    assert values(source, types=TYPES, spec=data.spec.to_json()) == WAVES
    assert len(seqrecords.mix([data, data]).to_arrow()["wave"].combine_chunks().flatten()) == 12
    convert(source, tmp_path / "out", types=TYPES)
    assert values(tmp_path / "out") == WAVES


def test_the_numbers_can_have_a_shape(source, tmp_path):
    pairs = [[[1, -2], [3, 4]], None, [], [[32767, -32768]]]
    assert values(source, types={"wave": "list<fixed_size_list<int16>[2]>"}) == pairs
    assert values(source, types=TYPES, shapes={"wave": (None, 2)}) == pairs
    convert(source, tmp_path / "out", types=TYPES, shape={"wave": (None, 2)})
    assert values(tmp_path / "out") == pairs


def test_bytes_that_do_not_fit_name_their_row(source):
    with pytest.raises(Error, match=r"(row|record) 3, column wave: its bytes are not a whole number of int64"):
        values(source, types={"wave": "list<int64>"})
    with pytest.raises(Error, match=r"(row|record) 2, column wave: .*(shape \[4\]|not 4 long)"):
        values(source, types={"wave": pa.list_(pa.int16(), 4)})
    with pytest.raises(Error, match="a list type reads bytes as numbers, and id has values of int64"):
        values(source, types={"id": "list<int8>"})


@pytest.mark.parametrize("type_", ["list<string>", "list<list<int8>>", "list<int8", pa.map_(pa.int8(), pa.int8())])
def test_other_nested_types_are_refused(type_):
    with pytest.raises(UsageError, match="wave needs the Arrow type"):
        seqrecords.load(TABLE, types={"wave": type_})


def test_a_folder_key_takes_no_list_type(tmp_path):
    parquet(tmp_path / "day=ab/0.parquet", TABLE)
    with pytest.raises(Error, match="day"):
        values(tmp_path, "day", types={"day": "list<uint8>"})


@pytest.mark.parametrize(
    "engine", ["local", *(pytest.param(name, marks=pytest.mark.slow) for name in ("spark", "beam"))]
)
def test_frames_of_a_feature_list_from_the_command_line(engine, tmp_path, request):
    if engine == "spark":
        request.getfixturevalue("spark")
    records = [sequence_example({"id": 1}, rgb=[b"\x01\xff", b"12"]), sequence_example({"id": 2}, rgb=[b"\0\7"])]
    (tmp_path / "in").write_bytes(framed(*records))
    source, output, flag = str(tmp_path / "in"), str(tmp_path / "out"), ["--types", "rgb=list<uint8>"]
    assert convert_command.main(["--input", source, "--output", output, "--quiet", "--engine", engine, *flag]) == 0
    assert values(output, "rgb") == [[[[1, 255]], [[49, 50]]], [[[0, 7]]]]
    assert verify.main([output, "--against", source, *flag]) == 0
    assert describe.main([source, "--head", "2", *flag]) == 0


@pytest.mark.slow
def test_a_dataframe_of_bytes(spark, tmp_path):  # noqa: F811
    import seqrecords.spark

    seqrecords.spark.write(spark.createDataFrame(TABLE).coalesce(1), str(tmp_path / "out"), types=TYPES, quiet=True)
    assert values(tmp_path / "out") == WAVES


@pytest.mark.parametrize("type_", ["list<uint8>", "list<float16>", "list<fixed_size_list<int32>[2]>", "list<double>"])
def test_stock_ops_give_the_same_numbers(type_, tmp_path):
    one, two = np.array([0.1]).tobytes(), np.array([2.0, -3.5]).tobytes()
    table = pa.table({"x": [one, None, two], "s": [[{"y": one}, {"y": None}], [], [{"y": two}]]})
    records = encode(table, convert(table, tmp_path / "out"))
    data = seqrecords.load(tmp_path / "out", types={"x": type_, "s.y": type_})
    for floats in (None, "float32"):
        expected = plain(data.batches(3, floats=floats))
        assert plain([readers.tensorflow.parse(records, data.spec, floats=floats)]) == expected
        assert plain(data.batches(3, floats=floats).to_tensorflow(decoder="graph")) == expected
        assert plain(seqrecords.load(table, types={"x": type_, "s.y": type_}).batches(3, floats=floats)) == expected
    cut = encode(table.set_column(0, "x", pa.array([one, b"abc", two])), seqrecords.load(tmp_path / "out").spec)
    if type_ != "list<uint8>":
        with pytest.raises(tf.errors.InvalidArgumentError, match="record 1, column x: its bytes are not a whole"):
            readers.tensorflow.parse(cut, data.spec)
