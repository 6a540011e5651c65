"""Passes arrays from a Python generator to tf.data.

`from_generator` is not used, because it takes more time than the decoding. It also stops malloc from keeping freed
memory, in the whole process.
"""

import atexit
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import tensorflow as tf

from readers.tensorflow.eager import EagerDataset
from readers.tensorflow.tensors import ElementLayout, Finish
from seqcodecs.columns import Array
from seqcodecs.wire.records import allocate

Components = Sequence[Any]
"""The arrays of a batch, or of a stack of batches, that TensorFlow gets from one call into Python."""
ComponentGroups = Generator[list[Components], None, None]

ENDLESS = -1
_EXIT_IDLE_SECONDS = 0.05  # At exit, prefetching counts as stopped after this time without a call from TensorFlow.
_EXIT_TIMEOUT_SECONDS = 2.0


class _Pass:
    """The state of one iteration over a dataset. It is locked, because several threads may read from one iterator."""

    def __init__(self, groups: ComponentGroups) -> None:
        self.groups = groups
        self.started = False
        self._ready: deque[Components] = deque()
        self._reserved = 0  # How many of the ready elements are reserved and not yet taken.
        self._lock = threading.Lock()
        # Only the text of an error is stored, because the exception would keep the token alive.
        self._end_message = "the batches ended before their count"

    def reserve(self) -> bool:
        """Reserves an element for a later `take`, and returns whether there was one.

        After an error there are no more elements, as with TensorFlow's own readers.
        """
        with self._lock:
            has_more = self._fill(self._reserved + 1)
            if has_more:
                self._reserved += 1
            return has_more

    def take(self) -> Components:
        with self._lock:
            if not self._fill(1):
                raise RuntimeError(self._end_message)
            self._reserved = max(self._reserved - 1, 0)
            return self._ready.popleft()

    def _fill(self, count: int) -> bool:
        """Reads until `count` elements are ready. Returns False if the generator ends first."""
        self.started = True
        try:
            while len(self._ready) < count:
                self._ready.extend(next(self.groups))
        except StopIteration:
            return False
        except Exception as error:
            self._end_message = str(error)
            raise
        return True


_passes: dict[int, _Pass] = {}
_pass_ids = itertools.count()
_call_count = 0


def _register_pass(groups: ComponentGroups) -> Array:
    """Registers a new pass, and returns its token: an array that holds the id of the pass.

    TensorFlow keeps a reference to an aligned array instead of copying it. So the token lives as long as the iterator
    that received it, and the pass is closed when the token is freed.
    """
    token = allocate(8).view(np.int64)
    token[0] = pass_id = next(_pass_ids)
    _passes[pass_id] = _Pass(groups)
    weakref.finalize(token, _close_pass, pass_id).atexit = False
    return token


def _close_pass(pass_id: int) -> None:
    # If the token is freed before the pass has started, TensorFlow did copy the token, and still needs the pass.
    if _passes[pass_id].started:
        _passes.pop(pass_id).groups.close()


def _find_pass(token: Array) -> _Pass:
    global _call_count
    _call_count += 1
    return _passes[int(token[0])]


def pass_batches(
    open_pass: Callable[..., Generator[Mapping[str, Any], None, None]],
    count: int | None,
    layout: ElementLayout,
    arguments: Sequence[tf.Tensor] = (),
    wrap: Callable[[tf.data.Dataset], tf.data.Dataset] = lambda dataset: dataset,
) -> tf.data.Dataset:
    """Returns a dataset of the NumPy batches that a Python generator yields. They are passed one at a time.

    open_pass: returns the generator. Each iterator calls it once, with the values of `arguments`.
    count: the number of elements, or ENDLESS, or None if the number is not known.
    wrap: is applied to the dataset, in each of its forms.
    """
    dtypes = [*(spec.dtype for spec in layout.specs.values()), *[tf.int64] * len(layout.lists)]

    def open_parts(*values: Array) -> ComponentGroups:
        with closing(open_pass(*values)) as batches:
            for batch in batches:
                flat = [batch[key].flat_values if key in layout.ragged_lists else batch[key] for key in layout.specs]
                yield [flat + [splits for key in layout.ragged_lists for splits in batch[key].nested_row_splits]]

    def read(finish: Finish, specs: Any = None) -> tf.data.Dataset:
        def fetch(token: tf.Tensor) -> list[tf.Tensor]:
            return finish(dict(zip(layout.parts, take_arrays(token, dtypes), strict=True)))

        tokens = pass_tokens(open_parts, arguments, is_counted=count is not None)
        return wrap(take_count(map_inline(tokens, fetch, specs), count))

    return EagerDataset(read(layout.encode, layout.element_spec), layout, read)


def pass_tokens(
    open_pass: Callable[..., ComponentGroups], arguments: Sequence[tf.Tensor] = (), *, is_counted: bool
) -> tf.data.Dataset:
    """Returns a dataset of tokens for `take_arrays`. If it `is_counted`, it is endless, and needs `take_count`."""

    def start(_: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
        token = tf.numpy_function(lambda *arrays: _register_pass(open_pass(*arrays)), values, tf.int64)
        return tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(token).repeat())

    once = tf.data.Dataset.from_tensors((0, *arguments))
    token_spec = tf.TensorSpec(None, tf.int64)
    tokens = _RawDataset(tf.raw_ops.FlatMapDataset, once, token_spec, other_arguments=[], f=_trace(start, once))
    return tokens if is_counted else tokens.take_while(_has_more_op)


def take_arrays(token: tf.Tensor, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    """Returns the tensors of the next arrays that the token's generator yields."""
    return tf.numpy_function(_take, [token], list(dtypes))


def take_count(dataset: tf.data.Dataset, count: int | None) -> tf.data.Dataset:
    return dataset if count is None else with_count(dataset.take(count), count)


def with_count(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Tells tf.data how many elements the dataset has. `count` may be ENDLESS."""
    cardinality = tf.data.INFINITE_CARDINALITY if count == ENDLESS else count
    return dataset.apply(tf.data.experimental.assert_cardinality(cardinality))


def _take(token: Array) -> Components:
    return _find_pass(token).take()


def _has_more(token: Array) -> bool:
    return _find_pass(token).reserve()


@tf.autograph.experimental.do_not_convert
def _has_more_op(token: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.numpy_function(_has_more, [token], tf.bool), [])


class _RawDataset(tf.data.Dataset):
    """The result of a dataset op. Its tensors are those in which tf.data stores an element with these specs."""

    def __init__(self, op: Callable[..., tf.Tensor], dataset: tf.data.Dataset, specs: Any, **arguments: Any) -> None:
        self._dataset, self._specs = dataset, specs
        self._arguments = arguments  # A variant does not keep its functions alive.
        super().__init__(
            op(input_dataset=tf.data.experimental.to_variant(dataset), **arguments, **self._flat_structure)
        )

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._specs


def unstack(dataset: tf.data.Dataset, specs: Any = None) -> tf.data.Dataset:
    """Works like `unbatch` for tuples of tensors of any shape. `specs` gives the results another structure."""
    return _RawDataset(tf.raw_ops.UnbatchDataset, dataset, dataset.element_spec if specs is None else specs)


def _trace(function: Callable[..., Any], dataset: tf.data.Dataset) -> Any:
    """Returns the graph of a function of the dataset's tensors, for a dataset op."""
    # tf.data runs a function that has this attribute as it is, on the CPU. Any other it places and optimizes again for
    # each iterator, which takes as long as reading 10 MB.
    attributes = {"experimental_ints_on_device": True}
    specs = tf.nest.flatten(dataset.element_spec)
    wrapped = tf.function(
        lambda *tensors: function(*tensors), input_signature=specs, autograph=False, experimental_attributes=attributes
    )
    traced = wrapped.get_concrete_function()
    traced.add_to_graph()
    return traced


def map_inline(
    dataset: tf.data.Dataset, function: Callable[..., list[tf.Tensor]], specs: Any = None
) -> tf.data.Dataset:
    """Works like `map` for plain tensors. Without `specs`, the results are tuples of tensors of unknown shape.

    It runs all ops in the calling thread. `map` passes each op to a thread pool, which takes longer than a small op.
    """
    traced = _trace(function, dataset)
    return _RawDataset(
        tf.raw_ops.MapDataset,
        dataset,
        tuple(tf.TensorSpec(None, tensor.dtype) for tensor in traced.outputs) if specs is None else specs,
        other_arguments=[],
        f=traced,
        use_inter_op_parallelism=False,
        preserve_cardinality=True,
        force_synchronous=True,
    )


@atexit.register
def _wait_for_prefetching() -> None:
    """Waits at exit until TensorFlow's prefetching threads stop calling into Python.

    A TensorFlow thread that calls into Python while the interpreter shuts down aborts the process.
    """
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    previous_count = None
    while _passes and previous_count != _call_count and time.monotonic() < deadline:
        previous_count = _call_count
        time.sleep(_EXIT_IDLE_SECONDS)
