"""Lets a tf.data.Dataset refuse the uses by Keras that would give a wrong result, also after `map` and the like."""

from collections.abc import Mapping

import tensorflow as tf

from readers.loops.keras import check_call
from readers.tensorflow.wrapper import DatasetWrapper, wrapped_again


class CheckedDataset(DatasetWrapper):
    """The same dataset, which checks Keras' call when Keras asks for its length."""

    def __init__(self, dataset: tf.data.Dataset, keras_refusals: Mapping[str, str]) -> None:
        self.keras_refusals = keras_refusals
        super().__init__(dataset)

    def __iter__(self) -> tf.data.Iterator:
        return iter(self._dataset)

    def cardinality(self) -> tf.Tensor:
        check_call(self)
        return super().cardinality()

    def _wrap(self, dataset: tf.data.Dataset, operation: str) -> tf.data.Dataset:
        refusals = dict(self.keras_refusals)
        if operation in ("cache", "take"):  # These fix the order: a loop that is cut short starts no new epoch.
            refusals.pop("predict", None)
        return CheckedDataset(dataset, refusals) if refusals else dataset

    cache = wrapped_again("cache")
    map = wrapped_again("map")
    prefetch = wrapped_again("prefetch")
    repeat = wrapped_again("repeat")
    skip = wrapped_again("skip")
    take = wrapped_again("take")
    with_options = wrapped_again("with_options")
