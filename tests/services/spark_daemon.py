"""Spark's daemon, with the libraries already imported. Spark forks a new worker after each failed or cut-off task."""

import pandas  # noqa: F401
import pyarrow.compute
import pyarrow.parquet  # noqa: F401
import pyspark.sql.datasource
import pyspark.sql.pandas.types  # noqa: F401

if __name__ == "__main__":
    import runpy

    runpy.run_module("pyspark.daemon", run_name="__main__")
