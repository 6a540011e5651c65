"""Sources, and a spec and its data, are refused where merging them would change what a column means."""

from datetime import datetime

import pyarrow as pa
import pytest
from pyarrow import feather

import seqrecords
from seqcodecs import Error, encode
from seqrecords.commands import verify
from tests.helpers.converting import convert, parquet
from tests.helpers.tfrecords import example, framed
from tests.services.spark_sessions import spark  # noqa: F401

WRITERS = {
    "parquet": parquet,
    "ipc": lambda path, table: feather.write_feather(table, path),
    "records": lambda path, table: convert(table, path),
    "foreign": lambda path, table: path.write_bytes(framed(*(example(**row) for row in table.to_pylist()))),
}
TYPED = ["parquet", "ipc", "records"]


def write(kind, folder, *tables):
    paths = [folder / f"in{number}" for number in range(len(tables))]
    for path, table in zip(paths, tables, strict=True):
        WRITERS[kind](path, pa.table(table))
    return list(map(str, paths))


@pytest.mark.parametrize("kind", WRITERS)
def test_names_that_differ_in_case_are_refused(kind, tmp_path):
    paths = write(kind, tmp_path, {"userId": [1], "x": [1]}, {"userid": [2], "x": [2]})
    for columns in (None, ["userId"]):
        with pytest.raises(Error, match=r"in0 has userId, and .*in1 has userid"):
            seqrecords.load(paths, columns=columns)
        with pytest.raises(Error, match=r"in0 has userId, and .*in1 has userid"):
            convert(paths, tmp_path / "out", columns=columns)
    if kind != "records":
        assert seqrecords.load(paths, columns=["x"]).to_arrow()["x"].to_pylist() == [1, 2]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_has_both_names_settles_it(kind, tmp_path):
    paths = write(kind, tmp_path, {"a": [1]}, {"A": [2]}, {"a": [3], "A": [4]})
    assert seqrecords.load(paths).to_arrow().to_pydict() == {"a": [1, None, 3], "A": [None, 2, 4]}


@pytest.mark.parametrize("kind", TYPED)
def test_fields_that_differ_in_case_are_refused(kind, tmp_path):
    with pytest.raises(Error, match=r"has s\.userId, and .* has s\.userid"):
        seqrecords.load(write(kind, tmp_path, {"s": [[{"userId": 1}]]}, {"s": [[{"userid": 2}]]}))


def test_appends_and_streams_refuse_another_case(tmp_path):
    first, second = pa.table({"userId": [1]}), pa.table({"userid": [2]})
    with pytest.raises(Error, match=r"has userId, and .* has userid"):
        convert(iter([first, second]), tmp_path / "out")
    convert(first, tmp_path / "out")
    with pytest.raises(Error, match="has userId, and the input has userid"):
        convert(second, tmp_path / "out", mode="append", widen=True)


@pytest.mark.slow
def test_sparks_reader_refuses_another_case(spark, tmp_path):  # noqa: F811
    import seqrecords.spark

    seqrecords.spark.register(spark)
    write("foreign", tmp_path, {"userId": [1]}, {"userid": [2]})
    for reader in (spark.read, spark.read.schema("userId long")):
        with pytest.raises(Exception, match=r"has userId, and .* has userid"):
            reader.format("tfrecord").load(str(tmp_path)).collect()


def ray_tensors(shape):
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": str(shape)}
    schema = pa.schema([pa.field("x", pa.large_list(pa.int64()), metadata=metadata), ("id", pa.int64())])
    return pa.table({"x": [list(range(6))], "id": [0]}, schema)


def arrow_tensors(shape):
    type_ = pa.fixed_shape_tensor(pa.int64(), shape)
    return pa.table({"x": pa.ExtensionArray.from_storage(type_, pa.array([range(6)], type_.storage_type)), "id": [0]})


@pytest.mark.parametrize("kind", TYPED)
@pytest.mark.parametrize("tensors", [ray_tensors, arrow_tensors])
def test_tensors_of_different_shapes_are_refused(kind, tensors, tmp_path):
    paths = write(kind, tmp_path, tensors([2, 3]), tensors([2, 3]), tensors([3, 2]))
    assert len(seqrecords.load(paths[:2]).to_arrow()) == 2
    for read in (seqrecords.load, lambda paths: convert(paths, tmp_path / "out")):
        with pytest.raises(Error, match=r"column x has tensors of \[2, 3\] in .*, and of \[3, 2\] in .*in2"):
            read(paths)
    if kind != "records":
        assert len(seqrecords.load(paths, columns=["id"])) == 3


@pytest.mark.parametrize("request_", [{"Age": [3], "id": [1]}, {"s": [{"N": 1}]}])
def test_a_request_that_misspells_a_name_is_refused(request_):
    spec = seqrecords.load(pa.table({"id": [1, 2], "age": [3, None], "s": [{"n": 1}, None]})).spec
    with pytest.raises(Error, match=r"the table has (Age|s\.N), and the spec has (age|s\.n)"):
        encode(pa.table(request_), spec)
    with pytest.raises(Error, match="differ only in case"):
        seqrecords.load(pa.table(request_), spec=spec)


@pytest.mark.parametrize(
    ("values", "edited"),
    [
        (pa.array([5000], pa.timestamp("ms")), "timestamp[s]"),
        (pa.array([[5000]], pa.list_(pa.duration("ms"))), "duration[us]"),
        (pa.array([5], pa.date32()), "date64[ms]"),
        (pa.array([-1], pa.int64()), "uint64"),
        (pa.array([2**63], pa.uint64()), "int64"),
    ],
)
def test_a_saved_spec_with_an_edited_type_is_refused(values, edited, tmp_path):
    spec = convert(pa.table({"x": values}), tmp_path)
    text = spec.to_json().replace(f'"type": "{spec.plan.leaves[0].arrow}"', f'"type": "{edited}"')
    with pytest.raises(Error, match=r"the given spec has x as .*, and .* stores it as"):
        seqrecords.load(tmp_path, spec=text)


@pytest.mark.parametrize("new_value", [5000, 6000])
def test_the_types_of_replaced_shards_are_those_that_they_were_written_with(new_value, tmp_path):
    first = pa.table({"x": pa.array([5000], pa.timestamp("ms"))})
    second = pa.table({"x": pa.array([new_value], pa.timestamp("ns"))})
    saved = convert(first, tmp_path, keep="1d").to_json()
    convert(second, tmp_path, mode="overwrite")
    assert seqrecords.load(tmp_path, spec=saved).to_arrow() == first
    with pytest.raises(Error, match=r"has x as timestamp\[s\], and .* stores it as timestamp\[ms\]"):
        seqrecords.load(tmp_path, spec=saved.replace("[ms]", "[s]"))


@pytest.mark.parametrize(
    ("value", "type_"), [(datetime(2020, 1, 1, 12), pa.date32()), (2, pa.bool_()), (0.123, pa.decimal128(5, 2))]
)
def test_a_given_spec_does_not_cut_values(value, type_, tmp_path):
    table, spec = pa.table({"x": [value]}), seqrecords.load(pa.table({"x": pa.nulls(1, type_)})).spec
    with pytest.raises(Error, match=r"row 0, column x: .* without loss"):
        seqrecords.load(parquet(tmp_path / "in", table), spec=spec).to_arrow()
    with pytest.raises(Error, match=r"row 0, column x: .* without loss"):
        encode(table, spec)


def test_verify_casts_only_the_source(tmp_path, capsys):
    source = parquet(tmp_path / "in", pa.table({"x": [0.1]}))
    convert(pa.table({"x": [0.10001]}), tmp_path / "other")
    convert(source, tmp_path / "cast", types={"x": "float16"})
    flags = ["--against", source, "--types", "x=float16"]
    assert [verify.main([str(tmp_path / name), *flags]) for name in ("cast", "other")] == [0, 1]
    assert "0.10001 stands where" in capsys.readouterr().err
