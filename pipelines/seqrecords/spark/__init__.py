"""Spark support: `write` a DataFrame, `register` the tfrecord format, or `cache` a DataFrame for training."""

from seqcodecs.errors import needs_extra as _needs_extra

with _needs_extra("spark"):
    from .caching import cache
    from .dataframe import write
    from .datasource.formats import register

__all__ = ["cache", "register", "write"]
