"""Defines the base of the datasets that have the elements of another dataset, but change some of its methods."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class DatasetWrapper(tf.data.Dataset):
    """In a graph, and for every method that a subclass does not override, this is the dataset that it wraps."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec


def wrapped_again(name: str) -> Callable[..., tf.data.Dataset]:
    """Returns a method that applies the operation of that name to the wrapped dataset, and then calls `_wrap`."""

    def transform(self: Any, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return self._wrap(getattr(self._dataset, name)(*arguments, **options), name)

    return transform
