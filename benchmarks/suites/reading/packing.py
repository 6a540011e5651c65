"""How full packs and the batches of a budget are, and what they cost beside a plain epoch and beside grain."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.contenders.packing.rows import LENGTH
from benchmarks.environments import Environment
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Outcome, Section, ratios
from benchmarks.settings import Settings

GRAIN = Environment("grain-packing", ("grain==0.2.19", "pyarrow"))
GRAIN_BINS = 64
METHOD = (
    f"shuffled epochs of records, in packs of {LENGTH} tokens, or in batches of up to {8 * LENGTH}. Split packs are"
    f" half as long. grain packs rows that are in memory by first fit into {GRAIN_BINS} bins, and pads them."
)
MIN_PACKS_FULL, MIN_BUDGET_USED, MAX_COST, MIN_SPEED_UP, MAX_BYTES_PER_ROW = 99, 85, 1.5, 10, 8

# Other lengths, each with whether its rows are short beside a pack.
OTHER_LENGTHS: dict[str, tuple[Callable[[np.random.Generator, int], np.ndarray], bool]] = {
    "gamma": (lambda rng, rows: rng.gamma(9, 20, rows), True),
    "Pareto": (lambda rng, rows: 30 * (1 + rng.pareto(1.2, rows)), True),
    "two peaks": (lambda rng, rows: rng.poisson(rng.choice([25, 420], rows, p=[0.7, 0.3])), True),
    "long": (lambda rng, rows: 1900 * rng.weibull(2, rows), False),
}


def run(settings: Settings) -> Iterator[Section]:
    yield _speed(workloads.table(settings.cache, "tokens", settings.scale), settings)
    for name, (draw, are_short) in OTHER_LENGTHS.items():
        lengths = draw(np.random.default_rng(1), max(int(30_000 * settings.scale), 100)).astype(int).clip(1, LENGTH)
        tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.arange(lengths.sum(), dtype=np.int32))
        source = settings.scratch / f"{name}.parquet"
        pq.write_table(pa.table({"tokens": tokens}), source, use_dictionary=False)
        outcomes = measure(f"packing {name}", _epochs(source, source, "pack", "budget"), settings, seconds=0)
        yield Section("packing", f"lengths: {name}", "the same, of Parquet.", outcomes, _fullness(outcomes, are_short))


def _epochs(source: Path, folder: Path, *operations: str) -> list[Contender]:
    options = {"source": source, "folder": folder}
    ours = [Contender(each, "packing.ours:epoch", options | {"operation": each}) for each in operations]
    return [*ours, Contender("grain", "packing.grain_packs:epoch", {"source": source, "bins": GRAIN_BINS}, GRAIN)]


def _speed(source: Path, settings: Settings) -> Section:
    folder, _ = converted(source, "exact", settings)
    options = {"source": source, "folder": folder}
    scans = [
        Contender(f"{each} scan", "packing.ours:scan", options | {"operation": each})
        for each in ("pack", "split", "budget")
    ]
    cached = options | {"operation": "pack", "cache": settings.scratch / "cache"}
    contenders = [
        *_epochs(source, folder, "plain", "pack", "padded", "split", "budget"),
        *scans,
        Contender("cached scan", "packing.ours:scan", cached),
    ]
    outcomes = measure("packing tokens", contenders, settings)
    figures = _fullness(outcomes, are_short=True)
    for name in (each.name for each in contenders if each.name not in ("plain", "grain")):
        goal = MAX_COST if name == "pack" else None
        figures.append(Figure(f"{name}: CPU relative to plain", ratios(outcomes, name, "plain"), at_most=goal))
    for name in ("pack", "padded"):
        figures.append(Figure(f"{name}: speed-up over grain", ratios(outcomes, "grain", name), at_least=MIN_SPEED_UP))
    for name in (each.name for each in scans):
        kept = outcomes[name].values("bytes_per_row")
        figures.append(Figure(f"{name}: bytes kept for each row", kept, "", at_most=MAX_BYTES_PER_ROW))
    return Section("packing", "tokens", METHOD, outcomes, figures)


def _fullness(outcomes: Mapping[str, Outcome], are_short: bool) -> list[Figure]:
    return [
        Figure("packs: full", outcomes["pack"].values("full"), "%", at_least=MIN_PACKS_FULL if are_short else None),
        Figure("grain's packs: full", outcomes["grain"].values("full") if "grain" in outcomes else [], "%"),
        Figure("packs: full, relative to grain's", ratios(outcomes, "pack", "grain", "full"), at_least=1),
        Figure("budget: used", outcomes["budget"].values("full"), "%", at_least=MIN_BUDGET_USED),
    ]
