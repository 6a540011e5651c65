"""Datasets that a release appended to still open, and still recognize the appends that they hold.

tests/golden/appends has the input, and one dataset for each key of HISTORIES. It also has two copies of `splits` whose
last append was stopped: `before_commit` before it wrote its journal, and `after_journal` just after that.
"""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.commands import verify
from tests.helpers.converting import convert, ids, tree, without_parsers

GOLDEN = Path(__file__).parent / "golden/appends"
MODIFIED_NS = 1_700_000_000 * 10**9
SPLIT = {"split": {"train": 0.75, "eval": 0.25}, "split_by": "id"}

# Each append is its source and options. None is input/memory.parquet as a Table in memory.
HISTORIES = {
    "plain": [("input/first.parquet", {}), ("input/days", {}), (None, {})],
    "columns": [(["input/days", "input/first.parquet"], {"columns": ["frames", "id"]})],
    "splits": [("input/first.parquet", SPLIT | {"partition_by": "day"}), (None, SPLIT), ("input/days", SPLIT)],
}

histories = pytest.mark.parametrize("name", HISTORIES)


@pytest.fixture(autouse=True)
def same_input_everywhere(tmp_path, monkeypatch):
    """An append's digests include the paths and times of its files. Relative paths are the same on every machine."""
    shutil.copytree(GOLDEN / "input", tmp_path / "input")
    for file in (tmp_path / "input").rglob("*.parquet"):
        os.utime(file, ns=(MODIFIED_NS, MODIFIED_NS))
    monkeypatch.chdir(tmp_path)

    def keeping_input_relative(function):
        return lambda path, **options: path if str(path).startswith("input") else function(path, **options)

    monkeypatch.setattr(os.path, "abspath", keeping_input_relative(os.path.abspath))
    monkeypatch.setattr(os.path, "realpath", keeping_input_relative(os.path.realpath))


def append(source, options, output):
    convert(source or pq.read_table("input/memory.parquet"), output, mode="append", **options)


def assert_same_dataset(written, golden):
    """The golden specs also have a digest of the sizes and times of each append's files, which is no longer written."""
    files, golden_files = tree(written), tree(golden)
    for path in [path for path in golden_files if path.endswith("_spec.json")]:
        spec, golden_spec = json.loads(files.pop(path)), json.loads(golden_files.pop(path))
        appends, golden_appends = spec.pop("appends"), golden_spec.pop("appends")
        assert (spec, appends[-1]) == (golden_spec, golden_appends[-1])
        assert [digest for digest in golden_appends if digest in appends] == appends
    assert without_parsers(files) == golden_files


@histories
def test_the_dataset_has_the_golden_rows_in_the_golden_order(name):
    assert seqrecords.load(GOLDEN / name).to_arrow().equals(pq.read_table(GOLDEN / f"{name}.parquet"))
    assert verify.main([str(GOLDEN / name)]) == 0


@histories
def test_the_same_appends_give_the_golden_bytes(name):
    for source, options in HISTORIES[name]:
        append(source, options, "output")
    assert_same_dataset("output", GOLDEN / name)


@histories
@pytest.mark.parametrize("touched", [False, True])
def test_each_stored_append_is_recognized_as_a_repeat(name, touched):
    shutil.copytree(GOLDEN / name, "output")
    if touched:
        for file in Path("input").rglob("*.parquet"):
            file.touch()
    for source, options in HISTORIES[name]:
        in_memory = pytest.raises(Error, match="the same rows")
        with pytest.warns(UserWarning, match="already appended") if source else in_memory:
            append(source, options, "output")
    assert without_parsers(tree("output")) == tree(GOLDEN / name)


@pytest.mark.parametrize(("name", "rows"), [("before_commit", 24), ("after_journal", 40)])
def test_a_stopped_append_opens_and_can_be_finished(name, rows):
    assert sorted(ids(GOLDEN / name)) == list(range(rows))
    shutil.copytree(GOLDEN / name, "output")
    append(*HISTORIES["splits"][-1], "output")
    assert_same_dataset("output", GOLDEN / "splits")
