"""Large dictionaries count towards the blocks of a shuffle, so a release's order and states depend on their sizes.

tests/golden/states/dictionaries.json has the result of `observe` for each input, as a release gave it.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather
from pyarrow import parquet as pq

import readers

# The kind of source, its rows, its categories, and the bytes of each.
INPUTS = {
    "small Parquet": ("parquet", 20_000, 20_000, 60),
    "large Parquet": ("parquet", 4000, 2500, 2000),
    "IPC with one batch": ("ipc", 8000, 3000, 2000),
    "IPC with many batches": ("ipc", 100_000, 20_000, 60),
    "Table": ("table", 100_000, 20_000, 60),
}


def observe(name, folder):
    """A state's digest has the bytes of the files too, which differ between versions of pyarrow. The blocks do not."""
    kind, rows, count, width = INPUTS[name]
    codes = (np.arange(rows) * 7919 % count).astype(np.int32)
    column = pa.DictionaryArray.from_arrays(codes, [f"{number:0{width}}" for number in range(count)])
    source = table = pa.table({"id": np.arange(rows), "user": column})
    if kind == "parquet":
        pq.write_table(table, source := folder / "input")
    elif kind == "ipc":
        feather.write_feather(table, source := folder / "input", "uncompressed", chunksize=10_000)
    data = readers.load(source)
    blocks = data._chain.source
    ids = next(iter(data.shuffle(7, buffer_bytes=8_000_000).batches(8)))["id"]
    return {"ids": ids.tolist(), "rows": blocks.block_rows.tolist(), "bytes": blocks.block_bytes.tolist()}


@pytest.mark.parametrize("name", INPUTS)
def test_a_large_dictionary_gives_the_saved_blocks_and_order(tmp_path, name):
    saved = json.loads((Path(__file__).parents[2] / "golden/states/dictionaries.json").read_text())
    assert observe(name, tmp_path) == saved[name]
