"""The figures of the README and of docs/performance.md: reading and converting each kind of row, with the defaults."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import environments
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS

TABLE_SHARE = 0.5
SAMPLE_SECONDS = 0.3
BATCH_SIZE = 256
METHOD = f"half the rows, default records from the page cache, batches of {BATCH_SIZE} in a Python loop. CPU seconds."

STOCK, NUMPY, TENSORS, PARSE = "stock tf.data", "NumPy", "shuffled to_tensorflow", "parse"
STOCK_GZIP, GZIP = "stock tf.data, gzip", "load and NumPy, gzip"
SHUFFLED, LITDATA, ARROW = "shuffled NumPy", "LitData", "Arrow file"
CONVERT, FLOOR = "convert", "floor"


class SpeedUp(NamedTuple):
    label: str
    ours: str
    other: str
    goals: dict[str, float]


def _by_table(*goals: float) -> dict[str, float]:
    """Name the goals for frames, clicks, deep, tokens, embeddings, text and images."""
    return dict(zip(WORKLOADS, goals, strict=True))


LITDATA_GOALS: dict[str, float] = {"frames": 2, "tokens": 2, "embeddings": 2}
SPEED_UPS = (
    SpeedUp("NumPy in order, over tf.data", NUMPY, STOCK, _by_table(3, 12, 8, 12, 5, 1.5, 2)),
    SpeedUp("Shuffled `to_tensorflow`, over tf.data", TENSORS, STOCK, _by_table(2, 4, 3, 5, 2.5, 1.5, 1)),
    SpeedUp("`parse` for serving, over tf.data", PARSE, STOCK, dict.fromkeys(WORKLOADS, 0.75)),
    SpeedUp("First epoch of a gzip file, over tf.data", GZIP, STOCK_GZIP, dict.fromkeys(WORKLOADS, 1)),
    SpeedUp("Shuffled NumPy, over LitData", SHUFFLED, LITDATA, LITDATA_GOALS),
    SpeedUp("Shuffled NumPy, over an Arrow file", SHUFFLED, ARROW, {}),
)
TIMES_THE_FLOOR = _by_table(1.25, 1.5, 1.5, 1.5, 1.5, 1.5, 1.5)
TIMES = {"An epoch of tf.data": STOCK, "An epoch of NumPy in order": NUMPY, "Converting": CONVERT}


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        outcomes = measure(f"headline {workload}", _contenders(workload, settings), settings, seconds=SAMPLE_SECONDS)
        figures = [
            Figure(each.label, ratios(outcomes, each.other, each.ours), at_least=each.goals.get(workload))
            for each in SPEED_UPS
        ]
        cost = ratios(outcomes, CONVERT, FLOOR)
        figures.append(Figure("Converting, times the floor", cost, at_most=TIMES_THE_FLOOR[workload]))
        figures += [
            Figure(f"{label}, CPU ms", [1000 * seconds for seconds in outcomes[name].values("cpu")], "ms")
            for label, name in TIMES.items()
        ]
        yield Section("headline", workload, METHOD, outcomes, figures)


def _contenders(workload: str, settings: Settings) -> list[Contender]:
    source = settings.table(workload, times=TABLE_SHARE)
    folder, shards = converted(source, "exact", settings)
    records = {"source": source, "folder": folder, "batch_size": BATCH_SIZE}
    # TensorFlow takes seconds to compress a file, so the file is kept beside the table.
    gzip = {"source": source, "file": f"{source}.tfrecord.gz", "batch_size": BATCH_SIZE}
    narrow = {"folder": converted(source, "float32", settings)[0]}

    def scratch(name: str) -> str:
        return f"{settings.scratch}/{workload}-by-{name}"

    def shuffled(path: object) -> dict[str, object]:
        return {"source": source, "folder": path, "case": "shuffled"}

    conversion = {"source": source, "output": scratch(CONVERT), "doubles": "exact", "workers": 1}
    # Importing TensorFlow takes seconds, so only two processes have it.
    contenders = [
        Contender(NUMPY, "ours:numpy_batches", records | {"float32": False}, process="plain"),
        Contender(STOCK, "tf_data:stock", records, note="less work: parses only the float32 keys", process="stock"),
        Contender(TENSORS, "tf_data:ours", records | {"shuffle": True}, process="tensorflow"),
        Contender(PARSE, "tf_data:parse", records, process="tensorflow"),
        Contender(STOCK_GZIP, "tf_data:stock_gzip", gzip | narrow, process="stock"),
        Contender(GZIP, "ours:foreign_file", gzip, process="plain"),
        Contender(CONVERT, "ours:convert", conversion),
        Contender(FLOOR, "floors:convert", {"source": source, "output": scratch(FLOOR), "like": shards}),
        Contender(ARROW, "formats.arrow_file:trial", shuffled(scratch("arrow")), note="less work: no checksums"),
        Contender(SHUFFLED, "formats.records:trial", shuffled(folder), process="plain"),
    ]
    if workload in LITDATA_GOALS:
        options, note = {"source": source, "folder": scratch("litdata")}, "less work: no checksums, and no batches"
        contenders.append(Contender(LITDATA, "formats.lit_data:shuffled", options, environments.LITDATA, note))
    return contenders
