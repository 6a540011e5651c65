"""`split` chooses among the splits of a folder, and nothing mixes them for training unasked."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands import analyze, describe, restore, verify
from tests.helpers.converting import convert, ids, parquet
from tests.helpers.tfrecords import example, framed, put, put_ids

TABLE = pa.table({"id": range(40)})


def test_a_split_is_chosen_in_each_folder(tmp_path, capsys):
    convert(TABLE, tmp_path / "a", split={"train": 0.5, "eval": 0.5}, split_by="id")
    convert(TABLE, tmp_path / "b", split={"train": 0.5, "test": 0.5}, split_by="id")
    train = ids(tmp_path / "a/train")
    assert len(seqrecords.load(tmp_path / "a")) == 40 > len(train) > 0
    assert ids(tmp_path / "a", split="train") == ids(tmp_path / "a/train", split="train") == train
    assert ids(tmp_path, split="train") == ids([tmp_path / "a/train", tmp_path / "b/train"])
    with pytest.raises(Error, match="b has no split 'eval'; its splits are test, train"):
        seqrecords.load(tmp_path, split="eval")
    assert describe.main([str(tmp_path / "a"), "--input-split", "train"]) == 0
    assert f"{len(train)} rows" in capsys.readouterr().out


def test_verify_chooses_the_split_of_the_source(tmp_path):
    convert(TABLE, tmp_path / "sets", split={"train": 0.5, "eval": 0.5}, split_by="id")
    convert(tmp_path / "sets", tmp_path / "out", input_split="train")
    flags = [str(tmp_path / "out"), "--against", str(tmp_path / "sets"), "--input-split"]
    assert (verify.main([*flags, "train"]), verify.main([*flags, "eval"])) == (0, 1)


def test_a_source_without_splits_refuses_the_option(tmp_path):
    convert(TABLE, tmp_path / "records")
    parquet(tmp_path / "a.parquet", TABLE)
    (tmp_path / "a.tfrecord").write_bytes(framed(example(id=1)))
    for source in (TABLE, tmp_path / "a.parquet", tmp_path / "a.tfrecord", tmp_path / "records"):
        with pytest.raises(Error, match=r"has no splits|not the split 'train'"):
            seqrecords.load(source, split="train")
    for source in (TABLE, tmp_path / "a.parquet"):
        with pytest.raises(Error, match="has no splits"):
            convert(source, tmp_path / "output", input_split="train")


@pytest.mark.parametrize(
    ("train", "other", "name"),
    [
        ("train-00000-of-00001.parquet", "validation-00000-of-00001.parquet", "validation"),
        ("data/train-00000-of-00001.parquet", "data/unlabeled-00000-of-00001.parquet", "unlabeled"),
        ("Split-train/data-00000-of-00001.gz", "Split-serving/data-00000-of-00001.gz", "serving"),
        ("coco_train.record", "coco_val.record", "val"),
        ("train0001.tfrecord", "validate0001.tfrecord", "validate"),
        ("dev/train.parquet", "dev/test.parquet", "test"),
        ("test_run/train.parquet", "test_run/dev.parquet", "dev"),
        ("trainset.parquet", "testData.parquet", "test"),
        ("ab_test_train.parquet", "ab_test_eval.parquet", "eval"),
        ("ab_test_train.parquet", "ab_test_test.parquet", "test"),
        ("training_data_train.parquet", "training_data_val.parquet", "val"),
    ],
)
def test_the_names_of_other_tools_files_give_splits(read, train, other, name):
    put_ids(f"t/{train}", 1)
    put_ids(f"t/{other}", 2)
    with pytest.raises(Error, match=f"has the splits (train, {name}|{name}, train); choose one"):
        read("t")
    assert (read("t", split="train"), read("t", split=name)) == ([1], [2])
    assert sorted(read("t", split="all")) == sorted(read("t/**/*.*")) == read([f"t/{train}", f"t/{other}"]) == [1, 2]
    with pytest.raises(Error, match="has no split 'holdout'"):
        read("t", split="holdout")


@pytest.mark.parametrize(
    "names",
    [
        ["train_2025-00000-of-00001", "train_2026-00000-of-00001"],
        ["clicks-00000-of-00001", "views-00000-of-00001"],
        ["latest.parquet", "training.parquet"],
        ["env=dev/a.parquet", "env=test/a.parquet"],
        ["by=bus/a.parquet", "by=train/a.parquet"],
    ],
)
def test_other_names_give_no_splits(read, names):
    for id_, name in enumerate(names):
        put_ids(f"t/{name}", id_)
    assert read("t") == [0, 1]
    assert len(seqrecords.load("t").batches(2)) == 1


def test_a_split_has_its_files_in_any_case(read):
    for id_, name in enumerate(["Train_1", "test", "train_2"]):
        put_ids(f"t/{name}.parquet", id_)
    assert read("t", split="train") == [0, 2]


def test_folders_that_start_with_the_same_word_are_splits():
    put_ids("t/training_data_train/a.parquet", 1)
    put_ids("t/training_data_val/a.parquet", 2)
    with pytest.raises(Error, match="has the splits training_data_train, training_data_val"):
        seqrecords.load("t").batches(2)


def test_a_file_of_no_split_is_not_dropped_in_silence(read):
    put_ids("t/train00.tfrecord", 1)
    put_ids("t/validate00.tfrecord", 2)
    put("t/README.md", "About these files.")
    assert read("t", split="train") == [1]
    put_ids("t/trainaB.tfrecord", 3)
    with pytest.raises(Error, match=r"trainaB.tfrecord does not say whether it is in the split train"):
        read("t", split="train")


def make_sets(kind):
    if kind == "splits":
        convert(TABLE, "sets", split={"train": 0.5, "eval": 0.5}, split_by="id")
        return
    for name, table in {"train": TABLE[:20], "eval": TABLE[20:]}.items():
        convert(table, f"sets/{name}") if kind == "datasets" else parquet(f"sets/{name}/a.parquet", table)


@pytest.mark.parametrize("kind", ["splits", "datasets", "parquet"])
def test_training_on_the_folder_above_the_splits_needs_all(kind, capsys):
    make_sets(kind)
    data = seqrecords.load("sets")
    assert len(data) == len(data.to_arrow()) == 40
    assert describe.main(["sets"]) == 0
    for use in (
        lambda: data.batches(4),
        lambda: data.filter(pc.field("id") > 1)[:30].shuffle(0).shard().batches(4),
        lambda: seqrecords.load(".").batches(4),
        lambda: seqrecords.mix([data, data]),
        lambda: seqrecords.fit_preprocessor("sets", standardize=["id"]),
        lambda: seqrecords.fit_preprocessor(data[:30], standardize=["id"]),
        lambda: convert("sets", "merged"),
    ):
        with pytest.raises(Error, match=r'sets has the splits (train, eval|eval, train); choose one.*"all"'):
            use()
    flags = ["sets", "--standardize", "id", "--output", "p.json", "--quiet"]
    assert (analyze.main(flags), analyze.main([*flags, "--input-split", "all"])) == (2, 0)
    for chosen in (
        seqrecords.load("sets", split="all"),
        seqrecords.load(["sets/train", "sets/eval"]),
        seqrecords.load("sets/*"),
    ):
        assert len(chosen.batches(4)) == 10
    assert convert("sets", "merged", input_split="all").rows == 40


def test_a_version_of_all_splits_is_refused_and_the_pin_of_one_is_not():
    make_sets("splits")
    with pytest.raises(Error, match="has the splits"):
        seqrecords.load("sets", version=1).batches(4)
    train = seqrecords.load("sets/train")
    assert len(seqrecords.load("sets", spec=train.spec).batches(1)) == len(train)
    assert verify.main(["sets"]) == restore.main(["--input", "sets", "--output", "restored", "--quiet"]) == 0


def test_a_dataset_of_several_splits_is_converted_only_on_request():
    convert(TABLE, "sets", split={"train": 0.5, "eval": 0.5}, split_by="id")
    with pytest.raises(Error, match="has the splits eval, train"):
        convert(seqrecords.load("sets").filter(pc.field("id") > 9), "out")
    assert convert(seqrecords.load("sets", split="all"), "out").rows == 40
    assert convert(seqrecords.load("sets"), "again", split={"a": 0.5, "b": 0.5}, split_by="id").rows == 40


def make_key_folders(kind, keys=("split",)):
    """Rows 0 and 1 are for training, 2 for validation and 3 for the test."""
    table = pa.table({"id": range(4), "day": [1, 2, 1, 2], "split": ["train", "train", "val", "test"]})
    if kind == "dataset":
        convert(table, "t", partition_by=keys)
        return
    for row in table.to_pylist():
        folder = "/".join(["t", *(f"{key}={row[key]}" for key in keys)])
        if kind == "datasets":
            convert({"id": [row["id"]]}, folder, mode="append", append_id=row["id"])
        else:
            put_ids(f"{folder}/part-{row['id']}.{kind}", row["id"])


def trained_ids(data):
    return sorted(id_ for batch in data.batches(4) for id_ in batch["id"].tolist())


@pytest.mark.parametrize("keys", [["split"], ["day", "split"]], ids=str)
@pytest.mark.parametrize("kind", ["parquet", "tfrecord", "dataset", "datasets"])
def test_folders_of_a_key_are_splits_and_that_key_is_a_column(kind, keys):
    make_key_folders(kind, keys)
    data, split = seqrecords.load("t"), pc.field("split")
    assert sorted(data.to_arrow()["split"].to_pylist()) == ["test", "train", "train", "val"]
    for use in (
        lambda: data.batches(4),
        lambda: data.filter(pc.field("id") > 0).batches(4),
        lambda: data.filter(pc.field("id").cast("string") != 'a "b" split').batches(4),
        lambda: data.filter(~pc.field("id").cast("string").isin(["split"])).batches(4),
        lambda: seqrecords.fit_preprocessor("t", standardize="id"),
        lambda: convert("t", "out", columns=["id"]),
        lambda: convert(seqrecords.load("t", columns=["id"]), "out"),
    ):
        with pytest.raises(Error, match=r't has the splits \w+, \w+, \w+; choose one.*"all"'):
            use()
    assert trained_ids(seqrecords.load("t", split="train")) == trained_ids(data.filter(split == "train")) == [0, 1]
    assert trained_ids(seqrecords.load("t", where=split != "test")) == [0, 1, 2]
    assert trained_ids(seqrecords.load("t", split="all")) == trained_ids(seqrecords.load("t/" + "*=*/" * len(keys)))
    with pytest.raises(Error, match="t has no split 'eval'"):
        seqrecords.load("t", split="eval")
    assert convert("t", "val", input_split="val").rows == 1
    assert convert("t", "whole").rows == convert(data, "streamed").rows == 4  # These keep the column.


def test_a_where_on_another_key_chooses_no_split():
    make_key_folders("parquet", ["day", "split"])
    for data in (seqrecords.load("t", where=pc.field("day") == 1), seqrecords.load("t/day=1")):
        with pytest.raises(Error, match="t has the splits"):
            data.batches(4)


def test_the_pin_of_another_split_is_refused():
    make_key_folders("dataset")
    with pytest.raises(Error, match="lists no shard of the split test"):
        seqrecords.load("t", split="test", spec=seqrecords.load("t", split="train").spec)


@pytest.mark.parametrize("kind", ["parquet", "dataset"])
def test_a_glob_of_another_key_chooses_no_split(kind):
    make_key_folders(kind, ["day", "split"])
    with pytest.raises(Error, match="t has the splits"):
        seqrecords.load("t/day=*").batches(4)
    assert trained_ids(seqrecords.load("t/day=*", split="train")) == [0, 1]
    assert trained_ids(seqrecords.load("t/day=*/split=t*")) == [0, 1, 3]


@pytest.mark.parametrize("source", ["t/split=*", "t/*/*.tfrecord", ["t/split=val", "t/split=t*"]], ids=str)
def test_a_glob_does_not_lose_the_replaced_shards_of_a_pin(source):
    make_key_folders("dataset")
    pin = seqrecords.load("t").spec
    convert({"id": [7, 8], "day": [1, 1], "split": ["train"] * 2}, "t", mode="overwrite-partitions", keep="1d")
    with pytest.raises(Error, match="to read them, load t itself"):
        seqrecords.load(source, spec=pin)


def test_the_pin_of_one_value_of_a_key_is_a_choice_and_survives_a_replacement():
    make_key_folders("dataset")
    train, everything = seqrecords.load("t", split="train").spec, seqrecords.load("t").spec
    convert({"id": [7, 8], "day": [1, 1], "split": ["train"] * 2}, "t", mode="overwrite-partitions", keep="1d")
    assert trained_ids(seqrecords.load("t", spec=train)) == [0, 1]
    assert trained_ids(seqrecords.load("t", spec=everything, split="train")) == [0, 1]
    with pytest.raises(Error, match="t has the splits"):
        seqrecords.load("t", spec=everything).batches(4)
