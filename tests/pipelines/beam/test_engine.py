"""--engine beam on this machine."""

import os
import pickle
import sys

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqrecords
from seqrecords.beam.runners import configure_runner
from seqrecords.commands.convert import main
from seqrecords.tasks.inputs import TableFragment
from seqrecords.tasks.plan import Part
from tests.helpers.libraries import old_worker
from tests.services.beam_pipelines import (
    counters,
    own_transform,  # noqa: F401
)


@pytest.fixture
def source(tmp_path):
    table = pa.table({"id": range(60), "x": [[1e300 if i == 41 else 0.1] for i in range(60)]})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=10)
    return tmp_path / "in.parquet"


def convert(source, *flags):
    return main(["--input", str(source), "--output", str(source.parent / "out"), "--engine", "beam", *flags])


def test_rows_and_bytes_are_metrics(source, monkeypatch, capsys, caplog):
    results, run = [], beam.Pipeline.run
    monkeypatch.setattr(beam.Pipeline, "run", lambda self: results.append(run(self)) or results[-1])
    assert convert(source, "--shards", "6", "--workers", "2") == 0
    data = seqrecords.load(source.parent / "out")
    assert data.to_arrow() == pq.read_table(source)
    size = sum(shard.bytes for shard in data.spec.shards)
    assert counters(*results) == {"rows_read": 60, "rows_written": 60, "bytes_written": size, "shards_written": 6}
    assert "Wrote 60 rows" in capsys.readouterr().out
    assert not caplog.records


@pytest.mark.parametrize("flags", [[], ["--runner", "DirectRunner"]], ids=str)
def test_the_default_runner_needs_no_download_and_gets_the_worker_count(flags):
    runner, options = configure_runner(flags, 3)
    assert type(runner).__name__ == "FnApiRunner"
    assert options.get_all_options()["direct_num_workers"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--direct_num_worker=2"], "unrecognized arguments: --direct_num_worker=2; is it --direct_num_workers?"),
        (["--shard", "2"], "unrecognized arguments: --shard 2"),
        (["--direct_num_workers", "two"], "invalid int value"),
        (["--runner", "Datafow"], "Unexpected pipeline runner"),
        (["--runner", "PrismRunner"], "would download Prism"),
        (["--dry_run", "true"], "need --runner DataflowRunner"),
    ],
)
def test_wrong_flags_stop_it_before_anything_is_written(source, capsys, flags, message):
    assert convert(source, *flags) == 2
    assert message in capsys.readouterr().err
    assert not (source.parent / "out").exists()


@pytest.mark.parametrize("mode", ["in_memory", "multi_threading"])
def test_a_worker_error_has_the_same_message_as_on_the_local_engine(source, capsys, caplog, mode):
    flags = ["--doubles", "float32", "--shards", "6", "--workers", "2"]
    assert convert(source, *flags, "--engine", "local") == 1
    expected = capsys.readouterr().err
    assert "row 41, column x" in expected
    assert convert(source, *flags, "--direct_running_mode", mode) == 1
    assert capsys.readouterr().err == expected
    assert not (source.parent / "out").exists()


@pytest.mark.integration
def test_worker_processes_get_the_transform_and_share_the_tasks(source, own_transform):  # noqa: F811
    flags = ["--shards", "6", "--workers", "2", "--direct_running_mode=multi_processing"]
    assert convert(source, "--transform", own_transform, *flags) == 0
    table = seqrecords.load(source.parent / "out").to_arrow()
    assert table["twice"].to_pylist() == list(range(0, 120, 2))
    shares = {each["values"]: each["counts"] for each in table["process"].value_counts().to_pylist()}
    assert list(shares.values()) == [30, 30]
    assert os.getpid() not in shares


@pytest.mark.integration
def test_worker_processes_with_old_libraries_name_them(source, tmp_path, monkeypatch, capsys):
    folder, message = old_worker(tmp_path / "old")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    assert convert(source, "--workers", "1", "--direct_running_mode=multi_processing") == 1
    assert f"a worker cannot import seqrecords: the Python {sys.executable} {message}" in capsys.readouterr().err


def test_a_table_in_memory_with_a_lambda(tmp_path):
    table = pa.table({"id": range(10), "other": range(10)})
    seqrecords.to_records(table, tmp_path, engine="beam", shards=3, transform=lambda rows: rows.select(["id"]))
    assert seqrecords.load(tmp_path).to_arrow() == table.select(["id"])


def test_a_task_carries_only_its_own_rows():
    task = (Part(0, (TableFragment(pa.record_batch({"id": range(100_000)})).slice(50, 60),)),)
    assert len(pickle.dumps(task)) < 1000
    assert pickle.loads(pickle.dumps(task)) == task
