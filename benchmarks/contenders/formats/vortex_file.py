"""One Vortex file, read through its cache of segments or memory-mapped."""

import os
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import vortex

from benchmarks.child import Trial
from benchmarks.contenders.formats import arrow_batches, cases


def trial(source: str, folder: str, case: str) -> Trial:
    return cases.trial(_reader(source, folder), source, case)


@cache
def _reader(source: str, folder: str) -> cases.Reader:
    os.mkdir(folder)
    path, table = f"{folder}/table.vortex", cases.source_table(source)
    vortex.io.write(table, path)
    files = [vortex.open(path, memory_map=mapped) for mapped in (True, False)]
    prepared = [file.to_repeated_scan() for file in files]

    def scan(file: vortex.VortexFile, columns: list[str] | None) -> pa.Table:
        return file.to_arrow(columns, schema=pa.schema(map(table.field, columns or table.column_names))).read_all()

    def take(file: vortex.VortexFile, positions: np.ndarray) -> pa.Table:
        return file.to_arrow(indices=vortex.array(pa.array(positions, pa.uint64())), schema=table.schema).read_all()

    def through_arrow(repeated: vortex.RepeatedScan, position: int) -> dict[str, Any]:
        return repeated.execute(row_range=(position, position + 1)).to_arrow().read_all().to_pylist()[0]

    def scalar(repeated: vortex.RepeatedScan, position: int) -> dict[str, Any]:
        return repeated.scalar_at(position).as_py()

    # Vortex cannot turn a scalar that holds a map into Python values.
    row_ways = [through_arrow] if any(map(pa.types.is_map, table.schema.types)) else [through_arrow, scalar]
    return arrow_batches.reader(
        source,
        folder,
        scans=[partial(scan, file) for file in files],
        takes=[arrow_batches.sorted_take(partial(take, file)) for file in files],
        rows=[partial(way, repeated) for way in row_ways for repeated in prepared],
    )
