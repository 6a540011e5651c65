"""Writes dictionary-encoded strings, and reads or converts them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather

import seqrecords
from benchmarks.child import Trial
from benchmarks.contenders.tuning import drain
from benchmarks.values import Mismatch
from seqcodecs import Error

_LONG_BYTES = 1 << 20
_TINY_ROWS = 5000


def distinct_ids(folder: str, kind: str, count: int, category: bool, job: str) -> Trial:
    codes = np.random.default_rng(0).permutation(count).astype(np.int32)
    names = pa.array([f"user-{number:09}" for number in range(count)])
    ids = pa.DictionaryArray.from_arrays(codes, names) if category else names.take(codes)
    table = pa.table({"id": ids, "x": np.arange(count)})
    Path(folder).mkdir(parents=True, exist_ok=True)
    source, output = table if kind == "Table" else f"{folder}/input", f"{folder}/output"
    if kind == "Parquet":
        pq.write_table(table, source, row_group_size=count)
    elif kind == "IPC":
        feather.write_feather(table, source, "uncompressed")

    def check() -> None:
        found = np.concatenate(
            [batch["id"] for batch in seqrecords.load(source if job == "read" else output).batches(999)]
        )
        if pa.array(found, pa.string()) != names.take(codes):
            raise Mismatch("the ids differ")

    if job == "read":
        return Trial(lambda: drain(iter(seqrecords.load(source).batches(256))), check)
    return Trial(lambda: seqrecords.to_records(source, output, workers=1, quiet=True), check, output)


def repeats(folder: str, count: int, batch_size: int) -> Trial:
    path = _write(f"{folder}/repeats.parquet", _strings([0] * _TINY_ROWS + [1] * count))

    def check() -> None:
        lengths = [len(value) for batch in seqrecords.load(path).batches(batch_size) for value in batch["x"]]
        if lengths != [1] * _TINY_ROWS + [_LONG_BYTES] * count:
            raise Mismatch("the strings have other lengths")

    return Trial(lambda: drain(iter(seqrecords.load(path).batches(batch_size))), check)


def huge_row(folder: str) -> Trial:
    path = _write(f"{folder}/huge.parquet", pa.ListArray.from_arrays([0, 1, 2501], _strings([0] + [1] * 2500)))

    def run() -> str:
        try:
            drain(iter(seqrecords.load(path).batches(1)))
        except Error as error:
            return str(error)
        return ""

    def check() -> None:
        if "over the limit of 2 GB" not in run():
            raise Mismatch("the row was not refused")

    return Trial(run, check)


def _strings(indices: list[int]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(np.array(indices, np.int32), ["a", "b" * _LONG_BYTES])


def _write(path: str, column: pa.Array) -> str:
    """Without the Arrow schema, the file has plain strings, which it stores only once."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": column}), path, store_schema=False, dictionary_pagesize_limit=2 * _LONG_BYTES)
    return path
