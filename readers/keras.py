"""Lets Keras' `fit`, `evaluate` and `predict` take the batches for Torch and JAX, which Keras does not know."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from readers.loops import Loops

__all__: list[str] = []


class _KerasInput:
    """The methods of Keras' DataAdapter. That class is its only way to take an iterable that has a length."""

    _loops: Loops
    __iter__: Callable[[], Iterator[Any]]

    def get_torch_dataloader(self) -> Any:
        return self

    def get_jax_iterator(self, super_batch: Any = None) -> Iterator[Any]:
        return self.__iter__()

    @property
    def num_batches(self) -> int | None:
        return None if self._loops.config.stop is None else self._loops.steps()

    @property
    def batch_size(self) -> int:
        return self._loops.config.schedule.size

    has_partial_batch = None
    partial_batch_size = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the object without this class, so that a worker process does not import Keras."""
        plain_class, *_ = type(self).__bases__
        return object.__new__, (plain_class,), vars(self)


def for_keras_too(batches_class: type) -> Any:
    """Returns a subclass that Keras accepts, if the program has imported Keras. Importing it takes seconds."""
    adapters = sys.modules.get("keras.src.trainers.data_adapters.data_adapter")
    return _subclass(batches_class, adapters.DataAdapter) if adapters else batches_class


@functools.cache
def _subclass(batches_class: type, adapter_class: type) -> type:
    return type(batches_class.__name__, (batches_class, _KerasInput, adapter_class), {})
