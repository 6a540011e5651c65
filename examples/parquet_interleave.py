"""Reads Parquet files inside a tf.data pipeline, in which the file names are tensors."""

import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from seqrecords.tensorflow import Field, parquet_dataset

FIELDS = [Field("uid", tf.int64), Field("recent", tf.int64, ragged_rank=1), Field("label", tf.float64)]


def pop_label(batch: dict[str, tf.Tensor]) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    label = batch.pop("label")
    return batch, label


with tempfile.TemporaryDirectory() as folder:
    for part in range(2):
        uids = range(4 * part, 4 * part + 4)
        columns = {"uid": uids, "recent": [[7] * (uid % 3) for uid in uids], "label": [uid / 8 for uid in uids]}
        pq.write_table(pa.table(columns), f"{folder}/part-{part}.parquet")

    names = tf.data.Dataset.list_files(f"{folder}/*.parquet")
    for features, label in names.interleave(lambda name: parquet_dataset(name, 4, FIELDS)).map(pop_label).prefetch(2):
        print(features["recent"], label.numpy())
