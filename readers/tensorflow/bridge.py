"""Hands arrays from a Python generator to tf.data.

`from_generator` costs more than the decoding. It also stops malloc from keeping freed memory, in the whole process.
"""

import atexit
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from readers.ragged import Ragged
from readers.tensorflow.tensors import Specs, assemble
from seqcodecs.columns import Array
from seqcodecs.wire.records import allocate

Components = Sequence[Any]
"""The arrays that cross in one call."""
ComponentGroups = Generator[list[Components], None, None]

ENDLESS = -1
_QUIET_SECONDS, _PATIENCE = 0.05, 2.0


class _Pass:
    """Several threads may draw on one iterator."""

    def __init__(self, groups: ComponentGroups) -> None:
        self.groups, self.started = groups, False
        self._ready: deque[Components] = deque()
        self._promised = 0
        self._lock = threading.Lock()
        self._ending = "the batches ended before their count"  # Not an exception, which would keep the token alive.

    def promise(self) -> bool:
        """Whether there is one more to take. After an error there is not, as with TensorFlow's own readers."""
        with self._lock:
            self._promised += (more := self._fill(self._promised + 1))
            return more

    def take(self) -> Components:
        with self._lock:
            if not self._fill(1):
                raise RuntimeError(self._ending)
            self._promised = max(self._promised - 1, 0)
            return self._ready.popleft()

    def _fill(self, count: int) -> bool:
        self.started = True
        try:
            while len(self._ready) < count:
                self._ready.extend(next(self.groups))
        except StopIteration:
            return False
        except Exception as error:
            self._ending = str(error)
            raise
        return True


_passes: dict[int, _Pass] = {}
_numbers = itertools.count()
_calls = 0


def _token_for(groups: ComponentGroups) -> Array:
    """TensorFlow keeps an aligned array itself, not a copy. So the token lives as long as the iterator that got it."""
    token = allocate(8).view(np.int64)
    token[0] = number = next(_numbers)
    _passes[number] = _Pass(groups)
    weakref.finalize(token, _close, number).atexit = False
    return token


def _close(number: int) -> None:
    if _passes[number].started:  # Otherwise the token was copied after all, and the pass has to outlive it.
        _passes.pop(number).groups.close()


def _pass_of(token: Array) -> _Pass:
    global _calls
    _calls += 1
    return _passes[int(token[0])]


def dataset_from_arrays(
    open_pass: Callable[..., ComponentGroups],
    count: int | None,
    dtypes: Sequence[tf.DType],
    build: Callable[[list[tf.Tensor]], Any],
    arguments: Sequence[tf.Tensor] = (),
    *,
    stacks_of: Any = None,
) -> tf.data.Dataset:
    """Each iterator calls `open_pass` with the arguments' values. `count` may be ENDLESS, or None if it is not known.

    `build` makes an element of some parts. Given the elements' specs as `stacks_of`, it makes a stack of them.
    """

    @tf.autograph.experimental.do_not_convert
    def start(_: tf.Tensor, *values: tf.Tensor) -> tf.data.Dataset:
        token = tf.numpy_function(lambda *given: _token_for(open_pass(*given)), values, tf.int64)
        return tf.data.Dataset.from_tensors(token).repeat()

    @tf.autograph.experimental.do_not_convert
    def fetch(token: tf.Tensor) -> Any:
        return build(tf.numpy_function(_take, [token], list(dtypes)))

    tokens = tf.data.Dataset.from_tensors((0, *arguments)).flat_map(start)
    fetched = (tokens.take_while(_goes_on) if count is None else tokens).map(fetch)
    dataset = fetched if stacks_of is None else _Unstacked(fetched, stacks_of)
    return dataset if count is None else with_count(dataset.take(count), count)


def with_count(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Tells tf.data how many elements there are, which may be ENDLESS."""
    cardinality = tf.data.INFINITE_CARDINALITY if count == ENDLESS else count
    return dataset.apply(tf.data.experimental.assert_cardinality(cardinality))


def _take(token: Array) -> Components:
    return _pass_of(token).take()


def _has_more(token: Array) -> bool:
    return _pass_of(token).promise()


@tf.autograph.experimental.do_not_convert
def _goes_on(token: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.numpy_function(_has_more, [token], tf.bool), [])


class _Unstacked(tf.data.Dataset):
    """As `unbatch`, but for stacks whose ragged batches are boxed already."""

    def __init__(self, stacks: tf.data.Dataset, specs: Any) -> None:
        self._stacks, self._specs = stacks, specs
        variant = tf.data.experimental.to_variant(stacks)
        super().__init__(tf.raw_ops.UnbatchDataset(input_dataset=variant, **self._flat_structure))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._stacks]

    @property
    def element_spec(self) -> Any:
        return self._specs


@atexit.register
def _settle() -> None:
    """Lets prefetching come to rest. A TensorFlow thread that enters Python as it shuts down aborts the process."""
    deadline, before = time.monotonic() + _PATIENCE, None
    while _passes and before != _calls and time.monotonic() < deadline:
        before = _calls
        time.sleep(_QUIET_SECONDS)


def component_dtypes(specs: Specs) -> list[tf.DType]:
    return [part.dtype for spec in specs.values() for part in tf.nest.flatten(spec, expand_composites=True)]


def to_components(batch: Mapping[str, Any], specs: Specs) -> Components:
    parts = []
    for key in specs:
        value = batch[key]
        parts += [value.flat_values, *value.nested_row_splits] if isinstance(value, Ragged) else [value]
    return parts


def from_components(tensors: Iterable[tf.Tensor], specs: Specs) -> dict[str, Any]:
    parts = iter(tensors)
    return {
        key: assemble(spec, next(parts), [next(parts) for _ in range(getattr(spec, "ragged_rank", 0))])
        for key, spec in specs.items()
    }
