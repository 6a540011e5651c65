"""Files without a digest in their names: a change is noticed during an epoch, and when a run resumes."""

import os
import shutil

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.converting import convert, ids, rows
from tests.services.stores.samples import batch_ids, parquet_bytes, tfrecord_bytes


def parquet_of(numbers):
    """The footer is the same for any order of the same numbers."""
    return parquet_bytes(pa.table({"id": numbers}), compression="none", use_dictionary=False)


ASCENDING, DESCENDING = list(range(1, 41)), list(range(40, 0, -1))
either_format = pytest.mark.parametrize("encode", [parquet_of, tfrecord_bytes])


@either_format
def test_a_file_that_is_replaced_by_one_of_equal_size_is_an_error(store, encode):
    file = store / "data"
    assert len(encode(ASCENDING)) == len(encode(DESCENDING))
    file.write(encode(ASCENDING))
    data = seqrecords.load(store, on_error="skip")
    batches = data.batches(40)
    assert batch_ids(batches) == [ASCENDING]
    if store.kind == "local":
        before = os.stat(file)
        file.write(encode(DESCENDING))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        file.write(encode(DESCENDING))
    for read in (lambda: list(batches), lambda: data[3]):
        with pytest.raises(Error, match="data has changed since it was opened"):
            read()
    assert ids(store) == DESCENDING


@either_format
def test_an_epoch_never_mixes_the_rows_of_two_versions(store, encode):
    (store / "data").write(encode(ASCENDING))
    batches = iter(seqrecords.load(store).batches(40, epochs=None))
    next(batches)
    (store / "data").write(encode(DESCENDING))
    with pytest.raises(Error, match="data has changed since it was opened"):  # noqa: PT012
        for _ in range(1000):
            assert next(batches)["id"].tolist() == ASCENDING


@pytest.mark.parametrize("kind", ["parquet", "tfrecord", "records"])
def test_a_folder_that_is_named_twice_is_read_once(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table").mkdir()
    if kind == "records":
        convert(pa.table({"id": ASCENDING}), "table")
    else:
        (tmp_path / "table/data").write_bytes((parquet_of if kind == "parquet" else tfrecord_bytes)(ASCENDING))
    (tmp_path / "link").symlink_to("table")
    for other in ("./table", "table/", "table/../table", "link", "link/*", f"file://{tmp_path}/link"):
        assert ids(["table", other]) == ids([other, "table"]) == ASCENDING, other


def test_a_partition_and_its_dataset_under_another_name_are_read_once(tmp_path):
    convert(rows(0, 6, days="abc"), tmp_path / "table", partition_by="day")
    (tmp_path / "link").symlink_to("table")
    assert sorted(ids([tmp_path / "link/day=a", tmp_path / "table"])) == list(range(6))
    assert sorted(ids([tmp_path / "link/day=[ab]", tmp_path / "table/day=b"])) == [0, 1, 3, 4]


@either_format
def test_a_resume_state_fits_a_copy_but_not_other_rows_of_the_same_size(store, tmp_path, encode):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/data").write_bytes(encode(ASCENDING))
    batches = seqrecords.load(tmp_path / "first").shuffle(0).batches(8)
    state, remaining = batches.state(2), batch_ids(batches)[2:]
    assert state["version"] == 2
    shutil.rmtree(tmp_path / "first")

    (store / "data").write(encode(ASCENDING))
    assert batch_ids(seqrecords.load(store).shuffle(0).batches(8, start=state)) == remaining
    (store / "data").write(encode(DESCENDING))
    with pytest.raises(Error, match="the data has changed"):
        seqrecords.load(store).shuffle(0).batches(8, start=state)
