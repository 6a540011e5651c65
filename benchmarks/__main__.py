"""Time seqrecords beside its peers, check that all give the source's values, and compare ratios with their goals."""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks import report
from benchmarks.results import Section
from benchmarks.settings import CHECKOUT, STORE_CASES, STORES, Settings
from benchmarks.workloads import NESTED, WORKLOADS

# The module of each suite in benchmarks.suites.
SUITES = {
    "headline": "headline",
    "write": "write",
    "stream": "stream",
    "analyze": "analyze",
    **{name: f"engines.{name}" for name in ("spark", "beam", "jar", "driver")},
    **{
        name: f"reading.{name}" for name in ("read", "loop", "lock", "rows", "packing", "preprocess", "wait", "formats")
    },
    **{name: f"sizes.{name}" for name in ("scale", "memory", "extremes", "strings")},
    **{name: name for name in ("compact", "production", "repairs", "stores")},
}


def _arguments() -> argparse.Namespace:
    epilog = "Exits with 1 if a contender failed or gave wrong values. A missed goal is only reported."
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: headline)")
    add("--workloads", nargs="+", choices=list(WORKLOADS), help="default: all for headline, else the first three")
    add("--stores", nargs="+", choices=STORES, default=STORES, help="for the suite stores (default: all)")
    add("--cases", nargs="+", choices=STORE_CASES, default=STORE_CASES, help="for the suite stores (default: all)")
    add("--scale", type=float, default=1.0, help="1, the default, is about 200 MB of Arrow data a table")
    add("--repeats", type=int, default=3, help="timed rounds after the warm-up (default: 3)")
    add("--no-peers", action="store_true", help="leave out whatever needs an environment of its own")
    add("--jar", type=Path, metavar="FILE", help="a spark-tfrecord jar for Spark 3.5 (default: fetch it with Maven)")
    add("--data", type=Path, metavar="DIR", default=CHECKOUT / ".cache", help="for all files (default: .cache)")
    add("--chart", type=Path, metavar="FILE", help="draw the headline's speed-ups into this SVG file")
    arguments = parser.parse_args()
    arguments.suites = arguments.suites or ["headline"]
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"no suite is called {unknown[0]}; choose from {', '.join(SUITES)}")
    if arguments.scale <= 0 or arguments.repeats < 1:
        parser.error("--scale and --repeats must be above 0")
    if arguments.jar and not arguments.jar.is_file():
        parser.error(f"--jar: {arguments.jar} is not a file")
    if arguments.chart and not ("headline" in arguments.suites and importlib.util.find_spec("matplotlib")):
        parser.error("--chart needs the suite headline, and matplotlib")
    return arguments


def main() -> int:
    arguments = _arguments()
    cache = arguments.data.resolve()
    (cache / "logs").mkdir(parents=True, exist_ok=True)
    sections: list[Section] = []
    print("Each number is the median of the repeats, with the lowest and highest in brackets.\n")
    for name in arguments.suites:
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=cache) as scratch:
            settings = Settings(
                cache=cache,
                scratch=Path(scratch),
                workloads=tuple(arguments.workloads or (WORKLOADS if name == "headline" else NESTED)),
                scale=arguments.scale,
                repeats=arguments.repeats,
                peers=not arguments.no_peers,
                jar=arguments.jar and arguments.jar.resolve(),
                stores=tuple(arguments.stores),
                cases=tuple(arguments.cases),
            )
            for section in importlib.import_module(f"benchmarks.suites.{SUITES[name]}").run(settings):
                sections.append(section)
                print(report.text(section), flush=True)
                (cache / "results.json").write_text(json.dumps(list(map(asdict, sections)), indent=1))
        print(f"{name} took {(time.monotonic() - start) / 60:.1f} minutes.\n", flush=True)

    if headline := [section for section in sections if section.suite == "headline"]:
        print(report.markdown(headline, settings))
        if arguments.chart:
            importlib.import_module("benchmarks.chart").draw(headline, report.conditions(settings), arguments.chart)
    verdicts = [figure.met for section in sections for figure in section.figures if figure.values]
    failures = sum(bool(outcome.error) for section in sections for outcome in section.outcomes.values())
    print(f"Goals: {verdicts.count(True)} met, {verdicts.count(False)} missed. Failed contenders: {failures}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
