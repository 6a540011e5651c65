"""Registers the formats tfrecord and tfrecords as Python data sources."""

import pickle
from functools import partial
from typing import Any

from seqcodecs import Error
from seqrecords.spark import bootstrap
from seqrecords.spark.bootstrap import Deployment
from seqrecords.spark.shipping import ship

_FORMATS = ("tfrecord", "tfrecords")


def register(session: Any) -> None:
    """Lets `df.write.format("tfrecord")` and `spark.read.format("tfrecord")` work in this session. It needs Spark 4."""
    if not hasattr(session, "dataSource") or int(session.version.partition(".")[0]) < 4:
        raise Error(f"a Python data source needs Spark 4, and this is {session.version}; use seqrecords.spark.write")
    deployment = ship(session)
    for name in _FORMATS:
        session.dataSource.register(_make_data_source(name, deployment))


def _make_data_source(name: str, deployment: Deployment) -> type:
    """Returns the DataSource class for one format name.

    Spark also plans reads and writes in its workers, which may not have imported seqrecords yet. The class is local,
    so it is pickled by value, and its methods import the package there before they use it.
    """
    from pyspark.sql.datasource import DataSource

    from seqrecords.spark.datasource.reader import infer_schema, make_reader
    from seqrecords.spark.datasource.writer import make_writer

    load_infer_schema, load_make_reader, load_make_writer = (
        partial(bootstrap.unpack, deployment, pickle.dumps(function))
        for function in (infer_schema, make_reader, make_writer)
    )

    class Records(DataSource):
        inferred = False

        @classmethod
        def name(cls) -> str:
            return name

        def schema(self) -> Any:
            self.inferred = True  # Spark calls this method only if the user supplied no schema.
            return load_infer_schema()(self.options)

        def reader(self, schema: Any) -> Any:
            return load_make_reader()(deployment, self.options, schema, self.inferred)

        def writer(self, schema: Any, overwrite: bool) -> Any:
            return load_make_writer()(deployment, self.options, schema, overwrite)

    return Records
