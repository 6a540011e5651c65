"""A job that runs every day: only the same rows are a repeat, a repeat changes nothing, and its messages are true."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest

from readers.storage.stores.local import LocalClient
from seqcodecs import Error
from seqcodecs.errors import TransientError
from seqrecords.tasks import run
from tests.helpers.converting import convert, history, ids, parquet, parts_written, rows, tree, upload

DAILY = {"mode": "overwrite-partitions", "partition_by": "day"}
SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}
# Files that are written like this have equal sizes and equal footers if they have equally many integers.
OPAQUE = {"compression": "none", "write_statistics": False, "use_dictionary": False}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stage(place, first_id):
    """Writes four rows, in a file whose size and local modification time are always the same."""
    upload(place, pa.table({"id": range(first_id, first_id + 4)}), **OPAQUE)
    if place.kind == "local":
        os.utime(place, (1, 1))
    return place


def failing(method, name):
    """Makes a method of the local client fail for the paths that contain `name`."""
    real = getattr(LocalClient, method)

    def fail(client, *arguments):
        if name in arguments[method == "put"]:
            raise OSError(5, "failed")
        return real(client, *arguments)

    return mock.patch.object(LocalClient, method, fail)


def stop_after_one_part(source, output):
    real = run.PartWriter

    def open_writer(job, number):
        if number:
            raise TransientError("stopped")
        return real(job, number)

    with mock.patch.object(run, "PartWriter", open_writer), pytest.raises(Error, match="go on from the finished"):
        convert(source, output, shards=2, workers=1)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[20] ^= 1
    path.write_bytes(data)


def test_other_rows_in_a_file_of_the_same_size_and_time_are_appended(store):
    for first_id in (0, 4):
        convert(stage(store / "stage.parquet", first_id), "out", mode="append")
    with pytest.warns(UserWarning, match="already appended"):
        convert(stage(store / "stage.parquet", 0), "out", mode="append")
    assert ids("out") == list(range(8))


def test_finished_parts_are_not_reused_for_other_rows_of_the_same_size_and_time(store):
    stop_after_one_part(stage(store / "stage.parquet", 0), "out")
    convert(stage(store / "stage.parquet", 4), "out", shards=2)
    assert ids("out") == [4, 5, 6, 7]


def test_a_finished_part_that_has_its_size_but_not_its_bytes_is_written_again():
    stop_after_one_part(parquet("in.parquet", rows(0, 4)), "out")
    flip_a_bit(next(Path("out").glob("part-*")))
    with parts_written() as written:
        convert("in.parquet", "out", shards=2)
    assert (sorted(written), ids("out")) == ([0, 1], [0, 1, 2, 3])


@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("in_memory", [True, False])
def test_a_failed_upload_after_a_failed_clean_up_is_not_called_committed(mode, in_memory):
    def source(start):
        return rows(start, start + 4) if in_memory else parquet("in.parquet", rows(start, start + 4))

    with failing("put", "_SUCCESS"), pytest.raises(Error, match="The new data is committed; "):
        convert(source(0), "out", mode=mode)
    with failing("put", "part-"), pytest.raises(Error, match=r"Nothing is committed$"):
        convert(source(4), "out", mode=mode)
    assert ids("out") == [0, 1, 2, 3]
    convert(source(4), "out", mode=mode)
    assert ids("out") == list(range(0 if mode == "append" else 4, 8))


def test_a_rerun_that_fails_before_its_clean_up_still_says_that_the_data_is_committed():
    source = parquet("in.parquet", rows(0, 4))
    for _ in range(2):
        with failing("put", "_SUCCESS"), pytest.raises(Error, match="is committed"):
            convert(source, "out")


def test_the_default_mode_finishes_its_own_table_but_never_replaces_other_rows():
    with failing("put", "_SUCCESS"), pytest.raises(Error, match="is committed"):
        convert(rows(0, 4), "out")
    shutil.copytree("out", "copy")
    with pytest.raises(Error, match="already holds a dataset"):
        convert(rows(4, 8), "out")
    convert(rows(0, 4), "copy")
    assert ids("out") == [0, 1, 2, 3]
    assert tree("out") == tree("copy")


def test_a_transform_in_place_is_not_applied_twice_to_finish_its_clean_up():
    def scale():
        convert("out", "out", mode="overwrite", transform=lambda table: {"id": table["id"].to_numpy() * 10})

    convert({"id": [1, 2]}, "out")
    with failing("put", "_SUCCESS"), pytest.raises(Error, match="is committed; the next write cleans up"):
        scale()
    with pytest.raises(Error, match="a second would change the rows again"):
        scale()
    assert ids("out") == [10, 20]


def test_ignore_does_not_claim_that_another_table_was_committed(capsys):
    with failing("put", "_SUCCESS"), pytest.raises(Error, match="is committed"):
        convert(rows(0, 4), "out", mode="ignore")
    convert(rows(4, 8), "out", mode="ignore", quiet=False)
    assert "nothing was written" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "shards": 2, "keep": "1d"} | SPLIT], ids=str)
def test_the_daily_command_changes_nothing_the_second_time(options, capsys):
    for day, start in (("a", 0), ("b", 10)):
        parquet(f"table/day={day}/0.parquet", rows(start, start + 10).drop_columns("day"))
        convert(f"table/day={day}", "out", **DAILY, **options)
    before = tree("out"), history("out")
    for day in "ab":
        convert(f"table/day={day}", "out", quiet=False, **DAILY, **options)
        assert (tree("out"), history("out")) == before
        assert capsys.readouterr().out == "out already has these rows.\nRemoved 0 rows; the dataset has 20.\n"


@pytest.mark.parametrize("damage", [Path.unlink, flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-1])])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_daily_command_mends_a_damaged_or_missing_shard(damage, compression):
    source = parquet("in.parquet", rows(0, 8))
    convert(source, "out", compression=compression, **DAILY)
    (intact,) = Path("out/day=b").iterdir()
    damage(next(Path("out/day=a").iterdir()))
    convert(source, "out", compression=compression, **DAILY)
    assert sorted(ids("out")) == list(range(8))
    assert intact.exists()


def test_a_hidden_file_among_the_work_files_is_not_taken_for_an_unfinished_run():
    convert(source := parquet("in.parquet", rows(0, 8)), "out", **DAILY)
    os.mkdir("out/_work")
    Path("out/_work/.DS_Store").touch()
    shutil.rmtree("out/day=a")
    convert(source, "out", **DAILY)
    assert sorted(ids("out")) == list(range(8))


def test_an_input_that_is_named_twice_is_converted_once():
    parquet("table/0.parquet", rows(0, 4))
    os.symlink("table", "alias")
    convert(["table", "./table", "table/", "alias", "table/0.parquet", "table/*.parquet"], "out")
    assert ids("out") == [0, 1, 2, 3]
