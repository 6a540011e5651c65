"""`describe` shows what a source holds, and prints its spec in forms that other tools take."""

import datetime
import re
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

import seqcodecs
import seqrecords
from seqcodecs import Spec
from seqrecords.commands import describe
from tests.helpers.converting import convert
from tests.helpers.strategies import LEAVES, make_table
from tests.helpers.tfrecords import COMPRESS, example, framed

TABLE = pa.table(
    {
        "id": [1, 2, 3, 4],
        "weight": [0.1, None, 1e-310, -1e300],
        "tags": [["a"], None, ["b", None, "c", "d"], ["e"]],
        "frames": [[[0.1, 0.2]], [], [[0.3, 0.4], [0.5, 0.6]], [[0.7, 0.8]]],
        "grid": [[[n / 3, 1.0], [2.0, 3.0]] for n in range(4)],
        "cube": [[[[1, 2], [3]], [[4]]], [], [[]], [[[5]]]],
    }
)
HOSTILE = ['"]\nraise SystemExit("run")#', "'''\"\"\"\\", "{x} %s \x1b[31m\r", "日本\u2028"]
IMPORTS = ["functools", "hashlib", "json", "os", "tensorflow as tf"]


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert describe.main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


def cells(text):
    """Parses the printed table, and returns the cells of each line, keyed by its first word."""
    return {
        line.split()[0]: re.split(r"  +", line)[1:] for line in text.split("\n\n")[1].splitlines() if line[0] != " "
    }


@pytest.mark.parametrize("converted", [True, False])
def test_the_table_has_each_leafs_type_shape_nulls_location_and_lengths(tmp_path, run, converted):
    convert(TABLE, tmp_path / "data") if converted else pq.write_table(TABLE, tmp_path / "data")
    text = run(tmp_path / "data")
    rows = cells(text)
    assert ("SequenceExample records, 4 rows, 1 shard" if converted else "Parquet, 4 rows, 1 file") in text
    assert "a sample" not in text
    assert rows["weight"][:4] == ["double", "scalar", "25.0% of rows", "context"]
    assert rows["tags"][:4] + rows["tags"][5:] == ["string", "[N]", "25.0% of rows", "context", "1 █··▄ 4", "mean 2.0"]
    assert "16.7% of values" in text
    assert rows["frames"][:4] + rows["frames"][5:] == ["double", "[N, 2]", "-", "feature_lists", "0 ▄█▄ 2", "mean 1.0"]
    assert (rows["grid"][1], len(rows["grid"])) == ("[2, 2]", 5)
    assert sum(float(row[4][:-1]) for row in list(rows.values())[1:]) == pytest.approx(100, abs=0.3)


def test_each_columns_percentage_is_its_share_of_the_bytes(tmp_path, run):
    convert(pa.table({"a": [bytes(30_000)], "b": [bytes(10_000)]}), tmp_path)
    assert [row[4] for row in cells(run(tmp_path)).values()] == ["bytes", "75.0%", "25.0%"]


@pytest.mark.parametrize("kind", ["records", "parquet", "foreign"])
def test_a_sample_is_bounded_and_says_so(tmp_path, run, monkeypatch, kind):
    monkeypatch.setattr("readers.tfrecord.infer._SAMPLE_BYTES", 1)
    monkeypatch.setattr("seqrecords.inspection.stats._SAMPLE_BYTES", 1)
    table, path = pa.table({"x": [bytes(10_000)] * 299 + [None]}), tmp_path / "data"
    pq.write_table(table, path) if kind == "parquet" else convert(table, path)
    path = next(path.glob("part-*")).rename(tmp_path / "other") if kind == "foreign" else path
    assert 0 < int(re.search(r"from a sample of (\d+) rows; --scan", run(path))[1]) < 150
    scanned = run(path, "--scan")
    assert ("a sample" in scanned, "300 rows" in scanned, cells(scanned)["x"][2]) == (False, True, "0.3% of rows")


def test_a_wide_table_counts_each_row_once(tmp_path, run):
    convert(pa.table({"id": range(350), **{f"c{i}": [bytes(150)] * 350 for i in range(70)}}), tmp_path, shards=1)
    text = run(tmp_path, "--scan")
    assert "350 rows" in text
    assert "min 0, mean 174.5, max 349" in text


def test_head_prints_the_first_rows(tmp_path, run):
    table = pa.table(
        {
            "at": pa.array([2**62 + 1, 0, 0], pa.timestamp("ns")),
            "day": [datetime.date(2024, 5, 1)] * 3,
            "more": [{"ids": list(range(100)), "price": Decimal("1.50"), "text": "a\nb"}, None, None],
            "f": pa.array([0.1, 2, 3], pa.float32()),
        }
    )
    convert(table, tmp_path, shards=3)
    first, second = run(tmp_path, "--head", 2).split("\nrow ")[1:]
    assert first.splitlines() == [
        "0",
        "  at    2116-02-20 23:53:38.427387905",
        "  day   2024-05-01",
        '  more  {ids: [0, 1, 2, 3, ... 96 more], price: 1.50, text: "a\\nb"}',
        "  f     0.1",
    ]
    assert "  more  null" in second


def test_every_type_and_name_can_be_shown(tmp_path, run):
    types = {f"c{at}": pa.list_(type_) for at, type_ in enumerate(LEAVES)} | dict.fromkeys(HOSTILE, pa.int8())
    convert(make_table(pa.schema(types | {"map": pa.map_(pa.string(), pa.int8())}), 5), tmp_path)
    text = run(tmp_path, "--head", 9)
    assert text.count("\nrow ") == 5
    assert text.replace("\n", "").isprintable()


def test_no_rows_still_show_their_columns(tmp_path, run):
    pq.write_table(TABLE[:0], tmp_path / "table")
    with pytest.warns(UserWarning, match="empty dataset"):
        convert(tmp_path / "table", tmp_path / "records")
    for name in ("table", "records"):
        assert list(cells(run(tmp_path / name, "--head", 1)))[1:] == TABLE.column_names


def test_json_is_the_spec(tmp_path, run):
    convert(TABLE, tmp_path)
    assert run(tmp_path, "--format", "json") == (tmp_path / "_spec.json").read_text()


def generated(source):
    assert re.findall(r"^(?:import|from) .*", source, re.M) == [f"import {name}" for name in IMPORTS]
    exec(source, names := {})
    return names


def values(tensor):
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


@pytest.mark.parametrize("options", [{}, {"record": "example"}, {"sequence": "tags", "compression": "gzip"}])
def test_the_python_parser_gives_the_values_with_exact_doubles(tmp_path, run, options):
    table = TABLE
    for name in HOSTILE:
        table = table.append_column(name, pa.array([[0.1]] * 4))
    convert(table, tmp_path, **options)
    (batch,) = generated(run(tmp_path, "--format", "python"))["dataset"](tmp_path, 256)
    for name in ("id", "frames", "grid", "cube", *HOSTILE):
        assert values(batch[name]) == table[name].to_pylist()
    assert values(batch["weight"]) == [[0.1], [], [1e-310], [-1e300]]
    assert values(batch["tags"]) == [[b"a"], [], [b"b", b"", b"c", b"d"], [b"e"]]
    assert values(batch["tags#null1"]) == [[], [], [1], []]
    assert isinstance(batch["grid"], tf.Tensor)


def test_the_python_parser_takes_a_record_without_exact_values(tmp_path, run):
    table = TABLE.select(["frames"])
    spec, narrow = convert(table, tmp_path / "a"), convert(table, tmp_path / "b", doubles="float32")
    records = seqcodecs.encode(table[:2], narrow) + seqcodecs.encode(table[3:], spec)
    batch = generated(run(tmp_path / "a", "--format", "python"))["parse"](tf.constant(records))
    assert values(batch["frames"]) == [[np.float32([0.1, 0.2]).tolist()], [], [[0.7, 0.8]]]


def test_another_tools_files_are_described(tmp_path, run):
    records = [example(id=n, ids=[7] * n) for n in range(3)]
    (tmp_path / "a").write_bytes(COMPRESS["zlib"](framed(*records)))
    text = run(tmp_path, "--scan", "--head", 3)
    assert re.search(r"Example records of another tool, 3 rows, 1 file, \d+ B, zlib", text)
    assert text.endswith("row 2\n  id   2\n  ids  [7, 7]\n")
    assert Spec.from_json(run(tmp_path, "--format", "json")) == seqrecords.load(tmp_path).spec
    assert values(generated(run(tmp_path, "--format", "python"))["parse"](records)["ids"]) == [[], [7], [7, 7]]


def test_tfmd_is_a_schema_that_tensorflow_metadata_parses(tmp_path, run):
    convert(TABLE.rename_columns({"id": HOSTILE[0], "tags": HOSTILE[3]}), tmp_path)
    schema = text_format.Parse(run(tmp_path, "--format", "tfmd"), schema_pb2.Schema())
    features = {feature.name: feature for feature in schema.feature}
    scalar, ragged = features[HOSTILE[0]], features[HOSTILE[3]]
    assert (scalar.type, scalar.presence.min_fraction, scalar.HasField("shape")) == (schema_pb2.INT, 1, True)
    assert (ragged.type, ragged.presence.min_fraction, ragged.HasField("shape")) == (schema_pb2.BYTES, 0, False)
    steps = {feature.name: feature for feature in features["##SEQUENCE##"].struct_domain.feature}
    assert list(steps) == ["cube", "cube#len2", "frames", "grid"]
    assert (steps["frames"].type, steps["frames"].value_counts.value_count[1].max) == (schema_pb2.FLOAT, 2)
    cube = schema.tensor_representation_group[""].tensor_representation["cube"].ragged_tensor
    assert (cube.feature_path.step, cube.partition[0].row_length) == (["##SEQUENCE##", "cube"], "cube#len2")


def test_the_commands_run_as_modules_and_give_messages_and_exit_codes(tmp_path, capsys):
    for module in (["pipelines.describe"], ["pipelines", "verify"], ["pipelines.restore", "--output", "x", "--input"]):
        done = subprocess.run([sys.executable, "-m", *module, "absent"], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (1, "error: absent does not exist\n")
    assert describe.main([str(tmp_path), "--head", "1", "--format", "json"]) == 2
    assert "--head" in capsys.readouterr().err


def test_head_shows_the_bytes_of_a_string_that_is_not_utf8(tmp_path, capsys):
    pq.write_table(pa.table({"s": pa.array([b"caf\xe9"]).view(pa.string())}), tmp_path / "t")
    assert describe.main([str(tmp_path / "t"), "--head", "1"]) == 0
    assert r"b'caf\xe9'" in capsys.readouterr().out


def value_lines(text):
    return dict(re.split(r"  +", line, maxsplit=1) for line in text.split("\n\n")[2].splitlines()[1:])


@pytest.mark.parametrize("converted", [True, False])
def test_each_leaf_shows_its_range_and_mean_or_its_frequent_values(tmp_path, run, converted):
    columns = {
        "big": pa.array([2**64 - 1, 2**64 - 2, None, None], pa.uint64()),
        "x": [[1.5, float("nan")], [None], [-0.5, 5.0], None],
        "huge": [1.7e308] * 4,
        "close": [1e9 - 0.5, 1e9, 1e9, 1e9 + 2.5],
        "flag": [True, False, False, False],
        "day": [datetime.date(2024, 5, day) for day in (1, 1, 1, 5)],
        "tags": [["b", "a\n"], ["b", None, "c"], ["d"], []],
        "raw": [b"\xff", bytes(300), bytes(300), None],
        "nothing": pa.array([None] * 4, pa.string()),
    }
    path = tmp_path / "data"
    convert(pa.table(columns), path, shards=3) if converted else pq.write_table(pa.table(columns), path, 2)
    assert value_lines(run(path)) == {
        "big": "min 18446744073709551614, mean 1.84467e+19, max 18446744073709551615",
        "x": "min -0.5, mean 2, max 5, 25.0% are NaN or infinite",
        "huge": "min 1.7e+308, mean 1.7e+308, max 1.7e+308",
        "close": "min 999999999.5, mean 1000000000.5, max 1000000002.5",
        "flag": "true 25.0%, false 75.0%",
        "day": "min 2024-05-01, mean 2024-05-02, max 2024-05-05",
        "tags": '"b" 40.0%, "a\\n" 20.0%, "c" 20.0%',
        "raw": "b'\\xff' 33.3%, 66.7% are longer than 256 bytes",
        "nothing": "none seen",
    }


def test_a_frequent_value_is_found_among_more_values_than_are_remembered(tmp_path, run):
    unique = [str(n) for n in range(20_020)]
    convert(pa.table({"late": unique[:18_018] + ["x"] * 2002, "unique": unique}), tmp_path, shards=10)
    assert value_lines(run(tmp_path, "--scan")) == {"late": '"x" 10.0%', "unique": "no value is frequent"}
