"""Records, written by seqrecords or by another tool, as the input of a conversion."""

import gzip
import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

import seqrecords
from readers.storage.locations import locate
from readers.tfrecord import index, infer
from seqcodecs import Error
from seqrecords.commands.convert import main
from seqrecords.job.options import Options
from seqrecords.tasks.inputs import open_input
from tests.helpers.comparing import assert_same_table
from tests.helpers.converting import convert, ids, parquet, parts_written, rows, tree

TABLE = rows(0, 60)


@pytest.fixture
def ours(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 500)
    convert(TABLE, tmp_path / "ours", shards=3, compression="gzip")
    return tmp_path / "ours"


def as_foreign(table, folder):
    """Writes each half of a table as a file that has neither a spec nor an index. The second is compressed."""
    convert(table, folder, shards=2, record="example")
    first, second = (shard.read_bytes() for shard in sorted(folder.glob("part-*")))
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "data-0").write_bytes(first)
    (folder / "data-1").write_bytes(gzip.compress(second))
    return folder


@pytest.mark.parametrize("options", [{"shards": 7}, {"partition_by": "day"}, {"columns": "frames"}], ids=str)
def test_our_records_give_what_their_table_gives(options, ours, tmp_path):
    convert(ours, tmp_path / "found", **options)
    convert(TABLE, tmp_path / "expected", **options)
    assert tree(tmp_path / "found") == tree(tmp_path / "expected")


def test_the_output_keeps_the_parse_spec_unless_options_change_it(tmp_path):
    table = TABLE.append_column("pair", pa.array([[1, 2]] * 60))
    options = {"doubles": "float32", "sequence": "pair", "shape": {"pair": (None,)}, "nullable": "id"}
    first = convert(table, tmp_path / "a", **options)
    assert replace(convert(tmp_path / "a", tmp_path / "b", shards=2), shards=()) == replace(first, shards=())
    changed = convert(tmp_path / "a", tmp_path / "c", record="example", shape={"pair": (2,)})
    assert changed.layout.example
    assert next(iter(seqrecords.load(tmp_path / "c").batches(4)))["pair"].shape == (4, 2)
    assert convert(tmp_path / "a", tmp_path / "d", columns="id").layout.sequence == ()


def test_another_tools_records_are_read_whole_before_the_schema_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr(infer, "SAMPLE_FILES", 1)
    table = pa.table({"id": range(10), "image/late": [None] * 9 + [b"x"], "tags": [[1, 2]] * 9 + [[3]]})
    theirs = as_foreign(table, tmp_path / "theirs")
    assert main(["--input", str(theirs), "--output", str(tmp_path / "out"), "--shards", "3", "--quiet"]) == 0
    assert seqrecords.load(tmp_path / "out").to_arrow().to_pylist() == table.to_pylist()


def test_an_error_names_the_file_and_the_record(ours, tmp_path):
    with pytest.raises(Error, match=r"ours/part-00000.*, row 0, column frames"):
        convert(ours, tmp_path / "out", shape={"frames": (1, 2)})
    shard = sorted(ours.glob("part-*"))[1]
    shard.write_bytes(shard.read_bytes()[:40] + bytes(9) + shard.read_bytes()[49:])
    with pytest.raises(Error, match=r"ours/part-00001.*byte"):
        convert(ours, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_run_resumes_and_a_second_append_is_a_repeat(ours, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        real = index.Index.to_bytes
        calls = iter([real, real])
        patch.setattr(index.Index, "to_bytes", lambda self: next(calls, None)(self))
        with pytest.raises(TypeError):
            convert(ours, tmp_path / "out", shards=3, workers=1, mode="append")
    with parts_written() as numbers:
        convert(ours, tmp_path / "out", shards=3, mode="append")
    assert numbers == [2]
    with pytest.warns(UserWarning, match="already appended"):
        convert(ours, tmp_path / "out", mode="append")
    assert ids(tmp_path / "out") == list(range(60))


def test_a_task_does_not_grow_with_the_number_of_shards(tmp_path):
    def task_bytes(shards):
        convert(TABLE, tmp_path / str(shards), shards=shards)
        return len(pickle.dumps(open_input(tmp_path / str(shards), *locate(["out"]), Options()).fragments[0]))

    assert task_bytes(30) < task_bytes(2) + 20


def test_an_overwrite_converts_in_place_on_every_store(store):
    convert(TABLE, store)
    assert len(convert(store, store, mode="overwrite", shards=2, compression="zlib").shards) == 2
    assert seqrecords.load(store).to_arrow() == TABLE


def test_neither_a_failure_nor_a_second_run_in_place_changes_anything(ours):
    before = tree(ours)
    with pytest.raises(Error, match="where the shape says"):
        convert(ours, ours, mode="overwrite", shape={"frames": (1, 2)})
    assert tree(ours) == before
    convert(ours, ours, mode="overwrite", shards=3, compression="gzip")
    assert tree(ours) == before


@pytest.mark.parametrize(
    ("source", "output", "mode", "message"),
    [
        ("days", "days", "error", "also the input"),
        ("days", "link", "append", "also the input"),
        ("days/day=a", "days", "overwrite", "holds the input"),
        ("days/*/part-*", "link", "overwrite", "holds the input"),
        ("d*/*/part-*", "days", "overwrite", "no data files"),
        ("days sets", "days", "overwrite", "holds the input"),
        ("days", "days/day=a", "overwrite", "a partition's folder"),
        ("sets", "sets", "overwrite", "would be merged"),
        ("sets/a", "sets", "overwrite", "holds the input"),
        ("sets", "sets/a", "overwrite", "one of the datasets in the input"),
        ("sets/*", "sets/a", "overwrite", "one of the datasets in the input"),
    ],
)
def test_any_other_overlap_is_refused(source, output, mode, message, tmp_path):
    convert(TABLE, tmp_path / "days", partition_by="day")
    convert(TABLE, tmp_path / "sets", split={"a": 0.5, "b": 0.5}, split_by="id")
    before = tree(tmp_path / "days"), tree(tmp_path / "sets")
    (tmp_path / "link").symlink_to("days")
    with pytest.raises(Error, match=message):
        convert([tmp_path / name for name in source.split()], tmp_path / output, mode=mode)
    assert (tree(tmp_path / "days"), tree(tmp_path / "sets")) == before


def test_the_output_may_be_inside_the_input(ours, tmp_path):
    for folder in (ours, as_foreign(TABLE.select(["id"]), tmp_path / "theirs")):
        for _ in range(2):
            convert(folder, folder / "new", mode="overwrite")
        assert ids(folder / "new") == list(range(60))


def test_types_join_datasets_that_store_a_column_differently(tmp_path):
    convert({"id": [1], "x": [[1, 2]]}, tmp_path / "a")
    convert({"id": [2.0], "x": [[3, 4]]}, tmp_path / "b")
    convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out", types={"id": "int8"}, shape={"x": (2, 1)})
    assert seqrecords.load(tmp_path / "out").to_arrow().to_pydict() == {"id": [1, 2], "x": [[[1], [2]], [[3], [4]]]}
    assert not seqrecords.load(tmp_path / "out").spec.casts
    theirs = as_foreign(TABLE.select(["day"]), tmp_path / "theirs")
    assert convert(theirs, tmp_path / "text", types={"day": "string"}).schema.types == [pa.string()]


def test_input_split_chooses_one_of_our_splits(tmp_path):
    sets = tmp_path / "sets"
    convert(TABLE, sets, split={"a": 0.5, "b": 0.5}, split_by="id")
    convert(sets, tmp_path / "out", input_split="b")
    assert ids(tmp_path / "out") == ids(sets / "b")
    with pytest.raises(Error, match="other splits would be lost"):
        convert(sets, sets, input_split="b", mode="overwrite")
    with pytest.raises(Error, match="has no splits"):
        convert(parquet(tmp_path / "a.parquet", TABLE), tmp_path / "other", input_split="b")


@pytest.mark.parametrize(("name", "split"), [("episodes", "val"), ("kinds", None)])
def test_a_tfds_folder_gives_what_load_gives(name, split, tmp_path):
    folder = Path(__file__).parents[2] / "golden/tfds" / name
    convert(folder, tmp_path, input_split=split, shards=2)
    assert_same_table(seqrecords.load(tmp_path).to_arrow(), seqrecords.load(folder, split=split).to_arrow())


def test_a_tfds_folder_may_have_an_empty_shard(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "golden/tfds/episodes", tmp_path / "episodes")
    info = json.loads((folder / "dataset_info.json").read_text())
    (train,) = (split for split in info["splits"] if split["name"] == "train")
    train["shardLengths"][1] = "0"
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "episodes-train.tfrecord-00001-of-00002").write_bytes(b"")
    convert(folder, tmp_path / "out", input_split="train")
    assert len(seqrecords.load(tmp_path / "out")) == len(seqrecords.load(folder, split="train").to_arrow()) == 4
