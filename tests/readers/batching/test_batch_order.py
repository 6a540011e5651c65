"""Which rows come in which batch: shuffles, shares, slices and resuming, over every kind of source."""

import itertools
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import FILE_KINDS, KINDS, CountingFileSystem, heavy, ids_of, joined, plain, sequences, store

ROWS, HEAVY_ROWS = 103, 8000
TABLE = sequences(ROWS)


@pytest.fixture(scope="module", params=KINDS)
def source(request, tmp_path_factory):
    return store(TABLE, request.param, tmp_path_factory.mktemp("small"), 8)


@pytest.fixture(scope="module")
def data(source):
    return seqrecords.load(source, columns=["id", "ids", "name"])


@pytest.fixture(scope="module")
def heavies(tmp_path_factory):
    table, folder = heavy(HEAVY_ROWS), tmp_path_factory.mktemp("heavy")
    return {kind: store(table, kind, folder, 100) for kind in KINDS}


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("part*"))


def test_without_a_shuffle_rows_keep_their_order_in_every_epoch(data):
    batches = data.batches(10, epochs=2)
    assert ids_of(batches) == [list(range(ROWS))[start : start + 10] for start in range(0, ROWS, 10)] * 2
    assert (len(data), len(batches)) == (ROWS, 22)


@pytest.mark.parametrize("buffer_bytes", [300, 2000, 1 << 28])
def test_a_shuffle_gives_each_row_once_and_a_new_order_each_epoch(data, buffer_bytes):
    batches = data.shuffle(1, buffer_bytes=buffer_bytes).batches(ROWS, epochs=3)
    epochs = ids_of(batches)
    assert [sorted(ids) for ids in epochs] == [list(range(ROWS))] * 3
    assert ids_of(batches) == epochs
    other = ids_of(data.shuffle(2, buffer_bytes=buffer_bytes).batches(ROWS))
    assert len(set(map(tuple, [*epochs, *other, range(ROWS)]))) == 5


def test_a_shuffle_keeps_the_values_of_a_row_together(source):
    data = seqrecords.load(source)
    [whole], [mixed] = plain(data.batches(ROWS)), plain(data.shuffle(0, buffer_bytes=9000).batches(ROWS))
    assert mixed == {key: [values[row] for row in mixed["id"]] for key, values in whole.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_batches_of_sorted_data_hold_the_labels_in_their_true_shares(heavies, kind):
    data = seqrecords.load(heavies[kind])
    for seed in range(3):
        first = itertools.islice(data.shuffle(seed, buffer_bytes=2_000_000).batches(256), 4)
        shares = np.bincount(np.concatenate([batch["label"] for batch in first]), minlength=10) / 1024
        assert 0.03 < shares.min() <= shares.max() < 0.17


def test_the_order_depends_on_neither_threads_nor_batch_size(source, monkeypatch):
    orders = set()
    for cores, size in ((1, 7), (2, 50), (32, 3)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: set(range(cores)), raising=False)
        orders.add(tuple(joined(ids_of(seqrecords.load(source).shuffle(5, buffer_bytes=9000).batches(size, epochs=2)))))
    assert len(orders) == 1


def test_compression_does_not_change_the_order(heavies):
    orders = [
        ids_of(seqrecords.load(heavies[kind], columns=["id"]).shuffle(0, buffer_bytes=2_000_000).batches(1000))
        for kind in ("records", "gzip")
    ]
    assert orders[0] == orders[1]


@pytest.mark.parametrize(("count", "size"), [(2, 17), (3, 2), (6, 17), (7, 200)])
@pytest.mark.parametrize("how", ["in order", "shuffle first", "shard first"])
def test_workers_share_all_rows_and_take_equal_steps(data, count, size, how):
    steps, epochs = -(-ROWS // (count * size)), [[], []]
    for index in range(count):
        share = (data.shuffle(0, buffer_bytes=2000) if how == "shuffle first" else data).shard(index, count)
        batches = (share.shuffle(index) if how == "shard first" else share).batches(size, epochs=2)
        ids = ids_of(batches)
        assert len(ids) == len(batches) == 2 * steps
        assert all(1 <= len(batch) <= size for batch in ids)
        assert len(joined(ids)) == 2 * len(share)
        epochs[0] += joined(ids[:steps])
        epochs[1] += joined(ids[steps:])
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(ROWS))


@pytest.mark.parametrize("kind", KINDS)
def test_a_single_block_is_shared_too_and_the_last_batches_shrink(kind, tmp_path):
    data = seqrecords.load(store(TABLE[:17], kind, tmp_path, 1))
    assert ids_of(data.shard(0, 2).batches(4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert ids_of(data.shard(1, 2).batches(4)) == [[9, 10, 11, 12], [13, 14], [15, 16]]


def test_files_of_very_different_sizes_give_equal_steps(tmp_path):
    folders = [store(TABLE[a:b], "records", tmp_path / str(a), 1) for a, b in ((0, 1), (1, 100), (100, ROWS))]
    shares = [ids_of(seqrecords.load(folders).shuffle(0).shard(index, 3).batches(8)) for index in range(3)]
    assert list(map(len, shares)) == [5, 5, 5]
    assert sorted(joined(joined(shares))) == list(range(ROWS))


def test_too_few_rows_are_an_error_on_every_worker_unless_the_remainder_is_padded(data):
    seen = []
    for index in range(4):
        share = data[:3].shuffle(0).shard(index, 4)
        with pytest.raises(Error, match='remainder="pad"'):
            share.batches(2)
        [batch] = share.batches(2, remainder="pad", bucket_by="ids")
        assert len(batch["ids"]) == len(batch["name"]) == 2
        seen += batch["id"][batch["row.mask"]].tolist()
    assert sorted(seen) == sorted(data[:3].to_arrow()["id"].to_pylist())


@pytest.mark.parametrize("kind", FILE_KINDS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_worker_reads_about_its_share_of_the_bytes(heavies, kind, shuffled):
    for index in (0, 3):
        data = (meter := CountingFileSystem()).load(heavies[kind])
        list((data.shuffle(0, buffer_bytes=1_000_000) if shuffled else data).shard(index, 4).batches(256))
        assert 0.2 < meter.bytes / size_of(heavies[kind]) < 0.3


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_worker_reads_only_part_of_a_single_file(compression, tmp_path):
    seqrecords.to_records(heavy(12_000), tmp_path / "one", shards=1, compression=compression, quiet=True)
    list((meter := CountingFileSystem()).load(str(tmp_path / "one")).shuffle(0).shard(2, 4).batches(256))
    assert 0.2 < meter.bytes / size_of(tmp_path / "one") < 0.42


@pytest.mark.parametrize(
    "options",
    [{}, {"remainder": "drop"}, {"remainder": "pad", "pad": True}, {"bucket_by": "ids"}],
    ids=lambda options: "-".join(options) or "plain",
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_run_resumes_from_every_step_across_epochs(data, shuffled, options):
    share = (data.shuffle(3, buffer_bytes=1500) if shuffled else data).shard(1, 2)  # Its last full batch is halved.
    batches = share.batches(17, epochs=3, **options)
    whole = plain(batches)
    for step in range(len(whole) + 1):
        state = json.loads(json.dumps(batches.state(step)))
        resumed = share.batches(17, epochs=3, start=state if step % 2 else step, **options)
        assert plain(resumed) == whole[step:]
        assert len(resumed) == len(whole) - step


@pytest.mark.parametrize("bucket_by", [None, "ids"])
def test_a_run_resumes_within_an_epoch_of_many_steps(data, bucket_by):
    shuffled = data.shuffle(3, buffer_bytes=1500)
    whole = ids_of(shuffled.batches(1, epochs=2, bucket_by=bucket_by))
    for step in (31, 32, 65, 102, 103, 170):
        assert ids_of(shuffled.batches(1, epochs=2, bucket_by=bucket_by, start=step)) == whole[step:]


def test_endless_batches_continue_as_more_epochs_would(data):
    endless = data.shuffle(0).batches(50, epochs=None, start=4)
    assert ids_of(itertools.islice(endless, 11)) == ids_of(data.shuffle(0).batches(50, epochs=5))[4:]
    assert len(next(iter(data.shuffle(0).batches(50, epochs=None, start=3 * 10**12 + 2)))["id"]) == 3
    with pytest.raises(TypeError, match="no end"):
        len(endless)


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_resuming_rereads_at_most_one_shuffle_buffer(heavies, kind):
    data = (meter := CountingFileSystem()).load(heavies[kind])
    rest = list(data.shuffle(0, buffer_bytes=2_000_000).batches(250, epochs=2, start=32 + 30))
    assert len(rest) == 2
    assert meter.bytes < 0.4 * size_of(heavies[kind])


def test_skipped_records_move_no_other_row_and_only_padding_keeps_an_empty_step(tmp_path):
    folder = store(heavy(6), "records", tmp_path, 1)
    [path] = Path(folder).glob("part*")
    content = bytearray(path.read_bytes())
    for row in (1, 2, 3):
        content[len(content) * (2 * row + 1) // 12] ^= 1
    path.write_bytes(content)
    data = seqrecords.load(folder, on_error="skip")
    with pytest.warns(UserWarning, match="skipped 3"):
        assert ids_of(data.batches(2)) == [[0], [4, 5]]
    assert ids_of(data.batches(2, start=2)) == [[4, 5]]
    assert [batch["id"][batch["row.mask"]].tolist() for batch in data.batches(2, remainder="pad")] == [[0], [], [4, 5]]


def test_a_state_is_valid_for_every_worker_and_more_epochs(source):
    def share(index):
        return seqrecords.load(source).shuffle(0, buffer_bytes=9000).shard(index, 2)

    state = share(0).batches(10).state(4)
    assert len(json.dumps(state)) < 400
    assert ids_of(share(1).batches(10, epochs=2, start=state)) == ids_of(share(1).batches(10, epochs=2))[4:]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"seed": 1}, r"seed has changed from \[0\] to \[1\]"),
        ({"buffer_bytes": 5}, "buffer_bytes has changed"),
        ({"remainder": "drop"}, "remainder has changed"),
        ({"bucket_by": "ids"}, "bucket_by has changed"),
        ({"rows": 90}, "slice"),
    ],
)
def test_a_state_is_refused_after_a_change(data, change, complaint):
    def batches(rows=100, seed=0, buffer_bytes=2000, count=2, size=10, **options):
        return data[:rows].shuffle(seed, buffer_bytes=buffer_bytes).shard(0, count).batches(size, **options)

    with pytest.raises(Error, match=complaint):
        batches(start=batches().state(2), **change)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_is_refused_for_other_data_but_not_for_the_same_elsewhere(kind, tmp_path):
    def load(name, last):
        return seqrecords.load(store(pa.table({"id": [*range(19), last]}), kind, tmp_path / name, 2)).shuffle(0)

    state = load("first", 19).batches(5).state(1)
    assert len(load("copy", 19).batches(5, start=state)) == 3
    with pytest.raises(Error, match="the data has changed"):
        load("other", 20).batches(5, start=state)


def test_rows_and_slices_are_those_of_the_table(source):
    data, rows = seqrecords.load(source), TABLE.to_pylist()
    assert [data[0], data[np.int64(57)], data[-1]] == [rows[0], rows[57], rows[-1]]
    for part in (slice(10, 40), slice(-5, None), slice(90, 500), slice(7, 3)):
        assert data[part].to_arrow().to_pylist() == list(data[part]) == rows[part]
        assert len(data[part]) == len(rows[part])
        assert joined(ids_of(data[part].batches(7))) == list(range(ROWS))[part]
    assert data[10:40][5:][2] == rows[17]
    for position in (ROWS, -ROWS - 1):
        with pytest.raises(IndexError, match=f"no row {position}"):
            data[position]
    with pytest.raises(TypeError, match="columns="):
        data["id"]


def test_slices_of_a_shuffle_keep_the_same_rows_in_every_epoch(data):
    shuffled = data.shuffle(0, buffer_bytes=2000)
    order = joined(ids_of(shuffled.batches(ROWS)))
    assert [shuffled[at]["id"] for at in (0, 50, -1)] == [order[0], order[50], order[-1]]
    assert ids_of(shuffled[:20].batches(20, epochs=2)) == [order[:20]] * 2
    first, second = ids_of(shuffled[20:].shuffle(1).batches(ROWS, epochs=2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(order[20:])


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_a_row_or_a_slice_reads_only_its_blocks(heavies, kind):
    block = size_of(heavies[kind]) / 100
    for take, blocks in (
        (lambda data: data[4321], 1),
        (lambda data: data[4030:4130].to_arrow(), 2),
        (lambda data: list(data[4030:4130].shuffle(0).batches(8)), 2),
        (lambda data: data.shuffle(0)[5], 1),
        (lambda data: list(data.shuffle(0)[5:8].batches(2)), 3),
    ):
        take((meter := CountingFileSystem()).load(heavies[kind]))
        assert 0 < meter.bytes < (blocks + 0.75) * block  # Parquet reads its footer again.


@pytest.mark.parametrize("options", [{}, {"epochs": None}, {"remainder": "pad"}])
def test_no_rows_give_no_batches(data, options):
    batches = data[:0].shuffle(0).shard(0, 2).batches(4, **options)
    assert (list(batches), len(batches), bool(batches)) == ([], 0, False)


def test_a_dataset_is_not_changed_by_deriving_another(data):
    data.shuffle(0), data.shard(0, 2), data[3:]
    assert joined(ids_of(data.batches(50))) == list(range(ROWS))


def test_datasets_and_batches_survive_pickling(data):
    share = data.shuffle(0, buffer_bytes=2000).shard(1, 2)
    batches = share.batches(8, epochs=2, start=3, pad=seqrecords.Pad(sizes={"ids": 12}))
    expected = plain(batches)
    assert plain(pickle.loads(pickle.dumps(batches))) == expected
    assert pickle.loads(pickle.dumps(share)).to_arrow() == share.to_arrow()
    assert plain(pickle.loads(pickle.dumps(list(share.batches(8))))) == plain(share.batches(8))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda data: data.batches(0), "batch size"),
        (lambda data: data.batches(2.0), "batch size"),
        (lambda data: data.batches(2, epochs=-1), "epochs"),
        (lambda data: data.batches(2, epochs=0.0), "epochs"),
        (lambda data: data.batches(2, start=-1), "start"),
        (lambda data: data.batches(50, start=4), "only 3 steps"),
        (lambda data: data.batches(2, start={"step": 1}), "Batches.state"),
        (lambda data: data.batches(2, remainder=True), "remainder"),
        (lambda data: data.shuffle(None), "seed"),
        (lambda data: data.shuffle(0, buffer_bytes=0), "buffer_bytes"),
        (lambda data: data.shard(2, 2), "below"),
        (lambda data: data.shard(-1, 2), "index"),
        (lambda data: data[::2], "use shard"),
    ],
)
def test_a_wrong_argument_is_refused_immediately(call, complaint):
    with pytest.raises(Error, match=complaint):
        call(seqrecords.load(TABLE))
