"""Compares reading batches with the floor and the peers on the same float32 records, and with pyarrow on Parquet."""

from collections.abc import Iterator

from benchmarks.environments import TFRECORD, TFX
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

BATCH_SIZE = 256
NUMPY_AS_FAST_AS_STOCK = {"frames": 5, "clicks": 8, "deep": 8}
TENSORFLOW_AS_FAST_AS_STOCK = {"frames": 3, "clicks": 4, "deep": 4}
SHUFFLE_COST = 1.3
TIMES_PYARROW = 1.3

STOCK, NUMPY = "stock tf.data", "ours, NumPy"
METHOD = f"float32 records from the page cache, in batches of {BATCH_SIZE}. Ratios are of CPU seconds."


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        outcomes = measure(f"read {workload}", _contenders(workload, settings), settings)
        speed_ups = [
            ("NumPy", STOCK, NUMPY_AS_FAST_AS_STOCK[workload]),
            ("to_tensorflow", STOCK, TENSORFLOW_AS_FAST_AS_STOCK[workload]),
            ("NumPy", "tfx-bsl", None),
            ("NumPy", "tfrecord package", None),
        ]
        costs = [
            ("NumPy, times the floor", NUMPY, "floor", None),
            ("shuffled, times in order", "ours, NumPy, shuffled", NUMPY, SHUFFLE_COST),
            ("from Parquet, times pyarrow", "ours, NumPy from Parquet", "pyarrow from Parquet", TIMES_PYARROW),
        ]
        figures = [
            Figure(f"{way}, as fast as {peer}", ratios(outcomes, peer, f"ours, {way}"), at_least=goal)
            for way, peer, goal in speed_ups
        ]
        figures += [Figure(label, ratios(outcomes, above, below), at_most=goal) for label, above, below, goal in costs]
        yield Section("read", workload, METHOD, outcomes, figures)


def _contenders(workload: str, settings: Settings) -> list[Contender]:
    source = settings.table(workload)
    folder, files = converted(source, "float32", settings)
    batched = {"source": source, "batch_size": BATCH_SIZE}
    records = batched | {"folder": folder}
    sample, fraction = settings.sample_table(workload)
    stock_note, tfx_note = "", ""
    if workload == "deep":
        stock_note = "less work: gives null positions, not masks"
        tfx_note = "less work: skips nulls, and leaves the third level's lengths apart"
    return [
        Contender("floor", "floors:read_bytes", {"files": files}, note="reads the bytes, and no more"),
        Contender(STOCK, "tf_data:stock", records | {"files": files}, note=stock_note),
        Contender("tfx-bsl", "peers.tfx:read", batched | {"files": files}, TFX, tfx_note),
        Contender(
            "tfrecord package",
            "peers.tfrecord_package:read",
            {"source": sample, "files": converted(sample, "float32", settings)[1]},
            TFRECORD,
            "less work: checks no checksums, and gives rows of raw keys, not batches",
            fraction=fraction,
        ),
        Contender(NUMPY, "ours:numpy_batches", records | {"float32": True}),
        Contender("ours, NumPy, shuffled", "ours:numpy_batches", records | {"float32": True, "shuffle": True}),
        Contender("ours, to_tensorflow", "tf_data:ours", records),
        Contender("pyarrow from Parquet", "floors:decode_parquet", {"source": source}, note="gives Arrow, not NumPy"),
        Contender("ours, NumPy from Parquet", "ours:numpy_batches", batched | {"folder": source, "float32": False}),
    ]
