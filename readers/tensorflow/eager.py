"""Speeds up a Python loop over the dataset that `Batches.to_tensorflow` returns.

For each element, TensorFlow's iterator walks the element's specs again in Python. With dozens of keys, that takes
longer than reading and decoding the batch. The iterator here walks them only once.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.ops.ragged.row_partition import RowPartition, _row_partition_factory_key

from readers.batching.batch_spec import BatchSpec, SupervisedKeys
from readers.tensorflow.tensors import assemble
from readers.tensorflow.wrapper import DatasetWrapper


def ragged_without_checks(values: tf.Tensor, nested_splits: Sequence[tf.Tensor]) -> tf.RaggedTensor:
    """Works like `from_nested_row_splits` for eager tensors, but neither converts nor checks them."""
    for splits in reversed(nested_splits):
        values = tf.RaggedTensor(values, RowPartition(splits, internal=_row_partition_factory_key), internal=True)
    return values


class EagerDataset(DatasetWrapper):
    """The same dataset of batches, with a faster iterator."""

    def __init__(self, dataset: tf.data.Dataset, batch_spec: BatchSpec, supervised_keys: SupervisedKeys) -> None:
        self._batch_spec, self._supervised_keys = batch_spec, supervised_keys
        super().__init__(dataset)

    def __iter__(self) -> tf.data.Iterator:
        if not tf.executing_eagerly():
            return super().__iter__()
        return _EagerIterator(self, self._batch_spec, self._supervised_keys)


class _EagerIterator(OwnedIterator):
    """Differs from TensorFlow's iterator only in how an eager `next` builds the element."""

    def __init__(self, dataset: tf.data.Dataset, batch_spec: BatchSpec, supervised_keys: SupervisedKeys) -> None:
        super().__init__(dataset)
        self._supervised_keys = supervised_keys
        # tf.data has one tensor for each key, in the order of `flatten`. For a ragged key, it is a variant.
        specs = tf.nest.flatten(dataset.element_spec)
        keys = {key: key for key in batch_spec.signature()}
        positions = {key: position for position, key in enumerate(tf.nest.flatten(supervised_keys.split(keys)))}
        self._positions = {key: positions[key] for key in keys}
        self._dtypes = [tf.variant if isinstance(spec, tf.RaggedTensorSpec) else spec.dtype for spec in specs]
        self._shapes = [None] * len(specs)
        self._ragged_keys = []
        for field in batch_spec.fields:
            spec = specs[positions[field.key]]
            if isinstance(spec, tf.RaggedTensorSpec):
                has_fixed_lists = any(spec.shape[1 : spec.ragged_rank + 1])
                self._ragged_keys.append((field.key, spec, field.ragged_lists, has_fixed_lists))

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
        batch = {key: tensors[position] for key, position in self._positions.items()}
        self._decode_ragged(batch)
        return self._supervised_keys.split(batch)

    def _decode_ragged(self, batch: dict[str, Any]) -> None:
        """Replaces each variant with its RaggedTensor."""
        partitions = {}  # By list node, because all fields of one list have the same row splits.
        for key, spec, lists, has_fixed_lists in self._ragged_keys:
            nested_splits, values = tf.raw_ops.RaggedTensorFromVariant(
                encoded_ragged=batch[key],
                input_ragged_rank=len(lists),
                output_ragged_rank=len(lists),
                Tvalues=spec.dtype,
            )
            if has_fixed_lists:
                batch[key] = assemble(spec, values, nested_splits)
                continue
            for index, splits in zip(reversed(lists), reversed(nested_splits), strict=True):
                if index not in partitions:
                    partitions[index] = RowPartition(splits, internal=_row_partition_factory_key)
                values = tf.RaggedTensor(values, partitions[index], internal=True)
            batch[key] = values
