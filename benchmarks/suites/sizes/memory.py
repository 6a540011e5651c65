"""Whether memory follows the real sizes of rows: when they suddenly grow, and when `bucket_by` holds large ones."""

from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section
from benchmarks.settings import Settings

TINY_ROWS, LARGE_ROWS, BATCH_SIZE = 400_000, 500, 8
MAX_MB = 400
BUCKET_MB = 32 * BATCH_SIZE  # The rows that bucket_by sorts together.
MAX_BUCKETS_HELD = 1.5
COLUMNS = ("cpu", "wall", "peak_mb")
METHOD = f"exact doubles, in batches of {BATCH_SIZE}. Peak is the resident memory of the whole process."


def run(settings: Settings) -> Iterator[Section]:
    yield _growing_rows(settings)
    yield _buckets(settings)


def _growing_rows(settings: Settings) -> Section:
    tiny, large = (max(1, round(rows * settings.scale)) for rows in (TINY_ROWS, LARGE_ROWS))
    contenders = []
    for name, row_groups in {"one row group": 1, "40 row groups": 40}.items():
        source = workloads.uneven(settings.cache, tiny=tiny, large=large, row_groups=row_groups)
        reading = {"source": source, "batch_size": BATCH_SIZE, "float32": False}
        writing = {"source": source, "output": settings.scratch / f"out-{row_groups}", "doubles": "exact", "workers": 1}
        contenders.append(Contender(f"read Parquet, {name}", "ours:numpy_batches", reading | {"folder": source}))
        contenders.append(Contender(f"convert, {name}", "ours:convert", writing))
    folder, _ = converted(source, "exact", settings)
    contenders.append(Contender("read records", "ours:numpy_batches", reading | {"folder": folder}))
    outcomes = measure("memory uneven", contenders, settings)
    figures = [
        Figure(f"{name}: peak", outcome.values("peak_mb")[-1:], "MB", at_most=MAX_MB)
        for name, outcome in outcomes.items()
    ]
    return Section("memory", f"{tiny:,} tiny rows, and then {large} of 1 MB", METHOD, outcomes, figures, COLUMNS)


def _buckets(settings: Settings) -> Section:
    rows = max(8, round(4 * BUCKET_MB * settings.scale))
    source = workloads.grid(settings.cache, rows=rows, columns=1, length=125_000)
    options = {"source": source, "folder": converted(source, "exact", settings)[0], "batch_size": BATCH_SIZE}
    contenders = [
        Contender("plain", "ours:numpy_batches", options | {"float32": False}),
        Contender("bucket_by", "ours:bucketed", options | {"column": "c0"}),
    ]
    outcomes = measure("memory buckets", contenders, settings)
    peaks = zip(*(outcomes[each.name].values("peak_mb")[-1:] for each in contenders), strict=False)
    held = [(bucketed - plain) / BUCKET_MB for plain, bucketed in peaks]
    figure = Figure("bucket_by: added memory, relative to its 32 batches", held, at_most=MAX_BUCKETS_HELD)
    return Section("memory", "rows of 1 MB", METHOD, outcomes, [figure], COLUMNS)
