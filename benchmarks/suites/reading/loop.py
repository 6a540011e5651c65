"""Compares padded batches with stock tf.data, when a Python loop takes them, as Keras and JAX do."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings


class Case(NamedTuple):
    way: str  # "NumPy" or "to_tensorflow"
    batch_size: int
    as_fast_as_stock: dict[str, float]  # The goal for each workload.

    def name(self, way: str) -> str:
        return f"padded {self.batch_size}, {way}"


CASES = (
    Case("NumPy", 256, {"frames": 3, "clicks": 4, "deep": 2}),
    Case("to_tensorflow", 256, {"frames": 2, "clicks": 2, "deep": 1.5}),
    Case("to_tensorflow", 32, {"frames": 1.25, "clicks": 1.25, "deep": 1}),
)

STOCK = "stock tf.data"
METHOD = "float32 records from the page cache, in a Python loop. Ratios are of CPU seconds."


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        outcomes = measure(f"loop {workload}", _contenders(settings.table(workload), settings), settings)
        figures = [
            Figure(
                f"{case.name(case.way)}, as fast as {STOCK}",
                ratios(outcomes, case.name(STOCK), case.name(case.way)),
                at_least=case.as_fast_as_stock.get(workload),
            )
            for case in CASES
        ]
        yield Section("loop", workload, METHOD, outcomes, figures)


def _contenders(source: Path, settings: Settings) -> list[Contender]:
    folder, _ = converted(source, "float32", settings)
    contenders = {}  # By name, because two cases may need the same stock contender.
    for case in CASES:
        options = {"source": source, "folder": folder, "batch_size": case.batch_size, "pad": True}
        stock, ours = case.name(STOCK), case.name(case.way)
        # Importing TensorFlow takes seconds, so the contenders of each side share a process.
        contenders[stock] = Contender(stock, "tf_data:stock", options, note="less work: no masks", process="stock")
        tensorflow = case.way == "to_tensorflow"
        contenders[ours] = Contender(
            ours, "tf_data:ours", options | {"tensorflow": tensorflow, "float32": True}, process="ours"
        )
    return list(contenders.values())
