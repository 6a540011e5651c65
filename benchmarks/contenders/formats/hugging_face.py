"""Hugging Face datasets, on the memory-mapped Arrow file of its cache."""

import os
from functools import cache

import datasets

from benchmarks.child import Trial
from benchmarks.contenders.formats import arrow_batches, cases


def trial(source: str, folder: str, case: str) -> Trial:
    return cases.trial(_reader(source, folder), source, case)


@cache
def _reader(source: str, folder: str) -> cases.Reader:
    os.mkdir(folder)
    table = cases.source_table(source)
    # By default the file has a record batch for each 1,000 rows, which makes `take` much slower.
    data = (
        datasets.Dataset(table, fingerprint="benchmark")
        .with_format("arrow")
        .map(batched=True, batch_size=None, writer_batch_size=len(table), cache_file_name=f"{folder}/table.arrow")
    )
    python = data.with_format(None)
    return arrow_batches.reader(
        source,
        folder,
        scans=[lambda columns: data[:].select(columns or data.column_names)],
        takes=[lambda positions: data[:].take(positions), data.__getitem__],
        rows=[python.__getitem__, lambda position: data[position].to_pylist()[0]],
    )
