"""Nothing is removed through a link, or before what replaces it is on the disk."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from seqcodecs import Error
from seqrecords import compact_shards, drop_partitions
from seqrecords.commands import verify
from tests.helpers.converting import convert, ids, rows, tree
from tests.services.killing import run_command

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def other_disk(tmp_path):
    """Yields a folder outside the dataset, on another file system if the machine has the usual one."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path) as folder:
        yield Path(folder)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keep", [None, "1d"])
def test_an_alias_of_a_partition_loses_nothing(keep):
    convert(rows(0, 4), "out", partition_by="day", keep=keep)
    os.symlink("day=b", "out/day=latest")
    convert(rows(4, 8), "out", mode="append")
    compact_shards("out")
    convert(rows(8, 9, days="a"), "out", mode="overwrite-partitions")
    assert ids("out") == [1, 3, 5, 7, 8]
    assert ids("out/day=latest") == [1, 3, 5, 7]
    assert verify.main(["out"]) == verify.main(["out/day=latest"]) == 0
    drop_partitions("out", where="day=b")
    convert(rows(9, 10, days="a"), "out", mode="append")
    assert ids("out") == [8, 9]
    assert os.path.islink("out/day=latest")


def test_rows_that_are_written_through_an_alias_stay():
    convert(rows(0, 4), "out", partition_by="day")
    os.symlink("day=b", "out/day=latest")
    for start in (4, 5):
        convert(rows(start, start + 1, days=["latest"]), "out", mode="append")
    assert sorted(ids("out")) == list(range(6))


def test_a_partition_on_another_disk_is_read_but_never_emptied(other_disk):
    pin = convert(rows(0, 4), "out", partition_by="day")
    os.symlink(shutil.move("out/day=a", other_disk), "out/day=a")
    convert(rows(4, 6, days="b"), "out", mode="append")
    assert sorted(ids("out")) == list(range(6))
    assert verify.main(["out"]) == 0
    convert(rows(6, 7, days="a"), "out", mode="append")
    assert sorted(ids("out")) == list(range(7))
    there = sorted(other_disk.rglob("part-*"))
    with pytest.warns(UserWarning, match="is behind a link, so seqrecords does not remove it"):
        drop_partitions("out", where="day=a", keep="1d")
    assert ids("out") == [1, 3, 4, 5]
    assert sorted(ids("out", spec=pin)) == [0, 1, 2, 3]
    assert sorted(other_disk.rglob("part-*")) == there


def test_a_link_to_another_datasets_partition_leaves_that_dataset_whole():
    convert(rows(0, 4), "out", partition_by="day")
    convert(rows(4, 8, days="z"), "theirs", partition_by="day")
    os.symlink("../theirs/day=z", "out/day=z")
    with pytest.warns(UserWarning, match="is behind a link"):
        convert(rows(8, 12), "out", mode="overwrite")
    assert ids("theirs") == [4, 5, 6, 7]


@pytest.mark.filterwarnings("ignore:.*is behind a link")
def test_a_split_on_another_disk_takes_every_write(other_disk):
    convert(rows(0, 20), "out", **SPLIT)
    os.symlink(shutil.move("out/eval", other_disk), "out/eval")
    convert(rows(20, 40), "out", mode="append", **SPLIT)
    assert os.path.exists("out/eval/_SUCCESS")
    compact_shards("out")
    assert sorted(ids("out")) == list(range(40))
    assert not os.path.exists("out/eval/_SUCCESS")  # A glob finds the replaced shards too.


def test_a_dataset_in_the_folder_of_a_former_split_is_left_alone():
    convert(rows(0, 20), "out", **SPLIT)
    convert(rows(20, 40), "out", mode="overwrite")
    convert(rows(40, 44), "out/eval")
    before = tree("out/eval")
    convert(rows(44, 48), "out", mode="append")
    assert tree("out/eval") == before


def test_an_overwrite_that_would_have_to_remove_a_linked_split_is_refused(other_disk):
    convert(rows(0, 20), "out", **SPLIT)
    os.symlink(shutil.move("out/eval", other_disk), "out/eval")
    with pytest.raises(Error, match="the split out/eval is a link"):
        convert(rows(20, 40), "out", mode="overwrite", split={"train": 0.5, "test": 0.5}, split_by="id")
    assert sorted(ids("out")) == list(range(20))


@pytest.mark.parametrize("layout", [{}, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("keep", [None, "1d"])
@pytest.mark.parametrize("command", ["overwrite", "compact"])
def test_new_files_and_folders_are_synced_before_an_old_shard_is_removed(command, keep, layout, monkeypatch):
    convert(rows(0, 20), "out", partition_by="day", shards=2, **layout)
    old_shards = {path.resolve() for path in Path("out").rglob("part-*")}
    synced = {}  # For each inode, its names if it is a folder. A rename keeps the inode of a file.
    checked = []
    real_fsync, real_unlink = os.fsync, os.unlink

    def fsync(descriptor):
        is_folder = os.path.isdir(descriptor)
        synced[os.fstat(descriptor).st_ino] = set(os.listdir(descriptor)) if is_folder else None
        real_fsync(descriptor)

    def unlink(path):
        if Path(path).resolve() in old_shards and not checked:
            checked.append(dict(synced))
        real_unlink(path)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "unlink", unlink)
    if command == "compact":
        compact_shards("out", keep=keep)
    else:
        run_command(rows(20, 40, days="bc"), "out", {"mode": "overwrite", "partition_by": "day", "keep": keep} | layout)
    (synced_before,) = checked
    new_shards = [path for path in Path("out").rglob("part-*") if path.resolve() not in old_shards]
    for file in [*new_shards, *Path("out").rglob("_spec.json"), *Path("out").rglob("*.shard")]:
        assert file.stat().st_ino in synced_before or file.suffix == ".shard", file  # A kept shard is an old file.
        for path in [file, *file.parents[:-2]]:
            assert path.name in synced_before[path.parent.stat().st_ino], path


def test_the_only_copy_of_a_shard_is_not_removed_from_a_renamed_folder():
    convert(rows(0, 4, days=["Inc.", "b"]), "out", partition_by="day")
    os.rename("out/day=Inc.", "out/day=Inc")  # Copying the dataset to Azure does this.
    convert(rows(4, 5, days=["c"]), "out", mode="append")
    os.rename("out/day=Inc", "out/day=Inc.")
    assert sorted(ids("out")) == [0, 1, 2, 3, 4]
