"""--rename."""

import os

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands import verify
from seqrecords.commands.convert import main
from tests.helpers.converting import contents, convert, history, parquet

IMAGES = [{"encoded": b"a", "size": {"h": 2, "w": 1}}, None, {"encoded": None, "size": None}]
TABLE = pa.table({"id": [0, 1, 2], "image": IMAGES, "events": [[{"n": 1}], [], None], "v": [[1], [2], [3]]})


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"id": "image", "image": "id"}, {"image": [0, 1, 2], "id": IMAGES}),
        (
            {"image.size.w": "width", "image": "rest"},
            {
                "id": [0, 1, 2],
                "rest": [{"encoded": b"a", "size": {"h": 2}}, None, {"encoded": None, "size": None}],
                "width": [1, None, None],
            },
        ),
        (
            {"image.encoded": "image", "image.size": "size", "image.size.h": "a.b"},
            {"id": [0, 1, 2], "image": [b"a", None, None], "size": [{"w": 1}, None, None], "a.b": [2, None, None]},
        ),
    ],
)
def test_the_output_is_that_of_a_table_with_the_new_names(rename, expected):
    convert(TABLE, "out", columns=["id", "image"], rename=rename, shards=2)
    convert(expected, "expected", shards=2)
    assert contents("out") == contents("expected")


def test_earlier_stages_use_the_old_names_and_later_options_the_new():
    def transform(table):
        return table.append_column("odd", pc.bit_wise_and(table["id"], 1))

    options = {"shape": {"id": (None,)}, "sequence": "id", "nullable": "key", "partition_by": "parity"}
    rename = {"id": "key", "v": "id", "odd": "parity"}
    convert(TABLE, "out", columns=["id", "v"], types={"id": "int8"}, transform=transform, rename=rename, **options)
    (batch,) = seqrecords.load("out", where=pc.field("parity") == 0).batches(9)
    assert (batch["key"].dtype, batch["key.null0"].any(), batch["id"].to_list()) == ("int8", False, [[1], [3]])


def test_a_parser_with_fixed_keys_reads_the_records():
    tf = pytest.importorskip("tensorflow")
    source = parquet("in.parquet", TABLE[:1])
    assert main(f"--input {source} --output out --record example --rename image.encoded=image/encoded".split()) == 0
    (record,) = tf.data.TFRecordDataset(tf.io.gfile.glob("out/part-*"))
    parsed = tf.io.parse_single_example(record, {"image/encoded": tf.io.FixedLenFeature([], tf.string)})
    assert parsed["image/encoded"] == b"a"
    assert "--rename image.encoded=image/encoded" in str(history("out"))


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"ids": "x"}, "--rename: there is no column 'ids'"),
        ({"events.n": "n"}, "cannot lift events.n out of the list events"),
        ({"id": "v"}, "two columns the name 'v'"),
        ({"id": "image.encoded"}, "both need the name 'image.encoded'"),
        ({"id": ""}, "old and new names"),
        ({"id": 1}, "takes a string"),
    ],
)
def test_a_wrong_name_is_refused(rename, message):
    with pytest.raises(Error, match=message):
        convert(TABLE, "out", rename=rename)
    assert os.listdir() == []


def test_an_append_knows_how_a_file_was_renamed():
    source = parquet("in.parquet", pa.table({"a": [1], "b": [2]}))
    convert(source, "out", rename={"a": "x", "b": "y"})
    with pytest.warns(UserWarning, match="already appended"):
        convert(source, "out", mode="append", rename={"b": "y", "a": "x"})
    with pytest.raises(Error, match="other columns"):
        convert(source, "out", mode="append", rename={"a": "y", "b": "x"})


def test_a_key_of_the_inputs_folder_may_be_renamed():
    options = {"rename": {"day": "date"}, "mode": "overwrite-partitions"}
    for day, rows, more in (("1", 20, {"partition_by": "date"}), ("2", 1, {}), ("1", 1, {})):
        parquet(f"in/day={day}/a.parquet", pa.table({"id": range(rows)}))
        convert(f"in/day={day}", "out", **options, **more)
    assert list(seqrecords.load("out")) == [{"id": 0, "date": 2}, {"id": 0, "date": 1}]


def test_a_converted_dataset_keeps_its_parse_spec_and_its_partitions():
    convert(TABLE, "out", shape={"v": (None,)}, nullable="id", sequence="v", partition_by="id")
    convert("out", "out", mode="overwrite", rename={"id": "key", "v": "w"})
    table = TABLE.rename_columns({"id": "key", "v": "w"})
    convert(table, "expected", shape={"w": (None,)}, nullable="key", sequence="w", partition_by="key")
    assert contents("out") == contents("expected")


@pytest.mark.parametrize(
    "rename",
    [["id=key"], ["id=image", "image=id"], ["image.size.w=width", "image=rest"], ["image.encoded=image/encoded"]],
)
def test_verify_compares_with_the_renamed_source(rename, capsys):
    parquet("same.parquet", TABLE), parquet("other.parquet", TABLE.set_column(0, "id", [[0, 1, 3]]))
    flags = ["--types", "id=int8", "--rename", *rename]
    assert main(["--input", "same.parquet", "--output", "out", *flags]) == 0
    assert verify.main(["out", "--against", "same.parquet", *flags]) == 0
    assert "Only the source has" not in capsys.readouterr().out
    assert verify.main(["out", "--against", "other.parquet", *flags]) == 1
    assert "2 stands where other.parquet, row 2 has 3" in capsys.readouterr().err
    assert verify.main(["out", *flags]) == 2
