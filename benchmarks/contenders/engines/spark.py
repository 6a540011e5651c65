"""The two ways in which seqrecords writes from Spark, linkedin's jar, and a mapInArrow that does nothing."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import seqrecords
from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.ours import check_records


def _session(jar: str, cores: int) -> SparkSession:
    """Return the one session of this process. `jar` may be empty."""
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    options = {
        "spark.driver.memory": "4g",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    if jar:
        options |= {
            "spark.jars": jar,
            "spark.sql.parquet.enableNestedColumnVectorizedReader": "true",
            # Make the jar faster: Hadoop then writes no .crc files, and renames each output file only once.
            "spark.hadoop.fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
            "spark.hadoop.mapreduce.fileoutputcommitter.algorithm.version": "2",
        }
    return SparkSession.builder.master(f"local[{cores}]").config(map=options).getOrCreate()


def nothing(source: str, jar: str, cores: int) -> Trial:
    frame = _session(jar, cores).read.parquet(source)

    def count(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch({"rows": [sum(map(len, batches))]})

    def run() -> int:
        return sum(row.rows for row in frame.mapInArrow(count, "rows long").collect())

    def check() -> None:
        if run() != frame.count():
            raise values.Mismatch("mapInArrow was not given every row")

    return Trial(run, check)


def jar_write(source: str, output: str, jar: str, cores: int) -> Trial:
    session = _session(jar, cores)
    return Trial(lambda: _jar_write(session, source, output), lambda: _jar_check(session, output, source), output)


def engine(source: str, output: str, jar: str, cores: int, doubles: str) -> Trial:
    _session(jar, cores)
    return Trial(
        lambda: seqrecords.to_records(source, output, engine="spark", doubles=doubles, quiet=True),
        lambda: check_records(output, source, float32=doubles == "float32"),
        output,
    )


def dataframe(source: str, output: str, jar: str, cores: int, doubles: str) -> Trial:
    from seqrecords.spark import write

    session = _session(jar, cores)
    return Trial(
        lambda: write(session.read.parquet(source), output, doubles=doubles, quiet=True),
        lambda: check_records(output, source, float32=doubles == "float32", ordered=False),
        output,
    )


def jar_reads_ours(source: str, output: str, jar: str, cores: int) -> Trial:
    session = _session(jar, cores)
    return Trial(
        lambda: seqrecords.to_records(source, output, quiet=True), lambda: _jar_check(session, output, source), output
    )


def we_read_jars(source: str, output: str, jar: str, cores: int) -> Trial:
    session = _session(jar, cores)
    return Trial(
        lambda: _jar_write(session, source, output),
        lambda: check_records(output, source, float32=True, ordered=False),
        output,
    )


def _jar_write(session: SparkSession, source: str, output: str) -> None:
    session.read.parquet(source).write.format("tfrecord").option("recordType", "SequenceExample").save(output)


def _jar_check(session: SparkSession, folder: str, source: str) -> None:
    """Read a folder with the jar. The rows come back through Parquet, since collecting them takes minutes."""
    reader = session.read.format("tfrecord").option("recordType", "SequenceExample")
    rows = reader.schema(session.read.parquet(source).schema).load(folder)
    copy = Path(f"{folder}-read")
    rows.write.parquet(str(copy), mode="overwrite")
    values.compare(values.leaves(pq.read_table(copy)), values.expected(source, float32=True), ordered=False)
