"""The process that contenders run in. It reads requests from stdin and writes answers to stdout, as JSON lines."""

import importlib
import json
import os
import resource
import shutil
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Trial:
    run: Callable[[], object]  # One pass over the data. Nothing else is timed.
    check: Callable[[], object]  # Called once, after the last pass. Raises if the values differ from the source.
    output: str | None = None  # A folder that `run` creates. It is removed before each pass.
    reset: Callable[[], object] = int  # Called before each pass, after `output` is removed.
    counts: Callable[[], dict[str, float]] = dict  # Called after each pass. Returns more measurements of that pass.


def sample(trial: Trial, min_seconds: float) -> dict[str, float]:
    """Return the CPU seconds (of all threads), wall seconds and counts of a pass, and this process's peak memory."""
    cpu = wall = 0.0
    passes = 0
    counts: Counter[str] = Counter()
    while wall < min_seconds or not passes:
        if trial.output:
            shutil.rmtree(trial.output, ignore_errors=True)
        trial.reset()
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        trial.run()
        cpu += time.process_time() - cpu_start
        wall += time.perf_counter() - wall_start
        passes += 1
        counts.update(trial.counts())
    totals = {"cpu": cpu, "wall": wall, **counts}
    return {key: total / passes for key, total in totals.items()} | {"peak_mb": _peak_bytes() / 1e6}


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts at the parent's size.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _answer(request: dict[str, Any], trials: dict[str, Trial]) -> dict[str, Any]:
    name = request["name"]
    if request["do"] == "sample":
        return sample(trials[name], request["seconds"])
    if request["do"] == "check":
        trials[name].check()
        return {}
    module, function = request["target"].split(":")
    prepare = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)
    if request["do"] == "prepare":
        trials[name] = prepare(**request["options"])
    return {}


def main() -> None:
    # Keep stdout for the answers. Everything that libraries, native code and the JVM print goes to stderr.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    trials: dict[str, Trial] = {}
    for line in sys.stdin:
        try:
            answer = _answer(json.loads(line), trials)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
