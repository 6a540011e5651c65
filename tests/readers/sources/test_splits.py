"""`split` chooses one dataset of a folder of splits."""

import pyarrow as pa
import pytest

import readers
from pipelines import describe, verify
from seqcodecs import Error
from tests.helpers.converting import convert, ids, parquet
from tests.helpers.tfrecords import example, framed

TABLE = pa.table({"id": range(40)})


def test_a_split_is_chosen_in_each_folder(tmp_path, capsys):
    convert(TABLE, tmp_path / "a", split={"train": 0.5, "eval": 0.5}, split_by="id")
    convert(TABLE, tmp_path / "b", split={"train": 0.5, "test": 0.5}, split_by="id")
    train = ids(tmp_path / "a/train")
    assert len(readers.load(tmp_path / "a")) == 40 > len(train) > 0
    assert ids(tmp_path / "a", split="train") == ids(tmp_path / "a/train", split="train") == train
    assert ids(tmp_path, split="train") == ids([tmp_path / "a/train", tmp_path / "b/train"])
    with pytest.raises(Error, match="b has no split 'eval'; its splits are test, train"):
        readers.load(tmp_path, split="eval")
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
            readers.load(source, split="train")
    for source in (TABLE, tmp_path / "a.parquet"):
        with pytest.raises(Error, match="has no splits"):
            convert(source, tmp_path / "output", input_split="train")
