"""A log of version 1 still opens, and so do the folders that a kill left half committed before there was a log.

tests/golden/log is the result of `write_dataset`, with the lease of a write that never ended. In tests/golden/stopped,
the days a and b of 12 rows were written with --keep, and then a run that replaced day b was killed.
"""

import shutil
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands import clean, verify
from tests.helpers.converting import assert_globs_are_right, convert, history, ids, rows
from tests.test_golden_appends import same_input_everywhere  # noqa: F401
from tests.test_golden_history import WRITTEN_SECONDS

GOLDEN = Path(__file__).parents[2] / "golden"
SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}
NEW_DAY_B = [*range(0, 12, 2), *range(100, 106)]


@pytest.fixture(autouse=True)
def at_the_time_of_writing(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: WRITTEN_SECONDS)


def unchanged(table):
    return table


def write_dataset(output):
    convert("input/first.parquet", output, partition_by="day", keep="7d", transform=unchanged)
    convert(rows(100, 104), output, mode="append", append_id="batch 1")
    seqrecords.compact_shards(output)
    seqrecords.drop_partitions(output, where="day=a")


def test_the_versions_and_the_history_open():
    first = pq.read_table("input/first.parquet")["id"].to_pylist()
    versions = [sorted(ids(GOLDEN / "log", version=version)) for version in (1, 2, 3, 4)]
    everything = [*first, 100, 101, 102, 103]
    assert versions == [first, everything, everything, [i for i in everything if i % 2]]
    assert [entry["command"].split()[0] for entry in history(GOLDEN / "log")] == ["convert"] * 2 + ["compact", "drop"]
    assert verify.main([str(GOLDEN / "log")]) == 0


@pytest.mark.filterwarnings("ignore:.*has no _SUCCESS")
def test_what_it_has_read_is_still_known(capsys):
    output = shutil.copytree(GOLDEN / "log", Path("output"))
    with pytest.warns(UserWarning, match="this input was already appended"):
        convert("input/first.parquet", output, mode="append", transform=unchanged)
    with pytest.warns(UserWarning, match="the id 'batch 1' was already appended"):
        convert(rows(200, 204), output, mode="append", append_id="batch 1")
    with pytest.raises(Error, match="the same rows"):
        convert(rows(100, 104), output, mode="append")
    assert clean.main([str(output)]) == 0
    assert "Shut out 1 unfinished write" in capsys.readouterr().out
    assert (len(history(output)), (output / "_SUCCESS").exists()) == (4, True)


@pytest.mark.parametrize(
    ("name", "commits", "expected"),
    [("before_commit", 1, list(range(12))), ("after_commit", 2, NEW_DAY_B), ("after_journal", 2, NEW_DAY_B)],
)
def test_a_half_committed_folder_opens_and_takes_an_append(name, commits, expected):
    output = shutil.copytree(GOLDEN / "stopped" / name, Path("output"))
    options, pin = (SPLIT, "splits_pin.json") if name == "after_journal" else ({}, "pin.json")
    before = history(output)
    assert (len(before), sorted(ids(output)), sorted(ids(output, version=commits))) == (commits, expected, expected)
    convert(rows(200, 204), output, mode="append", **options)
    assert sorted(ids(output)) == [*expected, 200, 201, 202, 203]
    assert sorted(ids(output, version=commits)) == expected
    assert sorted(ids(output, spec=GOLDEN / "stopped" / pin)) == list(range(12))
    assert history(output)[:-1] == before
    assert {"_SUCCESS", "_work", "_history.json"} & {path.name for path in output.iterdir()} == {"_SUCCESS"}
    assert_globs_are_right(output)


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_split_loads_from_the_journal_if_a_failed_upload_emptied_its_spec(split):
    """Earlier releases wrote to Azure with pyarrow, which empties a file before it uploads the new content."""
    output = shutil.copytree(GOLDEN / "stopped/after_journal", Path("output"))
    expected = ids(output), ids(output / split)
    (output / split / "_spec.json").write_bytes(b"")
    assert (ids(output), ids(output / split)) == expected
