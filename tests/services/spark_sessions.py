"""Spark sessions for tests, on loopback. Import the `spark` fixture by name; it starts one JVM for the whole run."""

import functools
import os
import shutil
import sys
from pathlib import Path

import pytest

SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.session.timeZone": "UTC",
    # Short runs end too soon to gain from the optimizing compiler.
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData",
}


def require_spark():
    """Skips the test if Java or PySpark is missing. Otherwise, sets the variables that sessions and workers need."""
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Spark needs Java 17 or later, and there is no java on the PATH")
    pytest.importorskip("pyspark")
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}


def submit_flags(**more):
    """Returns SETTINGS and `more` as flags for spark-submit."""
    return [word for name, value in (SETTINGS | more).items() for word in ("--conf", f"{name}={value}")]


@functools.cache
def _session():
    from pyspark.sql import SparkSession

    # These make a new Python worker start faster. It still gets seqrecords only as it is shipped.
    quick_workers = {
        "spark.python.daemon.module": "tests.services.spark_daemon",
        "spark.executorEnv.PYTHONPATH": str(Path(__file__).parents[2]),
        "spark.executorEnv.PYTHONDONTWRITEBYTECODE": "",
    }
    # Two workers, and two attempts at each task.
    return SparkSession.builder.master("local[2,2]").config(map=SETTINGS | quick_workers).getOrCreate()


@pytest.fixture(scope="session")
def spark():
    """Returns the one session, which ends with Python. `_session` caches it, as each import copies this fixture."""
    require_spark()
    return _session()
