"""LitData's uncompressed chunks, memory-mapped. It gives single rows of NumPy arrays, which are not collated."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import litdata
import numpy as np
import pyarrow as pa
from litdata.streaming import Cache

from benchmarks import values
from benchmarks.child import Trial
from benchmarks.contenders.formats.cases import BATCH_SIZE, source_leaves, source_table
from benchmarks.contenders.tuning import drain, fastest_iterable

Row = dict[str, Any]


def shuffled(source: str, folder: str) -> Trial:
    os.mkdir(folder)
    writer = Cache(folder, chunk_bytes="64MB")
    for index, row in enumerate(_rows(source_table(source))):
        writer[index] = row
    writer.done()
    writer.merge()

    ways = []
    for decoded_together in ("auto", 0, BATCH_SIZE):
        data = litdata.StreamingDataset(folder, shuffle=True, batch_decode=decoded_together)
        # Only the loader's threads take the fast path that fetches many rows in one call.
        loader = litdata.StreamingDataLoader(
            data, batch_size=BATCH_SIZE, collate_fn=list, backend="thread", num_workers=1
        )
        ways.append(partial(chain.from_iterable, loader))
    ways.append(partial(iter, litdata.StreamingDataset(folder, shuffle=True)))
    epoch = fastest_iterable(ways)
    return Trial(lambda: drain(epoch()), lambda: values.compare_shuffled(_table(epoch()), source_leaves(source)))


def _rows(table: pa.Table) -> Iterator[Row]:
    """A list of lists becomes two arrays, its values and its offsets. LitData decodes those faster than lists."""
    columns = {name: table[name].chunk(0) for name in table.column_names}
    for index in range(len(table)):
        row = {}
        for name, column in columns.items():
            depth, cell = values.depth(column.type), column[index]
            if depth == 2:
                offsets = cell.values.offsets.to_numpy()
                row |= {name: cell.values.flatten().to_numpy(), f"{name}.offsets": offsets - offsets[0]}
            else:
                row[name] = cell.values.to_numpy() if depth else cell.as_py()
        yield row


def _table(epoch: Iterable[Row]) -> pa.Table:
    rows = list(epoch)
    return values.leaves(
        pa.table({name: [_cell(row, name) for row in rows] for name in rows[0] if not name.endswith(".offsets")})
    )


def _cell(row: Row, name: str) -> object:
    offsets = row.get(f"{name}.offsets")
    return row[name] if offsets is None else np.split(row[name], offsets[1:-1])
