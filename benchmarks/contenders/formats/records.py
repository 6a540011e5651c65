"""The records of seqrecords, read through its public interface."""

from dataclasses import replace
from functools import cache

import seqrecords
from benchmarks.child import Trial
from benchmarks.contenders.formats import cases
from benchmarks.contenders.formats.cases import BATCH_SIZE, TWO_COLUMNS


def trial(source: str, folder: str, case: str) -> Trial:
    data = seqrecords.load(folder, columns=TWO_COLUMNS if case == "columns" else None)
    reader = cases.Reader(
        folder,
        shuffled=[lambda: data.shuffle(0).batches(BATCH_SIZE)],
        columns=[lambda: data.batches(BATCH_SIZE)],
        row=[lambda position: data[position]],
        listed=[lambda positions: data[positions].batches(BATCH_SIZE)],
    )
    return cases.trial(reader, source, case)


def first_rows(source: str, folder: str) -> Trial:
    """Time single rows of a dataset that was just loaded, and so does not yet know where its records start."""
    load = cache(lambda: seqrecords.load(folder))
    rows = cases.trial(cases.Reader(folder, [], [], [lambda position: load()[position]], []), source, "row")

    def reset() -> None:
        rows.reset()
        load.cache_clear()
        load()

    return replace(rows, reset=reset)
