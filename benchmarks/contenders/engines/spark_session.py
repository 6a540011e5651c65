"""The one SparkSession of a contender's process."""

import os
import sys

from pyspark.sql import SparkSession


def local_session(cores: int, more: dict[str, str] | None = None) -> SparkSession:
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    options = {
        "spark.driver.memory": "4g",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.master(f"local[{cores}]").config(map=options | (more or {})).getOrCreate()
