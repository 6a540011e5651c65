"""Batches as a tf.data.Dataset."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import seqcodecs
import seqrecords
from readers.tensorflow import bridge
from tests.helpers.tensors import assert_same_batch, assert_same_batches
from tests.helpers.training import as_list, heavy, joined, reader_threads, wait_until_stable


@pytest.mark.parametrize(
    "options",
    [{}, {"pad": True}, {"remainder": "pad"}, {"epochs": 2, "start": 3, "remainder": "drop", "floats": "float32"}],
)
def test_gives_numpys_batches_each_time_and_knows_their_number(data, options):
    batches = data.shuffle(1).batches(5, **options)
    dataset = batches.to_tensorflow(reshuffle=False)
    assert len(dataset) == len(batches)
    for _ in range(2):
        assert_same_batches(dataset, batches)


def test_shapes_are_static_and_specs_are_the_usual_ones(data):
    spec = data.batches(5).to_tensorflow().element_spec
    assert spec["point"] == tf.TensorSpec([None, 2], tf.int64)
    assert spec["pairs"] == tf.RaggedTensorSpec([None, None, 2], tf.float64, 1)
    assert spec["tags"] == tf.RaggedTensorSpec([None, None], tf.string, 1)
    for remainder in ("drop", "pad"):
        fixed = data.batches(5, remainder=remainder).to_tensorflow().element_spec
        assert {value.shape[0] for value in fixed.values()} == {5}


@pytest.mark.parametrize("decoder", ["native", "graph"])
@pytest.mark.parametrize(("remainder", "shape"), [("keep", (None, 2, None)), ("pad", (2, None, None))])
def test_a_fixed_list_around_ragged_ones_keeps_its_length(decoder, remainder, shape, tmp_path):
    seqrecords.to_records(pa.table({"x": [[[1], []], [[2, 3], [4]], [[], [5]]]}), tmp_path / "r", quiet=True)
    batches = seqrecords.load(tmp_path / "r").batches(2, remainder=remainder)
    dataset = batches.to_tensorflow(decoder=decoder)
    assert dataset.element_spec["x"].shape == shape
    assert_same_batches(dataset, batches)


def test_strings_keep_every_byte():
    table = pa.table({"s": [b"", b"a\0", b"\0\0", b"\xff"], "none": [b""] * 4, "grid": [[[b"x\0", b""]], [], [], []]})
    batches = seqrecords.load(table).batches(2)
    assert_same_batches(batches.to_tensorflow(), batches)


def test_endless_and_empty_datasets_say_so(data):
    endless = data.batches(10, epochs=None).to_tensorflow()
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert_same_batches(endless.take(9), data.batches(10, epochs=3))
    assert list(data[:0].batches(4).to_tensorflow()) == []


def test_works_with_tf_datas_own_transformations_and_in_a_function(data, table):
    dataset = data.batches(5).to_tensorflow(label="id", weight="weight")
    rows = dataset.unbatch().map(lambda features, label, _: (label, features["frames"]))
    assert [as_list(frames) for _, frames in rows] == table["frames"].to_pylist()

    @tf.function
    def total(dataset):
        found = tf.constant(0, tf.int64)
        for features, label, _ in dataset:
            found += tf.reduce_sum(features["ids"]) + tf.reduce_sum(label)
        return found

    assert total(dataset) == sum(joined(table["ids"].to_pylist())) + sum(range(len(table)))


def test_two_iterators_are_independent(data):
    batches = data.batches(5)
    dataset = batches.to_tensorflow()
    for (one, other), expected in zip(tf.data.Dataset.zip(dataset, dataset), batches, strict=True):
        assert_same_batch(one, expected)
        assert_same_batch(other, expected)


@pytest.mark.parametrize("device", [None, "CPU:1"])
def test_keras_fits_and_counts_each_row_once_with_the_row_mask_as_weight(data, table, device):
    class Constant(keras.Model):
        def build(self, _):
            self.level = self.add_weight((), "zeros")

        def call(self, batch):
            return self.level + 0 * tf.cast(tf.reduce_sum(batch["ids"], 1), tf.float32)

    model = Constant()
    mean_label = keras.metrics.MeanMetricWrapper(lambda label, _: label, "mean_label")
    model.compile(keras.optimizers.SGD(0.1), "mse", weighted_metrics=[mean_label])
    dataset = data.batches(5, remainder="pad").to_tensorflow(label="weight", weight="row.mask", device=device)
    history = model.fit(dataset, epochs=2, verbose=0, shuffle=False).history
    assert history["loss"][1] < history["loss"][0]
    assert history["mean_label"] == pytest.approx([np.mean(table["weight"])] * 2)


@pytest.mark.parametrize("decoder", ["native", "graph"])
def test_a_strategy_divides_batches_among_replicas_and_drops_no_row(data, table, decoder):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    dataset = data.shard(1, 2).batches(4).to_tensorflow(decoder=decoder)
    assert dataset.options().experimental_distribute.auto_shard_policy == tf.data.experimental.AutoShardPolicy.OFF
    step = tf.function(lambda batch: strategy.run(lambda part: part["ids"] + 0, [batch]), reduce_retracing=True)
    steps = [strategy.experimental_local_results(step(b)) for b in strategy.experimental_distribute_dataset(dataset)]
    assert [part.shape[0] for part in steps[0]] == [2, 2]
    assert joined(map(as_list, joined(steps))) == table["ids"].to_pylist()[12:]


def test_threads_that_share_a_new_iterator_get_each_batch_once():
    iterator = iter(seqrecords.load(pa.table({"id": range(400)})).batches(10).to_tensorflow())
    barrier = threading.Barrier(4)

    def read(_):
        barrier.wait()
        return [row for batch in iterator for row in batch["id"].numpy().tolist()]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(joined(pool.map(read, range(4)))) == list(range(400))


@pytest.mark.parametrize("device", [None, "CPU:1"])
def test_dropping_the_iterator_ends_the_threads(data, device):
    before = reader_threads()
    iterator = iter(data.batches(2, epochs=None).to_tensorflow(device=device))
    gc.collect()  # The iterator alone must keep the dataset's functions alive.
    for _ in range(20):
        next(iterator)
    assert reader_threads() - before
    del iterator
    assert not wait_until_stable(reader_threads) - before


def test_an_error_in_the_background_reaches_the_caller_and_does_not_turn_into_an_end(data):
    before = set(bridge._passes)
    iterator = iter(data.batches(5, pad=seqrecords.Pad(sizes={"ids": 2})).to_tensorflow())
    for _ in range(2):
        with pytest.raises(tf.errors.OpError, match=r"part-00000\S+, record 0, column ids: .* padded size is 2"):
            next(iterator)
    del iterator
    gc.collect()
    tf.constant(0).numpy()  # TensorFlow releases arrays only at its next operation.
    assert set(bridge._passes) <= before


def test_skipped_records_may_leave_out_whole_steps(tmp_path):
    seqrecords.to_records(heavy(6), tmp_path / "r", quiet=True)
    (shard,) = (tmp_path / "r").glob("part-*")
    damaged = bytearray(shard.read_bytes())
    damaged[100] ^= 1
    shard.write_bytes(damaged)
    dataset = seqrecords.load(tmp_path / "r", on_error="skip").batches(1, remainder="drop").to_tensorflow()
    assert dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
    with pytest.warns(UserWarning, match="skipped 1"):
        assert [as_list(batch["id"]) for batch in dataset] == [[1], [2], [3], [4], [5]]


def test_an_unknown_decoder_is_refused(data):
    with pytest.raises(seqcodecs.Error, match="not 'stock'"):
        data.batches(5).to_tensorflow(decoder="stock")


EXIT_WHILE_PREFETCHING = """
import pyarrow as pa, seqrecords
batches = seqrecords.load(pa.table({"x": [[1], [2, 3]] * 500})).batches(8, epochs=None)
iterators = [iter(batches.to_tensorflow(device=device).prefetch(300)) for device in (None, "CPU:0")]
print([next(iterator)["x"].shape[0] for iterator in iterators])
"""


def test_python_exits_cleanly_while_iterators_are_prefetching():
    done = subprocess.run([sys.executable, "-c", EXIT_WHILE_PREFETCHING], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "[8, 8]\n"), done.stderr
    assert "Traceback" not in done.stderr
