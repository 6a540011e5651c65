"""The share of an epoch's CPU time under Python's lock. It limits how many cores can help, and stalls the training."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section
from benchmarks.settings import CHECKOUT, Settings


class Case(NamedTuple):
    way: str  # "NumPy", or a method of Batches.
    library: str
    batch_size: int
    max_percent: float

    @property
    def name(self) -> str:
        return f"{self.way}, {self.batch_size}"


CASES = (
    Case("NumPy", "numpy", 256, 10),
    Case("to_tensorflow", "tensorflow", 256, 10),
    Case("to_torch", "torch", 256, 15),
    Case("NumPy", "numpy", 32, 25),
)
METHOD = (
    "Shuffled, padded batches of default records, in a Python loop. The share is of the CPU seconds of all threads."
)


def run(settings: Settings) -> Iterator[Section]:
    if sys.platform != "linux":
        print("lock: left out, as it needs Linux.\n")
        return
    clock = settings.scratch / "lock_clock.so"
    subprocess.run(
        ["g++", "-O2", "-shared", "-fPIC", CHECKOUT / "benchmarks/contenders/lock_clock.cc", "-o", clock], check=True
    )
    cases = [case for case in CASES if importlib.util.find_spec(case.library)]
    for workload in settings.workloads:
        source = settings.table(workload)
        folder, _ = converted(source, "exact", settings)
        options = {"source": source, "folder": folder}
        contenders = [
            Contender(
                case.name,
                "lock:epoch",
                options | {"way": case.way, "batch_size": case.batch_size},
                process=case.library,
            )
            for case in cases
        ]
        with mock.patch.dict(os.environ, LD_PRELOAD=str(clock)):
            outcomes = measure(f"lock {workload}", contenders, settings)
        figures = [
            Figure(
                f"{case.name}, under the lock",
                [100 * sample["locked"] / sample["cpu"] for sample in outcomes[case.name].samples],
                "%",
                at_most=case.max_percent,
            )
            for case in cases
        ]
        yield Section("lock", workload, METHOD, outcomes, figures)
