"""What shuffling adds to an epoch of records, and what batches add to pyarrow's decoding of Parquet."""

from collections.abc import Iterator

from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

BATCH_SIZE = 256
MAX_COST = 1.3
METHOD = f"NumPy batches of {BATCH_SIZE} from the page cache. Ratios are of CPU seconds."


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        source = settings.table(workload)
        parquet = {"source": source, "folder": source, "batch_size": BATCH_SIZE, "float32": False}
        records = parquet | {"folder": converted(source, "exact", settings)[0]}
        contenders = [
            Contender("in order", "ours:numpy_batches", records),
            Contender("shuffled", "ours:numpy_batches", records | {"shuffle": True}),
            Contender("pyarrow", "floors:decode_parquet", {"source": source}, note="gives Arrow, not NumPy"),
            Contender("from Parquet", "ours:numpy_batches", parquet),
        ]
        outcomes = measure(f"read {workload}", contenders, settings)
        figures = [
            Figure(f"{above}, times {below}", ratios(outcomes, above, below), at_most=MAX_COST)
            for above, below in [("shuffled", "in order"), ("from Parquet", "pyarrow")]
        ]
        yield Section("read", workload, METHOD, outcomes, figures)
