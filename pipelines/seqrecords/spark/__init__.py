"""Spark support: `write` a DataFrame, `register` the tfrecord format, or `cache` a DataFrame for training."""

from seqcodecs.errors import needs_extra as _needs_extra

with _needs_extra("spark"):
    from seqrecords.spark.caching import cache
    from seqrecords.spark.dataframe import write
    from seqrecords.spark.datasource.formats import register

__all__ = ["cache", "register", "write"]
