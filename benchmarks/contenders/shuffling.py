"""Writes shuffled records with seqrecords, and with Beam's Reshuffle and WriteToTFRecord."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import seqcodecs
import seqrecords
from benchmarks.child import Trial
from benchmarks.values import Mismatch


def convert(source: str, output: str, plain: str, workers: int, shards: int | None = None) -> Trial:
    """`plain` is a conversion of the source without a shuffle."""
    return Trial(
        lambda: seqrecords.to_records(source, output, shuffle=0, shards=shards, workers=workers, quiet=True),
        lambda: _check(output, plain),
        output,
    )


def reshuffle(source: str, output: str, plain: str) -> Trial:
    import apache_beam as beam

    spec = seqrecords.load(plain).spec

    def encode(path: Path) -> Iterator[bytes]:
        for batch in pq.ParquetFile(path).iter_batches(4096, use_threads=False):
            yield from seqcodecs.encode(batch, spec)

    def run() -> None:
        # The default runner would first download Prism.
        with beam.Pipeline("FnApiRunner", beam.options.pipeline_options.PipelineOptions([])) as pipeline:
            files = pipeline | beam.Create(sorted(Path(source).glob("*.parquet")), reshuffle=False)
            files | beam.FlatMap(encode) | beam.Reshuffle() | beam.io.WriteToTFRecord(os.path.join(output, "part"))

    return Trial(run, lambda: _check(output, plain, must_be_mixed=False), output)


def _check(output: str, plain: str, *, must_be_mixed: bool = True) -> None:
    found, wanted = (np.fromiter(_checksums(folder), np.uint32) for folder in (output, plain))
    if not np.array_equal(np.sort(found), np.sort(wanted)):
        raise Mismatch("the records are not those of a plain conversion")
    if must_be_mixed and np.mean(found == wanted) > 0.5:
        raise Mismatch("the records have kept their order")


def _checksums(folder: str) -> Iterator[int]:
    for path in sorted(Path(folder).glob("part-*")):
        with path.open("rb") as file:
            while header := file.read(12):
                yield zlib.crc32(file.read(int.from_bytes(header[:8], "little") + 4)[:-4])
