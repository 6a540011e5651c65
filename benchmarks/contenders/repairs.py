"""Deletes a row and sets bad rows aside, and the plain work that these are compared with."""

import filecmp
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

import seqrecords
from benchmarks.child import Trial


def _ids(folder: str) -> np.ndarray:
    return np.concatenate([batch["id"] for batch in seqrecords.load(folder, columns=["id"]).batches(1 << 16)])


def delete_one_row(folder: str, output: str, row: int) -> Trial:
    ids = _ids(folder)

    def reset() -> None:
        shutil.copytree(folder, output, copy_function=os.link)  # No write changes a file in place.

    def check() -> None:
        np.testing.assert_array_equal(_ids(output), np.delete(ids, row))

    return Trial(lambda: seqrecords.delete_rows(output, where=f"id={ids[row]}"), check, output, reset)


def scan_ids(folder: str) -> Trial:
    return Trial(
        lambda: _ids(folder), lambda: np.testing.assert_equal(len(set(_ids(folder))), len(seqrecords.load(folder)))
    )


def copy_one_shard(folder: str, output: str) -> Trial:
    shard, copy = min(Path(folder).glob("part-*")), Path(output, "copy")

    def check() -> None:
        if not filecmp.cmp(shard, copy, shallow=False):
            raise ValueError("the copy has other bytes")

    return Trial(lambda: shutil.copyfile(shard, copy), check, output, lambda: os.mkdir(output))


def convert(source: str, output: str, tolerant: bool) -> Trial:
    """With `tolerant`, a row whose pair is short is set aside."""
    good, bad = f"{output}/good", f"{output}/bad"
    options = {"bad_rows": bad, "max_bad_rows": 10**9} if tolerant else {}

    def check() -> None:
        table = pq.read_table(source, columns=["id", "pair"])
        ids, fits = table["id"].to_numpy(), pc.list_value_length(table["pair"]).to_numpy() == 2
        np.testing.assert_array_equal(_ids(good), ids[fits])
        np.testing.assert_array_equal(_ids(bad) if os.path.exists(bad) else [], ids[~fits])

    return Trial(
        lambda: seqrecords.to_records(source, good, shape={"pair": (2,)}, workers=1, quiet=True, **options),
        check,
        output,
    )
