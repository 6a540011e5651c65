"""Batches as Torch tensors, on the host or copied ahead to a device."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from readers.batching.assemble import Batch
from readers.batching.batch_spec import SupervisedKeys
from readers.batching.iterator import BatchConfig, iterate_batches
from readers.batching.schedule import steps_between
from readers.device import Packing, convert_arrays, lay_out, pack, prefetch_batches
from readers.ragged import Ragged
from seqcodecs import Error
from seqcodecs.columns import Array
from seqcodecs.errors import UsageError

__all__: list[str] = []

BatchStream = Generator[Batch, None, None]
Buffers = dict[np.dtype[Any], torch.Tensor]


class TorchRagged(Ragged):
    """A Ragged of tensors, with the methods by which Torch and its trainers move what they do not know."""

    __slots__ = ()

    def to(self, device: Any, non_blocking: bool = False) -> "TorchRagged":
        device = torch.device(device)  # Not a type, which would change the row splits too.
        splits = tuple(splits.to(device, non_blocking=non_blocking) for splits in self.nested_row_splits)
        return TorchRagged(self.flat_values.to(device, non_blocking=non_blocking), splits)

    def pin_memory(self) -> "TorchRagged":
        splits = tuple(splits.pin_memory() for splits in self.nested_row_splits)
        return TorchRagged(self.flat_values.pin_memory(), splits)

    def to_nested(self) -> torch.Tensor:
        """A jagged nested tensor over the same memory."""
        if self.ragged_rank > 1:
            raise UsageError(
                f"a jagged tensor has one ragged dimension, and this has {self.ragged_rank}; use its flat_values and"
                " nested_row_splits, or pad it"
            )
        return torch.nested.nested_tensor_from_jagged(self.flat_values, self.nested_row_splits[0])


class TorchBatches(torch.utils.data.IterableDataset):
    """From `Batches.to_torch`. The workers of a DataLoader take the steps in turns, which keeps their order."""

    def __init__(self, config: BatchConfig, supervised_keys: SupervisedKeys, device: torch.device | None) -> None:
        self._config, self._supervised_keys, self._device = config, supervised_keys, device

    def __len__(self) -> int:
        return steps_between(self._config.start, self._config.stop)

    def __bool__(self) -> bool:
        return self._config.stop != self._config.start

    def __iter__(self) -> Iterator[Any]:
        with closing(self._batches()) as batches:
            yield from map(self._supervised_keys.split, batches)

    def _batches(self) -> BatchStream:
        device, worker = self._device, torch.utils.data.get_worker_info()
        if worker is not None:
            if device is not None and device.type != "cpu":
                raise UsageError(
                    f"the workers of a DataLoader cannot put batches on {device}; leave out either num_workers (batches"
                    " are made in the background anyway) or device"
                )
            # Each buffer costs a shared-memory file on its way to the main process.
            return _moved(iterate_batches(self._config, worker.id, worker.num_workers), partial(_packed, device="cpu"))
        if device is None:
            return _moved(iterate_batches(self._config), partial(map, torch.from_numpy))
        if device.type in ("cuda", "cpu"):
            return _copied_ahead(self._config, device)
        return _moved(iterate_batches(self._config), partial(_packed, device=device))


def to_torch(config: BatchConfig, supervised_keys: SupervisedKeys, device: Any) -> TorchBatches:
    return TorchBatches(config, supervised_keys, _find_device(device))


def _find_device(name: Any) -> torch.device | None:
    if name is None or name == "auto":
        return torch.device("cuda") if name and torch.cuda.is_available() else None
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f'device is "auto" or a device of Torch, such as "cuda:0", not {name!r}') from error
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f'there is no device {device}: Torch sees {count} GPU(s). device="auto" takes one if there is one')
    return device


def _moved(batches: BatchStream, convert: Callable[[list[Array]], Iterable[torch.Tensor]]) -> BatchStream:
    with closing(batches):
        yield from map(partial(convert_arrays, convert=convert, ragged=TorchRagged), batches)


def _packed(arrays: list[Array], device: Any) -> list[torch.Tensor]:
    packing = lay_out(arrays)
    buffers = {dtype: np.empty(size, dtype) for dtype, size in packing.sizes.items()}
    pack(arrays, packing, buffers)
    return _unpacked(packing, {dtype: torch.from_numpy(buffer).to(device) for dtype, buffer in buffers.items()})


def _unpacked(packing: Packing, buffers: Buffers) -> list[torch.Tensor]:
    """One call for each buffer, as each call gives up Python's lock and may wait long to get it back."""
    edges: dict[np.dtype[Any], list[int]] = {dtype: [] for dtype in buffers}
    for dtype, start, stop, _ in packing.slots:
        edges[dtype] += start, stop
    # The pieces of a plain split share a version, so autograd would take a write to one for a change of all.
    pieces = {
        dtype: iter(buffer.unsafe_split_with_sizes(np.diff([*edges[dtype], len(buffer)]).tolist())[::2])
        for dtype, buffer in buffers.items()
    }
    return [next(pieces[s.dtype]).view(s.shape) if len(s.shape) > 1 else next(pieces[s.dtype]) for s in packing.slots]


class Copier:
    """Copies batches through staging buffers, on a stream of its own. One thread calls it.

    A call ends only when its copies have. So the staging buffers are idle whenever they are written, and what the user
    gets is complete, and is new memory. The CPU has streams that do nothing, and takes the same path.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._backend = torch.cuda if self._is_cuda else torch.cpu
        if self._is_cuda and device.index is None:  # Each thread has its own current GPU, and the caller's is meant.
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device
        self._stream = self._backend.Stream(device) if self._is_cuda else self._backend.Stream()
        self._staging: Buffers = {}

    def copy(self, batch: Batch) -> tuple[Batch, Buffers]:
        copies: Buffers = {}
        return convert_arrays(batch, partial(self._copy_arrays, copies), TorchRagged), copies

    def _copy_arrays(self, copies: Buffers, arrays: list[Array]) -> list[torch.Tensor]:
        self._backend.set_device(self._device)  # Or pinning would open a context on the first GPU.
        packing = lay_out(arrays)
        staged = {dtype: self._stage(dtype, size) for dtype, size in packing.sizes.items()}
        pack(arrays, packing, {dtype: buffer.numpy() for dtype, buffer in staged.items()})
        with self._backend.stream(self._stream):
            copies |= {dtype: buffer.to(self._device, non_blocking=True, copy=True) for dtype, buffer in staged.items()}
        tensors = _unpacked(packing, copies)
        if self._is_cuda:
            self._stream.synchronize()
        return tensors

    def _stage(self, dtype: np.dtype[Any], size: int) -> torch.Tensor:
        if dtype not in self._staging or len(self._staging[dtype]) < size:
            kind = torch.from_numpy(np.empty(0, dtype)).dtype
            # Pinning is slow, so ragged batches get room to grow.
            self._staging[dtype] = torch.empty(size + size // 2, dtype=kind, device="cpu", pin_memory=self._is_cuda)
        return self._staging[dtype][:size]

    def mark_in_use(self, copied: tuple[Batch, Buffers]) -> Batch:
        """On the user's thread. Keeps a dropped batch from being reused while queued kernels have yet to read it."""
        batch, copies = copied
        if self._is_cuda:
            stream = torch.cuda.current_stream(self._device)
            for buffer in copies.values():
                buffer.record_stream(stream)
        return batch


def _copied_ahead(config: BatchConfig, device: torch.device) -> BatchStream:
    copier = Copier(device)
    with closing(prefetch_batches(iterate_batches(config), copier.copy)) as copied:
        yield from map(copier.mark_in_use, copied)
