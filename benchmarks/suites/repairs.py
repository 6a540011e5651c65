"""What it costs to delete one row, and to set bad rows aside."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import seqrecords
from benchmarks.harness import Contender, measure
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

SHARDS = 100
ONE_IN = 1000
MAX_COST_OF_BAD_ROWS = 2
MAX_COST_OF_THE_OPTION = 1.05  # It should cost nothing. The rest is noise.
DELETE_METHOD = (
    f"delete_rows of one id from {SHARDS} plain shards. The scan reads the column id in batches. The copy is"
    " shutil.copyfile of one shard."
)
BAD_ROWS_METHOD = (
    "to_records with one worker, on the table with one more column of pairs, and shape= for it. In the damaged table,"
    f" one pair in {ONE_IN:,} has only one element."
)


def run(settings: Settings) -> Iterator[Section]:
    for name in settings.workloads:
        yield _deleting(name, settings)
        yield _setting_aside(name, settings)


def _deleting(name: str, settings: Settings) -> Section:
    folder = settings.scratch / f"{name}-shards"
    spec = seqrecords.to_records(settings.table(name), folder, shards=SHARDS, quiet=True)
    options = {"folder": folder, "output": settings.scratch / "deleted", "row": (spec.rows or 0) // 2}
    contenders = [
        Contender("delete", "repairs:delete_one_row", options),
        Contender("scan", "repairs:scan_ids", {"folder": folder}),
        Contender("copy", "repairs:copy_one_shard", {"folder": folder, "output": settings.scratch / "copy"}),
    ]
    outcomes = measure(f"delete {name}", contenders, settings)
    times = zip(*(outcomes[each.name].values("cpu") for each in contenders), strict=False)
    costs = [delete / (scan + 2 * copy) for delete, scan, copy in times]
    figures = [Figure("CPU relative to the scan and two copies", costs, at_most=1)]
    return Section("repairs", f"{name}, deleting", DELETE_METHOD, outcomes, figures)


def _setting_aside(name: str, settings: Settings) -> Section:
    whole, damaged = (_with_pairs(name, settings, damaged=damaged) for damaged in (False, True))
    cases = {"without the option": (whole, False), "no bad row": (whole, True), "some bad rows": (damaged, True)}
    contenders = [
        Contender(label, "repairs:convert", {"source": source, "output": settings.scratch / label, "tolerant": option})
        for label, (source, option) in cases.items()
    ]
    outcomes = measure(f"bad rows {name}", contenders, settings)
    figures = [
        Figure(f"CPU with {label}, relative", ratios(outcomes, label, "without the option"), at_most=goal)
        for label, goal in {"no bad row": MAX_COST_OF_THE_OPTION, "some bad rows": MAX_COST_OF_BAD_ROWS}.items()
    ]
    return Section("repairs", f"{name}, bad rows", BAD_ROWS_METHOD, outcomes, figures)


def _with_pairs(name: str, settings: Settings, *, damaged: bool) -> Path:
    folder = settings.scratch / f"{name}-{'damaged' if damaged else 'whole'}"
    folder.mkdir()
    for path in sorted(settings.table(name).glob("*.parquet")):
        table = pq.read_table(path)
        lengths = 2 - damaged * (table["id"].to_numpy() % ONE_IN == 1)
        offsets = np.append(0, lengths.cumsum())
        pairs = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.float32))
        group_rows = pq.read_metadata(path).row_group(0).num_rows
        pq.write_table(table.append_column("pair", pairs), folder / path.name, row_group_size=group_rows)
    return folder
