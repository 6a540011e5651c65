"""Large rows that follow many tiny ones are not decoded all at once."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import seqrecords
from seqcodecs import Error
from tests.helpers.converting import convert


@pytest.mark.parametrize("group_rows", [30_000, 20_000, 3_000])
def test_pyarrow_holds_only_a_few_of_the_large_rows(tmp_path, group_rows):
    lengths = np.repeat([1, 30_000, 1], [20_000, 400, 50])  # 96 MB of zeros, which take almost no bytes in the file.
    values = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype(np.int32), np.zeros(lengths.sum()))
    table = pa.table({"id": np.arange(len(lengths)), "values": values})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=group_rows)
    before, peak, ids, found = pa.total_allocated_bytes(), 0, [], []
    for part in seqrecords.load(tmp_path / "t.parquet")._chain.tables():
        peak = max(peak, pa.total_allocated_bytes() - before)
        ids += part["id"].to_pylist()
        found += part["values"].combine_chunks().value_lengths().to_pylist()
    assert (ids, found) == (list(range(len(lengths))), lengths.tolist())
    assert peak < 60e6


def repeats(indices):
    return pa.DictionaryArray.from_arrays(np.array(indices, np.int32), ["a" * 2**20, *map(str, range(999))])


@pytest.mark.parametrize("as_category", [False, True])
@pytest.mark.parametrize(("nested", "version"), [(False, "1.0"), (True, "2.0")])
def test_a_long_string_that_repeats_is_decoded_a_few_at_a_time(tmp_path, as_category, nested, version):
    values = repeats([1] * 5000 + [0] * 200 + [2] * 10)
    column = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 2, np.int32), values) if nested else values
    options = {"store_schema": as_category, "data_page_version": version, "row_group_size": 2000}
    options["compression"] = "lz4" if nested else "zstd"
    pq.write_table(pa.table({"x": column}), tmp_path / "t.parquet", dictionary_pagesize_limit=2**21, **options)
    before, peak, lengths = pa.total_allocated_bytes(), 0, []
    for batch in seqrecords.load(tmp_path / "t.parquet").batches(8):
        peak = max(peak, pa.total_allocated_bytes() - before)
        lengths += map(len, batch["x"].flat)
    assert lengths == [1] * 5000 + [2**20] * 200 + [1] * 10
    assert peak < 130e6


@pytest.mark.parametrize("kind", ["strings", "category", "table"])
def test_a_row_over_2_gb_is_refused_before_it_is_decoded(tmp_path, kind):
    source = pa.table({"x": pa.ListArray.from_arrays([0, 1, 2, 2502, 2503], repeats([0] * 2503))})
    if kind != "table":
        pq.write_table(
            source, source := tmp_path / "t.parquet", store_schema=kind == "category", dictionary_pagesize_limit=2**21
        )
    for read in (lambda: list(seqrecords.load(source).batches(1)), lambda: convert(source, tmp_path / "out")):
        with pytest.raises(Error, match=r"row 2\b.*: it is over the limit of 2 GB"):
            read()


@pytest.mark.parametrize("kind", ["parquet", "ipc", "table"])
@pytest.mark.parametrize("ordered", [False, True])
def test_a_large_category_is_read_in_large_batches_with_its_own_codes(tmp_path, kind, ordered):
    codes = np.random.default_rng(0).permutation(100_000).astype(np.int32)
    names = pa.array([f"user-{number:0100}" for number in range(len(codes))])
    source = table = pa.table({"x": pa.DictionaryArray.from_arrays(codes, names, ordered=ordered)})
    if kind == "parquet":
        pq.write_table(table, source := tmp_path / "t")
    elif kind == "ipc":
        feather.write_feather(table, source := tmp_path / "t", chunksize=500)
    chunks = seqrecords.load(source).to_arrow()["x"].chunks
    assert len(chunks) < 40
    assert np.array_equal(np.concatenate([chunk.indices for chunk in chunks]), codes)
    found = np.concatenate([batch["x"] for batch in seqrecords.load(source).batches(1000)])
    assert found.tolist() == names.take(codes).cast(pa.binary()).to_pylist()
