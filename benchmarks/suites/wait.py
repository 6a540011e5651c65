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
FEEDS = {ALONE: "resident", "without prefetch": "host", "with prefetch": "prefetched"}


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
    contenders = [
        Contender(name, "training:steps_of", options | {"feed": feed}, process=framework)
        for name, feed in FEEDS.items()
    ]
    outcomes = measure(f"wait {framework}", contenders, settings)
    figures = [
        Figure(
            f"waiting {name}, on {'a GPU' if gpu else 'the CPU'}",
            [100 * (1 - ratio) for ratio in ratios(outcomes, ALONE, name, "wall")],
            unit="%",
            at_most=MAX_PERCENT if gpu and feed == "prefetched" else None,
        )
        for name, feed in FEEDS.items()
        if name != ALONE
    ]
    method = (
        f"{steps} steps of {framework} on shuffled float32 batches of {BATCH_SIZE}. A step reduces its batch on the"
        f" device, and sleeps out the rest of {STEP_SECONDS * 1000:g} ms."
        " Waiting is the wall time that fresh batches add."
    )
    if not gpu:
        method += f" NO GPU WAS FOUND: this ran on the CPU, and says nothing of the goal of {MAX_PERCENT}% on a GPU."
    return Section("wait", f"frames in {framework}", method, outcomes, figures)
