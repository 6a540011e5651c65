"""The formats tfrecord and tfrecords, as Python data sources."""

import pickle
from functools import partial
from typing import Any

from seqcodecs import Error

from .. import bootstrap
from ..bootstrap import Deployment
from ..shipping import ship

_FORMATS = ("tfrecord", "tfrecords")


def register(session: Any) -> None:
    """Lets `df.write.format("tfrecord")` and `spark.read.format("tfrecord")` work in this session. It needs Spark 4."""
    if not hasattr(session, "dataSource") or int(session.version.partition(".")[0]) < 4:
        raise Error(f"a Python data source needs Spark 4, and this is {session.version}; use pipelines.spark.write")
    deployment = ship(session)
    for name in _FORMATS:
        session.dataSource.register(_data_source(name, deployment))


def _data_source(name: str, deployment: Deployment) -> type:
    """Spark plans in workers too. This class is local, so it travels by value and can import the package there."""
    from pyspark.sql.datasource import DataSource

    from .reader import infer_schema, make_reader
    from .writer import make_writer

    infer, reader, writer = (
        partial(bootstrap.unpack, deployment, pickle.dumps(function))
        for function in (infer_schema, make_reader, make_writer)
    )

    class Records(DataSource):
        inferred = False

        @classmethod
        def name(cls) -> str:
            return name

        def schema(self) -> Any:
            self.inferred = True  # Spark asks only if none was supplied.
            return infer()(self.options)

        def reader(self, schema: Any) -> Any:
            return reader()(deployment, self.options, schema, self.inferred)

        def writer(self, schema: Any, overwrite: bool) -> Any:
            return writer()(deployment, self.options, schema, overwrite)

    return Records
