"""Compares converting in Spark 3.5 with linkedin's spark-tfrecord jar. Each must also read the other's records."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from benchmarks import environments
from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Outcome, Section, ratios
from benchmarks.settings import Settings
from benchmarks.suites.engines.spark import CORES, WARMUPS

AS_FAST_AS_THE_JAR = 4
WRITE_AS_FAST_AS_THE_JAR = 1.2
JAR = "spark-tfrecord jar"
METHOD = (
    f"Parquet to float32 records in one Spark, local[{CORES}]. "
    "Wall seconds after start-up, since the work is spread over the JVM and its Python workers."
)


def run(settings: Settings) -> Iterator[Section]:
    if not settings.peers:
        return
    try:
        jar = settings.jar or environments.jar(settings.cache)
        _copy_metadata(environments.interpreter(environments.SPARK_3_5, settings.cache))
    except environments.Unavailable as error:
        failed = {JAR: Outcome([], error=f"{error}, or pass --jar FILE")}
        yield from (Section("jar", workload, METHOD, failed, [], ("wall",)) for workload in settings.workloads)
        return
    for workload in settings.workloads:
        outcomes = measure(f"jar {workload}", _contenders(workload, jar, settings), settings, warmups=WARMUPS)
        engine, write = (ratios(outcomes, JAR, name, "wall") for name in ("ours, --engine spark", "ours, spark.write"))
        figures = [
            Figure("--engine spark, as fast as the jar", engine, at_least=AS_FAST_AS_THE_JAR),
            Figure("spark.write, as fast as the jar", write, at_least=WRITE_AS_FAST_AS_THE_JAR),
        ]
        yield Section("jar", workload, METHOD, outcomes, figures, ("wall",))


def _copy_metadata(python: Path) -> None:
    """That Python imports seqrecords from the checkout, and needs the package's metadata to ship it to Spark."""
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    folder = packages / "seqrecords.dist-info"
    folder.mkdir(exist_ok=True)
    (folder / "METADATA").write_text(metadata.distribution("seqrecords").read_text("METADATA") or "")


def _contenders(workload: str, jar: Path, settings: Settings) -> list[Contender]:
    def entry(name: str, function: str, **more: object) -> Contender:
        output = settings.scratch / f"{workload}-{function}"
        options = {"source": settings.table(workload), "output": output, "jar": jar, "cores": CORES, **more}
        return Contender(name, f"engines.spark:{function}", options, environments.SPARK_3_5, process="spark")

    cannot = "the jar has no layout for structs, maps, nulls in lists or a third level" if workload == "deep" else ""
    return [
        replace(entry(JAR, "jar_write"), cannot=cannot, note=jar.name),
        entry("ours, --engine spark", "engine", doubles="float32"),
        entry("ours, spark.write", "dataframe", doubles="float32"),
        replace(entry("the jar reads our records", "jar_reads_ours"), cannot=cannot, timed=False),
        replace(entry("we read the jar's records", "we_read_jars"), cannot=cannot, timed=False),
    ]
