"""Large rows that follow many tiny ones are not decoded all at once."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import readers


@pytest.mark.parametrize("group_rows", [30_000, 20_000, 3_000])
def test_pyarrow_holds_only_a_few_of_the_large_rows(tmp_path, group_rows):
    lengths = np.repeat([1, 30_000, 1], [20_000, 400, 50])  # 96 MB of zeros, which take almost no bytes in the file.
    values = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype(np.int32), np.zeros(lengths.sum()))
    table = pa.table({"id": np.arange(len(lengths)), "values": values})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=group_rows)
    before, peak, ids, found = pa.total_allocated_bytes(), 0, [], []
    for part in readers.load(tmp_path / "t.parquet")._chain.tables():
        peak = max(peak, pa.total_allocated_bytes() - before)
        ids += part["id"].to_pylist()
        found += part["values"].combine_chunks().value_lengths().to_pylist()
    assert (ids, found) == (list(range(len(lengths))), lengths.tolist())
    assert peak < 60e6
