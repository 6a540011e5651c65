"""Which rows a work item takes: only those of its worker for a map, and only as many as their real sizes allow."""

from pathlib import Path

import pyarrow as pa
import pytest

import seqrecords
from readers.batching import iterator
from readers.batching.steps import buckets
from tests.helpers.training import KINDS, ids_of, joined, plain, sequences, store


def test_each_worker_maps_only_the_rows_of_its_own_steps():
    seen = []

    def watch(table):
        seen.extend(table["id"].to_pylist())
        return table

    batches = seqrecords.load(sequences(50)).shuffle(0).map(watch).batches(4, start=2)
    expected = ids_of(batches)
    for worker in range(3):
        seen.clear()
        assert ids_of(iterator.iterate_batches(batches._config, worker, 3)) == expected[worker::3]
        assert sorted(seen) == sorted(joined(expected[worker::3]))


@pytest.mark.parametrize("kind", ["records", "table"])
def test_large_rows_after_many_small_ones_get_short_work_items(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(iterator, "_WORK_ITEM_BYTES", 1 << 20)
    table = pa.table({"id": range(20_150), "blob": [b""] * 20_000 + [b"x" * 200_000] * 150})
    batches = seqrecords.load(store(table, kind, tmp_path, 4)).batches(2, start=9_000)
    groups = list(iterator.iterate_batch_groups(batches._config))
    assert joined(ids_of(joined(groups))) == list(range(18_000, 20_150))
    assert len(groups[0]) >= 64
    # Sizes are known for each chunk that is read, so a work item may have up to one chunk too much.
    assert max(sum(len(blob) for batch in group for blob in batch["blob"]) for group in groups) < 10_000_000


def test_nulls_count_for_the_size_of_a_work_item_although_records_omit_them(tmp_path, monkeypatch):
    monkeypatch.setattr(iterator, "_WORK_ITEM_BYTES", 1 << 20)
    table = pa.table({f"c{i}": pa.array([1] + [None] * 9_999) for i in range(50)})
    batches = seqrecords.load(store(table, "records", tmp_path, 1)).batches(100)
    groups = iterator.iterate_batch_groups(batches._config)
    sizes = [sum(array.nbytes for batch in group for array in batch.values()) for group in groups]
    assert 1 << 19 < max(sizes) <= 1 << 20


def test_a_padded_work_item_has_few_rows_because_a_long_row_enlarges_its_whole_batch():
    batches = seqrecords.load(pa.table({"ids": [[1], []] * 20_000})).batches(256, pad=True)
    assert max(map(len, iterator.iterate_batch_groups(batches._config))) == 64


@pytest.mark.parametrize("kind", KINDS)
def test_buckets_of_large_rows_give_the_same_batches_one_step_at_a_time(kind, tmp_path, monkeypatch):
    source = store(sequences(103), kind, tmp_path, 7)
    data = seqrecords.load(source)
    runs = [each.batches(3, bucket_by="ids", start=5, remainder="pad") for each in (data, data.shuffle(0))]
    expected = [plain(batches) for batches in runs]
    monkeypatch.setattr(buckets, "_MAX_WORK_ITEM_BYTES", 0)
    assert [plain(batches) for batches in runs] == expected
    assert max(map(len, iterator.iterate_batch_groups(runs[0]._config))) == 1


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("size", [1, 3])
def test_buckets_of_large_rows_leave_out_damaged_records(size, tmp_path, monkeypatch):
    shard = min(Path(source := store(sequences(20), "records", tmp_path, 2)).glob("part-*"))
    damaged = bytearray(shard.read_bytes())
    damaged[100] ^= 1
    shard.write_bytes(damaged)
    batches = seqrecords.load(source, on_error="skip").batches(size, bucket_by="ids", pad=True)
    expected = plain(batches)
    assert len(joined(batch["id"] for batch in expected)) == 19
    monkeypatch.setattr(buckets, "_MAX_WORK_ITEM_BYTES", 0)
    assert plain(batches) == expected
