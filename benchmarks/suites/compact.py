"""What joining small shards costs beside copying their files, and whether its memory grows with the data."""

from collections.abc import Iterator

import seqrecords
from benchmarks import workloads
from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

SHARDS = 100
GROWTH = 4
MAX_COST = 2
METHOD = (
    f"compact_shards on {SHARDS} plain shards, and on {GROWTH} times as many. Copying is shutil.copyfile of each shard."
    " It checks no checksums, and does not wait for the disk."
)


def run(settings: Settings) -> Iterator[Section]:
    for name in settings.workloads:
        contenders = []
        for label, times in {"compact": 1, "compact more": GROWTH}.items():
            source = workloads.table(settings.cache, name, settings.scale * times)
            folder = settings.scratch / f"{name}-{times}"
            seqrecords.to_records(source, folder, shards=SHARDS * times, quiet=True)
            options = {"folder": folder, "output": settings.scratch / label}
            contenders.append(Contender(label, "ours:compact", options | {"source": source}))
        options = {"folder": settings.scratch / f"{name}-1", "output": settings.scratch / "copy"}
        contenders.append(Contender("copy", "floors:copy_shards", options))
        outcomes = measure(f"compact {name}", contenders, settings)
        figures = [
            Figure("CPU relative to copying", ratios(outcomes, "compact", "copy"), at_most=MAX_COST),
            Figure("wall time relative to copying", ratios(outcomes, "compact", "copy", "wall")),
            Figure("growth of peak memory", ratios(outcomes, "compact more", "compact", "peak_mb")),
        ]
        yield Section("compact", name, METHOD, outcomes, figures, ("cpu", "wall", "peak_mb"))
