"""Speeds up a Python loop over the dataset that `Batches.to_tensorflow` returns.

tf.data packs each ragged tensor into a variant. Its iterator needs an op to unpack each one, and walks the element's
specs again in Python. With dozens of keys, that takes longer than reading and decoding the batch. The iterator here
takes the plain tensors of a batch, its *parts*, from a dataset of their own, and walks the specs only once.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.ops.ragged.row_partition import RowPartition, _row_partition_factory_key

from readers.tensorflow.tensors import ElementLayout, Finish, assemble
from readers.tensorflow.wrapper import DatasetWrapper


@cache
def _partition_attributes() -> dict[str, Any]:
    return vars(RowPartition(tf.constant([0], tf.int64), internal=_row_partition_factory_key))


def _make_partition(splits: tf.Tensor) -> RowPartition:
    """Like `_make_ragged`, this skips the constructor, whose checks take as long as fetching the batch."""
    partition = object.__new__(RowPartition)
    vars(partition).update(_partition_attributes(), _row_splits=splits)
    return partition


def _make_ragged(values: Any, partition: RowPartition) -> tf.RaggedTensor:
    ragged = object.__new__(tf.RaggedTensor)
    ragged._values, ragged._row_partition = values, partition
    return ragged


def ragged_without_checks(values: tf.Tensor, nested_splits: Sequence[tf.Tensor]) -> tf.RaggedTensor:
    """Works like `from_nested_row_splits` for eager tensors, but neither converts nor checks them."""
    for splits in reversed(nested_splits):
        values = _make_ragged(values, _make_partition(splits))
    return values


class EagerDataset(DatasetWrapper):
    """The same dataset of batches, with a faster iterator. `read` returns the batches as tuples of plain tensors."""

    def __init__(
        self, dataset: tf.data.Dataset, layout: ElementLayout, read: Callable[[Finish], tf.data.Dataset]
    ) -> None:
        self.layout, self.read = layout, read
        super().__init__(dataset)

    @cached_property
    def parts(self) -> tf.data.Dataset:
        return self.read(self.layout.list_parts)

    def __iter__(self) -> tf.data.Iterator:
        return _EagerIterator(self) if tf.executing_eagerly() else super().__iter__()


class _EagerIterator(OwnedIterator):
    """Its first use decides whether it reads the batches or their parts. Either way, it allows every later use."""

    def __init__(self, dataset: EagerDataset) -> None:
        super().__init__(components=[None], element_spec=dataset.element_spec)
        del self._iterator_resource
        self._dataset, self._layout = dataset, dataset.layout
        self._batches: OwnedIterator | None = None
        self._parts: OwnedIterator | None = None
        self._lock = threading.Lock()  # Threads may share the iterator, and only one of them may start a pass.

    @cached_property
    def _iterator_resource(self) -> tf.Tensor:
        """What TensorFlow's own code reads from, as in a `tf.function`."""
        with self._lock, tf.init_scope():
            if self._batches is None:
                self._batches = OwnedIterator(self._remaining_batches(self._parts) if self._parts else self._dataset)
        return self._batches._iterator_resource

    def _start_parts(self) -> OwnedIterator | None:
        """Returns the iterator of the parts, or None if the batches are already being read."""
        with self._lock:
            if self._batches is None and self._parts is None:
                self._parts = OwnedIterator(self._dataset.parts)
                self._dtypes = [spec.dtype for spec in self._parts.element_spec]
            return None if self._batches else self._parts

    def _remaining_batches(self, parts: OwnedIterator) -> tf.data.Dataset:
        layout, plain = self._layout, tf.autograph.experimental.do_not_convert
        optionals = tf.data.Dataset.from_tensors(0).repeat().map(plain(lambda _: parts.get_next_as_optional()))
        batches = optionals.take_while(plain(lambda optional: optional.has_value()))
        options = tf.data.Options()
        options.autotune.enabled = False  # A prefetch would take batches that an eager `next` then misses.
        return batches.map(plain(lambda optional: layout.assemble(optional.get_value()))).with_options(options)

    def __next__(self) -> Any:
        # With asynchronous execution, the op would not raise the error that marks the end.
        is_synchronous = tf.executing_eagerly() and tf.config.experimental.get_synchronous_execution()
        if not (is_synchronous and (parts := self._start_parts())):
            return super().__next__()
        try:
            tensors = tf.raw_ops.IteratorGetNext(
                iterator=parts._iterator_resource,
                output_types=self._dtypes,
                output_shapes=[None] * len(self._dtypes),
            )
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        return self._assemble(tensors)

    def _assemble(self, tensors: list[tf.Tensor]) -> Any:
        """Works like `ElementLayout.assemble`, but neither converts nor checks the tensors."""
        layout = self._layout
        batch: dict[Any, Any] = dict(zip(layout.parts, tensors, strict=True))
        # All fields of one list have the same row splits.
        splits = {index: batch.pop(index) for index in layout.lists}
        partitions = {index: _make_partition(splits[index]) for index in splits}
        for key, lists in layout.ragged_lists.items():
            if key in layout.keys_with_fixed_lists:
                batch[key] = assemble(layout.specs[key], batch[key], [splits[index] for index in lists])
                continue
            for index in reversed(lists):
                batch[key] = _make_ragged(batch[key], partitions[index])
        return layout.supervised_keys.split(batch)
