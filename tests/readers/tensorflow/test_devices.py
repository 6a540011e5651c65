"""Prefetching to a device."""

import pytest
import tensorflow as tf

import seqcodecs
from readers.tensorflow import prefetch
from tests.helpers.tensors import assert_same_batches
from tests.helpers.training import as_list, joined


@pytest.fixture(params=["CPU:1", pytest.param("GPU:0", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "GPU:0" and not tf.config.list_logical_devices("GPU"):
        pytest.skip("TensorFlow has no GPU")
    return request.param


def devices_of(element):
    tensors = tf.nest.flatten(element, expand_composites=True)
    return {tensor.backing_device.partition("device:")[2] for tensor in tensors if tensor.dtype != tf.string}


@pytest.mark.parametrize("decoder", ["native", "graph"])
def test_every_numeric_tensor_arrives_on_the_device(data, device, decoder):
    batches = data.batches(5)
    dataset = batches.to_tensorflow(device=device, decoder=decoder)
    assert len(dataset) == len(batches)
    assert devices_of(list(dataset)) == devices_of(list(dataset.repeat(2).skip(4).take(2))) == {device}
    assert_same_batches(dataset, batches)


def test_any_dataset_keeps_its_structure(device):
    ragged = tf.ragged.constant([[[1.0], []], [[2.0, 3.0]]], row_splits_dtype=tf.int32)
    sparse = tf.sparse.from_dense([0.0, 4.0])
    host = tf.data.Dataset.from_tensors(({"z": ragged, "a": (sparse, None)}, [1.5]))
    (element,) = dataset = prefetch(host, tf.DeviceSpec.from_string(device))
    assert dataset.element_spec == host.element_spec
    assert element[0]["z"].to_list() == ragged.to_list()
    assert as_list(tf.sparse.to_dense(element[0]["a"][0])) == [0, 4]
    assert devices_of([element[0]["z"], element[0]["a"][0], element[1]]) == {device}
    assert devices_of(list(prefetch(tf.data.Dataset.from_tensors(ragged), device))) == {device}


@pytest.mark.parametrize("shape", [(None, None, None), (2, None, None), (2, 2, None), None])
def test_a_ragged_element_keeps_its_fixed_sizes(device, shape):
    rows = [[[1.0], []], [[2.0, 3.0], [4.0]]]
    spec = tf.RaggedTensorSpec(shape, tf.float32, 2)
    host = tf.data.Dataset.from_generator(lambda: [tf.ragged.constant(rows)], output_signature=spec)
    (expected,), (element,) = host, prefetch(host, device)
    assert (element.shape.as_list(), element.to_list()) == (expected.shape.as_list(), rows)


def test_a_function_takes_the_iterator_the_dataset_or_an_element(data, table, device):
    dataset = data.batches(5).to_tensorflow(device=device)
    rows = table["ids"].to_pylist()

    @tf.function
    def total(batches):
        found = tf.constant(0, tf.int64)
        for batch in batches:
            found += tf.reduce_sum(batch["ids"])
        return found

    assert total(iter(dataset)) == total(dataset) == sum(joined(rows))
    step = tf.function(lambda batch: batch["ids"], input_signature=[dataset.element_spec])
    assert as_list(step(next(iter(dataset)))) == rows[:5]
    assert [as_list(row["ids"]) for row in dataset.unbatch()] == rows


def test_auto_takes_a_gpu_if_there_is_one(data):
    expected = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    assert devices_of(list(data.batches(5).to_tensorflow(device="auto"))) == {expected}


@pytest.mark.parametrize("name", ["cuda", "GPU:99", "CPU:7", "", 0])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(seqcodecs.Error, match=r"has no device.*CPU:1"):
        prefetch(tf.data.Dataset.range(1), name)
