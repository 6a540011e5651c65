"""Compares TensorFlow's batches with NumPy's, bit for bit."""

import numpy as np
import tensorflow as tf


def parts_of(value):
    return [value.flat_values, *value.nested_row_splits] if hasattr(value, "flat_values") else [value]


def assert_same_batch(found, expected):
    assert sorted(found) == sorted(expected)
    for key, value in expected.items():
        assert isinstance(found[key], tf.RaggedTensor if hasattr(value, "flat_values") else tf.Tensor), key
        for tensor, array in zip(parts_of(found[key]), parts_of(value), strict=True):
            assert (key, *_contents(tensor.numpy())) == (key, *_contents(np.asarray(array)))


def assert_same_batches(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_same_batch(*pair)


def _contents(array):
    if array.dtype in (np.float16, np.float32):  # The format does not keep the payload of these NaNs.
        array = np.where(np.isnan(array), array.dtype.type("nan"), array)
    return array.dtype, array.shape, (array.view(f"u{array.itemsize}") if array.dtype.kind == "f" else array).tolist()
