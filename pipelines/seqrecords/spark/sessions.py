"""Finds or starts a SparkSession, and distinguishes classic sessions from Spark Connect sessions."""

import os
import sys
import weakref
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from seqcodecs import Error

_slots_by_session: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def spark_context(session: Any) -> Any:
    """Returns the session's SparkContext, or None for a Spark Connect session."""
    return None if type(session).__module__.startswith("pyspark.sql.connect") else session.sparkContext


def count_slots(session: Any) -> int:
    """Returns how many Spark tasks the cluster runs at the same time."""
    if context := spark_context(session):
        return int(context.defaultParallelism)
    if session not in _slots_by_session:
        # Spark Connect has no call for this number, but it divides a range into that many partitions.
        last_row = session.range(1 << 16).selectExpr("spark_partition_id()").tail(1)[0]
        _slots_by_session[session] = last_row[0] + 1
    return _slots_by_session[session]


def find_session(workers: int | None) -> Any:
    """Returns the active session, or else the session of spark-submit or SPARK_REMOTE, or else a new local one."""
    try:
        return SparkSession.active()
    except PySparkException:
        builder = SparkSession.builder
    if "PYSPARK_GATEWAY_PORT" not in os.environ and "SPARK_REMOTE" not in os.environ:  # spark-submit sets the first.
        if workers:
            builder = builder.master(f"local[{workers}]")
        builder = builder.appName("seqrecords")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    try:
        return builder.getOrCreate()
    except PySparkException as error:
        raise Error(f"cannot start Spark, which needs Java on the PATH or under JAVA_HOME: {error}") from None
