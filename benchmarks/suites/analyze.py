"""What fitting a preprocessor costs beside counting with pyarrow, and how long a large one takes to load."""

import json
from collections.abc import Iterator

from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

METHOD = (
    "fit_preprocessor with no caps, on Parquet and on records with exact doubles. pyarrow reads the same columns of the"
    " Parquet, and calls value_counts, mean and stddev. It does not sort the counts."
)
COLUMNS = {
    "frames": {"vocabulary": [["label"], ["name"]], "standardize": ["frames"]},
    "clicks": {
        "vocabulary": [*([f"cat{i}"] for i in range(8)), [*(f"recent{i}" for i in range(4)), "baskets"], ["tags"]],
        "standardize": [f"num{i}" for i in range(8)],
    },
}
MAX_COST = 1.5
LOADED_VALUES = 10_000_000
MAX_LOAD_SECONDS = 10


def run(settings: Settings) -> Iterator[Section]:
    for name in filter(COLUMNS.__contains__, settings.workloads):
        source = settings.table(name)
        options = {"source": source, **COLUMNS[name]}
        folders = {"Parquet": source, "records": converted(source, "exact", settings)[0]}
        contenders = [Contender(kind, "preprocess.fit:ours", options | {"folder": folders[kind]}) for kind in folders]
        contenders.append(Contender("pyarrow", "preprocess.fit:arrow", options))
        outcomes = measure(f"analyze {name}", contenders, settings)
        figures = [
            Figure(f"{kind}: CPU relative to pyarrow", ratios(outcomes, kind, "pyarrow"), at_most=MAX_COST)
            for kind in folders
        ]
        figures += [
            Figure(f"{kind}: wall time relative to pyarrow", ratios(outcomes, kind, "pyarrow", "wall"))
            for kind in folders
        ]
        yield Section("analyze", name, METHOD, outcomes, figures, ("cpu", "wall", "peak_mb"))
    yield _loading(settings)


def _loading(settings: Settings) -> Section:
    size = max(int(LOADED_VALUES * settings.scale), 1)
    numbers = range(10**12, 10**12 + 7919 * size, 7919)
    contenders = []
    for kind, make_value in {"string": "item-{}".format, "int64": int}.items():
        vocabulary = {"leaves": ["item"], "kind": kind, "count": size, "values": list(map(make_value, numbers))}
        path = settings.scratch / f"{kind}.json"
        path.write_text(json.dumps({"preprocessor_version": 1, "vocabularies": [vocabulary], "standardize": []}))
        options = {"path": path, "size": size, "last": make_value(numbers[-1])}
        contenders.append(Contender(kind, "preprocess.fit:load", options))
    outcomes = measure("analyze loading", contenders, settings, warmups=0)
    figures = [
        Figure(f"{kind}: wall time", outcomes[kind].values("wall"), "s", at_most=MAX_LOAD_SECONDS) for kind in outcomes
    ]
    method = f"from a file with {size:,} values to the first batch. The strings have 18 bytes."
    return Section("analyze", "loading", method, outcomes, figures, ("cpu", "wall", "peak_mb"))
