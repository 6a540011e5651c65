"""Makes the TensorFlow specs of a batch, and assembles its tensors from their components."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from readers.batching.batch_spec import BatchSpec, SupervisedKeys

Specs = dict[str, Any]
"""A `tf.TensorSpec` or `tf.RaggedTensorSpec` for each key."""
Part = str | int
"""Names a plain tensor of a batch: the values of a key, or the row splits of the list node with that index."""
Finish = Callable[[Mapping[Part, tf.Tensor]], list[tf.Tensor]]
"""Gets the parts of a batch, and returns the tensors that a dataset gives for it."""
F = TypeVar("F", bound=Callable[..., Any])


def without_autograph(function: F) -> F:
    """With TensorFlow's own decorator, type checkers and editors would lose the signature."""
    return tf.autograph.experimental.do_not_convert(function)


def dtype_of(dtype: np.dtype[Any]) -> tf.DType:
    return tf.string if dtype.kind == "O" else tf.as_dtype(dtype)


def spec_of(dtype: tf.DType, shape: Sequence[int | None], ragged_rank: int) -> Any:
    return tf.RaggedTensorSpec(shape, dtype, ragged_rank) if ragged_rank else tf.TensorSpec(shape, dtype)


def specs_of(batch_spec: BatchSpec, rows: int | None) -> Specs:
    """Returns the spec of each key. `rows` is the size of every batch, or None if the sizes may differ."""
    specs = {}
    for key, (dtype, shape, ragged_rank) in batch_spec.signature().items():
        # The rows that pad a short batch are empty, even if all real rows have the same length.
        if ragged_rank and batch_spec.rows:
            shape = (None, *shape[1:])
        specs[key] = spec_of(dtype_of(dtype), (rows, *shape), ragged_rank)
    return specs


def assemble(spec: Any, values: tf.Tensor, nested_splits: Sequence[tf.Tensor]) -> Any:
    """Builds the tensor that `spec` describes, with all its static sizes. The components are not validated."""
    if not nested_splits:
        values.set_shape(spec.shape)
        return values
    values.set_shape([None, *spec.shape[len(nested_splits) + 1 :]])
    for level, splits in reversed(list(enumerate(nested_splits))):
        rows = spec.shape[0] if level == 0 else None
        splits.set_shape([None if rows is None else rows + 1])
        if length := spec.shape[level + 1]:
            values = tf.RaggedTensor.from_uniform_row_length(values, tf.constant(length, tf.int64), rows, False)
        else:
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    return values


class ElementLayout:
    """How the plain tensors of a batch, its parts, make the element that a user gets."""

    def __init__(self, specs: Specs, supervised_keys: SupervisedKeys, batch_spec: BatchSpec | None = None) -> None:
        """With `batch_spec`, the fields of one list share its row splits. Without it, each key has its own."""
        self.specs, self.supervised_keys = specs, supervised_keys
        ranks = {key: spec.ragged_rank for key, spec in specs.items() if isinstance(spec, tf.RaggedTensorSpec)}
        if batch_spec:
            self.ragged_lists = {field.key: field.ragged_lists for field in batch_spec.fields if field.key in ranks}
        else:
            numbers = itertools.count()
            self.ragged_lists = {key: tuple(itertools.islice(numbers, rank)) for key, rank in ranks.items()}
        self.keys_with_fixed_lists = {key for key, rank in ranks.items() if any(specs[key].shape[1 : rank + 1])}
        self.lists = sorted({index for lists in self.ragged_lists.values() for index in lists})
        self.parts: list[Part] = [*self.specs, *self.lists]
        self._element_keys: list[str] = tf.nest.flatten(supervised_keys.split({key: key for key in self.specs}))

    @property
    def element_spec(self) -> Any:
        return self.supervised_keys.split(self.specs)

    def list_parts(self, parts: Mapping[Part, tf.Tensor]) -> list[tf.Tensor]:
        return [parts[part] for part in self.parts]

    def components(self, parts: Mapping[Part, tf.Tensor]) -> list[tf.Tensor]:
        """Returns the element's tensors as `tf.nest.flatten` lists them when it expands the ragged ones."""
        tensors: list[tf.Tensor] = []
        for key in self._element_keys:
            tensors += parts[key], *(parts[index] for index in self.ragged_lists.get(key, ()))
        return tensors

    def encode(self, parts: Mapping[Part, tf.Tensor]) -> list[tf.Tensor]:
        """Returns the tensors in which tf.data stores the element. A ragged tensor is a variant."""
        batch = {key: parts[key] for key in self.specs}
        for key, lists in self.ragged_lists.items():
            if batch[key].dtype == tf.variant:  # It was encoded with its whole stack.
                continue
            batch[key] = tf.raw_ops.RaggedTensorToVariant(
                rt_nested_splits=[parts[index] for index in lists], rt_dense_values=batch[key], batched_input=False
            )
        return [batch[key] for key in self._element_keys]

    def assemble(self, tensors: Sequence[tf.Tensor]) -> Any:
        """Returns the element, given the tensors of `self.parts`."""
        parts = dict(zip(self.parts, tensors, strict=True))
        batch = {
            key: assemble(spec, parts[key], [parts[index] for index in self.ragged_lists.get(key, ())])
            for key, spec in self.specs.items()
        }
        return self.supervised_keys.split(batch)

    def disassemble(self, element: Any) -> dict[Part, tf.Tensor]:
        parts: dict[Part, Any] = dict(zip(self._element_keys, tf.nest.flatten(element), strict=True))
        for key, lists in self.ragged_lists.items():
            parts |= zip(lists, parts[key].nested_row_splits, strict=True)
            parts[key] = parts[key].flat_values
        return parts
