"""What the Beam tests share: pipelines that run in this process, their counters, and a transform to send."""

import uuid

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions


def new_pipeline(*flags):
    return beam.Pipeline("FnApiRunner", PipelineOptions(["--direct_num_workers=2", *flags]))


def counters(result):
    found = result.metrics().query(beam.metrics.MetricsFilter().with_namespace("seqrecords"))["counters"]
    return {counter.key.metric.name: counter.result for counter in found}


@pytest.fixture
def own_transform(tmp_path, monkeypatch):
    """Returns a --transform that adds `twice` and `process`, from modules that only this process can import."""
    package = f"mine_{uuid.uuid4().hex}"
    files = {
        f"{package}_factor.py": "FACTOR = 2\n",
        f"{package}/__init__.py": "",
        f"{package}/late.py": "from pyarrow.compute import multiply\n",
        f"{package}/steps.py": f"""
import os, threading
from {package}_factor import FACTOR

LOCK = threading.Lock()  # So the function cannot be pickled by value.

def add(table):
    from .late import multiply
    with LOCK:
        table = table.append_column("twice", multiply(table["id"], FACTOR))
        return table.append_column("process", [[os.getpid()] * len(table)])
""",
    }
    for name, text in files.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "code")
    return f"{package}.steps:add"
