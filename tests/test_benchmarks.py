"""The benchmarks still run, and their own check of the values still works. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from benchmarks import report, values, workloads
from benchmarks.contenders.formats import arrow_file, cases, row_blobs
from benchmarks.results import Section
from benchmarks.settings import Settings


def test_a_small_run_checks_every_contenders_values(tmp_path):
    flags = "write read driver formats --workloads clicks --scale 0.002 --repeats 1 --no-peers --data"
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *flags.split(), tmp_path], cwd=Path(__file__).parents[1], check=True
    )
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert [section["suite"] for section in sections] == ["write", "read", "driver", "formats"]
    assert all(outcome["samples"] for section in sections for outcome in section["outcomes"].values())


@pytest.mark.slow
def test_a_small_run_of_the_wait_suite_has_a_value_for_every_figure(tmp_path):
    flags = "wait --workloads frames --scale 0.02 --repeats 1 --no-peers --data"
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *flags.split(), tmp_path], cwd=Path(__file__).parents[1], check=True
    )
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert {"frames in torch", "frames, copied"} <= {section["workload"] for section in sections}
    assert all(figure["values"] for section in sections for figure in section["figures"])


def test_results_are_added_only_to_those_of_the_same_conditions(tmp_path):
    path, settings = tmp_path / "results.json", Settings(tmp_path, tmp_path, (), 1, 3, False, None, (), ())
    for suite, method in [("write", "old"), ("read", "old"), ("write", "new")]:
        report.save(path, Section(suite, "frames", method, {}, []), settings)
    sections = report.earlier_sections(path, 1, 3)
    assert [(each["suite"], each["method"]) for each in sections] == [("write", "new"), ("read", "old")]
    with pytest.raises(ValueError, match="it has repeats 3, and this run has 5"):
        report.earlier_sections(path, 1, 5)


@pytest.mark.parametrize("workload", workloads.WORKLOADS)
def test_the_peers_batches_and_blobs_have_the_values_of_the_source(tmp_path, workload):
    source = str(workloads.table(tmp_path, workload, 0.01))
    for case in ("shuffled", "listed"):
        arrow_file.trial(source, str(tmp_path / "arrow"), case).check()
    table = cases.source_table(source)
    blobs, decode = row_blobs.encode(table)
    assert decode(blobs[::-3], None).equals(table[::-3])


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
