"""Run contenders in processes of their own: warm each up, time them in turns, then check their values."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import environments
from benchmarks.environments import Environment, Unavailable
from benchmarks.results import Outcome
from benchmarks.settings import CHECKOUT, Settings

# A shorter measurement is mostly noise, so quick passes are repeated and averaged.
SHORTEST_SECONDS = 1.2
# Imports and checks are not timed, so this many processes do them at once. A check can take gigabytes.
UNTIMED_PROCESSES = 2


@dataclass(frozen=True)
class Contender:
    name: str
    target: str  # "module:function" in benchmarks.contenders.
    options: Mapping[str, object]  # The function's arguments. Paths arrive as strings.
    environment: Environment | None = None  # None is the interpreter that runs the benchmarks.
    note: str = ""  # Says how its work differs from that of seqrecords.
    cannot: str = ""  # Why it cannot do this job at all. It is then listed, but not run.
    timed: bool = True  # If False, it runs once, only to have its values checked.
    process: str = ""  # Contenders that name the same process share it.


class Failed(Exception):
    """A contender raised, or its process ended."""


class Child:
    """A running `benchmarks.child`."""

    def __init__(self, python: Path, log: Path, imports: Sequence[Path] = ()) -> None:
        self.log = log
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, [CHECKOUT, CHECKOUT / "codecs", *imports])),
            # Cloud clients that the peers import would otherwise look for a metadata server.
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            # No peer may contact a hub, look for a newer version, or report its use.
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_DATASETS_OFFLINE": "1",
            "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
            "LITDATA_DISABLE_VERSION_CHECK": "1",
        }
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [python, "-m", "benchmarks.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | variables,
                text=True,
            )

    def ask(self, do: str, contender: Contender, seconds: float = 0) -> dict[str, Any]:
        assert self.process.stdout
        request = {"do": do, "name": contender.name, "target": contender.target, "options": contender.options}
        request["seconds"] = seconds
        with suppress(BrokenPipeError):
            print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        answer: dict[str, Any] = json.loads(line) if line else {"error": f"exit status {self.process.wait()}"}
        if "error" in answer:
            raise Failed(f"{answer['error']}; see {self.log}")
        return answer

    def close(self) -> None:
        """End the process by closing its input, which lets it stop a JVM that it started."""
        try:
            self.process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def measure(
    title: str,
    contenders: Sequence[Contender],
    settings: Settings,
    *,
    warmups: int = 1,
    seconds: float = SHORTEST_SECONDS,
) -> dict[str, Outcome]:
    """Return each contender's outcome by name. One that fails, or gives wrong values, has no samples."""
    entered = [each for each in contenders if settings.peers or each.environment is None]
    samples: dict[str, list[dict[str, float]]] = {each.name: [] for each in entered}
    errors: dict[str, str] = {}
    children: dict[str, Child] = {}
    seconds *= min(settings.scale, 1)

    def runnable() -> list[Contender]:
        return [each for each in entered if not each.cannot and each.name not in errors]

    @contextmanager
    def attempt(contender: Contender) -> Iterator[None]:
        try:
            yield
        except (Failed, Unavailable) as error:
            errors[contender.name] = str(error)
            samples[contender.name] = []

    def child(contender: Contender) -> Child:
        key = contender.process or contender.name
        if key not in children:
            children[key] = _start(contender.environment, f"{title} {key}", settings.cache)
            stack.callback(children[key].close)
        return children[key]

    def load(group: list[Contender]) -> None:
        for contender in group:
            with attempt(contender):
                child(contender).ask("import", contender)

    def check(group: list[Contender]) -> None:
        for contender in group:
            with attempt(contender):
                child(contender).ask("check", contender)
            if not contender.process:
                child(contender).process.terminate()  # Free its memory: a check loads whole tables.

    def in_each_process(action: Callable[[list[Contender]], None]) -> None:
        groups: dict[str, list[Contender]] = {}
        for contender in runnable():
            groups.setdefault(contender.process or contender.name, []).append(contender)
        list(pool.map(action, groups.values()))

    with ExitStack() as stack:
        pool = ThreadPoolExecutor(UNTIMED_PROCESSES)
        stack.callback(pool.shutdown, cancel_futures=True)
        for contender in runnable():
            with attempt(contender):
                child(contender)  # One at a time, since two contenders may need the same environment installed.
        in_each_process(load)
        for contender in runnable():
            with attempt(contender):
                child(contender).ask("prepare", contender)
                for _ in range(warmups if contender.timed else 1):
                    child(contender).ask("sample", contender)
        # The contenders take turns, so that a slow period of the machine affects both sides of a ratio.
        for _ in range(settings.repeats):
            for contender in runnable():
                if contender.timed:
                    with attempt(contender):
                        samples[contender.name].append(child(contender).ask("sample", contender, seconds))
        in_each_process(check)
    return {
        each.name: Outcome(samples[each.name], each.note, each.cannot, errors.get(each.name, "")) for each in entered
    }


def _start(environment: Environment | None, label: str, cache: Path) -> Child:
    log = cache / "logs" / (re.sub(r"[^\w.]+", "-", label).strip("-") + ".log")
    if environment is None:
        return Child(Path(sys.executable), log)
    return Child(environments.interpreter(environment, cache), log, [CHECKOUT / "pipelines"])
