"""A release counted large dictionaries towards the blocks of a shuffle. Its states resume, and new runs mix well.

tests/golden/states/dictionaries.json has the blocks and the first batch of each input, as that release gave them.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather
from pyarrow import parquet as pq

import seqrecords

# The kind of source, its rows, its categories, and the bytes of each.
INPUTS = {
    "small Parquet": ("parquet", 20_000, 20_000, 60),
    "large Parquet": ("parquet", 4000, 2500, 2000),
    "IPC with one batch": ("ipc", 8000, 3000, 2000),
    "IPC with many batches": ("ipc", 100_000, 20_000, 60),
    "Table": ("table", 100_000, 20_000, 60),
}


def load(name, folder):
    kind, rows, count, width = INPUTS[name]
    codes = (np.arange(rows) * 7919 % count).astype(np.int32)
    column = pa.DictionaryArray.from_arrays(codes, [f"{number:0{width}}" for number in range(count)])
    source = table = pa.table({"id": np.arange(rows), "user": column})
    if kind == "parquet":
        pq.write_table(table, source := folder / "input")
    elif kind == "ipc":
        feather.write_feather(table, source := folder / "input", "uncompressed", chunksize=10_000)
    return seqrecords.load(source)


@pytest.mark.parametrize("name", INPUTS)
def test_a_state_with_the_saved_blocks_gives_the_saved_order(tmp_path, name):
    """A state's digest has the bytes of the files too, which differ between versions of pyarrow. The blocks do not."""
    saved = json.loads((Path(__file__).parents[2] / "golden/states/dictionaries.json").read_text())[name]
    data = load(name, tmp_path).shuffle(7, buffer_bytes=8_000_000)
    source = replace(data._chain.source, counts_dictionaries=True)
    assert (source.block_rows.tolist(), source.block_bytes.tolist()) == (saved["rows"], saved["bytes"])
    state = data.batches(8).state(0) | {"data": replace(data._chain, source=source).data_digest()}
    resumed = data.batches(8, start=state)
    assert next(iter(resumed))["id"].tolist() == saved["ids"]
    assert resumed.state(0) == state


def test_a_large_dictionary_does_not_shrink_the_shuffle(tmp_path):
    users = pa.array([f"user-{number:08}" for number in range(150_000)] * 2).dictionary_encode()
    table = pa.table({"id": np.arange(300_000), "user": users})
    pq.write_table(table, tmp_path / "input")
    for source in (table, tmp_path / "input"):
        assert np.ptp(next(iter(seqrecords.load(source).shuffle(0).batches(256)))["id"]) > 250_000
