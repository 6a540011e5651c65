"""Converts and reads with seqrecords, using only its public interface."""

import gc
import os
import shutil
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import seqrecords
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.tuning import drain


def convert(source: str, output: str, doubles: str, workers: int) -> Trial:
    return Trial(
        lambda: seqrecords.to_records(source, output, workers=workers, doubles=doubles, quiet=True),
        lambda: check_records(output, source, float32=doubles == "float32"),
        output,
    )


def convert_rows(source: str, output: str, batch_rows: int | None, workers: int) -> Trial:
    """Convert rows that are in memory: as one Table, or from a generator of batches of `batch_rows`."""
    table = pq.read_table(source).combine_chunks()
    batches = table.to_batches(batch_rows)

    def run() -> None:
        seqrecords.to_records(
            (batch for batch in batches) if batch_rows else table, output, workers=workers, quiet=True
        )

    return Trial(run, lambda: check_records(output, source, float32=False), output)


def convert_generator(output: str, gigabytes: float, workers: int) -> Trial:
    """Convert dicts of new arrays, as batch inference gives them."""
    rows, width = 1024, 1024
    count = max(1, int(gigabytes * 1e9) // (rows * width * 4))
    noise = np.random.default_rng(0).random((rows, width), np.float32)

    def generate() -> Iterator[dict[str, Any]]:
        for index in range(count):
            yield {"id": np.arange(rows) + index * rows, "embedding": noise + np.float32(index)}

    def check() -> None:
        for found, wanted in zip(seqrecords.load(output).batches(rows), generate(), strict=True):
            if not all(np.array_equal(found[name], wanted[name]) for name in wanted):
                raise values.Mismatch("the records have other rows")

    return Trial(lambda: seqrecords.to_records(generate(), output, workers=workers, quiet=True), check, output)


def compact(source: str, folder: str, output: str) -> Trial:
    """Compact a copy of `folder`, which is on the disk as the shards of earlier days would be."""

    def reset() -> None:
        shutil.copytree(folder, output)
        os.sync()

    return Trial(
        lambda: seqrecords.compact_shards(output), lambda: check_records(output, source, float32=False), output, reset
    )


def check_records(folder: str, source: str, *, float32: bool, ordered: bool = True) -> None:
    data = seqrecords.load(folder)

    def rows(start: int, stop: int) -> pa.Table:
        return values.leaves(data[start:stop].to_arrow(), nulls=True)

    if ordered:
        values.compare_in_parts(rows, len(data), source, float32=float32)
    else:
        values.compare(rows(0, len(data)), values.expected(source, float32=float32, nulls=True), ordered=False)


def numpy_batches(source: str, folder: str, batch_size: int, float32: bool, shuffle: bool = False) -> Trial:
    """Read `folder`, which holds records or Parquet. `float32` says whether its doubles were narrowed."""

    def batches() -> Iterator[dict[str, Any]]:
        data = seqrecords.load(folder)
        return iter((data.shuffle(0) if shuffle else data).batches(batch_size))

    def check() -> None:
        actual = values.from_batches(batches())
        if shuffle:
            values.compare(actual, values.expected(source, float32=float32, nulls=True), ordered=False)
        else:
            values.compare_in_parts(lambda start, stop: actual[start:stop], len(actual), source, float32=float32)

    return Trial(lambda: drain(batches()), check)


def foreign_file(source: str, file: str, batch_size: int) -> Trial:
    """Open another tool's file of float32 records, which has no spec and no index, and read it once."""

    def batches() -> Iterator[dict[str, Any]]:
        return iter(seqrecords.load(file).batches(batch_size))

    def check() -> None:
        wanted = values.expected(source, float32=True)
        values.compare(values.from_keys(values.from_batches(batches()), wanted), wanted)

    return Trial(lambda: drain(batches()), check)


def bucketed(source: str, folder: str, batch_size: int, column: str) -> Trial:
    batches = seqrecords.load(folder).batches(batch_size, bucket_by=column)

    def check() -> None:
        wanted = values.expected(source, float32=False, nulls=True)
        values.compare(values.from_batches(batches), wanted, ordered=False)

    return Trial(lambda: drain(iter(batches)), check)


_WINDOW = 8
_STRIDES = {"windows": _WINDOW, "overlapping": 2}


def _shaped(data: seqrecords.Dataset, operation: str, column: str) -> seqrecords.Dataset:
    """Return the shuffled result of an operation of the suite rows."""
    if operation == "mix":
        return seqrecords.mix([data[: len(data) // 2].shuffle(0), data[len(data) // 2 :].shuffle(1)])
    if operation == "filter":
        data = data.filter(pc.bit_wise_and(pc.field("id"), 1) == 0)
    elif operation in _STRIDES:
        data = data.windows(column, _WINDOW, stride=_STRIDES[operation])
    return data.shuffle(0)


def _check_ids(data: seqrecords.Dataset, source: str, operation: str, column: str) -> None:
    table = pq.read_table(source, columns=["id", column])
    expected = table["id"].to_numpy()
    if operation == "filter":
        expected = expected[expected % 2 == 0]
    elif operation in _STRIDES:
        lengths = pc.list_value_length(table[column]).fill_null(0).to_numpy()
        expected = np.repeat(expected, np.ceil(np.maximum(lengths - _WINDOW, 0) / _STRIDES[operation]).astype(int) + 1)
    if not np.array_equal(np.sort(np.concatenate([batch["id"] for batch in data.batches(256)])), expected):
        raise values.Mismatch("the epoch has other rows")


def shaped_epoch(source: str, folder: str, operation: str, column: str) -> Trial:
    data = _shaped(seqrecords.load(folder), operation, column)
    return Trial(lambda: drain(iter(data.batches(256))), lambda: _check_ids(data, source, operation, column))


def scan(source: str, folder: str, operation: str, column: str) -> Trial:
    data = seqrecords.load(folder)
    _shaped(data, operation, column)  # This imports modules, and reads the indexes.
    tracemalloc.start()
    result = _shaped(data, operation, column)
    gc.collect()
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    tracemalloc.stop()
    kept = {"bytes_per_row": sum(trace.size for trace in arrays.traces) / len(data)}
    return Trial(
        lambda: _shaped(data, operation, column),
        lambda: _check_ids(result, source, operation, column),
        counts=kept.copy,
    )
