"""`filter` and lists of positions: what they read, and what they refuse."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import seqrecords
from readers.derived import filtering
from seqcodecs import Error
from tests.helpers.converting import convert, rows
from tests.helpers.training import KINDS, CountingFileSystem, heavy, ids_of, joined, sequences, store

ID = pc.field("id")


def ids(data):
    return data.to_arrow()["id"].to_pylist()


@pytest.mark.parametrize("kind", KINDS)
def test_every_column_keeps_its_values_and_null_is_false(kind, tmp_path):
    table = sequences(200)
    data = seqrecords.load(store(table, kind, tmp_path, blocks=4))
    for expression in (pc.field("score") > 50, pc.list_value_length(pc.field("events")) > 1, pc.field(0) == 7, ID < 0):
        assert data.filter(expression).to_arrow().to_pylist() == table.filter(expression).to_pylist()
    assert len(data.filter(pc.scalar(True))) == 200


def test_a_field_of_a_struct_can_be_tested():
    data = seqrecords.load(pa.table({"id": range(3), "user": [{"age": 5}, None, {"age": 50}]}))
    assert ids(data.filter(pc.field("user", "age") > 18)) == [2]


def test_only_the_needed_columns_are_scanned_and_only_blocks_with_chosen_rows_are_read(tmp_path):
    meter = CountingFileSystem()
    data = meter.load(store(heavy(8000), "parquet", tmp_path, blocks=8))
    chosen = data.filter(pc.field("label") == 9)
    assert meter.bytes < 100_000
    scanned = meter.bytes
    assert ids(chosen) == list(range(7200, 8000))
    assert 800_000 < meter.bytes - scanned < 2_000_000


@pytest.mark.parametrize("kind", ["records", "parquet"])
def test_a_condition_on_partition_keys_opens_no_other_folder(kind, tmp_path):
    table = rows(0, 30, days=["a", "b", None])
    if kind == "records":
        convert(table, tmp_path, partition_by="day")
    else:
        pq.write_to_dataset(table, tmp_path, partition_cols=["day"])
    data = seqrecords.load(tmp_path)
    for file in [*tmp_path.glob("day=b/*"), *tmp_path.glob("day=__*/*")]:
        file.unlink()
    chosen = data.filter((pc.field("day") == "a") & (ID > 10))
    assert sorted(joined(ids_of(chosen.shuffle(0).batches(4)))) == [12, 15, 18, 21, 24, 27]
    assert len(data.filter(pc.field("day") == "c")) == 0


@pytest.mark.parametrize("kind", ["records", "parquet"])
def test_the_order_and_the_state_do_not_depend_on_which_folders_were_ruled_out(kind, tmp_path, monkeypatch):
    table = rows(0, 40, days="abcd")
    if kind == "records":
        convert(table, tmp_path, partition_by="day")
    else:
        pq.write_to_dataset(table, tmp_path, partition_cols=["day"])
    expression = pc.field("day").isin(["b", "d"]) & (ID > 10)
    pruned = seqrecords.load(tmp_path).filter(expression).shuffle(0).batches(4)
    monkeypatch.setattr(filtering, "possible_files", lambda _, __, values, *___: np.arange(len(values)))
    scanned = seqrecords.load(tmp_path).filter(expression).shuffle(0).batches(4)
    assert (ids_of(pruned), pruned.state(1)) == (ids_of(scanned), scanned.state(1))
    assert sorted(joined(ids_of(scanned))) == list(range(11, 40, 2))


def test_a_stored_column_wins_over_a_folder_of_its_name(tmp_path):
    (tmp_path / "day=x").mkdir()
    pq.write_table(rows(0, 4), tmp_path / "day=x/0.parquet")
    assert ids(seqrecords.load(tmp_path).filter(pc.field("day") == "b")) == [1, 3]


def test_a_damaged_record_that_is_skipped_is_not_chosen(tmp_path):
    convert(rows(0, 10), tmp_path)
    (shard,) = tmp_path.glob("part-*")
    shard.write_bytes(shard.read_bytes()[:-5] + b"xxxxx")
    with pytest.warns(UserWarning, match="skipped 1"):
        data = seqrecords.load(tmp_path, on_error="skip").filter(ID > 6)
    assert (len(data), ids(data), data.skipped) == (2, [7, 8], 1)


def test_an_error_names_the_row_in_its_file(tmp_path):
    convert(rows(0, 9), tmp_path)
    pad = seqrecords.Pad(sizes={"frames": (1, 2)})
    with pytest.raises(Error, match=r"tfrecord, record 8, column frames"):
        list(seqrecords.load(tmp_path).filter(ID > 5)[[1, 2, 0]].batches(3, pad=pad))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("id > 3", "takes a pyarrow expression"),
        (ID + 1, "needs a condition"),
        (pc.field("idd") > 3, "names a missing column; there are id, day, frames"),
        (ID == "x", r"cannot use \(id == .x.\)"),
    ],
)
def test_a_wrong_expression_is_explained(expression, message):
    with pytest.raises(Error, match=message):
        seqrecords.load(rows(0, 3)).filter(expression)


@pytest.mark.parametrize("operation", [lambda data: data.filter(ID > 1), lambda data: data.windows("frames", 2)])
@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda data: data.shuffle(0), r"cannot follow shuffle; call it first: data\.\w+\(...\)\.shuffle"),
        (lambda data: data[:5].shuffle(0).map(lambda table: table), "cannot follow shuffle"),
        (lambda data: data.shard(0, 2)[:2], "cannot follow shard"),
        (lambda data: data.shard(0, 2)[[0]], "cannot follow shard"),
        (lambda data: data.map(lambda table, seeds: table, seed=0)[[1]], "cannot follow a map with a seed"),
        (lambda data: seqrecords.mix([data, data])[[1]], "cannot follow mix; apply it to the sources"),
    ],
)
def test_a_late_filter_or_windows_is_refused_with_the_order_that_works(before, operation, message):
    with pytest.raises(Error, match=message):
        operation(before(seqrecords.load(rows(0, 9))))


def test_a_state_is_refused_for_another_filter_list_or_window():
    data = seqrecords.load(rows(0, 9))
    variants = [data, data.filter(ID > 3), data.filter(ID < 5), data[[1, 2]], data[[2, 1]]]
    variants += [data.windows("frames", 2), data.windows("frames", 3), data.windows("frames", 2, short="drop")]
    for i, saved in enumerate(variants):
        for other in variants[:i]:
            with pytest.raises(Error, match="the data has changed, or its filter"):
                other.batches(2, start=saved.batches(2).state(1))


@pytest.mark.parametrize("make", [list, np.array, pa.array, lambda values: np.array(values, np.int8)])
def test_a_list_may_repeat_rows_and_count_from_the_end(make):
    assert ids(seqrecords.load(rows(0, 9))[make([7, 1, 7, -1])]) == [7, 1, 7, 8]


def test_a_list_may_be_empty_or_a_range():
    data = seqrecords.load(rows(0, 9))
    assert (ids(data[[]]), ids(data[range(0, 9, 4)]), list(data[[]].shuffle(0).batches(2))) == ([], [0, 4, 8], [])


@pytest.mark.parametrize(
    ("positions", "error", "message"),
    [
        ([True, False], Error, "no booleans"),
        ([2, True], Error, "no booleans"),
        (np.ones(9, bool), Error, "no booleans"),
        ([1, 9], IndexError, "no row 9 among 9"),
        ([-10], IndexError, "no row -10"),
        (np.array([2**64 - 1], np.uint64), IndexError, "no row"),
        ([1.0], TypeError, "whole numbers"),
        (["id"], TypeError, "chooses columns"),
        ([[1]], TypeError, "whole numbers"),
    ],
)
def test_anything_but_positions_is_refused(positions, error, message):
    with pytest.raises(error, match=message):
        seqrecords.load(rows(0, 9))[positions]


def test_an_unsorted_list_is_read_in_several_passes_but_its_shuffle_in_one(tmp_path, monkeypatch):
    monkeypatch.setattr("readers.derived.selection._UNSORTED_BLOCK_BYTES", 1_000_000)
    meter = CountingFileSystem()
    positions = np.random.default_rng(0).permutation(4000).tolist()
    data = meter.load(store(heavy(4000), "records", tmp_path, blocks=4))[positions]
    assert joined(ids_of(data.batches(100))) == positions
    before = meter.bytes
    assert sorted(joined(ids_of(data.shuffle(0).batches(100)))) == list(range(4000))
    assert meter.bytes - before < 5_000_000 < before
