"""Provides batches as JAX arrays, prefetched to a device. Narrowing to 32 bits never changes a value silently."""

import warnings
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

import jax
import jax.experimental
import numpy as np

from readers.batching.assemble import Batch
from readers.batching.batch_spec import SupervisedKeys
from readers.batching.iterator import BatchConfig, iterate_batches
from readers.batching.order import count_rows
from readers.device import convert_arrays, prefetch_batches, warn_of_unusable_gpu
from readers.loops.epochs import Loop
from readers.loops.keras import for_keras_too
from readers.loops.loader import Loader
from readers.loops.request import BatchRequest
from readers.ragged import Ragged
from readers.ranks import find_rank
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.errors import UsageError

__all__: list[str] = []

jax.tree_util.register_dataclass(Ragged, data_fields=["flat_values", "nested_row_splits"], meta_fields=[])

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # JAX 0.8 moved this function.
_NEEDS_SHAPES = "a sharding that spans processes needs fixed shapes"
_KEEP_64_BITS = 'jax.config.update("jax_enable_x64", True)'


class JaxBatches(Loader):
    """The iterable that `Batches.to_jax` returns."""

    def __init__(
        self, request: BatchRequest, supervised_keys: SupervisedKeys, reshuffle: bool | None, device: Any
    ) -> None:
        super().__init__(request, supervised_keys, reshuffle)
        self._device = _find_device(device)
        self._wants_gpu = device == "auto"

    def _batches(self, loop: Loop) -> Generator[Batch, None, None]:
        shapes: Mapping[str, tuple[int, ...]] = {}
        if _spans_processes(self._device):
            _require_fixed_shapes(loop.config)  # A loaded state may have changed the last batches.
            if functions := loop.config.batch_spec.functions:
                shapes = functions[-1].first_shapes
        # This starts JAX's back end, so it waits for the loop: `jax.distributed.initialize` must come first.
        if self._wants_gpu and jax.default_backend() == "cpu" and jax.config.jax_platforms != "cpu":
            warn_of_unusable_gpu("JAX", "run: pip install 'jax[cuda12]'")
        # Both settings may be thread-local, so they are read here and passed to the thread that copies.
        x64 = jax.config.jax_enable_x64
        default_device = jax.config.jax_default_device
        signature = loop.config.batch_spec.result_signature()
        doubles = [key for key, (dtype, _, _) in signature.items() if dtype == np.float64]
        if doubles and not x64:
            warnings.warn(
                f"JAX's x64 mode is off, so the float64 values of {', '.join(doubles[:10])} are rounded to float32. Ask"
                f' for that with batches(..., floats="float32"), which is faster, or keep them with {_KEEP_64_BITS}',
                stacklevel=3,
            )
        return prefetch_batches(iterate_batches(loop.config), partial(self._copy_batch, x64, default_device, shapes))

    def _copy_batch(self, x64: bool, default_device: Any, shapes: Mapping[str, tuple[int, ...]], batch: Batch) -> Batch:
        for key, shape in shapes.items():
            _require_shape(key, batch[key], shape)
        if not x64:
            for key, value in batch.items():
                _require_32_bits(key, value)
        with enable_x64(x64), jax.default_device(default_device), np.errstate(over="ignore"):
            return convert_arrays(batch, self._copy_arrays)

    def _copy_arrays(self, arrays: list[Array]) -> list[jax.Array]:
        if isinstance(self._device, jax.sharding.Sharding):
            try:
                device_arrays = [jax.make_array_from_process_local_data(self._device, array) for array in arrays]
            except ValueError as error:
                raise Error(
                    f"a batch does not fit the sharding ({error}); choose a batch size that the devices divide, and"
                    ' remainder="drop" or "pad"'
                ) from error
        else:
            device_arrays = jax.device_put(arrays, self._device)
        return jax.block_until_ready(device_arrays)


def _spans_processes(device: Any) -> bool:
    return isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable


def to_jax(request: BatchRequest, supervised_keys: SupervisedKeys, reshuffle: bool | None, device: Any) -> JaxBatches:
    if _spans_processes(device):
        _require_fixed_shapes(request.for_rank(find_rank()).config())
    if isinstance(device, jax.sharding.Sharding) and not device.is_fully_replicated:
        for key, (dtype, _, ragged_rank) in request.batch_spec.result_signature().items():
            if ragged_rank and dtype.kind != "O":
                raise UsageError(f"{key} is ragged, so a sharding cannot divide its rows; use batches(..., pad=...)")
    return for_keras_too(JaxBatches)(request, supervised_keys, reshuffle, device)


def _require_fixed_shapes(config: BatchConfig) -> None:
    """Checks that every batch has the same shapes, as each process derives the global shapes from its own batch.

    The result is the same in all processes, so that none of them goes on and waits for the others.
    """
    if config.budget:
        raise UsageError(f"the batches of max_elements differ in their number of rows, and {_NEEDS_SHAPES}; use pack")
    kept = set(config.batch_spec.result_signature())
    for function in reversed(config.batch_spec.functions):  # What a function computes is checked in the loop.
        kept = {function.unchanged[key] for key in kept & function.unchanged.keys()}
    for field in config.batch_spec.fields:
        key = field.mask if field.dtype.kind == "O" else field.key  # Strings stay on the host, but their masks do not.
        if key in kept and None in field.shape:
            sizes = ", ".join(str(size or "N") for size in field.shape)
            raise UsageError(
                f"the shape of {key} varies, and {_NEEDS_SHAPES}; leave the column out, or choose each size N in"
                f' batches(..., pad=seqrecords.Pad(sizes={{"{field.node.name}": [{sizes}]}}))'
            )
    if config.may_skip_steps:
        raise UsageError(
            f'on_error="skip" can make a batch shorter, and {_NEEDS_SHAPES}; use batches(..., remainder="pad")'
        )
    _, min_rows, max_rows = count_rows(config.chain.source.rows, config.chain.ordering)
    fills_every_batch = min_rows == max_rows and max_rows % config.schedule.size == 0 and not config.timeline.phases
    if not (fills_every_batch or config.schedule.drop_remainder or config.batch_spec.rows):
        raise UsageError(
            f"the last batch of a process has fewer than {config.schedule.size} rows, and {_NEEDS_SHAPES}; use"
            ' batches(..., remainder="drop") or remainder="pad"'
        )


def _require_shape(key: str, value: Any, shape: tuple[int, ...]) -> None:
    """Checks a result of `Batches.map` against its first one, which is the same in all processes."""
    array = value.flat_values if isinstance(value, Ragged) else value
    if array.dtype.kind != "O" and array.shape != shape:
        raise Error(
            f"map returned the shape {array.shape} for {key}, and {shape} at first, but {_NEEDS_SHAPES}; pad to"
            " fixed sizes, with Pad.sizes or in the function"
        )


def _find_device(name: Any) -> Any:
    """Returns the Device or Sharding for `name`, or None for JAX's default device."""
    if name is None or isinstance(name, jax.Device | jax.sharding.Sharding):
        return name
    if name == "auto":
        return None  # The default device is already the process's first GPU, if it has one.
    platform, _, index = str(name).partition(":")
    if not isinstance(name, str) or not platform or not (index or "0").isdecimal():
        raise UsageError(f'device is "auto", a name such as "gpu:0", or a Device or Sharding of JAX, not {name!r}')
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError) as error:
        available = ", ".join(map(str, jax.local_devices()))
        raise Error(
            f'there is no device {name}: JAX sees {available}. device="auto" takes a GPU if there is one'
        ) from error


def _require_32_bits(key: str, value: Any) -> None:
    """Checks that all numbers fit in 32 bits. JAX would keep only an integer's low bits, and make a float infinite."""
    if value.dtype.kind == "O":
        return
    if isinstance(value, Ragged):
        # The last row split is the largest, so the others need no check.
        arrays = [value.flat_values, *(splits[-1:] for splits in value.nested_row_splits)]
    else:
        arrays = [value]
    for array in arrays:
        if array.dtype == np.float64:
            with np.errstate(over="ignore"):
                too_large = array[np.isinf(array.astype(np.float32)) & np.isfinite(array)]
            if too_large.size:
                raise Error(f"column {key}: {too_large[0]} does not fit float32; call {_KEEP_64_BITS}, or scale it")
        if array.dtype.kind in "iu" and array.itemsize == 8 and array.size:
            limits = np.iinfo(f"{array.dtype.kind}4")
            for extreme in (int(array.min()), int(array.max())):
                if not limits.min <= extreme <= limits.max:
                    raise Error(
                        f"column {key}: {extreme} does not fit {limits.dtype}, which is all that JAX has while its x64"
                        f" mode is off; call {_KEEP_64_BITS}, leave the column out, or make it smaller with map"
                    )
