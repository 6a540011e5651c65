"""What filter, windows and mix cost beside a plain epoch, and how much memory their scans keep."""

from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

METHOD = (
    "shuffled epochs in batches of 256, of records with exact doubles and of Parquet. The filter keeps every second"
    " row, and the mix has the two halves of the rows. The windows have 8 elements, with a stride of 8 or 2."
)
LIST_COLUMNS = {"clicks": "recent0", "deep": "events", "embeddings": "embedding", "text": "words"}
MAX_FILTER, MAX_MIX, MAX_BYTES_PER_ROW = 1, 1.2, 8.1  # The last allows for a few objects besides the array.


def run(settings: Settings) -> Iterator[Section]:
    for name in settings.workloads:
        source = workloads.table(settings.cache, name, settings.scale)
        for kind, folder in {"records": converted(source, "exact", settings)[0], "Parquet": source}.items():
            options = {"source": source, "folder": folder, "column": LIST_COLUMNS.get(name, name)}
            operations = ("plain", "filter", "mix", "windows", "overlapping")
            contenders = [Contender(each, "ours:shaped_epoch", options | {"operation": each}) for each in operations]
            contenders += [
                Contender(f"{each} scan", "ours:scan", options | {"operation": each}) for each in ("filter", "windows")
            ]
            outcomes = measure(f"rows {name} {kind}", contenders, settings)
            goals = {"filter": MAX_FILTER, "mix": MAX_MIX}
            figures = [
                Figure(
                    f"{each.name}: CPU relative to plain",
                    ratios(outcomes, each.name, "plain"),
                    at_most=goals.get(each.name),
                )
                for each in contenders[1:]
            ]
            figures += [
                Figure(
                    f"{each}: bytes kept for each row",
                    outcomes[each].values("bytes_per_row"),
                    "",
                    at_most=MAX_BYTES_PER_ROW,
                )
                for each in ("filter scan", "windows scan")
            ]
            yield Section("rows", f"{name} as {kind}", METHOD, outcomes, figures)
