"""`windows` on every kind of list, and what it costs."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from readers.batching import order
from readers.derived.window_rows import WindowRows
from seqcodecs import Error
from tests.helpers.converting import convert
from tests.helpers.training import KINDS, sequences, store


def windows(values, size, **options):
    data = seqrecords.load(pa.table({"x": pa.array([values], pa.list_(pa.int64()))}))
    return data.windows("x", size, **options).to_arrow()["x"].to_pylist()


@pytest.mark.parametrize(
    ("values", "size", "stride", "kept", "dropped"),
    [
        ([0, 1, 2, 3, 4], 2, None, [[0, 1], [2, 3], [4]], [[0, 1], [2, 3]]),
        ([0, 1, 2, 3], 3, 1, [[0, 1, 2], [1, 2, 3]], [[0, 1, 2], [1, 2, 3]]),
        ([0, 1, 2, 3], 3, 2, [[0, 1, 2], [2, 3]], [[0, 1, 2]]),
        ([0, 1, 2, 3], 1, 4, [[0]], [[0]]),
        ([0], 3, 1, [[0]], []),
        ([], 2, None, [[]], []),
        (None, 2, None, [None], []),
    ],
)
def test_windows_stop_with_the_first_that_reaches_the_end(values, size, stride, kept, dropped):
    assert windows(values, size, stride=stride) == kept
    assert windows(values, size, stride=stride, short="drop") == dropped


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", ["tags", "pairs", "frames", "events", "point"])
def test_any_list_is_cut_and_the_other_columns_are_repeated(kind, column, tmp_path):
    table = sequences(40)
    expected = [
        row | {column: row[column] and row[column][start : start + 1]}
        for row in table.to_pylist()
        for start in range(len(row[column] or [0]))
    ]
    data = seqrecords.load(store(table, kind, tmp_path, blocks=2)).windows(column, 1)
    assert list(data) == expected
    assert [value for batch in data.batches(16) for value in batch["id"]] == [row["id"] for row in expected]


def test_structs_maps_and_fixed_lists_are_cut_together(tmp_path):
    table = pa.table(
        {
            "steps": [{"action": [1, 2, 3], "name": "a"}],
            "map": pa.array([[("a", 1), ("b", 2), ("c", 3)]], pa.map_(pa.string(), pa.int64())),
            "fixed": pa.array([[0.5, 1.5, 2.5]], pa.list_(pa.float64(), 3)),
            "kind": pa.array(["x"]).dictionary_encode(),
        }
    )
    convert(table, tmp_path)
    for source in (table, tmp_path):
        data = seqrecords.load(source).windows(["steps", "map.value", "fixed"], 2)
        assert data[1] == {"steps": {"action": [3], "name": "a"}, "map": [("c", 3)], "fixed": [2.5], "kind": "x"}


def test_whole_windows_are_dense():
    data = seqrecords.load(sequences(50), columns=["pairs", "events"]).windows("pairs", 2, stride=1, short="drop")
    assert next(iter(data.batches(4, floats="float32")))["pairs"].shape == (4, 2, 2)


def test_lists_of_different_lengths_are_refused_with_their_row(tmp_path):
    convert(pa.table({"a": [[1], [1, 2]], "b": [[1], None]}), tmp_path)
    with pytest.raises(Error, match="record 1, column b: its list has 0 elements, and that of a has 2"):
        seqrecords.load(tmp_path).windows(["a", "b"], 2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("id", 2), {}, "windows takes lists, and id is int64"),
        (([], 2), {}, "at least one column"),
        (("idss", 2), {}, "idss"),
        (("ids", 0), {}, "size is a whole number of at least 1"),
        (("ids", 2), {"stride": 0}, "stride is a whole number"),
        (("ids", 2), {"short": "pad"}, 'short is "keep" or "drop"'),
    ],
)
def test_wrong_arguments_are_explained(arguments, options, message):
    with pytest.raises(Error, match=message):
        seqrecords.load(sequences(3)).windows(*arguments, **options)


def test_a_row_is_decoded_once_and_its_windows_stay_in_one_shuffle_buffer():
    mapped = []
    table = pa.table({"id": range(100), "x": [list(range(50))] * 100})
    data = seqrecords.load(table).map(lambda rows: mapped.append(len(rows)) or rows).windows("x", 10, stride=1)
    shuffled = data.shuffle(0, buffer_bytes=10_000)
    buffers = order.epoch_buffers(shuffled._chain.source, shuffled._chain.ordering, 0)
    assert len(buffers) > 5
    assert all(buffer.rows % 41 == 0 for buffer in buffers)
    mapped.clear()
    assert sum(len(batch["id"]) for batch in shuffled.batches(64)) == 4100
    assert sum(mapped) == 100


def test_the_windows_of_a_long_row_are_not_all_in_memory():
    series = pa.ListArray.from_arrays([0, 200_000], np.arange(200_000, dtype=np.float32))
    data = seqrecords.load(pa.table({"x": series})).windows("x", 2000, stride=1, short="drop")  # They have 1.6 GB.
    tracemalloc.start()
    try:
        batch = next(iter(data.shuffle(0).batches(8)))
        assert len(data[5]["x"]) == 2000
        assert tracemalloc.get_traced_memory()[1] < 600e6
    finally:
        tracemalloc.stop()
    assert (np.diff(batch["x"]) == 1).all()


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: data.shuffle(0), lambda data: seqrecords.mix([data])])
def test_windows_are_cut_in_portions_of_their_real_size(wrap, monkeypatch):
    lists = [[0]] * 5000 + [[0] * 400]
    table = pa.table({"x": lists, "text": [""] * 5000 + ["x" * 250_000]})  # The last row's windows have 100 MB.
    sizes, cut = [], WindowRows.cut

    def measured_cut(rows, columns):
        batch = cut(rows, columns)
        sizes.append(batch["text"].nbytes)
        return batch

    monkeypatch.setattr(WindowRows, "cut", measured_cut)
    data = wrap(seqrecords.load(table).windows("x", 1))
    assert sum(len(batch["text"]) for batch in data.batches(16)) == sum(1 for _ in data) == 5400
    assert max(sizes) < 25e6


def test_a_few_chosen_windows_do_not_hold_all_rows():
    table = pa.table({"id": range(100), "x": np.arange(100_000).reshape(100, -1).tolist()})
    data = seqrecords.load(pa.Table.from_batches(table.to_batches(10))).windows("x", 10)
    positions = list(range(9990, 0, -50))
    chosen = data[positions]
    assert [row["x"] for row in chosen] == [list(range(10 * i, 10 * i + 10)) for i in positions]
    assert sum(chosen._chain.stream(lambda rows: rows.data.batch.nbytes)) < table.nbytes / 10
    shuffled = chosen.shuffle(0, buffer_bytes=150_000)._chain
    buffers = order.epoch_buffers(shuffled.source, shuffled.ordering, 0)
    assert len(buffers) > 5
    assert all(buffer.rows % 2 == 0 for buffer in buffers)  # Each row has two chosen windows.


def test_a_map_that_is_not_deterministic_is_noticed():
    lengths = iter(range(1, 100))
    data = seqrecords.load(pa.table({"id": [1]})).map(
        lambda _: {"x": [[0] * next(lengths)]}, schema=pa.schema({"x": pa.list_(pa.int64())})
    )
    with pytest.raises(Error, match="must be deterministic"):
        list(data.windows("x", 1))
