"""A Spark cluster on loopback, whose executors have a Python and a working directory of their own."""

import os
import sys
import venv
from importlib import metadata
from pathlib import Path

from tests.services.spark_sessions import SETTINGS, require_spark, submit_flags

OURS = ("seqrecords", "seqcodecs", "readers", "pipelines", "__editable__")


def python_without(folder, *lacking):
    """Makes an environment with all packages of this one except seqrecords and `lacking`."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(metadata.distribution("numpy").locate_file("")).iterdir():
        if not entry.name.startswith((*OURS, *lacking)) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def clean_variables():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def spark_submit(folder, executor_python, driver_python=sys.executable):
    """Returns the command and the variables that start a cluster in `folder`."""
    require_spark()
    from pyspark.find_spark_home import _find_spark_home

    folder.mkdir()  # Executors work in a folder under it.
    for name in ("bin", "jars", "python"):
        (folder / name).symlink_to(Path(_find_spark_home()) / name)
    variables = clean_variables() | {
        "SPARK_HOME": str(folder),
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": str(executor_python),
        "PYSPARK_DRIVER_PYTHON": str(driver_python),
    }
    flags = submit_flags(**{"spark.executor.extraJavaOptions": SETTINGS["spark.driver.extraJavaOptions"]})
    return [folder / "bin" / "spark-submit", "--master", "local-cluster[1,1,1024]", *flags], variables
