"""A drop, a compaction or a write with --keep that is killed at any step loses no row, no pin and no history."""

import itertools
import shutil

import pytest

import seqrecords
from tests.helpers.converting import assert_globs_are_right, contents, convert, history, ids, parquet, rows
from tests.services.killing import kill, run_command  # noqa: F401
from tests.services.stores.marks import with_quick

# ruff: noqa: F811 (fixtures)

pytestmark = pytest.mark.filterwarnings("ignore:no partition")

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}
DAYS = {"partition_by": "day"}
KEEP = {"keep": "1d"}

# The options of the dataset that is there first, the command that is killed, and its options.
CASES = {
    "drop": (DAYS, "drop", {"where": "day=a"}),
    "drop, splits, keep": (DAYS | SPLIT, "drop", {"where": "day=a"} | KEEP),
    "compact, keep": (DAYS | {"shards": 2}, "compact", KEEP),
    "compact, splits": (SPLIT | {"shards": 2, "compression": "gzip"}, "compact", {}),
    "overwrite-partitions, keep": (DAYS, "convert", {"mode": "overwrite-partitions"} | KEEP),
}


def commits(folder):
    return [
        {name: value for name, value in entry.items() if name not in ("time", "specs")} for entry in history(folder)
    ]


@pytest.mark.parametrize("case", with_quick(CASES, "compact, keep"))
def test_a_kill_at_any_step_leaves_old_or_new_and_the_command_finishes(kill, tmp_path, case):
    before, command, options = CASES[case]
    if command == "convert":
        command = parquet(tmp_path / "new.parquet", rows(100, 104, days="b"))
    pin = convert(rows(0, 12), tmp_path / "old", **before)
    run_command(command, shutil.copytree(tmp_path / "old", tmp_path / "new"), options)

    def view(folder):
        return ids(folder), len(seqrecords.load(folder).spec.shards), commits(folder)

    old, new = view(tmp_path / "old"), view(tmp_path / "new")
    seen = []
    for step in itertools.count():
        output = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        reader = seqrecords.load(output)
        if kill(step, command, output, options) is None:
            break
        seen.append(view(output))
        assert seen[-1] in (old, new), step
        assert_globs_are_right(output)
        if "keep" in options:
            assert reader.to_arrow()["id"].to_pylist() == ids(output, spec=pin) == old[0], step
        run_command(command, output, options)
        assert (contents(output), commits(output)) == (contents(tmp_path / "new"), new[2]), step
    assert old in seen
    assert new in seen
