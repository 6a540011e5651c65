"""The two ways in which seqrecords writes from Spark, and a mapInArrow that does nothing, in one SparkSession."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

import pipelines
from benchmarks.child import Trial
from benchmarks.contenders.engines.spark_session import local_session
from benchmarks.contenders.ours import check_records


def engine(source: str, output: str, cores: int) -> Trial:
    local_session(cores)
    return Trial(
        lambda: pipelines.to_records(source, output, engine="spark", quiet=True),
        lambda: check_records(output, source, float32=False),
        output,
    )


def dataframe(source: str, output: str, cores: int) -> Trial:
    frame = local_session(cores).read.parquet(source)
    return Trial(
        lambda: pipelines.spark.write(frame, output, quiet=True),
        lambda: check_records(output, source, float32=False, ordered=False),
        output,
    )


def nothing(source: str, cores: int) -> Trial:
    frame = local_session(cores).read.parquet(source)

    def count(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch({"rows": [sum(map(len, batches))]})

    def run() -> int:
        return sum(row.rows for row in frame.mapInArrow(count, "rows long").collect())

    def check() -> None:
        if run() != frame.count():
            raise ValueError("mapInArrow was not given every row")

    return Trial(run, check)
