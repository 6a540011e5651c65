"""A conversion that is killed at any step leaves the old data or the new, and the same command finishes it."""

import itertools
import os
import shutil
import tempfile
from fnmatch import fnmatch
from functools import partial

import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.converting import contents, convert, files, ids, ids_or_none, parquet, parts_written, rows, tree
from tests.services.killing import emulate_store, kill  # noqa: F401
from tests.services.s3_server import s3  # noqa: F401
from tests.services.stores.marks import with_quick

# ruff: noqa: F811 (fixtures)

SPLIT = {"split": {"train": 0.5, "eval": 0.5}, "split_by": "id"}
DAYS = {"partition_by": "day"}

# The options of the dataset that is there first, and those of the run that is killed.
CASES = {
    "error": (None, {}),
    "ignore": (None, {"mode": "ignore", "compression": "gzip"}),
    "overwrite": (DAYS, {"mode": "overwrite"}),
    "append": ({}, {"mode": "append"}),
    "overwrite-partitions": (DAYS, {"mode": "overwrite-partitions"}),
    "split": (None, SPLIT),
    "split, overwrite": (SPLIT, SPLIT | {"mode": "overwrite"}),
    "split, append": (SPLIT, SPLIT | {"mode": "append"}),
}


@pytest.fixture
def source(tmp_path):
    return parquet(tmp_path / "new.parquet", rows(100, 112, days=["b"]))


def check_globs(output, datasets):
    held = tree(output)
    for prefix in datasets:
        if f"{prefix}_SUCCESS" in held:
            found = {path for path in held if path.startswith(prefix) and fnmatch(path.split("/")[-1], "part-*")}
            shards = seqrecords.load(f"{output}/{prefix}").spec.shards
            assert sorted(path.split("/")[-1] for path in found) == sorted(s.path.split("/")[-1] for s in shards)


def kill_at_steps(kill, source, start, options, steps, store=None, *, always_loads=True):
    """Kills a conversion at each step, and checks the output and a rerun. `start(name)` prepares a new output."""
    options = options | {"shards": 2}
    output = start("whole")
    datasets = ["", *(f"{name}/" for name in options.get("split", ()))]

    def view():
        return [ids_or_none(f"{output}/{prefix}") for prefix in datasets]

    old = view()
    with emulate_store(store):
        convert(source, output, **options)
    new, finished_files = view(), files(output)
    seen = []
    for step in steps:
        output = start(step)
        if (finished := kill(step, source, output, options, store)) is None:
            break
        seen.append(now := view())
        if old[0] is None or not always_loads:  # New splits may appear one at a time.
            assert all(part in (before, after, None) for part, before, after in zip(now, old, new, strict=True)), step
        else:
            assert now in (old, new), step
        check_globs(output, datasets)
        with emulate_store(store), parts_written() as redone:
            convert(source, output, **options)
        assert not finished & set(redone), step
        assert files(output) == finished_files, step
        assert store or "_work" not in tree(output), step
    assert old in seen
    assert new in seen


def copies_of(tmp_path, options, table=None):
    if options is not None:
        convert(table or rows(0, 12), tmp_path / "old", **options)

    def start(name):
        output = tmp_path / f"output-{name}"
        return output if options is None else shutil.copytree(tmp_path / "old", output)

    return start


@pytest.mark.parametrize("case", with_quick(CASES, "error", "split, append"))
def test_a_kill_at_any_step_leaves_old_or_new_and_the_command_finishes(kill, tmp_path, source, case):
    before, options = CASES[case]
    kill_at_steps(kill, source, copies_of(tmp_path, before), options, itertools.count())


@pytest.mark.parametrize(("before", "options"), [({}, SPLIT), (SPLIT, {})])
@pytest.mark.integration
def test_a_change_of_splits_never_loads_as_a_mixture(kill, tmp_path, source, before, options):
    options = options | {"mode": "overwrite"}
    kill_at_steps(kill, source, copies_of(tmp_path, before), options, itertools.count(), always_loads=False)


@pytest.mark.parametrize(
    ("case", "backwards"),
    [
        ("overwrite", True),
        pytest.param("overwrite", False, marks=pytest.mark.integration),
        pytest.param("append", True, marks=pytest.mark.integration),
        pytest.param("split, overwrite", True, marks=pytest.mark.slow),
    ],
)
def test_a_store_that_cannot_replace_a_file_atomically_loses_nothing(kill, tmp_path, source, case, backwards):
    before, options = CASES[case]
    start = copies_of(tmp_path, before)
    kill_at_steps(partial(kill, backwards=backwards), source, start, options, itertools.count(), "hdfs")


@pytest.mark.integration
def test_kills_on_s3_leave_old_or_new_and_no_spool(kill, s3, tmp_path, source, monkeypatch):
    (spools := tmp_path / "spools").mkdir()
    monkeypatch.setenv("TMPDIR", str(spools))
    monkeypatch.setattr(tempfile, "tempdir", str(spools))

    def start(name):
        convert(rows(0, 12), f"{s3}/{name}")
        return f"{s3}/{name}"

    kill_at_steps(kill, source, start, {"mode": "overwrite"}, itertools.count(1, 2))
    assert os.listdir(spools) == []


def killed_after_one_part(kill, source, output, options):
    assert any(kill(step, source, output, options) == {0} for step in range(20))


@pytest.mark.parametrize(
    ("change", "redone"),
    [({"workers": 2}, [1]), ({"compression": "gzip"}, [0, 1]), ("input", [0, 1]), ("shard", [0, 1])],
    ids=str,
)
def test_finished_shards_are_reused_only_if_they_are_still_valid(kill, tmp_path, source, change, redone, capsys):
    output, options = tmp_path / "out", {"shards": 2}
    killed_after_one_part(kill, source, output, options)
    with pytest.raises(Error, match="did not finish"):
        seqrecords.load(output)
    if change == "input":
        parquet(source, rows(112, 124, days=["b"]))
    elif change == "shard":
        next(output.glob("part-*")).write_bytes(b"cut")
    else:
        options |= change
    with parts_written() as written:
        convert(source, output, quiet=False, **options)
    assert sorted(written) == redone
    assert ("Kept 1 shard that an earlier run had finished" in capsys.readouterr().out) == (redone == [1])
    convert(source, tmp_path / "whole", **options)
    assert contents(output) == contents(tmp_path / "whole")


def test_another_command_can_append_after_an_interrupted_commit_of_splits(kill, tmp_path, source):
    start, options = copies_of(tmp_path, SPLIT), SPLIT | {"mode": "append"}
    for step in itertools.count():
        output = start(step)
        assert kill(step, source, output, options) is not None
        if len(ids(output)) == 24:
            break
    assert (output / "train/_spec.json").read_bytes() == (tmp_path / "old/train/_spec.json").read_bytes()
    convert(rows(200, 204), output, **options)
    assert sorted(ids(output)) == [*range(12), *range(100, 112), *range(200, 204)]
    assert not (output / "_work").exists()
    check_globs(output, ["", "train/", "eval/"])
