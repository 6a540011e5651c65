"""Parquet files straight into tf.data."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import seqcodecs
import seqrecords
from readers.tensorflow import Field, parquet_dataset
from tests.helpers.tensors import assert_same_batches
from tests.helpers.training import as_list, joined, plain

FIELDS = [
    Field("uid", tf.int64),
    Field("packagename", tf.int64, ragged_rank=0),
    Field("recent_play_3", tf.int64, ragged_rank=1),
    Field("label_play", tf.float64),
]
PLAYS = [(uid, list(range(uid % 4)), uid / 7) for uid in range(20)]


def write(folder, name="file", **columns):
    pq.write_table(pa.table(columns), folder / f"{name}.parquet", row_group_size=3)
    return str(folder / f"{name}.parquet")


def rows_of(dataset, key):
    return joined(batch[key] for batch in plain(dataset))


@pytest.fixture(scope="module")
def plays(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plays")
    for part in range(2):
        uid, recent, label = map(list, zip(*PLAYS[part * 10 : part * 10 + 10], strict=True))
        write(folder, str(part), uid=uid, packagename=uid, recent_play_3=recent, label_play=label, unused=uid)
    return folder


def interleaved(folder, older):
    def read(name):
        return parquet_dataset(name, batch_size=4, num_parallel_reads=1, fields=FIELDS)

    def split(batch):
        label = batch.pop("label_play")
        return batch, label

    names = tf.data.Dataset.list_files(f"{folder}/*.parquet")
    if older:
        batches = names.apply(tf.data.experimental.parallel_interleave(read, cycle_length=2))
    else:
        batches = names.interleave(read, cycle_length=2, num_parallel_calls=2)
    return batches.map(split).prefetch(2)


def plays_in(elements):
    columns = [(as_list(x["uid"]), as_list(x["recent_play_3"]), as_list(label)) for x, label in elements]
    return sorted(joined(zip(*batch, strict=True) for batch in columns))


@pytest.mark.parametrize("older", [False, True])
class TestInterleave:
    def test_eagerly(self, plays, older):
        assert plays_in(interleaved(plays, older)) == PLAYS

    def test_in_a_function(self, plays, older):
        @tf.function
        def read_all():
            iterator = iter(interleaved(plays, older))
            return [next(iterator) for _ in range(6)]

        assert plays_in(read_all()) == PLAYS

    def test_in_a_session(self, plays, older):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            iterator = tf.compat.v1.data.make_initializable_iterator(interleaved(plays, older))
            element = iterator.get_next()
            for _ in range(2):
                session.run(iterator.initializer)
                assert plays_in([session.run(element) for _ in range(6)]) == PLAYS
                with pytest.raises(tf.errors.OutOfRangeError):
                    session.run(element)


def test_names_are_inferred_as_load_infers_them(table, tmp_path):
    pq.write_table(table, path := tmp_path / "t.parquet")
    assert_same_batches(parquet_dataset(path, 5), seqrecords.load(path).batches(5))
    dataset = parquet_dataset([path], 5, ["events", Field("point")], drop_remainder=True)
    assert (len(dataset), dataset.element_spec["point"].shape) == (4, (5, 2))
    assert_same_batches(dataset, seqrecords.load(path, columns=["events", "point"]).batches(5, remainder="drop"))


def test_declared_fields_have_their_declared_shapes(table, tmp_path):
    pq.write_table(table, path := tmp_path / "t.parquet")
    fields = [
        Field("point", tf.int64, ragged_rank=1),
        Field("pairs", tf.float64, ragged_rank=1, shape=[2]),
        Field("tags", tf.string, ragged_rank=1),
        Field("events.n", tf.int64, ragged_rank=1, default=-1),
    ]
    dataset = parquet_dataset(tf.constant([str(path)]), 5, fields)
    assert dataset.element_spec["point"] == tf.RaggedTensorSpec([None, None], tf.int64)
    assert dataset.element_spec["pairs"] == tf.RaggedTensorSpec([None, None, 2], tf.float64, 1)
    assert rows_of(dataset, "pairs") == table["pairs"].to_pylist()
    events = table["events"].to_pylist()
    assert rows_of(dataset, "events.n") == [[(event or {}).get("n") or -1 for event in row or []] for row in events]
    assert rows_of(parquet_dataset(path, 5, [Field("score", default=0), "id"]), "score")[:9] == [
        score or 0 for score in table["score"].to_pylist()[:9]
    ]


def test_parallel_reads_give_each_batch_once(plays):
    dataset = parquet_dataset(str(plays), 3, ["uid"], num_parallel_reads=2)
    assert [batch["uid"][0] for batch in plain(dataset)] == [0, 12, 3, 15, 6, 18, 9]
    assert sorted(rows_of(dataset, "uid")) == list(range(20))


@pytest.mark.parametrize(
    ("options", "stored", "expected"),
    [
        ({"dtype": tf.int64, "default": 7}, 1, 7),
        ({"dtype": tf.string, "default": "?"}, b"a", b"?"),
        ({"dtype": tf.float64, "shape": [2], "default": 0.5}, [1.0, 2.0], [0.5, 0.5]),
        ({"dtype": tf.int64, "ragged_rank": 1, "default": 7}, [1], []),
        ({"dtype": tf.int64, "ragged_rank": 2, "default": [[7], [8, 9]]}, [[1, 2], []], [[7], [8, 9]]),
    ],
)
def test_nulls_and_missing_columns_take_the_default(options, stored, expected, tmp_path):
    names = [write(tmp_path, "a", id=[1, 2, 3], x=[None, stored, None]), write(tmp_path, "b", id=[4])]
    names.append(write(tmp_path, "c", x=[None]))
    fields = [Field("x", **options)]
    one_by_one = tf.data.Dataset.from_tensor_slices(names).flat_map(lambda name: parquet_dataset(name, 2, fields))
    for dataset in (one_by_one, parquet_dataset(names, 2, fields)):
        assert rows_of(dataset, "x") == [expected, stored, expected, expected, expected]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (Field("n", tf.int32), r"file\.parquet, column n: its Field is int32 .* the file has int64"),
        (Field("v", tf.int64), r"column v: its Field is int64 with ragged_rank=0 .* the file has list<int64>"),
        (Field("v", tf.int64, shape=[2]), r"file\.parquet, row 3, column v: a list has 1 elements.*\(2,\)"),
        (Field("n", tf.int64), r"file\.parquet, row 2, column n: it holds a null"),
        (Field("m", tf.int64), r"file\.parquet: there is no column 'm'; the columns are n, v"),
    ],
)
def test_a_field_that_disagrees_with_the_file_is_an_error_that_shows_both(field, message, tmp_path):
    name = write(tmp_path, n=[1, 2, None, 4], v=[[1, 2], [3, 4], [5, 6], [7]])
    with pytest.raises(tf.errors.OpError, match=message.replace("'", r"\\?'")):
        list(parquet_dataset(tf.constant(name), 2, [field]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parquet_dataset(tf.constant("f"), 2), "needs a dtype"),
        (lambda: parquet_dataset(tf.constant("f"), 2, ["a", Field("b", tf.int64), Field("c")]), "none for a, c"),
        (lambda: parquet_dataset("f", 2, ["a", "a"]), "none twice"),
        (lambda: parquet_dataset("f", 2, [Field("a", tf.int64, default=0.5)]), "default of a is 0.5"),
        (lambda: parquet_dataset("f", 2, [Field("a", tf.int64, shape=[2], default=[1])]), "default of a"),
        (lambda: Field("a", shape=[None]), "ragged_rank"),
        (lambda: Field("a", "long long"), "dtype of a"),
    ],
)
def test_wrong_arguments_are_refused_before_any_file_is_read(call, message):
    with pytest.raises(seqcodecs.Error, match=message):
        call()


def test_shapes_of_parquet_and_of_a_pandas_function_are_static(tmp_path):
    vectors = np.arange(80, dtype=np.float32).reshape(8, 10)
    data = seqrecords.load(write(tmp_path, id=range(8), v=list(vectors)))
    assert data.batches(4).to_tensorflow().element_spec["v"].shape == (None, 10)

    def fold(frame):
        return frame.assign(id=frame["id"] + 10000, v=frame["v"].map(lambda v: v.reshape(2, 5)))

    dataset = data.map(fold, format="pandas").batches(4).to_tensorflow()
    assert dataset.element_spec["v"] == tf.TensorSpec([None, 2, 5], tf.float32)
    assert rows_of(dataset, "v") == vectors.reshape(8, 2, 5).tolist()
    assert rows_of(dataset, "id") == list(range(10000, 10008))


def test_a_file_in_memory_is_read_whole_and_in_part():
    pq.write_table(pa.table({"id": range(300), "text": list(map(str, range(300)))}), sink := pa.BufferOutputStream())
    data = seqrecords.load(sink.getvalue().to_pybytes())
    assert (data.schema.names, len(data)) == (["id", "text"], 300)
    (whole,), (part,) = (rows.batches(len(rows)).to_tensorflow() for rows in (data, data[100:200]))
    assert as_list(whole["id"]) == list(range(300))
    assert as_list(part["text"]) == [b"%d" % number for number in range(100, 200)]


def test_ignore_errors_continues_with_the_next_file(tmp_path):
    names = [write(tmp_path, "bad", id=[1, None]), write(tmp_path, "good", id=[3, 4])]
    files = tf.data.Dataset.from_tensor_slices(names)
    dataset = files.flat_map(lambda name: parquet_dataset(name, 2, [Field("id", tf.int64)])).ignore_errors()
    assert rows_of(dataset, "id") == [3, 4]


def test_threads_may_share_an_iterator(tmp_path):
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = parquet_dataset(tf.constant(write(tmp_path, id=range(600))), 2, [Field("id", tf.int64)])
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda shared: rows_of(shared, "id"), [iter(dataset.with_options(options))] * 4)
    assert sorted(joined(shares)) == list(range(600))
