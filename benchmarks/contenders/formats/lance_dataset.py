"""A Lance dataset with one data file, read as a dataset or as that file."""

from functools import cache, partial
from pathlib import Path

import lance
from lance.file import LanceFileReader

from benchmarks.child import Trial
from benchmarks.contenders.formats import arrow_batches, cases


def trial(source: str, folder: str, case: str) -> Trial:
    return cases.trial(_reader(source, folder), source, case)


@cache
def _reader(source: str, folder: str) -> cases.Reader:
    table = cases.source_table(source)
    data = lance.write_dataset(table, folder, max_rows_per_file=len(table))
    (path,) = Path(folder, "data").iterdir()
    file = LanceFileReader(str(path))
    return arrow_batches.reader(
        source,
        folder,
        scans=[partial(data.to_table, batch_size=rows) for rows in (len(table), 8192)],
        takes=[data.take, arrow_batches.sorted_take(lambda positions: file.take_rows(positions.tolist()).to_table())],
        rows=[
            lambda position: data.take([position]).to_pylist()[0],
            lambda position: file.take_rows([position]).to_table().to_pylist()[0],
        ],
    )
