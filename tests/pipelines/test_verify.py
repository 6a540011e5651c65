"""`verify` reports every problem in the files, and any value that differs from the source."""

import shutil
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from seqrecords.commands import verify
from tests.helpers.converting import convert, parquet
from tests.helpers.strategies import make_table
from tests.helpers.tfrecords import COMPRESS, example, framed

NAN, OTHER_NAN = struct.unpack("<2d", struct.pack("<2Q", 0x7FF8 << 48, 0x7FF8 << 48 | 1))
ROWS = [
    {"id": n, "day": "ab"[n % 2], "x": [[0.0, NAN], [], None], "s": {"text": "ab", "price": Decimal("1.10")}}
    for n in range(16)
]
TABLE = pa.Table.from_pylist(ROWS)
REGROUPED = [{"partition_by": "day"}, {"split": ["a=0.5", "b=0.5"], "split_by": "id"}]


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = verify.main(list(map(str, arguments)))
        return code, "".join(capsys.readouterr())

    return run


def change(path, how):
    path.write_bytes(how(path.read_bytes()))


def flip(path, at):
    change(path, lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:])


@pytest.mark.parametrize("compression", list(COMPRESS))
def test_every_bad_file_is_named(tmp_path, run, compression):
    convert(TABLE, tmp_path, shards=8, compression=compression)
    assert run(tmp_path)[0] == 0
    shards, indexes = sorted(tmp_path.glob("part-*")), sorted((tmp_path / "_index").iterdir())
    flip(shards[0], 40)
    flip(shards[1], -1)  # In a compressed file, that is the trailer.
    change(shards[2], lambda data: data[:-9])
    change(shards[3], lambda data: data + b"\0")
    stray = shards[4].rename(tmp_path / "part-old")
    flip(indexes[5], 9)
    indexes[6].unlink()
    code, text = run(tmp_path)
    *lines, summary = text.splitlines()
    kinds = ["damaged", "damaged", "cut", "grown", "missing", "index", "note", "stray"]
    assert [line.partition(":")[0] for line in lines] == kinds
    assert all(str(path) in line for path, line in zip([*shards[:5], *indexes[5:7], stray], lines, strict=True))
    assert (code, summary.startswith("error: found 7 problems in 8 shards")) == (1, True)


def test_counts_and_shapes_are_checked_against_the_spec(tmp_path, run):
    convert(pa.table({"x": [[1, 2]]}), tmp_path)
    valid = (tmp_path / "_spec.json").read_bytes()
    for old, new, message in [
        (b'"rows": 1', b'"rows": 2', "holds 1 records, and the spec says 2"),
        (b'"length": 2', b'"length": 3', "record 0, column x: a list has 2 elements"),
    ]:
        (tmp_path / "_spec.json").write_bytes(valid.replace(old, new))
        code, text = run(tmp_path)
        assert (code, message in text) == (1, True)


def test_other_tools_files_are_checked_and_compared(tmp_path, run):
    (folder := tmp_path / "records").mkdir()
    for name, compress in COMPRESS.items():
        (folder / name).write_bytes(compress(framed(example(id=1, w=0.1, s=b"a"), example(id=2, w=0.2, s=b"b"))))
    parquet(tmp_path / "table", pa.table({"id": [1, 2] * 3, "w": [0.1, 0.2] * 3, "s": ["a", "b"] * 3}))
    assert run(folder, "--against", tmp_path / "table")[0] == 0
    flip(folder / "gzip", -6)
    flip(folder / "zlib", -2)
    change(folder / "none", lambda data: data[:-1])
    (folder / "other").write_bytes(framed(b"not a message"))
    code, text = run(folder)
    assert (code, [line.partition(":")[0] for line in text.splitlines()]) == (
        1,
        ["damaged", "cut", "misfit", "damaged", "error"],
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"doubles": "float32"}, {"columns": ["s.price", "x"]}, {"record": "example"}, *REGROUPED],
    ids=str,
)
def test_a_conversion_equals_its_source(tmp_path, run, options):
    leaves = [pa.float64(), pa.float32(), pa.float16(), pa.uint64(), pa.bool_(), pa.decimal128(9, 2), pa.binary(3)]
    leaves += [pa.dictionary(pa.int32(), pa.string()), pa.date32(), pa.null()]
    fields = pa.struct({f"f{at}": leaf for at, leaf in enumerate(leaves)})
    table = make_table(pa.schema({"flat": fields, "deep": pa.list_(pa.list_(fields))}), len(TABLE), seed=3)
    table = TABLE if "doubles" in options else pa.table(TABLE.columns + table.columns, [*ROWS[0], "flat", "deep"])
    for at in range(2):
        parquet(tmp_path / f"{at}.parquet", table[at * 8 : at * 8 + 8], row_group_size=3)
    convert(tmp_path, tmp_path / "records", shards=3, **options)
    code, text = run(tmp_path / "records", "--against", tmp_path)
    assert code == 0, text
    assert ("in another order" in text) == (options in REGROUPED)
    assert ("rounded to float32" in text) == ("doubles" in options)
    assert ("Only the source has: id, day, s." in text) == ("columns" in options)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": [[-0.0, NAN], [], None]}, "column x: 0.0 stands where {} has -0.0"),
        ({"x": [[5e-324, NAN], [], None]}, "column x: 0.0 stands where {} has 5e-324"),
        ({"x": [[0.0, OTHER_NAN], [], None]}, "column x: nan stands where {} has nan"),
        ({"x": [[None, NAN], [], None]}, "column x: 0.0 stands where {} has null"),
        ({"x": [[0.0, NAN], [], []]}, "column x: null stands where {} has a list of 0"),
        ({"x": [[0.0], [NAN], None]}, "column x: a list of 2 stands where {} has a list of 1"),
        ({"s": None}, "column s: a struct stands where {} has null"),
        ({"s": {"text": "aB", "price": Decimal("1.10")}}, "column s.text: b'ab' stands where {} has b'aB'"),
        ({"s": {"text": "ab", "price": Decimal("1.11")}}, "column s.price: 1.10 stands where {} has 1.11"),
        (ROWS[3], "column id: 5 stands where {} has 3"),
    ],
)
def test_one_changed_value_is_found(tmp_path, run, changed, message):
    source = tmp_path / "table"
    parquet(source, pa.Table.from_pylist([*ROWS[:5], ROWS[5] | changed, *ROWS[6:]], TABLE.schema))
    convert(TABLE, tmp_path / "plain", shards=4)
    code, text = run(tmp_path / "plain", "--against", source)
    assert (code, f".tfrecord, record 1, {message.format(f'{source}, row 5')}" in text) == (1, True), text
    convert(TABLE, tmp_path / "days", partition_by="day")
    code, text = run(tmp_path / "days", "--against", source)
    assert (code, "has no equal in the records" in text, "record 2 has no equal in the source" in text) == (1, 1, 1)


def test_rows_that_the_records_lack_are_found(tmp_path, run):
    parquet(tmp_path / "table", TABLE)
    convert(TABLE, tmp_path / "records", **REGROUPED[1])
    code, text = run(tmp_path / "records" / "a", "--against", tmp_path / "table")
    assert (code, f"the source has 16; they are one split, so verify {tmp_path / 'records'}," in text) == (1, True)


def test_what_is_not_a_dataset_is_refused(tmp_path, run):
    parquet(tmp_path / "table", TABLE)
    assert "is Parquet; verify takes records" in run(tmp_path / "table")[1]
    convert(TABLE, tmp_path / "splits", **REGROUPED[1])
    shutil.copy(next((tmp_path / "splits" / "a").glob("part-*")), tmp_path / "splits" / "b" / "part-copy")
    assert run(tmp_path / "splits")[1].startswith("stray:")
    (tmp_path / "splits" / "a" / "_spec.json").unlink()
    assert "a/_spec.json is missing, which stock TensorFlow needs" in run(tmp_path / "splits")[1]
    shutil.rmtree(tmp_path / "splits/_log")
    assert "did not finish" in run(tmp_path / "splits")[1]


def test_wider_floats_in_the_source_are_a_difference(tmp_path, capsys):
    convert(pa.table({"x": pa.array([0.1], pa.float32())}), tmp_path / "out")
    source = parquet(tmp_path / "in.parquet", pa.table({"x": [0.1]}))
    assert verify.main([str(tmp_path / "out"), "--against", source]) == 1
    assert "the source has x as double" in capsys.readouterr().err


def test_widened_decimals_equal_their_sources_and_other_fields_are_listed(tmp_path, capsys):
    sources = []
    for scale in (1, 2):
        table = pa.table({"d": pa.array([scale], pa.decimal128(9, scale)), "s": [{"a": 1, "b": 2}]})
        sources.append(parquet(tmp_path / f"{scale}.parquet", table))
        convert(sources[-1], tmp_path / "out", mode="append", widen=True, columns=["d", "s.a"])
    assert verify.main([str(tmp_path / "out"), "--against", *sources]) == 0
    assert "Only the source has: s.b." in capsys.readouterr().out


def test_columns_that_were_left_out_for_conflicting_names_are_listed(tmp_path, capsys):
    source = parquet(tmp_path / "in.parquet", pa.table({"id": [1], "s": [{"a": 1}], "s.a": [2]}))
    convert(source, tmp_path / "out", columns=["id"])
    assert verify.main([str(tmp_path / "out"), "--against", source]) == 0
    assert "Only the source has: s, s.a." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stored", "given", "message"),
    [
        (pa.array(np.ones(1, np.float16)), pa.array([1.0001], pa.float32()), "the source has x as float,"),
        (pa.array(np.ones(1, np.float16)), pa.array([1.0001]), "the source has x as double,"),
        (pa.array([1.0001], pa.float32()), pa.array(np.ones(1, np.float16)), "stands where"),
        (pa.array([True]), pa.array([2]), "the source has x as int64,"),
        (pa.array([0], pa.date32()), pa.array([5], pa.timestamp("ms")), "the source has x as timestamp[ms],"),
    ],
)
def test_rounded_doubles_excuse_no_other_loss(tmp_path, run, stored, given, message):
    rounded = {"double": [0.1], "decimal": [Decimal("0.1")]}
    convert(pa.table(rounded | {"x": stored}), tmp_path / "out", doubles="float32")
    assert run(tmp_path / "out", "--against", parquet(tmp_path / "same", pa.table(rounded | {"x": stored})))[0] == 0
    code, text = run(tmp_path / "out", "--against", parquet(tmp_path / "other", pa.table(rounded | {"x": given})))
    assert (code, message in text) == (1, True), text
