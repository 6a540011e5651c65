"""Provides batches as Torch tensors, on the host or prefetched to a device."""

import sys
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from readers.batching.assemble import Batch
from readers.batching.batch_spec import BatchSpec, SupervisedKeys
from readers.batching.iterator import BatchConfig, cut_and_map, iterate_batches
from readers.device import convert_arrays, prefetch_batches, warn_of_unusable_gpu
from readers.loops.epochs import MAX_WORKERS, Loop, Worker
from readers.loops.keras import for_keras_too
from readers.loops.loader import Loader
from readers.loops.request import BatchRequest
from readers.ragged import Ragged
from seqcodecs import Error
from seqcodecs.columns import Array, Columns
from seqcodecs.errors import UsageError

__all__: list[str] = []

BatchStream = Generator[Batch, None, None]

_ALIGNMENT = 64  # In bytes. With a smaller alignment, vectorised kernels are slower, or copy their input first.
_MOVING_MODULE = "torch.distributed.utils"


class TorchRagged(Ragged):
    """A Ragged of tensors, with the methods that Torch and its trainers call to move objects of unknown types."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes for a tensor in the one function with which DistributedDataParallel and FSDP move their inputs.

        That function has no hook for other types, and would leave this object on the host. It needs only `device`, `to`
        and `record_stream`.
        """
        caller = sys._getframe(1)
        is_moved = caller.f_code.co_name == "to_map" and caller.f_globals["__name__"] == _MOVING_MODULE
        return torch.Tensor if is_moved else type(self)

    @property
    def device(self) -> torch.device:
        return self.flat_values.device

    def record_stream(self, stream: Any) -> None:
        for tensor in (self.flat_values, *self.nested_row_splits):
            tensor.record_stream(stream)

    def to(self, device: Any, non_blocking: bool = False) -> "TorchRagged":
        device = torch.device(device)  # Rejects a dtype, which would also be applied to the row splits.
        splits = tuple(splits.to(device, non_blocking=non_blocking) for splits in self.nested_row_splits)
        return TorchRagged(self.flat_values.to(device, non_blocking=non_blocking), splits)

    def pin_memory(self) -> "TorchRagged":
        splits = tuple(splits.pin_memory() for splits in self.nested_row_splits)
        return TorchRagged(self.flat_values.pin_memory(), splits)

    def to_nested(self) -> torch.Tensor:
        """Returns a jagged nested tensor that shares this object's memory."""
        if self.ragged_rank > 1:
            raise UsageError(
                f"a jagged tensor has one ragged dimension, and this has {self.ragged_rank}; use its flat_values and"
                " nested_row_splits, or pad it"
            )
        return torch.nested.nested_tensor_from_jagged(self.flat_values, self.nested_row_splits[0])


class TorchBatches(Loader, torch.utils.data.IterableDataset):
    """The dataset that `Batches.to_torch` returns.

    The workers of a DataLoader produce the steps in round-robin order, so the batches keep their order.
    """

    _has_workers = True

    def __init__(
        self,
        request: BatchRequest,
        supervised_keys: SupervisedKeys,
        reshuffle: bool | None,
        device: torch.device | None,
    ) -> None:
        super().__init__(request, supervised_keys, reshuffle)
        self._device = device

    def _worker(self) -> Worker | None:
        worker = torch.utils.data.get_worker_info()
        if worker and worker.num_workers > MAX_WORKERS:
            raise UsageError(f"a DataLoader may have at most {MAX_WORKERS} workers")
        return Worker(worker.id, worker.num_workers) if worker else None

    def _batches(self, loop: Loop) -> BatchStream:
        config, device = loop.config, self._device
        if self._worker():
            if device is not None and device.type != "cpu":
                raise UsageError(
                    f"the workers of a DataLoader cannot put batches on {device}; leave out either num_workers (batches"
                    " are made in the background anyway) or device"
                )
            # The arrays are packed because each buffer needs a shared-memory file to be sent to the main process.
            return _pack_batches(iterate_batches(config, loop.offset, loop.stride), "cpu")
        if device is None:
            return _free_late(iterate_batches(config, cut_batches=_cut_tensors))
        if device.type in ("cuda", "cpu"):
            return _prefetch_to_device(config, device)
        return _pack_batches(iterate_batches(config), device)


def to_torch(
    request: BatchRequest, supervised_keys: SupervisedKeys, reshuffle: bool | None, device: Any
) -> TorchBatches:
    return for_keras_too(TorchBatches)(request, supervised_keys, reshuffle, _find_device(device))


def _find_device(name: Any) -> torch.device | None:
    """Returns the device for `name`, or None to stay on the host. "auto" means the GPU, if there is one."""
    if name is None:
        return None
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        if torch.version.cuda:
            remedy = (
                f"it was built for CUDA {torch.version.cuda}, so update the driver if `nvidia-smi` shows an older one"
            )
        else:
            remedy = "it was built without CUDA, so run: pip install --force-reinstall torch"
        warn_of_unusable_gpu("Torch", remedy)
        return None
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f'device is "auto" or a device of Torch, such as "cuda:0", not {name!r}') from error
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f'there is no device {device}: Torch sees {count} GPU(s). device="auto" takes one if there is one')
    return device


def _cut_tensors(columns: Columns, edges: list[int], batch_spec: BatchSpec, draws: Array | None) -> list[Batch]:
    """Works like `cut_and_map`, and wraps the arrays as tensors. So the user's loop does not have to wait for that."""
    batches = cut_and_map(columns, edges, batch_spec, draws)
    signature = batch_spec.result_signature()
    dense_keys = [key for key, (dtype, _, ragged_rank) in signature.items() if dtype.kind != "O" and not ragged_rank]
    ragged_keys = [key for key, (dtype, _, ragged_rank) in signature.items() if dtype.kind != "O" and ragged_rank]
    wrap = torch.from_numpy
    for batch in batches:
        for key in dense_keys:
            batch[key] = wrap(batch[key])
        if ragged_keys:
            batch |= convert_arrays({key: batch[key] for key in ragged_keys}, partial(map, wrap), TorchRagged)
    return batches


def _free_late(batches: BatchStream) -> BatchStream:
    """Yields the batches, and frees each one a step late, just before another batch is taken.

    Freeing a tensor releases the GIL. Taking a batch may wake a background thread, so a loop that frees a tensor
    directly after that would wait for the thread.
    """
    recent: deque[Batch] = deque(maxlen=2)
    with closing(batches):
        for batch in batches:
            recent.append(batch)
            yield batch
            if len(recent) == 2:
                recent.popleft()


def _pack_batches(batches: BatchStream, device: Any) -> BatchStream:
    def allocate(dtype: np.dtype[Any], size: int) -> torch.Tensor:
        return torch.from_numpy(np.empty(size, dtype))

    copy = partial(_copy_packed, allocate, lambda buffer: buffer.to(device))
    with closing(batches):
        yield from (convert_arrays(batch, copy, TorchRagged) for batch in batches)


def _copy_packed(
    allocate: Callable[[np.dtype[Any], int], torch.Tensor],
    move: Callable[[torch.Tensor], torch.Tensor],
    arrays: list[Array],
) -> list[torch.Tensor]:
    """Packs the arrays into one buffer for each dtype, moves the buffers, and returns a view for each array."""
    views = {}
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        of_dtype = [array for array in arrays if array.dtype == dtype]
        # Each array is followed by a gap that aligns the next one.
        sizes = [size for array in of_dtype for size in (array.size, -array.size % (_ALIGNMENT // dtype.itemsize))]
        buffer = allocate(dtype, sum(sizes))
        items = buffer.numpy()
        for array, stop in zip(of_dtype, list(accumulate(sizes))[::2], strict=True):
            items[stop - array.size : stop] = array.ravel()
        # It is split in one call, because every Torch call releases the GIL and may wait long to get it back. The
        # results of a normal split share a version counter, so autograd would treat a write to one as a change to all.
        views[dtype] = iter(move(buffer).unsafe_split_with_sizes(sizes)[::2])
    flat_views = [next(views[array.dtype]) for array in arrays]
    return [flat if array.ndim == 1 else flat.view(array.shape) for flat, array in zip(flat_views, arrays, strict=True)]


@cache
def _copy_stream(device: torch.device) -> Any:
    """Returns the stream on which all loops copy to a device. Torch caches freed memory for each stream separately."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


class DeviceCopier:
    """Copies batches to a device through staging buffers, on a separate stream. Only one thread may call `copy`.

    `copy` returns only when its transfers have finished. So no transfer is reading a staging buffer when it is written,
    and the user gets complete tensors in newly allocated memory. The CPU uses the same code, with streams that do
    nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._backend = torch.cuda if self._is_cuda else torch.cpu
        # Each thread has its own current GPU. "cuda" without an index means the current GPU of the user's thread.
        if self._is_cuda and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device
        self._stream = _copy_stream(device)
        self._staging: dict[np.dtype[Any], torch.Tensor] = {}

    def copy(self, batch: Batch) -> tuple[Batch, list[torch.Tensor]]:
        """Returns the batch on the device, and the device buffers that hold its tensors."""
        device_buffers = []

        def move(buffer: torch.Tensor) -> torch.Tensor:
            device_buffers.append(buffer.to(self._device, non_blocking=True, copy=True))
            return device_buffers[-1]

        self._backend.set_device(self._device)  # Otherwise, pinning memory would create a context on the first GPU.
        with self._backend.stream(self._stream):
            batch = convert_arrays(batch, partial(_copy_packed, self._staging_buffer, move), TorchRagged)
        if self._is_cuda:
            self._stream.synchronize()
        return batch, device_buffers

    def _staging_buffer(self, dtype: np.dtype[Any], size: int) -> torch.Tensor:
        if dtype not in self._staging or len(self._staging[dtype]) < size:
            torch_dtype = torch.from_numpy(np.empty(0, dtype)).dtype
            # Pinning memory is slow, so the buffer gets extra space for later ragged batches that are larger.
            self._staging[dtype] = torch.empty(
                size + size // 2, dtype=torch_dtype, device="cpu", pin_memory=self._is_cuda
            )
        return self._staging[dtype][:size]

    def mark_in_use(self, copied: tuple[Batch, list[torch.Tensor]]) -> Batch:
        """Marks the batch's buffers as used by the current stream. Must be called on the user's thread.

        This stops Torch from reusing the memory of a dropped batch while queued kernels still have to read it.
        """
        batch, device_buffers = copied
        if self._is_cuda:
            stream = torch.cuda.current_stream(self._device)
            for buffer in device_buffers:
                buffer.record_stream(stream)
        return batch


def _prefetch_to_device(config: BatchConfig, device: torch.device) -> BatchStream:
    copier = DeviceCopier(device)
    with closing(prefetch_batches(iterate_batches(config), copier.copy)) as copied:
        yield from map(copier.mark_in_use, copied)
