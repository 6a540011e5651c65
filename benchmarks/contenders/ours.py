"""Converts and reads with seqrecords, using only its public interface."""

import os
import shutil
from collections.abc import Iterator
from typing import Any

import pipelines
import readers
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.tuning import drain


def convert(source: str, output: str, doubles: str, workers: int) -> Trial:
    return Trial(
        lambda: pipelines.to_records(source, output, workers=workers, doubles=doubles, quiet=True),
        lambda: check_records(output, source, float32=doubles == "float32"),
        output,
    )


def compact(source: str, folder: str, output: str) -> Trial:
    """Compact a copy of `folder`, which is on the disk as the shards of earlier days would be."""

    def reset() -> None:
        shutil.copytree(folder, output)
        os.sync()

    return Trial(
        lambda: pipelines.compact_shards(output), lambda: check_records(output, source, float32=False), output, reset
    )


def check_records(folder: str, source: str, *, float32: bool, ordered: bool = True) -> None:
    actual = values.leaves(readers.load(folder).to_arrow(), nulls=True)
    values.compare(actual, values.expected(source, float32=float32, nulls=True), ordered=ordered)


def numpy_batches(source: str, folder: str, batch_size: int, float32: bool, shuffle: bool = False) -> Trial:
    """Read `folder`, which holds records or Parquet. `float32` says whether its doubles were narrowed."""

    def batches() -> Iterator[dict[str, Any]]:
        data = readers.load(folder)
        return iter((data.shuffle(0) if shuffle else data).batches(batch_size))

    def check() -> None:
        wanted = values.expected(source, float32=float32, nulls=True)
        values.compare(values.from_batches(batches()), wanted, ordered=not shuffle)

    return Trial(lambda: drain(batches()), check)
