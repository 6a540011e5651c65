"""The share of time that a 10 ms training step waits for its input, and the rate at which batches reach the device."""

import importlib.util
import os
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
MAX_PERCENT_ON_GPU, MAX_PERCENT_ON_CPU = 1, 2
MIN_PERCENT_OF_PINNED = 80

SEES_A_GPU = {
    "tensorflow": "bool(tensorflow.config.list_physical_devices('GPU'))",
    "torch": "torch.cuda.is_available()",
    "jax": "jax.default_backend() == 'gpu'",
}
ALONE = "one batch, again and again"
HOST, PREFETCHED, CACHED = "without prefetch", "with prefetch", "Dataset.cache()"
PINNED, REFILLED = "one pinned buffer", "one pinned buffer, filled each time"
FEEDS = {ALONE: "resident", HOST: "host", PREFETCHED: "prefetched"}


def run(settings: Settings) -> Iterator[Section]:
    installed = [name for name in SEES_A_GPU if importlib.util.find_spec(name)]
    if "frames" not in settings.workloads or not installed:
        print("wait: left out, as it needs the workload frames, and TensorFlow, Torch or JAX.\n")
        return
    # Otherwise JAX and TensorFlow each take most of the GPU's memory. The contenders inherit these variables.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")
    on_gpu = list(filter(_sees_a_gpu, installed))
    folder, _ = converted(settings.table("frames"), "float32", settings)
    frameworks = on_gpu or installed
    if left_out := [name for name in installed if name not in frameworks]:
        print(f"wait: {' and '.join(left_out)} left out, which cannot use the GPU.\n")
    for framework in frameworks:
        yield _waiting(framework, bool(on_gpu), folder, settings)
    if "torch" in frameworks:  # The pinned buffer is one of Torch.
        yield _copying([name for name in frameworks if name != "tensorflow"], bool(on_gpu), folder, settings)


def _sees_a_gpu(framework: str) -> bool:
    """Return whether the framework finds a GPU. It asks in a subprocess, or this process would keep GPU memory."""
    script = f"import {framework}; raise SystemExit(not {SEES_A_GPU[framework]})"
    return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def _waiting(framework: str, gpu: bool, folder: Path, settings: Settings) -> Section:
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
    max_percent = MAX_PERCENT_ON_GPU if gpu else MAX_PERCENT_ON_CPU
    for name in (HOST, PREFETCHED):
        # Without prefetching, the loop itself copies a batch to a GPU, or to JAX. That has no goal.
        goal = max_percent if name == PREFETCHED or not (gpu or framework == "jax") else None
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


def _copying(frameworks: list[str], gpu: bool, folder: Path, settings: Settings) -> Section:
    options = {"folder": folder, "gpu": gpu, "batch_size": BATCH_SIZE}
    contenders = [
        Contender(name, "training:copies_of_one_buffer", options | {"refill": name == REFILLED}, process="torch")
        for name in (PINNED, REFILLED)
    ]
    contenders += [
        Contender(name, "training:copies_of_batches", options | {"framework": name}, process=name)
        for name in frameworks
    ]
    outcomes = measure("wait copies", contenders, settings)
    figures = []
    for name in outcomes:
        rates = [sample["bytes"] / sample["wall"] / 1e6 for sample in outcomes[name].samples]
        figures.append(Figure(f"rate of {name}", rates, "MB/s"))
    for name in frameworks:
        for baseline in (PINNED, REFILLED):
            percents = [100 * ratio for ratio in ratios(outcomes, baseline, name, "wall")]
            goal = MIN_PERCENT_OF_PINNED if gpu and baseline == PINNED else None
            figures.append(Figure(f"rate of {name}, of that of {baseline}", percents, "%", at_least=goal))
    method = (
        f"The code that prefetches copies decoded float32 batches of {BATCH_SIZE} to {'a GPU' if gpu else 'the CPU'}."
        " The buffer sends as many bytes for each batch, and is pinned only for a GPU. Each copy is waited for."
    )
    return Section("wait", "frames, copied", method, outcomes, figures)
