"""One uncompressed Arrow IPC file, memory-mapped."""

import os
from functools import cache

import pyarrow as pa

from benchmarks.child import Trial
from benchmarks.contenders.formats import arrow_batches, cases


def trial(source: str, folder: str, case: str) -> Trial:
    return cases.trial(_reader(source, folder), source, case)


@cache
def _reader(source: str, folder: str) -> cases.Reader:
    os.mkdir(folder)
    path, table = f"{folder}/table.arrow", cases.source_table(source)
    # The file has one record batch, because `take` would first copy several batches into one.
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    mapped = pa.ipc.open_file(pa.memory_map(path)).read_all()
    (batch,) = mapped.to_batches()
    return arrow_batches.reader(
        source,
        folder,
        scans=[lambda columns: mapped.select(columns or mapped.column_names)],
        takes=[mapped.take],
        rows=[lambda position: batch.slice(position, 1).to_pylist()[0]],
    )
