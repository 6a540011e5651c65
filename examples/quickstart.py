"""Makes a ragged table in table/, converts it to records/, and reads it back."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import seqrecords


def make_table(rows: int = 1000) -> pa.Table:
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, rows)
    return pa.table(
        {
            "id": np.arange(rows),
            "label": labels,
            "day": [f"2026-01-{1 + row * 5 // rows:02d}" for row in range(rows)],
            "tags": [random.choice(["new", "long", "noisy"], random.integers(0, 4)).tolist() for _ in labels],
            "frames": [
                [random.normal(label, 1, n) for n in random.integers(1, 6, random.integers(1, 9))] for label in labels
            ],
        }
    )


if __name__ == "__main__":
    table = make_table()
    Path("table").mkdir(exist_ok=True)
    pq.write_table(table, "table/part-0.parquet")

    # The same as: python -m pipelines.convert --input table/ --output records/ --mode overwrite
    seqrecords.to_records("table/", "records/", mode="overwrite")

    data = seqrecords.load("records/")
    assert data.to_arrow().equals(table), "every bit comes back"

    for batch in data.shuffle(seed=0).batches(256).to_tensorflow(device="auto"):
        frames = batch["frames"]
        print(f"{frames.nrows()} rows: frames are {frames.dtype.name} {frames.shape} on {frames.flat_values.device}")
