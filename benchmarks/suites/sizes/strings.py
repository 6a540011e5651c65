"""Whether dictionary-encoded strings cost what their rows cost: a large category, and a long string that repeats."""

from collections.abc import Iterator

from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

IDS, REPEATS, BATCH_SIZE = 300_000, 600, 8
MAX_COST, MAX_GROWTH, MAX_MB, MAX_REFUSAL_SECONDS = 2, 15, 400, 1
COLUMNS = ("cpu", "wall", "peak_mb")


def run(settings: Settings) -> Iterator[Section]:
    for kind in ("Parquet", "IPC", "Table"):
        yield _category(kind, settings)
    yield _repeats(settings)


def _category(kind: str, settings: Settings) -> Section:
    ids = max(1, round(IDS * settings.scale))
    inputs = {"strings": (ids, False), "category": (ids, True), "10 times the category": (10 * ids, True)}
    contenders = []
    for job in ("read", "convert"):
        for name, (count, category) in inputs.items():
            folder = settings.scratch / f"{kind}-{job}-{count}-{category}"
            options = {"folder": folder, "kind": kind, "count": count, "category": category, "job": job}
            contenders.append(Contender(f"{job} {name}", "strings:distinct_ids", options))
    outcomes = measure(f"strings {kind}", contenders, settings)
    figures = []
    for job in ("read", "convert"):
        cost = ratios(outcomes, f"{job} category", f"{job} strings")
        growth = ratios(outcomes, f"{job} 10 times the category", f"{job} category")
        figures.append(Figure(f"{job}: CPU relative to plain strings", cost, at_most=MAX_COST))
        figures.append(Figure(f"{job}: growth of CPU", growth, at_most=MAX_GROWTH))
    return Section(
        "strings", f"{ids:,} distinct ids, {kind}", "ids in random order, and one worker.", outcomes, figures
    )


def _repeats(settings: Settings) -> Section:
    count = max(1, round(REPEATS * settings.scale))
    contenders = [
        Contender("read", "strings:repeats", {"folder": settings.scratch, "count": count, "batch_size": BATCH_SIZE}),
        Contender("refuse a row of 2.5 GB", "strings:huge_row", {"folder": settings.scratch}),
    ]
    outcomes = measure("strings repeats", contenders, settings)
    figures = [
        Figure(f"{name}: peak", outcome.values("peak_mb")[-1:], "MB", at_most=MAX_MB)
        for name, outcome in outcomes.items()
    ]
    figures.append(
        Figure("time to refuse", outcomes[contenders[1].name].values("wall"), "s", at_most=MAX_REFUSAL_SECONDS)
    )
    method = f"in batches of {BATCH_SIZE}. Peak is the resident memory of the whole process."
    return Section(
        "strings", f"5,000 tiny rows, and then {count} times one of 1 MB", method, outcomes, figures, COLUMNS
    )
