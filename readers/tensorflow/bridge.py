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
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from readers.ragged import Ragged
from readers.tensorflow.tensors import Specs, assemble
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


def dataset_from_arrays(
    open_pass: Callable[..., ComponentGroups],
    count: int | None,
    dtypes: Sequence[tf.DType],
    build: Callable[[list[tf.Tensor]], Any],
    arguments: Sequence[tf.Tensor] = (),
    *,
    unstacked_specs: Any = None,
    finish: Callable[..., Any] | None = None,
) -> tf.data.Dataset:
    """Returns a dataset whose elements are built from the arrays that a Python generator yields.

    open_pass: returns the generator. Each iterator calls it once, with the values of `arguments`.
    count: the number of elements, or ENDLESS, or None if the number is not known.
    build: makes an element from the tensors of its components.
    unstacked_specs: if given, `build` makes a stack of elements, and these are the specs of one element.
    finish: if given, it is mapped over the elements, which must be tuples. It takes and returns dense tensors.
    """

    @tf.autograph.experimental.do_not_convert
    def start(_: tf.Tensor, *values: tf.Tensor) -> tf.data.Dataset:
        token = tf.numpy_function(lambda *arrays: _register_pass(open_pass(*arrays)), values, tf.int64)
        return tf.data.Dataset.from_tensors(token).repeat()

    @tf.autograph.experimental.do_not_convert
    def fetch(token: tf.Tensor) -> Any:
        return build(tf.numpy_function(_take, [token], list(dtypes)))

    tokens = tf.data.Dataset.from_tensors((0, *arguments)).flat_map(start)
    fetched = (tokens.take_while(_has_more_op) if count is None else tokens).map(fetch)
    dataset = fetched if unstacked_specs is None else _Unstacked(fetched, unstacked_specs)
    if finish:
        dataset = _MappedInline(dataset, finish)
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


class _Unstacked(tf.data.Dataset):
    """Splits stacks into batches. It is like `unbatch`, but the ragged batches are already encoded as variants."""

    def __init__(self, stacks: tf.data.Dataset, specs: Any) -> None:
        self._stacks, self._specs = stacks, specs
        variant = tf.data.experimental.to_variant(stacks)
        super().__init__(tf.raw_ops.UnbatchDataset(input_dataset=variant, **self._flat_structure))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._stacks]

    @property
    def element_spec(self) -> Any:
        return self._specs


class _MappedInline(tf.data.Dataset):
    """Like `map` for dense tensors, but runs all ops in the calling thread.

    `map` passes each op to a thread pool, which takes longer than a small op itself.
    """

    def __init__(self, dataset: tf.data.Dataset, function: Callable[..., Any]) -> None:
        self._dataset = dataset

        def flat_function(*tensors: tf.Tensor) -> list[tf.Tensor]:
            element = function(*tf.nest.pack_sequence_as(dataset.element_spec, tensors))
            self._specs = tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), element)
            return tf.nest.flatten(element)

        input_specs = tf.nest.flatten(dataset.element_spec)
        self._function = tf.function(flat_function, input_specs, autograph=False).get_concrete_function()
        self._function.add_to_graph()
        variant = tf.raw_ops.MapDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            other_arguments=[],
            f=self._function,
            use_inter_op_parallelism=False,
            preserve_cardinality=True,
            force_synchronous=True,
            **self._flat_structure,
        )
        super().__init__(variant)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._specs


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


def component_dtypes(specs: Specs) -> list[tf.DType]:
    return [component.dtype for spec in specs.values() for component in tf.nest.flatten(spec, expand_composites=True)]


def to_components(batch: Mapping[str, Any], specs: Specs) -> Components:
    components = []
    for key in specs:
        value = batch[key]
        components += [value.flat_values, *value.nested_row_splits] if isinstance(value, Ragged) else [value]
    return components


def from_components(tensors: Iterable[tf.Tensor], specs: Specs) -> dict[str, Any]:
    components = iter(tensors)
    return {
        key: assemble(spec, next(components), [next(components) for _ in range(getattr(spec, "ragged_rank", 0))])
        for key, spec in specs.items()
    }
