"""The share of time that a 10 ms training step waits for its input, with and without prefetching to the device."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

BATCH_SIZE = 256
STEP_SECONDS = 0.01
STEPS = 200
MAX_PERCENT = 2

SEES_A_GPU = {
    "tensorflow": "bool(tensorflow.config.list_physical_devices('GPU'))",
    "torch": "torch.cuda.is_available()",
    "jax": "jax.default_backend() == 'gpu'",
}
ALONE = "one batch, again and again"
HOST, PREFETCHED, CACHED = "without prefetch", "with prefetch", "Dataset.cache()"
FEEDS = {ALONE: "resident", HOST: "host", PREFETCHED: "prefetched"}


def run(settings: Settings) -> Iterator[Section]:
    installed = [name for name in SEES_A_GPU if importlib.util.find_spec(name)]
    if "frames" not in settings.workloads or not installed:
        print("wait: left out, as it needs the workload frames, and TensorFlow, Torch or JAX.\n")
        return
    on_gpu = list(filter(_sees_a_gpu, installed))
    folder, _ = converted(settings.table("frames"), "float32", settings)
    for framework in on_gpu or installed:
        yield _section(framework, bool(on_gpu), folder, settings)


def _sees_a_gpu(framework: str) -> bool:
    """Return whether the framework finds a GPU. It asks in a subprocess, or this process would keep GPU memory."""
    script = f"import {framework}; raise SystemExit(not {SEES_A_GPU[framework]})"
    return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def _section(framework: str, gpu: bool, folder: Path, settings: Settings) -> Section:
    source, steps = settings.table("frames"), max(10, round(STEPS * min(settings.scale, 1)))
    options = {"source": source, "folder": folder, "framework": framework}
    options |= {"gpu": gpu, "batch_size": BATCH_SIZE, "steps": steps, "seconds": STEP_SECONDS}
    feeds = FEEDS | ({CACHED: "cached"} if framework == "tensorflow" else {})
    contenders = [
        Contender(name, "training:steps_of", options | {"feed": feed}, process=framework)
        for name, feed in feeds.items()
    ]
    outcomes = measure(f"wait {framework}", contenders, settings)

    def percent(name: str) -> list[float]:
        return [100 * waiting / (steps * STEP_SECONDS + waiting) for waiting in outcomes[name].values("waiting")]

    figures = []
    for name in (HOST, PREFETCHED):
        # Without prefetching, the loop itself copies a batch to a GPU, or to JAX. That has no goal.
        goal = MAX_PERCENT if name == PREFETCHED or not (gpu or framework == "jax") else None
        figures.append(Figure(f"waiting {name}", percent(name), "%", at_most=None if CACHED in feeds else goal))
        if CACHED in feeds:
            points = [ours - cached for ours, cached in zip(percent(name), percent(CACHED), strict=False)]
            figures.append(Figure(f"waiting {name}, less that over {CACHED}", points, "%", at_most=goal))
        figures.append(Figure(f"time of the loop {name}, relative to one batch", ratios(outcomes, name, ALONE, "wall")))
    method = (
        f"{steps} steps of {framework} on shuffled float32 batches of {BATCH_SIZE}, on {'a GPU' if gpu else 'the CPU'}."
        f" A step of {STEP_SECONDS * 1000:g} ms holds Python's lock for its first half. Then it reduces its batch on"
        " the device, and sleeps. Waiting is the wall time in next(). The CPU time there is that of the loop alone."
    )
    columns = ("cpu", "wall", "waiting", "next_cpu")
    return Section("wait", f"frames in {framework}", method, outcomes, figures, columns)
