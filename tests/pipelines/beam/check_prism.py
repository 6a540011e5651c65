"""The Beam engine and transforms on Prism, a portable runner. Only `.ci/full prism` runs this file."""

import socket
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqrecords
from seqcodecs import Error
from seqrecords.beam import ReadRecords, WriteRecords
from tests.helpers.shuffle.plain import in_order
from tests.services.beam_pipelines import own_transform  # noqa: F401

PRISM = Path(__file__).parents[3] / ".cache/prism/bin/prism"
FLAGS = ["--runner=PrismRunner", f"--prism_location={PRISM}"]
TABLE = pa.table({"id": range(60), "x": [[[1e300 if i == 41 else 0.1 * i], None] for i in range(60)]})


@pytest.fixture(autouse=True)
def _only_loopback_exists():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Prism listens on every interface; use .ci/full prism"


@pytest.fixture
def source(tmp_path):
    pq.write_table(TABLE, tmp_path / "in.parquet", row_group_size=10)
    return tmp_path / "in.parquet"


def test_the_engine_writes_the_same_bytes_as_the_local_one(source, tmp_path, own_transform):  # noqa: F811
    options = {"shards": 6, "compression": "gzip", "transform": own_transform}
    seqrecords.to_records(source, tmp_path / "local", **options)
    seqrecords.to_records(source, tmp_path / "prism", engine="beam", beam_options=FLAGS, **options)
    local, prism = ({p.name: p.read_bytes() for p in tmp_path.glob(f"{name}/part-*")} for name in ("local", "prism"))
    assert len(prism) == 6
    assert prism == local
    assert seqrecords.load(tmp_path / "prism").to_arrow().select(["id", "x"]) == TABLE


def test_the_engine_and_a_pipeline_shuffle(source, tmp_path):
    seqrecords.to_records(source, tmp_path / "first", engine="beam", beam_options=FLAGS, shards=3, shuffle=1)
    assert seqrecords.load(tmp_path / "first").to_arrow() == TABLE.take(in_order(range(len(TABLE)), 1))
    with beam.Pipeline(argv=FLAGS) as pipeline:
        pipeline | beam.Create([TABLE]) | WriteRecords(tmp_path / "second", shuffle=1)
    found = seqrecords.load(tmp_path / "second").to_arrow()
    assert found != TABLE == found.sort_by("id")


def test_the_error_of_a_task_reaches_the_user_and_leaves_nothing(source, tmp_path):
    with pytest.raises(Error, match="row 41, column x"):
        seqrecords.to_records(source, tmp_path / "out", engine="beam", beam_options=FLAGS, shards=6, doubles="float32")
    assert not (tmp_path / "out").exists()


def test_an_analysis_has_the_same_result_as_on_the_local_engine(source, tmp_path):
    found = seqrecords.fit_preprocessor(source, vocabulary="id", engine="beam", beam_options=FLAGS)
    assert found == seqrecords.fit_preprocessor(source, vocabulary="id")


def test_a_pipeline_reads_and_writes_records(source, tmp_path):
    seqrecords.to_records(source, tmp_path / "first", shards=3)
    with beam.Pipeline(argv=FLAGS) as pipeline:
        pipeline | ReadRecords(tmp_path / "first") | WriteRecords(tmp_path / "second", shards=2)
    assert seqrecords.load(tmp_path / "second").to_arrow().sort_by("id") == TABLE
