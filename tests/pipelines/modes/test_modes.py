"""The five modes, and how an append or --like checks new rows against an existing spec."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.converting import contents, convert, ids, parquet, rows, tree

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def features(folder):
    spec = json.loads(Path(folder, "_spec.json").read_text())
    return spec["columns"], spec["features"]


def refused(message, source, **options):
    before = tree("out")
    with pytest.raises(Error, match=message):
        convert(source, "out", **options)
    assert tree("out") == before


def test_a_dataset_is_not_replaced_by_default():
    source = parquet("in.parquet", rows(0, 5))
    convert(source, "out")
    refused("out already holds a dataset", source)


def test_ignore_leaves_a_dataset_and_says_so(capsys):
    spec, before = convert(rows(0, 5), "out", mode="ignore"), tree("out")
    assert convert(rows(5, 9), "out", mode="ignore", quiet=False).shards == spec.shards
    assert "nothing was written" in capsys.readouterr().out
    assert tree("out") == before


@pytest.mark.parametrize("before", [{"shards": 4}, {"partition_by": "day", "compression": "gzip"}, SPLIT], ids=str)
def test_overwrite_leaves_nothing_of_the_old_data(before):
    convert(rows(0, 20), "out", **before)
    convert(pa.table({"id": ["other"]}), "out", mode="overwrite")
    convert(pa.table({"id": ["other"]}), "fresh")
    assert contents("out") == contents("fresh")
    assert {path for path, data in tree("out").items() if data is None} == {"_index"}


def test_a_name_is_never_used_for_other_bytes():
    first = convert(rows(0, 5), "out")
    assert convert(rows(5, 10), "out", mode="overwrite").shards[0].path != first.shards[0].path


SHARD = f"part-00000-{'0' * 20}.tfrecord"
UNKNOWN_FILES = [
    "notes.txt",
    "part-00000.tfrecord",
    "day=a/notes.txt",
    "_work/notes.txt",
    "_index/mine.index",
    "spark/_SUCCESS",
    f"backup/{SHARD}",
    "other/_spec.json",
    ".git/config",
]


@pytest.mark.parametrize("stranger", UNKNOWN_FILES)
def test_unknown_files_stop_an_overwrite_and_survive_an_append(stranger):
    convert(rows(0, 5), "out", partition_by="day")
    Path("out", stranger).parent.mkdir(exist_ok=True)
    Path("out", stranger).write_text("mine")
    refused(f"did not write, such as {stranger}", rows(5, 9), mode="overwrite")
    convert(rows(5, 9), "out", mode="append")
    convert(rows(9, 12), "out", mode="overwrite-partitions")
    assert Path("out", stranger).read_text() == "mine"
    assert sorted(ids("out")) == [9, 10, 11]


@pytest.mark.parametrize("mode", ["error", "overwrite", "append", "ignore"])
def test_no_mode_starts_a_dataset_among_other_files_or_datasets(mode):
    convert(rows(0, 5), "out/train")
    refused("did not write, such as train/", rows(5, 9), mode=mode, **SPLIT)


def test_hidden_files_and_empty_folders_are_left_alone():
    convert(rows(0, 5), "out", partition_by="day")
    Path("out/day=a/.DS_Store").touch()
    os.makedirs("out/mine/k=v")
    convert(rows(5, 9), "out", mode="overwrite")
    assert {"day=a/.DS_Store", "mine/k=v"} <= set(tree("out"))


def test_shards_whose_spec_is_gone_are_removed_only_by_an_overwrite():
    convert(rows(0, 5), "out")
    os.remove("out/_spec.json")
    shutil.rmtree("out/_log")
    for mode in ("error", "append", "ignore"):
        refused("holds shards, such as part-00000", rows(5, 9), mode=mode)
    convert(rows(5, 9), "out", mode="overwrite")
    assert len(list(Path("out").glob("part-*"))) == 1


def test_an_append_follows_the_dataset_and_keeps_its_parse_spec():
    def table(first):
        return rows(first, first + 6).append_column("tags", pa.array([["x"]] * 6))

    convert(table(0), "out", doubles="float32", sequence="tags", partition_by="day", shards=2)
    before, old = features("out"), tree("out")
    narrower = table(6).set_column(0, "id", table(6)["id"].cast(pa.int8())).select([3, 2, 1, 0])
    convert(narrower, "out", mode="append", compression="gzip")
    assert features("out") == before
    assert sorted(ids("out")) == list(range(12))
    assert all(tree("out")[path] == data for path, data in old.items() if path != "_spec.json")
    assert len(list(Path("out").glob("day=a/part-00002-*.gz"))) == 1


BASE = {"id": pa.array([1, 2], pa.int32()), "v": [[1, 2], [3, 4]]}
LOOSER = {
    "a length": ({"v": [[1, 2], [3]]}, "row 1, column v: a list has 1 elements.*--widen"),
    "a null": ({"id": pa.array([3, None], pa.int32())}, "row 1, column id: it is null.*--widen"),
    "a wider type": ({"id": [2**40, 4]}, r"--widen\n.*\n +id +int32 +int64"),
    "a new column": ({"w": [0.5, 1.5]}, r"--widen\n.*\n +w +absent"),
    "a missing column": ({"id": None}, r"--widen\n.*\n +id +int32 +absent"),
}


def changed(change):
    return pa.table({name: values for name, values in (BASE | change).items() if values is not None})


@pytest.mark.parametrize("case", LOOSER)
def test_an_append_changes_the_spec_only_with_widen(case):
    change, message = LOOSER[case]
    pinned = convert(pa.table(BASE), "out")
    refused(message, changed(change), mode="append")
    convert(changed(change), "out", mode="append", widen=True)
    both = pa.concat_tables([pa.table(BASE), changed(change)], promote_options="permissive")
    assert seqrecords.load("out").to_arrow().to_pylist() == both.to_pylist()
    assert len(next(iter(seqrecords.load("out").batches(4)))["id"]) == 4
    assert seqrecords.load("out", spec=pinned).to_arrow().equals(pa.table(BASE))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"id": ["a", "b"]}, {}, "column id has two types"),
        ({"id": [0.5, 1.5]}, {}, "convert it again"),
        ({"w": [[1], [2]]}, {}, "convert it again"),
        ({}, {"record": "example"}, "--record or --sequence differs"),
        ({}, {"partition_by": "id"}, "partitioned by nothing"),
        ({}, {"shape": {"v": [3]}}, "rows already in out do not have"),
        ({}, SPLIT, "has no splits"),
    ],
)
def test_not_even_widen_changes_what_stored_records_mean(change, options, message):
    convert(pa.table(BASE), "out")
    refused(message, changed(change), mode="append", widen=True, **options)


def test_an_append_does_not_change_how_doubles_are_kept():
    convert(pa.table({"x": [0.1]}), "out")
    refused("--doubles", pa.table({"x": [0.2]}), mode="append", doubles="float32")
    convert(pa.table({"x": [0.1]}), "out", mode="overwrite", doubles="float32")
    refused("--doubles", pa.table({"x": [0.2]}), mode="append", doubles="exact")


def test_a_declared_shape_and_nullable_allow_later_rows_without_widen():
    convert(pa.table(BASE), "out", shape="v=N", nullable="id")
    before = features("out")
    convert(changed(LOOSER["a length"][0] | LOOSER["a null"][0]), "out", mode="append")
    assert features("out") == before


@pytest.mark.parametrize("like", ["train", "train/_spec.json", "spec"])
def test_like_gives_another_datasets_parse_spec(like):
    spec = convert(changed(LOOSER["a length"][0] | LOOSER["a null"][0]), "train", record="example")
    convert(pa.table(BASE), "out", like=spec if like == "spec" else like)
    assert features("out") == features("train")
    assert ids("out") == [1, 2]


@pytest.mark.parametrize("case", LOOSER)
def test_like_refuses_rows_that_do_not_fit(case):
    convert(pa.table(BASE), "train")
    refused(LOOSER[case][1], changed(LOOSER[case][0]), like="train")
    assert convert(changed(LOOSER[case][0]), "out", like="train", widen=True).rows == 2


def test_overwriting_partitions_replaces_only_those_that_get_rows():
    convert(rows(0, 40), "out", partition_by="day", **SPLIT)
    convert(rows(100, 102, days="bc"), "out", mode="overwrite-partitions", replace="day>a", **SPLIT)
    assert sorted(ids("out")) == [*range(0, 40, 2), 100, 101]
    assert len(list(Path("out").glob("*/day=b/part-*"))) == 1


def test_a_pinned_spec_reads_only_its_own_shards_after_an_append():
    convert(rows(0, 6), "out", partition_by="day")
    shutil.copy("out/_spec.json", "pinned.json")
    convert(rows(6, 12), "out", mode="append")
    assert sorted(ids("out", spec="pinned.json")) == list(range(6))
    with pytest.raises(Error, match="lists no shards"):
        seqrecords.load("out", spec=seqrecords.load(rows(0, 6)).spec)
    convert(rows(6, 12), "out", mode="overwrite")
    with pytest.raises(Error, match="the data was overwritten"):
        seqrecords.load("out", spec="pinned.json")


def test_the_spec_of_all_splits_pins_them_all():
    spec = convert(rows(0, 20), "out", **SPLIT)
    before = ids("out")
    convert(rows(20, 40), "out", mode="append", **SPLIT)
    assert ids("out", spec=spec) == before


def test_several_datasets_load_as_one():
    convert(pa.table(BASE), "sets/a")
    convert(pa.table({"id": [2**40], "v": [[5]], "w": ["new"]}), "sets/b")
    for source in (["sets/a", "sets/b"], "sets/*", "sets"):
        batch = next(iter(seqrecords.load(source).batches(3)))
        assert batch["id"].tolist() == [1, 2, 2**40]
        assert batch["v"].to_list() == [[1, 2], [3, 4], [5]]
        assert batch["w.null0"].tolist() == [True, True, False]
    assert ids(["sets/b", "sets/a"]) == [2**40, 1, 2]


def ordered(*values):
    return pa.DictionaryArray.from_arrays(list(range(len(values))), list(values), ordered=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ordered("low", "high"), pa.array(["middle"])),
        (ordered("low", "high"), ordered("low", "middle", "high")),
        (pa.array([b"ab"], pa.binary(2)), pa.array([b"abc"])),
        (pa.array(["a"]), pa.array([b"\xff"])),
        (pa.array([[1, 2], None], pa.list_(pa.int64(), 2)), pa.array([[1, 2, 3]])),
    ],
)
def test_values_that_the_old_type_cannot_hold_need_widen(old, new, tmp_path):
    convert(pa.table({"x": old}), tmp_path)
    with pytest.raises(Error, match="--widen"):
        convert(pa.table({"x": new}), tmp_path, mode="append")
    convert(pa.table({"x": new}), tmp_path, mode="append", widen=True)
    assert seqrecords.load(tmp_path).to_arrow()["x"].to_pylist()[len(old) :] == new.to_pylist()


@pytest.mark.parametrize("options", [{"partition_by": "k"}, {"split": {"a": 0.5, "b": 0.5}, "split_by": "k"}])
def test_a_key_keeps_its_type_and_cannot_be_left_out(options, tmp_path):
    def table(scale):
        return pa.table({"id": range(20), "k": pa.array(range(20), pa.decimal128(9, scale))})

    convert(table(0), tmp_path, **options)
    with pytest.raises(Error, match="not even --widen changes its type"):
        convert(table(2), tmp_path, mode="append", widen=True, **options)
    with pytest.raises(Error, match="the input has no column k"):
        convert(table(0).drop_columns("k"), tmp_path, mode="append", widen=True, **options)


def test_an_input_that_is_one_partition_folder_keeps_its_key(tmp_path):
    for day in ("x", "5"):
        parquet(tmp_path / f"table/day={day}/0.parquet", rows(0, 3).drop_columns("day"))
    convert(tmp_path / "table/day=x", tmp_path / "out", partition_by="day")
    for _ in range(2):
        convert(tmp_path / "table/day=5", tmp_path / "out", mode="overwrite-partitions")
    assert seqrecords.load(tmp_path / "out").to_arrow()["day"].to_pylist() == list("xxx555")


def test_a_repeated_append_is_detected_through_a_symlink(tmp_path):
    parquet(tmp_path / "real/0.parquet", rows(0, 3))
    (tmp_path / "link").symlink_to(tmp_path / "real")
    convert(tmp_path / "real", tmp_path / "out", mode="append")
    with pytest.warns(UserWarning, match="already appended"):
        convert(tmp_path / "link", tmp_path / "out", mode="append")
    assert ids(tmp_path / "out") == [0, 1, 2]
