"""A history, kept shards, pins and resume states of version 2 that a release saved still work.

tests/golden/history/records is the result of `write_dataset`. Its pin.json is the spec after the two appends, and
pinned_state.json is a state of `pinned_batches`. tests/golden/states/states_v2.json has a state of version 2 for each
source and run of states.json.
"""

import json
import os
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands import verify
from tests import test_golden_states as states
from tests.helpers.converting import contents, convert, history, ids, parquet, rows, tree
from tests.helpers.training import ids_of

GOLDEN = Path(__file__).parent / "golden/history"
WRITTEN_SECONDS = 1_790_000_000
DAY_SECONDS = 86400
PINNED_IDS = [0, 2, 1, 3, 4, 6, 5, 7]


def table(start, weight_type, days="ab"):
    return rows(start, start + 4, days).append_column("weight", pa.array([0.1] * 4, weight_type))


def write_dataset(output):
    """Returns the pin."""
    convert(table(0, pa.float32()), output, mode="append", partition_by="day", keep="7d", note="the first day")
    pin = convert(table(4, pa.float32()), output, mode="append")
    seqrecords.compact_shards(output)
    convert(table(8, pa.float64(), "c"), output, mode="overwrite-partitions", widen=True)
    seqrecords.drop_partitions(output, where="day<b")
    return pin


def pinned_batches(**options):
    return seqrecords.load(GOLDEN / "records", spec=GOLDEN / "pin.json").shuffle(7).batches(2, **options)


@pytest.fixture(autouse=True)
def at_the_time_of_writing(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: WRITTEN_SECONDS)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(GOLDEN / "records", tmp_path / "records")


def test_the_dataset_its_pin_and_its_history_open():
    assert ids(GOLDEN / "records") == [1, 3, 5, 7, 8, 9, 10, 11]
    assert ids(GOLDEN / "records", spec=GOLDEN / "pin.json") == PINNED_IDS
    assert verify.main([str(GOLDEN / "records")]) == 0
    stored = json.loads((GOLDEN / "records/_history.json").read_text())["commits"]
    assert history(GOLDEN / "records") == [entry | {"number": i, "bad_rows": 0} for i, entry in enumerate(stored, 1)]


def test_a_pinned_state_resumes_on_kept_shards():
    saved = json.loads((GOLDEN / "pinned_state.json").read_text())
    assert ids_of(pinned_batches(start=saved["state"])) == saved["ids"][1:]


def test_the_same_commands_give_the_golden_bytes(tmp_path):
    def commits(folder):
        return [entry | {"version": None, "specs": None} for entry in history(folder)]

    assert write_dataset(tmp_path).to_json() == (GOLDEN / "pin.json").read_text()
    assert [file for file in contents(tmp_path) if file[0] != "_parser.py"] == contents(GOLDEN / "records")
    assert commits(tmp_path) == commits(GOLDEN / "records")


def test_an_append_is_refused_if_the_history_names_its_folder_as_read(copy, tmp_path):
    """That history has no list of files, so only their times tell."""
    file = copy / "_history.json"
    file.write_text(file.read_text().replace('"a table in memory"', json.dumps(str(tmp_path / "table"))))
    old, new = (parquet(tmp_path / f"table/{start}.parquet", table(start, pa.float64())) for start in (20, 30))
    os.utime(old, (WRITTEN_SECONDS - 10,) * 2), os.utime(new, (WRITTEN_SECONDS + 10,) * 2)
    with pytest.raises(Error, match=r"probably with .*20\.parquet.*--append-id"):
        convert(tmp_path / "table", copy, mode="append")
    assert convert(new, copy, mode="append").rows == 12


@pytest.mark.parametrize(
    ("old", "new"), [("{", ""), ('"rows": 4', '"rows": "4"'), ("604800.0", "NaN"), ('"time": "', '"time": "x')]
)
def test_a_damaged_history_stops_writers_but_not_readers(copy, old, new):
    file = copy / "_history.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(Error, match=r"_history\.json is damaged"):
        convert(table(12, pa.float64()), copy, mode="append")
    assert (tree(copy), ids(copy, spec=GOLDEN / "pin.json")) == (tree(GOLDEN / "records"), PINNED_IDS)
    file.unlink()
    assert convert(table(12, pa.float64()), copy, mode="append").rows == 12


def test_a_later_write_continues_the_history_and_keeps_shards_until_they_expire(copy, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: WRITTEN_SECONDS + 6 * DAY_SECONDS)
    convert(table(12, pa.float64()), copy, mode="overwrite")
    assert ids(copy, spec=GOLDEN / "pin.json") == PINNED_IDS
    assert history(copy)[:-1] == history(GOLDEN / "records")
    monkeypatch.setattr(time, "time", lambda: WRITTEN_SECONDS + 8 * DAY_SECONDS)
    seqrecords.compact_shards(copy)
    assert len(list(copy.glob("_kept/*"))) == 2


@pytest.mark.parametrize("source", states.SOURCES)
def test_a_state_of_version_2_resumes_in_the_saved_order_and_only_on_its_data(source):
    orders = json.loads((states.GOLDEN / "states.json").read_text())[source]
    saved = json.loads((states.GOLDEN / "states_v2.json").read_text())[source]
    for run, state in saved.items():
        assert ids_of(states.batches_of(source, run, start=state)) == orders[run]["ids"][states.STEP :]
    for other in states.SOURCES.keys() - {source}:
        with pytest.raises(Error, match="the data has changed"):
            states.batches_of(other, "shuffled", start=saved["shuffled"])
