"""Speeds up a Python loop over a dataset.

For each element, TensorFlow's iterator walks the element's specs again in Python. With dozens of keys, that takes
longer than reading and decoding the batch. The iterator here walks them only once.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from readers.tensorflow.tensors import assemble

_Builder = Callable[[Sequence[tf.Tensor]], Any]
"""Makes an element, or a part of one, from the flat list of tensors that tf.data has for the element."""


class EagerDataset(tf.data.Dataset):
    """The same dataset with a faster iterator. Its elements are dicts and tuples of dense and ragged tensors."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def __iter__(self) -> tf.data.Iterator:
        return _EagerIterator(self) if tf.executing_eagerly() else super().__iter__()


class _EagerIterator(OwnedIterator):
    """Differs from TensorFlow's iterator only in how an eager `next` builds the element."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        super().__init__(dataset)
        specs = tf.nest.flatten(dataset.element_spec)
        self._dtypes = [tf.variant if isinstance(spec, tf.RaggedTensorSpec) else spec.dtype for spec in specs]
        self._shapes = [None] * len(specs)
        builders = [_tensor_builder(spec, index) for index, spec in enumerate(specs)]
        self._build = _structure_builder(tf.nest.pack_sequence_as(dataset.element_spec, builders))

    def __next__(self) -> Any:
        # With asynchronous execution, the op would not raise the error that marks the end.
        if not (tf.executing_eagerly() and tf.config.experimental.get_synchronous_execution()):
            return super().__next__()
        try:
            tensors = tf.raw_ops.IteratorGetNext(
                iterator=self._iterator_resource, output_types=self._dtypes, output_shapes=self._shapes
            )
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        return self._build(tensors)


def _structure_builder(builders: Any) -> _Builder:
    """Returns one builder for nested dicts and tuples of builders."""
    if isinstance(builders, dict):
        by_key = {key: _structure_builder(each) for key, each in builders.items()}
        return lambda tensors: {key: build(tensors) for key, build in by_key.items()}
    if isinstance(builders, tuple):
        parts = [_structure_builder(each) for each in builders]
        return lambda tensors: tuple(build(tensors) for build in parts)
    return builders


def _tensor_builder(spec: Any, index: int) -> _Builder:
    if not isinstance(spec, tf.RaggedTensorSpec):
        return itemgetter(index)
    rank, dtype = spec.ragged_rank, spec.dtype
    has_fixed_lists = any(spec.shape[1 : rank + 1])

    def build(tensors: Sequence[tf.Tensor]) -> tf.RaggedTensor:
        nested_splits, values = tf.raw_ops.RaggedTensorFromVariant(
            encoded_ragged=tensors[index], input_ragged_rank=rank, output_ragged_rank=rank, Tvalues=dtype
        )
        if has_fixed_lists:
            return assemble(spec, values, nested_splits)
        for splits in reversed(nested_splits):
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        return values

    return build
