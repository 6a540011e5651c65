"""Reads records and Parquet inside TensorFlow: in tf.data, and in a served model."""

from readers.tensorflow import Field, features, parquet_dataset, parse, prefetch

__all__ = ["Field", "features", "parquet_dataset", "parse", "prefetch"]
