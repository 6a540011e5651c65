"""Reads Parquet without converting it, and reshapes it with a pandas function. The result's schema is inferred."""

import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import seqrecords


def tile(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(id=frame["id"] + 10_000, v=frame["v"].map(lambda v: v.reshape(2, 5)))


with tempfile.TemporaryDirectory() as folder:
    vectors = np.arange(80, dtype=np.float32).reshape(8, 10)
    pq.write_table(pa.table({"id": np.arange(8), "v": list(vectors)}), f"{folder}/part-0.parquet")

    for batch in seqrecords.load(folder).map(tile, format="pandas").batches(4):
        print(batch["id"], batch["v"].shape)
        assert batch["v"].shape == (4, 2, 5)
