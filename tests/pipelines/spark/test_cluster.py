"""Spark with executors of their own, whose Python lacks this package: under spark-submit, and through Spark Connect."""

import os
import pickle
import socket
import subprocess
import sys
import time
import zipfile
from importlib import metadata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipelines.convert
from seqrecords.remote.package import build_wheel
from tests.helpers.converting import ids
from tests.helpers.libraries import old_worker
from tests.helpers.shuffle.plain import in_order
from tests.services.spark_cluster import clean_variables, python_without, spark_submit
from tests.services.spark_frames import ids_in
from tests.services.spark_sessions import require_spark

pytestmark = pytest.mark.integration

SHIFT = "def shift(table):\n    return {'id': table['id'].to_numpy() + 100}\n"

CLIENT = """
import sys

from pyspark.sql import SparkSession

import seqrecords
from seqcodecs import Error

here = sys.argv[1]
seqrecords.to_records("table.parquet", "engine", engine="spark", shards=3, transform="shifting:shift")
assert seqrecords.fit_preprocessor("engine", vocabulary="id", engine="spark").vocabulary("id") == list(range(100, 106))
spark = SparkSession.active()
frame = spark.range(0, 6, 1, 2)
seqrecords.spark.write(frame, "written", transform="shifting:shift")
seqrecords.to_records("table.parquet", "shuffled", engine="spark", shards=2, shuffle=1)
try:
    seqrecords.spark.write(frame.selectExpr("1e300 AS x"), "refused", doubles="float32")
except Error as error:
    print(error)
with seqrecords.spark.cache(frame, "cache") as data, seqrecords.spark.cache(spark.range(0, 6, 1, 2), "cache") as again:
    assert data.spec.shards == again.spec.shards and len(data) == 6
seqrecords.spark.register(spark)
spark.read.format("tfrecord").load(f"{here}/written").write.format("tfrecords").mode("append").save(f"{here}/copied")
"""


@pytest.fixture
def cluster(tmp_path):
    """The command and the variables that start a cluster. Its input and a transform are in `tmp_path`."""
    python = python_without(tmp_path / "workers")
    submit, variables = spark_submit(tmp_path / "spark", python)
    assert subprocess.run(
        [python, "-c", "import seqcodecs"], cwd=tmp_path, env=variables, capture_output=True
    ).returncode
    pq.write_table(pa.table({"id": range(6)}), tmp_path / "table.parquet", 2)
    (tmp_path / "shifting.py").write_text(SHIFT)
    return submit, variables


def run(command, folder, variables):
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_spark_submit_ships_the_package_and_the_transform(cluster, tmp_path):
    submit, variables = cluster
    script = pipelines.convert.__file__
    flags = ["--input", "table.parquet", "--output", "out", "--engine", "spark", "--transform", "shifting:shift"]
    assert "Wrote 6 rows" in run([*submit, script, *flags, "--workers", "2"], tmp_path, variables)
    assert list(tmp_path.glob("spark/work/app-*")), "--workers has replaced the cluster by a local Spark"
    assert ids_in(tmp_path / "out") == list(range(100, 106))


OLD_WORKERS_CLIENT = """
from pyspark.sql import SparkSession

import seqrecords.spark

spark = SparkSession.builder.getOrCreate()
for write in (
    lambda: seqrecords.to_records("table.parquet", "engine", engine="spark"),
    lambda: seqrecords.spark.write(spark.range(6), "written"),
):
    try:
        write()
    except seqrecords.Error as error:
        print(error)
"""


def test_executors_with_old_libraries_name_them(cluster, tmp_path):
    submit, variables = cluster
    folder, message = old_worker(tmp_path / "old")
    (tmp_path / "client.py").write_text(OLD_WORKERS_CLIENT)
    said = run([*submit, "--conf", f"spark.executorEnv.PYTHONPATH={folder}", "client.py"], tmp_path, variables)
    expected = f"a worker cannot import seqrecords: the Python {variables['PYSPARK_PYTHON']} {message}"
    assert said.count(f"{expected}. Nothing is committed\n") == 2


def test_all_of_it_works_through_spark_connect(cluster, tmp_path):
    submit, variables = cluster
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in {"address": "127.0.0.1", "port": port}.items():
        submit += ["--conf", f"spark.connect.grpc.binding.{name}={value}"]
    submit += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    log = tmp_path / "spark" / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(submit, cwd=log.parent, env=variables, stdout=file, stderr=file) as server,
    ):
        try:
            while not listening(port):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            client = clean_variables() | {"SPARK_REMOTE": f"sc://127.0.0.1:{port}"}
            said = run([sys.executable, "-c", CLIENT, tmp_path], tmp_path, client)
        finally:
            server.terminate()
    assert "partition 0, row 0, column x: 1e+300 does not fit float32" in said
    for name in ("engine", "written", "copied"):
        assert ids_in(tmp_path / name) == list(range(100, 106))
    assert ids(tmp_path / "shuffled") == in_order(range(6), 1)
    assert os.listdir(tmp_path / "cache") == []


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def as_worker(tmp_path):
    """Unpacks the package as Spark would, and gives a function that tries it in some Python."""
    require_spark()
    from pyspark import cloudpickle

    from seqrecords.spark.shipping import for_workers

    with zipfile.ZipFile(build_wheel(tmp_path)) as archive:
        archive.extractall(tmp_path / "shipped")
    version = metadata.version("seqrecords")
    deployment = {"package": "shipped", "code": None, "modules": (), "version": version, "platform": "other-cpu"}
    task = cloudpickle.dumps(
        for_workers(deployment, lambda _: sys.modules["seqcodecs"].__file__), pickle.HIGHEST_PROTOCOL
    )

    def attempt(python):
        command = [python, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)(None))"]
        done = subprocess.run(command, input=task, cwd=tmp_path, env=clean_variables(), capture_output=True)
        return (done.stdout + done.stderr).decode()

    return attempt


def test_a_worker_that_lacks_a_dependency_says_which(as_worker, tmp_path):
    python = python_without(tmp_path / "workers", "isal")
    assert f"the Python {python} lacks isal (seqrecords needs " in as_worker(python)


def test_a_worker_of_another_platform_uses_its_own_installation_or_asks_for_one(as_worker, tmp_path):
    assert as_worker(sys.executable).startswith(str(tmp_path / "shipped"))
    (native,) = (tmp_path / "shipped" / "seqcodecs").glob("_native*.so")
    native.write_bytes(b"for another processor")
    assert as_worker(sys.executable).strip() == sys.modules["seqcodecs"].__file__
    said = as_worker(python_without(tmp_path / "workers"))
    assert "the driver's build of seqrecords, for other-cpu, does not load" in said
    assert "install seqrecords==" in said
