"""Reads records and Parquet into TensorFlow."""

from seqcodecs.errors import needs_extra

with needs_extra("tensorflow"):
    from readers.tensorflow.devices import prefetch
    from readers.tensorflow.fields import Field
    from readers.tensorflow.ops.parsing import features, parse
    from readers.tensorflow.parquet import parquet_dataset

__all__ = ["Field", "features", "parquet_dataset", "parse", "prefetch"]
