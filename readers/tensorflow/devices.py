"""Prefetches a dataset's elements to a device, including the components of ragged and sparse tensors."""

from typing import Any

import tensorflow as tf

from readers.device import warn_of_unusable_gpu
from readers.tensorflow.eager import EagerDataset, ragged_without_checks
from readers.tensorflow.wrapper import DatasetWrapper, wrapped_again
from seqcodecs.errors import UsageError

_PREFETCH_ELEMENTS = 3
_COMPOSITE_SPECS = (tf.RaggedTensorSpec, tf.SparseTensorSpec)


def prefetch(dataset: tf.data.Dataset, device: Any) -> tf.data.Dataset:
    """Returns a dataset that prefetches its elements to `device`. This must be the pipeline's last operation.

    device: a name such as "GPU:0", or "auto" for the first visible GPU. With None, or with "auto" and no GPU, the
        dataset is returned unchanged.
    """
    name = _find_device(device)
    return dataset if name is None else _Prefetched(dataset, name)


def _find_device(device: Any) -> str | None:
    """Returns TensorFlow's name for `device`, or None if the dataset should stay on the host."""
    if device is None:
        return None
    if isinstance(device, str) and device == "auto":
        if not tf.config.list_physical_devices("GPU"):  # These include a GPU that the program has made invisible.
            warn_of_unusable_gpu("TensorFlow", "run: pip install 'tensorflow[and-cuda]'")
        return next((gpu.name for gpu in tf.config.list_logical_devices("GPU")), None)
    text = device.to_string() if isinstance(device, tf.DeviceSpec) else getattr(device, "name", device)
    try:
        wanted = tf.DeviceSpec.from_string(text) if isinstance(text, str) else None
    except ValueError:
        wanted = None
    if wanted and wanted.device_type and not tf.compat.v1.executing_eagerly_outside_functions():
        return wanted.to_string()  # A TF1 session has its own devices, so the name cannot be checked here.
    names = [logical_device.name for logical_device in tf.config.list_logical_devices()]
    if wanted and wanted.device_type:
        for name in names:
            candidate = tf.DeviceSpec.from_string(name)
            # The two merges are equal if the specs agree in every field that both of them set.
            if candidate.make_merged_spec(wanted) == wanted.make_merged_spec(candidate):
                return name
    raise UsageError(f'TensorFlow has no device {device!r}; use "auto", or one of {", ".join(names)}')


class _ComponentsSpec(tf.TypeSpec):
    """The spec of a composite tensor that is sent to the device as its separate components.

    By default, tf.data encodes a composite tensor as a variant, which only a CPU can decode.
    """

    def __init__(self, spec: tf.TypeSpec) -> None:
        self._spec = spec
        # An eager iterator uses these for every element.
        self._flat_specs = tf.nest.flatten(spec, expand_composites=True)
        is_ragged = isinstance(spec, tf.RaggedTensorSpec) and len(self._flat_specs) == spec.ragged_rank + 1
        self._is_only_ragged = is_ragged and spec.shape.rank and not any(spec.shape[1 : spec.ragged_rank + 1])

    @property
    def value_type(self) -> type:
        return self._spec.value_type

    @property
    def _component_specs(self) -> list[tf.TensorSpec]:
        return self._flat_specs

    _flat_tensor_specs = _component_specs

    def _serialize(self) -> tuple[tf.TypeSpec]:
        return (self._spec,)

    def _to_components(self, value: Any) -> list[tf.Tensor]:
        return tf.nest.flatten(value, expand_composites=True)

    def _from_components(self, components: list[tf.Tensor]) -> Any:
        if self._is_only_ragged and tf.executing_eagerly():
            return ragged_without_checks(components[0], components[1:])
        return tf.nest.pack_sequence_as(self._spec, components, expand_composites=True)

    _from_compatible_tensor_list = _from_components


class _Prefetched(DatasetWrapper):
    """A dataset whose iterators run on the device. For every other use it is the host dataset, with its usual specs."""

    def __init__(self, host: tf.data.Dataset, device: str) -> None:
        self._device = device
        components = (
            host.read(host.layout.components) if isinstance(host, EagerDataset) else host.map(_flatten_to_components)
        )
        self._copied = components.apply(tf.data.experimental.prefetch_to_device(device, _PREFETCH_ELEMENTS))
        self._on_device = tf.data.experimental.from_variant(
            tf.data.experimental.to_variant(self._copied),
            tf.nest.map_structure(
                lambda spec: _ComponentsSpec(spec) if isinstance(spec, _COMPOSITE_SPECS) else spec, host.element_spec
            ),
        )
        super().__init__(host)

    def __iter__(self) -> tf.data.Iterator:
        iterator = iter(self._on_device)
        iterator.seqrecords_owner = self  # A variant does not keep its dataset's Python functions alive.
        return iterator

    def _wrap(self, host: tf.data.Dataset, operation: str) -> tf.data.Dataset:
        return _Prefetched(host, self._device)

    # These operations do not change the elements, so they can be applied on the host, before the copy.
    prefetch = wrapped_again("prefetch")
    repeat = wrapped_again("repeat")
    skip = wrapped_again("skip")
    take = wrapped_again("take")
    with_options = wrapped_again("with_options")


@tf.autograph.experimental.do_not_convert
def _flatten_to_components(*element: Any) -> tuple[Any, ...]:
    return tuple(
        component
        for value in tf.nest.flatten(element)
        if value is not None
        for component in tf.nest.flatten(value, expand_composites=isinstance(value, tf.RaggedTensor | tf.SparseTensor))
    )
