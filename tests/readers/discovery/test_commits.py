"""A folder gives the files that its writer committed, and is refused if the writer did not finish."""

import json
import os
import shutil
from urllib.parse import quote

import pytest

from seqcodecs import Error
from tests.helpers.converting import ids
from tests.helpers.tfrecords import put, put_ids

each_format = pytest.mark.parametrize("extension", ["parquet", "tfrecord"])


def log_batch(name, *paths, root="file:/an/older/place", action="add"):
    entries = [json.dumps({"path": f"{root}/{quote(path, safe='/=')}", "action": action}) for path in paths]
    put(f"sink/_spark_metadata/{name}", "\n".join(["v1", *entries]))


@each_format
@pytest.mark.parametrize("root", ["file:/an/older/place", "s3a://bucket/run=7"])
def test_the_log_of_a_streaming_sink_decides(read, extension, root):
    names = [f"day={day}/part-{part}.{extension}" for day, part in [("a%3Ab", 0), ("a%3Ab", 1), ("c d", 0), ("c d", 9)]]
    for number, name in enumerate(names):
        put_ids(f"sink/{name}", number)
    log_batch("0", names[3], root=root)  # The compaction no longer has it.
    log_batch("1.compact", names[0], root=root)
    log_batch("2", names[2], root=root)
    put("sink/_spark_metadata/.3.tmp", "v1\n{")
    assert read("sink") == read("sink/day=*") == [0, 2]
    assert read("sink/day=c d") == [2]
    assert read(f"sink/*/*.{extension}") == read([f"sink/{name}" for name in names]) == [0, 1, 2, 3]


def test_a_sink_that_lacks_a_file_or_a_batch_is_refused(read):
    for number in range(3):
        put_ids(f"sink/day={number}/a.parquet", number)
        log_batch(str(number), f"day={number}/a.parquet")
    shutil.rmtree("sink/day=1")
    with pytest.raises(Error, match=r"day=1/a.parquet is missing, though sink/_spark_metadata lists it"):
        read("sink")
    assert read("sink/day=2") == [2]
    log_batch("3", "day=1/a.parquet", action="delete")
    assert read("sink") == [0, 2]
    put("sink/_spark_metadata/3", "v1\n{")
    with pytest.raises(Error, match="_spark_metadata/3 should list the committed files"):
        read("sink")
    os.remove("sink/_spark_metadata/1")
    with pytest.raises(Error, match="lacks batch 1"):
        read("sink")


@each_format
def test_the_markers_of_databricks_decide(read, extension):
    def part(transaction, attempt, id_):
        name = f"part-00000-tid-{transaction}-aa-{attempt}-1-c000.{extension}"
        put_ids(f"t/day=1/{name}", id_)
        return name

    def commit(transaction, added, removed=()):
        put(f"t/day=1/_committed_{transaction}", json.dumps({"added": added, "removed": removed}))

    part(1, 0, 10)  # Its markers have expired.
    replaced = part(2, 0, 20)
    commit(2, [replaced])
    part(3, 0, 30)  # A failed attempt at a task.
    current = part(3, 1, 31)
    commit(3, [current], [replaced])
    part(4, 0, 40)
    put("t/day=1/_started_4")
    commit("vacuum5", [], ["_started_1"])
    assert read("t") == read("t/day=1") == [10, 31]
    assert len(read("t/day=1/part-*")) == 5
    os.rename(f"t/day=1/{current}", "elsewhere")
    with pytest.raises(Error, match=f"{current} is missing, though t/day=1/_committed_3 lists it"):
        read("t")
    os.rename("elsewhere", f"t/day=1/renamed.{extension}")
    assert read("t") == [10, 31]


@each_format
def test_temporary_files_of_beam_and_hadoop_are_left_out(read, extension):
    put_ids(f"t/a.{extension}", 1)
    put_ids(f"t/a.{extension}._COPYING_", 1)
    put_ids(f"t/beam-temp-a-0123/u1.a.{extension}", 1)
    assert read("t") == read("t/*") == read(f"t/**/*.{extension}") == [1]
    assert read("t/beam-temp-*") == read("t/*._COPYING_") == [1]


@each_format
def test_a_job_that_has_not_finished_is_refused(read, extension):
    put_ids(f"t/day=1/a.{extension}", 1)
    put_ids(f"t/_temporary/0/day=1/b.{extension}", 2)
    for source in ("t", "t/day=1", "."):
        with pytest.raises(Error, match=r"t has _temporary and no _SUCCESS.*with a glob"):
            ids(source) if source == "." else read(source)
    assert read("t/*") == read("t/day=*") == [1]
    put("t/_SUCCESS")
    assert read("t") == read("t/day=1") == [1]


@pytest.mark.parametrize(
    ("folders", "is_refused"),
    [
        (["base_0000002", "delta_0000001_0000001_0000"], True),
        (["base_2", "delta_3_3"], True),
        (["base_0000002_v0000007", "base_0000005_v0000009"], True),
        (["delta_0000001_0000001_0000", "delete_delta_0000002_0000002_0000"], True),
        (["delta_0000001_0000001_0000", "delta_0000001_0000002"], True),
        (["delta_0000001_0000001_0000", "delta_0000001_0000001_0001", "delta_0000002_0000002_0000"], False),
        (["base_0000002"], False),
        (["base_1", "base_2"], False),
        (["delta_20260101_20260102", "delta_20260102_20260103"], False),
    ],
)
def test_a_transactional_table_of_hive_is_refused_if_its_rows_may_repeat(read, folders, is_refused):
    for folder in folders:
        put_ids(f"t/day=1/{folder}/000000_0.parquet", 1)
    if is_refused:
        with pytest.raises(Error, match=f"day=1 is a transactional table of Hive: {min(folders)} and {max(folders)}"):
            read("t")
    assert len(read("t/day=1/*" if is_refused else "t")) == len(folders)
