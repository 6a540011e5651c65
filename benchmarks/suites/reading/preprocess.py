"""What `preprocess` adds to an epoch, and how that compares with Keras' layers in stock tf.data."""

from collections.abc import Iterator
from typing import Any

import seqrecords
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

BATCH_SIZE = 256
MAX_COST, AS_FAST_AS_STOCK = 1.3, 3

# Every column but the id and the label is preprocessed.
FITS: dict[str, dict[str, Any]] = {
    "frames": {"vocabulary": {"name": None}, "standardize": ["frames"]},
    "clicks": {
        "vocabulary": {
            **{f"cat{index}": 50_000 for index in range(8)},
            (*(f"recent{index}" for index in range(4)), "baskets"): 50_000,
            "tags": None,
        },
        "standardize": [f"num{index}" for index in range(8)],
    },
}

STOCK = "stock tf.data"
METHOD = (
    f"a Python loop over batches of {BATCH_SIZE} records, with every feature looked up or standardized. Stock uses"
    " StringLookup, IntegerLookup and Normalization. Ratios are of CPU seconds."
)


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        if workload in FITS:
            yield _epochs(workload, settings)


def _epochs(workload: str, settings: Settings) -> Section:
    source, file = settings.table(workload), settings.scratch / f"{workload}.json"
    file.write_text(seqrecords.fit_preprocessor(source, **FITS[workload], quiet=True).to_json())
    folder, _ = converted(source, "float32", settings)
    common = {"source": source, "folder": folder, "batch_size": BATCH_SIZE, "file": file}
    ways = {"NumPy": {"tensorflow": False, "float32": True}, "to_tensorflow": {"tensorflow": True, "float32": True}}
    if workload == "frames":  # Only it has doubles.
        ways["NumPy, exact"] = {
            "tensorflow": False,
            "float32": False,
            "folder": converted(source, "exact", settings)[0],
        }
    contenders = [Contender(STOCK, "preprocess.epochs:stock", common)]
    for way, options in ways.items():
        contenders += [
            Contender(name, "preprocess.epochs:ours", common | options | {"file": given}, process="ours")
            for name, given in ((way, file), (f"{way}, without", None))
        ]
    outcomes = measure(f"preprocess {workload}", contenders, settings)
    figures = [
        Figure(f"{way}, times an epoch without", ratios(outcomes, way, f"{way}, without"), at_most=MAX_COST)
        for way in ways
    ]
    figures += [
        Figure(f"{way}, as fast as {STOCK}", ratios(outcomes, STOCK, way), at_least=AS_FAST_AS_STOCK)
        for way in ("NumPy", "to_tensorflow")
    ]
    return Section("preprocess", workload, METHOD, outcomes, figures)
