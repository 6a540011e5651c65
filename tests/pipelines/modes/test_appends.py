"""An append adds each input once, and refuses where it cannot tell whether that is meant."""

import os
import shutil
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqrecords.commands.convert import main
from seqrecords.modes import repeats
from tests.helpers.converting import convert, history, ids, parquet, parts_written, rows, tree
from tests.pipelines.modes.test_repeats import OPAQUE

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def append(source, **options):
    return convert(source, "out", mode="append", **options)


def refused(message, source, **options):
    before = tree("out"), history("out")
    with pytest.raises(Error, match=rf"{message}.*--append-id"):
        append(source, **options)
    assert (tree("out"), history("out")) == before


@pytest.mark.parametrize("mode", ["error", "append", "overwrite", "overwrite-partitions"])
@pytest.mark.parametrize("layout", [{}, SPLIT], ids=["whole", "split"])
def test_only_the_late_file_of_a_folder_is_added(mode, layout, capsys):
    for start in (0, 10):
        parquet(f"table/{start}.parquet", rows(start, start + 10))
    convert("table", "out", mode=mode, partition_by="day", **layout)
    parquet("table/late.parquet", rows(20, 30))
    append("table", quiet=False, **layout)
    printed = capsys.readouterr().out
    assert printed.startswith("Left out 2 files that an earlier write has read.\nWrote 10 rows")
    assert printed.endswith("Removed 0 rows; the dataset has 30.\n")
    before = tree("out"), history("out")
    Path("table/0.parquet").touch()
    with pytest.warns(UserWarning, match="already appended to out; nothing was added"), parts_written() as written:
        append("table", shards=3, **layout)
    assert (written, (tree("out"), history("out")), sorted(ids("out"))) == ([], before, list(range(30)))


def test_shards_of_another_dataset_and_arrow_files_are_known_too():
    convert(rows(0, 4), "theirs")
    with pa.ipc.new_file("in.arrow", rows(4, 8).schema) as writer:
        writer.write(rows(4, 8))
    append("theirs"), append("in.arrow")
    convert(rows(8, 12), "theirs", mode="append")
    append("theirs")
    with pytest.warns(UserWarning, match="already appended"):
        append("in.arrow")
    assert ids("out") == list(range(12))
    seqrecords.compact_shards("theirs")
    refused("a compaction of shards that an earlier write has read", "theirs")


def test_an_id_alone_decides():
    append(pa.table({"id": [1, 2]}), append_id=0)
    refused("the same rows", pa.table({"id": [2, 1]}))
    append(pa.table({"id": [2, 1]}), append_id=1)
    with pytest.warns(UserWarning, match="the id '1' was already appended"), parts_written() as written:
        append(pa.table({"id": [3]}), append_id="1")
    source = parquet("in.parquet", pa.table({"id": [4]}))
    for append_id in ("a", "b"):
        assert main(["--input", source, "--output", "out", "--mode", "append", "--append-id", append_id]) == 0
    assert (written, ids("out")) == ([], [1, 2, 2, 1, 4, 4])


@pytest.mark.parametrize("options", [{"append_id": "a"}, {"mode": "append", "append_id": ""}, {"replace": "day=a"}])
def test_an_option_that_would_have_no_effect_is_refused(options):
    with pytest.raises(UsageError, match=r"--append-id|--replace"):
        convert(rows(0, 4), "out", **options)


def test_a_path_with_other_content_is_a_new_file_but_known_content_under_another_name_is_refused():
    append(parquet("table/0.parquet", rows(0, 3)))
    append(parquet("table/0.parquet", rows(3, 7)))
    shutil.copytree("table", "moved")
    parquet("moved/late.parquet", rows(7, 9))
    refused("a file of another name with the content of moved/0.parquet", "moved")
    refused("the same rows", parquet("other.parquet", rows(3, 7), compression="none"))
    assert ids("out") == list(range(7))


def test_equal_files_of_two_days_are_both_added():
    for day in "ab":
        append(parquet(f"table/day={day}/0.parquet", pa.table({"id": [1]})), partition_by="day")
    assert ids("out") == [1, 1]


def test_a_file_that_was_too_large_for_a_checksum_is_never_guessed_at(monkeypatch):
    monkeypatch.setattr(repeats, "_MAX_LOCAL_BYTES", 10)
    append(source := parquet("in.parquet", pa.table({"id": [1, 2]}), **OPAQUE))
    with pytest.warns(UserWarning, match="already appended"):
        append(source)
    os.utime(parquet(source, pa.table({"id": [3, 4]}), **OPAQUE), (1, 1))
    refused("too large to have been compared", source)


def shift(table, by=100):
    return table.set_column(0, "id", pa.compute.add(table["id"], by))


def test_known_files_with_another_transform_or_other_columns_are_refused():
    source = parquet("in.parquet", rows(0, 4))
    append(source, transform=partial(shift, by=10), nullable="day")
    for transform in (None, shift, partial(shift, by=20), lambda table: table):
        refused("with another transform or other columns", source, transform=transform)
    refused("with another transform or other columns", source, transform=partial(shift, by=10), columns=["id"])
    with pytest.warns(UserWarning, match="already appended"):
        append(source, transform=partial(shift, by=10), columns=["id", "frames", "day"])
    append(source, transform=shift, append_id="shifted")
    assert ids("out") == [10, 11, 12, 13, 100, 101, 102, 103]


@pytest.mark.parametrize("how", ["dropped", "replaced"])
def test_files_whose_rows_are_all_gone_are_refused(how):
    first, second = parquet("table/0.parquet", rows(0, 2, days="a")), parquet("table/1.parquet", rows(2, 4))
    convert("table", "out", partition_by="day", shape={"frames": (None, 2)})
    seqrecords.compact_shards("out")
    if how == "dropped":
        seqrecords.drop_partitions("out", where="day=a")
    else:
        convert(rows(4, 6, days="a"), "out", mode="overwrite-partitions")
    refused("their rows were dropped or replaced since", first)
    for source in (second, "table"):
        with pytest.warns(UserWarning, match="already appended"):
            append(source)


@pytest.mark.filterwarnings("error")
def test_no_rows_are_never_a_repeat():
    convert(rows(0, 4), "out")
    for source in [rows(0, 0), parquet("in.parquet", rows(0, 0))] * 2:
        append(source), append(source, append_id="today")
    append(rows(4, 8), append_id="today")
    assert (ids("out"), len(history("out"))) == (list(range(8)), 2)


def test_an_overwrite_forgets_earlier_writes_unless_it_converts_them_in_place():
    append(source := parquet("in.parquet", rows(0, 4)), append_id=1)
    convert("out", "out", mode="overwrite", partition_by="day")
    with pytest.warns(UserWarning, match="already appended"):
        append(source)
    convert(rows(4, 8), "out", mode="overwrite")
    append(source), append(rows(8, 12), append_id=1)
    assert sorted(ids("out")) == list(range(12))


def test_a_file_is_still_known_after_widen():
    append(source := parquet("in.parquet", pa.table({"x": pa.array([0.1], pa.float32())})))
    append(pa.table({"x": [0.2], "new": ["y"]}), widen=True)
    with pytest.warns(UserWarning, match="already appended"), parts_written() as written:
        assert append(source).rows == 2
    assert written == []
