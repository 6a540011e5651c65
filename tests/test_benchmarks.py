"""The benchmarks still run, and their own check of the values still works. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from benchmarks import values, workloads
from benchmarks.contenders.formats import arrow_file


def run_benchmarks(flags, folder):
    """Returns the sections of the results, and the output. A contender with wrong values fails the run."""
    command = [sys.executable, "-m", "benchmarks", *flags.split(), "--repeats", "1", "--no-peers", "--data", folder]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    return json.loads((folder / "results.json").read_text()), output


@pytest.mark.integration
def test_a_small_run_checks_every_contenders_values(tmp_path):
    sections, _ = run_benchmarks("write read driver formats --workloads clicks --scale 0.002", tmp_path)
    assert [section["suite"] for section in sections] == ["write", "read", "driver", "formats"]
    assert all(outcome["samples"] for section in sections for outcome in section["outcomes"].values())


@pytest.mark.slow
def test_the_headline_is_the_table_of_the_docs(tmp_path):
    def cells(text):
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]

    _, output = run_benchmarks("--workloads deep --scale 0.004", tmp_path)
    printed, documented = cells(output), cells((Path(__file__).parents[1] / "docs/performance.md").read_text())
    assert documented[0][1:] == [f"`{name}`" for name in workloads.WORKLOADS]
    assert [row[0] for row in printed] == [row[0] for row in documented[: len(printed)]]
    assert [row[0] for row in printed if "-" in row] == ["Shuffled NumPy, over LitData"]


@pytest.mark.slow
def test_a_small_run_of_the_wait_suite_has_a_value_for_every_figure(tmp_path):
    sections, _ = run_benchmarks("wait --workloads frames --scale 0.02", tmp_path)
    assert {"frames in torch", "frames, copied"} <= {section["workload"] for section in sections}
    assert all(figure["values"] for section in sections for figure in section["figures"])


@pytest.mark.parametrize("workload", workloads.WORKLOADS)
def test_the_peers_batches_have_the_values_of_the_source(tmp_path, workload):
    source = str(workloads.table(tmp_path, workload, 0.01))
    for case in ("shuffled", "listed"):
        arrow_file.trial(source, str(tmp_path / "arrow"), case).check()


def test_rows_in_order_are_not_shuffled():
    wanted = values.leaves(pa.table({"id": range(200)}))
    values.compare_shuffled(wanted.take(np.random.default_rng(0).permutation(200)), wanted)
    with pytest.raises(values.Mismatch, match="not shuffled"):
        values.compare_shuffled(wanted, wanted)


def test_a_check_in_parts_reaches_the_last_row(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "PART_BYTES", 1)
    source = str(workloads.table(tmp_path, "frames", 0.001))
    right = values.expected(source, float32=False)
    wrong = pa.concat_tables([right[:-1], right[:1]])
    values.compare_in_parts(lambda start, stop: right[start:stop], len(right), source, float32=False)
    for table, count in [(wrong, len(right)), (right, len(right) + 1)]:
        with pytest.raises(values.Mismatch):
            values.compare_in_parts(lambda start, stop, table=table: table[start:stop], count, source, float32=False)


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
