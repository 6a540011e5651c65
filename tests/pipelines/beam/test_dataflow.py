"""Jobs for Dataflow: what is staged, that it runs on workers without seqrecords installed, and what is refused."""

import json
import os
import re
import zipfile
from functools import partial
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions
from apache_beam.runners.runner import create_runner

import seqrecords
from readers.storage.locations import locate
from seqcodecs import Error, _native
from seqcodecs.libraries import oldest_versions
from seqrecords.beam import ReadRecords, WriteRecords
from seqrecords.beam.runners import stage_package
from seqrecords.remote.errors import from_text
from tests.helpers.shuffle.plain import in_order
from tests.services import dataflow
from tests.services.beam_pipelines import own_transform  # noqa: F401
from tests.services.stores.samples import parquet_bytes
from tests.services.stores.servers import new_place

# ruff: noqa: F811 (fixtures are imported by name)

TABLE = pa.table({"id": range(40), "x": [[[0.1 * i], None] for i in range(40)]})


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    with dataflow.loopback_only(), dataflow.service() as server:
        server.staging = tmp_path / "staging"
        server.staging.mkdir()
        server.flags = dataflow.flags(server.staging, server.server_port)
        yield server


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    worker = dataflow.Worker(tmp_path_factory.mktemp("worker"))
    assert "No module named 'seqcodecs'" in worker.python("-c", "import seqcodecs").stderr
    return worker


@pytest.fixture
def gs():
    return new_place("gcs")


@pytest.fixture
def source(gs):
    (gs / "in.parquet").write(parquet_bytes(TABLE, row_group_size=10))
    return gs / "in.parquet"


@pytest.mark.integration
def test_the_local_runner_writes_to_dataflows_store(gs, source):
    seqrecords.to_records(source, gs / "first", engine="beam", shards=2)
    assert seqrecords.load(gs / "first").to_arrow() == TABLE
    with beam.Pipeline("FnApiRunner") as pipeline:
        pipeline | ReadRecords(gs / "first") | WriteRecords(gs / "second", shards=3)
    assert seqrecords.load(gs / "second").to_arrow().sort_by("id") == TABLE


@pytest.mark.integration
def test_a_conversion_is_submitted_and_runs_on_what_it_staged(gs, source, service, worker, own_transform):
    service.run = lambda: worker.run(service.staging) or "JOB_STATE_DONE"
    options = {"shards": 4, "workers": 7, "transform": own_transform}
    seqrecords.to_records(source, gs / "out", engine="beam", beam_options=service.flags, **options)
    table = seqrecords.load(gs / "out").to_arrow()
    assert table.select(["id", "x"]) == TABLE
    assert table["twice"].to_pylist() == list(range(0, 80, 2))
    assert os.getpid() not in table["process"].to_pylist()
    bounds = worker.python("-c", "from seqcodecs.libraries import *; print(oldest_versions())").stdout
    assert bounds == f"{oldest_versions()}\n"
    (job,) = service.jobs
    (pool,) = job["environment"]["workerPools"]
    assert pool["autoscalingSettings"]["maxNumWorkers"] == 7
    (wheel,) = service.staging.glob("seqrecords-*.whl")
    assert wheel.name in [package["name"] for package in pool["packages"]]


def test_an_analysis_returns_its_counts_through_the_temporary_folder(source, service, tmp_path):
    service.run = lambda: dataflow.run_here(service.staging) or "JOB_STATE_DONE"
    fit = partial(seqrecords.fit_preprocessor, vocabulary="id", standardize="x")
    assert fit(source, engine="beam", beam_options=service.flags) == fit(source)
    assert len(service.jobs) == 1
    assert not [path for path in service.staging.glob("seqrecords-*") if path.is_dir()]
    with pytest.raises(Error, match="leave out --dry_run"):
        fit(source, engine="beam", beam_options=[*service.flags, "--dry_run=true"])
    pq.write_table(TABLE, tmp_path / "local.parquet")
    with pytest.raises(Error, match="where Dataflow's workers cannot reach it"):
        fit(tmp_path / "local.parquet", engine="beam", beam_options=service.flags)


@pytest.mark.integration
def test_a_users_pipeline_stages_the_same_wheel_from_a_checkout_or_an_installed_wheel(gs, service, worker, tmp_path):
    seqrecords.to_records(TABLE, gs / "in", shards=2)
    template = [*service.flags, f"--template_location={tmp_path / 'template'}"]
    with beam.Pipeline(argv=template) as pipeline:
        pipeline | ReadRecords(gs / "in") | WriteRecords(gs / "out", shards=3)
    assert json.loads((tmp_path / "template").read_text())["type"] == "JOB_TYPE_BATCH"
    assert not service.jobs
    assert not locate([gs / "out"])[0].exists()

    again = tmp_path / "again"
    again.mkdir()
    flags = [*template, f"--staging_location={again}"]
    worker.run(
        service.staging,
        then=f"""
import apache_beam as beam, seqrecords.beam
with beam.Pipeline(argv={flags!r}) as pipeline:
    pipeline | seqrecords.beam.ReadRecords({str(gs / "in")!r})
""",
    )
    assert seqrecords.load(gs / "out").to_arrow().sort_by("id") == TABLE
    first, second = ({path.name: path.read_bytes() for path in each.glob("*.whl")} for each in (service.staging, again))
    assert first == second
    assert sorted(name.partition("-")[0] for name in first) == ["isal", "seqrecords"]


def test_a_template_writes_nothing_until_it_runs_and_then_commits(gs, source, service, tmp_path):
    flags = [*service.flags, f"--template_location={tmp_path / 'template'}"]
    seqrecords.to_records(source, gs / "out", engine="beam", beam_options=flags, shards=4)
    assert not service.jobs
    assert not locate([gs / "out"])[0].exists()
    dataflow.run_here(service.staging)
    assert seqrecords.load(gs / "out").to_arrow() == TABLE


@pytest.mark.integration
def test_a_template_shuffles(gs, source, service, tmp_path):
    flags = [*service.flags, f"--template_location={tmp_path / 'template'}"]
    seqrecords.to_records(source, gs / "out", engine="beam", beam_options=flags, shards=4, shuffle=1)
    dataflow.run_here(service.staging)
    assert seqrecords.load(gs / "out").to_arrow() == TABLE.take(in_order(range(40), 1))


def test_a_dry_run_submits_and_writes_nothing(gs, source, service, capsys):
    seqrecords.to_records(source, gs / "out", engine="beam", beam_options=[*service.flags, "--dry_run=true"])
    assert capsys.readouterr().out == f"Built a job, which writes {gs.shown}/out when it runs.\n"
    assert not service.jobs
    assert not locate([gs / "out"])[0].exists()


def test_an_error_in_a_worker_fails_the_job_and_reaches_the_user(gs, source, service):
    service.run = lambda: dataflow.run_here(service.staging)
    with pytest.raises(Error, match=rf"^{source.shown}, row 0, column x: [^\n]*$") as raised:
        seqrecords.to_records(source, gs / "out", engine="beam", beam_options=service.flags, shape={"x": (3, None)})
    (reported,) = service.failures
    assert str(from_text(f"Traceback: {reported}")) == str(raised.value)
    assert not locate([gs / "out"])[0].list()


@pytest.mark.parametrize(
    ("state", "message"), [("JOB_STATE_DONE", "do all workers see"), ("JOB_STATE_CANCELLED", "ended as CANCELLED")]
)
def test_a_job_that_did_not_do_its_tasks_commits_nothing(gs, source, service, state, message):
    service.run = lambda: state
    with pytest.raises(Error, match=message):
        seqrecords.to_records(source, gs / "out", engine="beam", beam_options=service.flags)
    assert not locate([gs / "out/_spec.json"])[0].exists()


def test_local_paths_stop_it_before_anything_is_staged_or_written(gs, source, service, tmp_path):
    pq.write_table(TABLE, tmp_path / "in.parquet")
    for given, output in [(tmp_path / "in.parquet", gs / "out"), (source, tmp_path / "out")]:
        with pytest.raises(Error, match=f"{tmp_path}.* is on this machine"):
            seqrecords.to_records(given, output, engine="beam", beam_options=service.flags)
        assert not locate([output])[0].exists()
    seqrecords.to_records(TABLE, tmp_path / "records")
    with pytest.raises(Error, match=r"records.* is on this machine"):
        beam.Pipeline(argv=service.flags) | ReadRecords(tmp_path / "records")
    with pytest.raises(Error, match="out is on this machine"):
        beam.Pipeline(argv=service.flags) | beam.Create([TABLE]) | WriteRecords(tmp_path / "out")
    assert not service.jobs
    assert not list(service.staging.iterdir())


def staged(*flags):
    options = PipelineOptions(flags)
    stage_package(create_runner("DataflowRunner"), options, [])
    return [Path(package).name for package in options.view_as(SetupOptions).extra_packages or ()]


@pytest.mark.parametrize(
    ("platform", "symbols", "message"),
    [
        ("macosx-14.0-arm64", b"", "it is for macosx_14_0_arm64, and they are linux_x86_64"),
        ("linux-aarch64", b"\0GLIBC_2.17\0", "it is for linux_aarch64, and they are linux_x86_64"),
        ("linux-x86_64", b"\0libc.musl-x86_64.so.1\0", "another C library"),
        ("linux-x86_64", b"\0GLIBC_2.38\0GLIBC_2.4\0", "needs GLIBC 2.38, and they have 2.36"),
        ("linux-x86_64", b"\0GLIBC_2.4\0GLIBCXX_3.4.9\0GLIBCXX_3.4.32\0", "needs GLIBCXX 3.4.32"),
    ],
)
def test_a_build_that_the_workers_cannot_load_is_refused(tmp_path, monkeypatch, platform, symbols, message):
    (tmp_path / "native.so").write_bytes(symbols)
    monkeypatch.setattr(_native, "__file__", str(tmp_path / "native.so"))
    monkeypatch.setenv("_PYTHON_HOST_PLATFORM", platform)
    with pytest.raises(Error, match=message):
        staged()
    assert staged("--sdk_container_image=mine") == []
    assert staged("--extra_package=dist/seqrecords-1-other.whl") == ["seqrecords-1-other.whl"]


def test_the_machine_type_says_which_architecture_is_needed(monkeypatch):
    monkeypatch.setenv("_PYTHON_HOST_PLATFORM", "linux-x86_64")
    with pytest.raises(Error, match="they are linux_aarch64"):
        staged("--machine_type=t2a-standard-4")
    names = staged("--machine_type=n2-standard-4", "--sdk_container_image=mine", "--extra_package=theirs.whl")
    assert [name.partition("-")[0] for name in names] == ["isal", "seqrecords", "theirs.whl"]


def test_the_users_own_isal_is_installed_first():
    isal, _, theirs = staged("--extra_package=theirs.whl", "--extra_package=isal-9-mine.whl")
    assert (isal, theirs) == ("isal-9-mine.whl", "theirs.whl")


def test_the_wheel_asks_only_for_the_libraries_of_the_jobs_stores():
    options, runner = PipelineOptions([]), create_runner("DataflowRunner")
    expected = {"isal", "numpy", "pyarrow", "tqdm"}
    for url, more in [
        ("gs://anonymous@bucket/a?endpoint_override=127.0.0.1:1", {"tenacity", "google-auth", "requests", "urllib3"}),
        ("abfs://me@127.0.0.1:1/data/a?sig=1", set()),
        ("s3://anonymous@bucket/a?endpoint_override=127.0.0.1:1&region=here", {"botocore"}),
        ("abfs://me@127.0.0.1:1/data/a", {"azure-identity"}),
    ]:
        stage_package(runner, options, locate([url]))  # As each transform of a pipeline does.
        _, wheel = options.view_as(SetupOptions).extra_packages
        with zipfile.ZipFile(wheel) as archive:
            (text,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA"))
        expected |= more
        assert set(re.findall(r"(?m)^Requires-Dist: ([\w-]+)[^;\n]*$", text)) == expected
