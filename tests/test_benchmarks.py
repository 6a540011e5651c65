"""The benchmarks still run, and their own check of the values still works. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from benchmarks import values


def test_a_small_run_checks_every_contenders_values(tmp_path):
    flags = "write read driver --workloads clicks --scale 0.002 --repeats 1 --no-peers --data"
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *flags.split(), tmp_path], cwd=Path(__file__).parents[1], check=True
    )
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert [section["suite"] for section in sections] == ["write", "read", "driver"]
    assert all(outcome["samples"] for section in sections for outcome in section["outcomes"].values())


@pytest.mark.parametrize(
    "wrong", [{"x": [[1, 9], [2, 3]]}, {"x": [[1, 0, 0], [2, 3, 0]]}, {"x.mask": [[1, 1], [1, 1]]}]
)
def test_other_padding_is_a_mismatch(wrong):
    wanted = values.leaves(pa.table({"x": [[1], [2, 3]]}))
    batch = {"x": [[1, 0], [2, 3]], "x.mask": [[True, False], [True, True]]}
    values.compare_padded([batch], wanted, 2, masks=True)
    with pytest.raises(values.Mismatch):
        values.compare_padded([batch | wrong], wanted, 2, masks=True)


@pytest.mark.parametrize("wrong", [[[1.0], [2.0, 3.5]], [[1.0, 2.0], [3.0]], [[1.0]], [[1.0], [2.0, 3.0, None]]])
def test_other_values_are_a_mismatch(wrong):
    with pytest.raises(values.Mismatch):
        values.compare(values.leaves(pa.table({"x": wrong})), values.leaves(pa.table({"x": [[1.0], [2.0, 3.0]]})))
