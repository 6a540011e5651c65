"""Helps the adapters to use a device: packs arrays into a few buffers, prefetches, and notices an unusable GPU."""

import glob
import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from readers.batching.assemble import Batch
from readers.ragged import Ragged
from readers.threads import ThreadGroup
from seqcodecs.columns import Array

PREFETCH_BATCHES = 3  # How many batches are copied before the user asks for them.
_ALIGNMENT = 64  # In bytes. With a smaller alignment, vectorised kernels are slower, or copy their input first.
_NVIDIA_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")  # The second is for WSL.

T = TypeVar("T")


class Slot(NamedTuple):
    """The position of one array in the buffer of its dtype. `start` and `stop` count items, not bytes."""

    dtype: np.dtype[Any]
    start: int
    stop: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Packing:
    """The layout of some arrays in flat buffers, with one buffer for each dtype."""

    slots: list[Slot]  # One for each array.
    sizes: dict[np.dtype[Any], int]  # How many items each buffer needs.


@cache
def warn_of_unusable_gpu(framework: str, remedy: str) -> None:
    """For a framework that sees no GPU: warns once if the machine has one of NVIDIA that the user has not hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and any(map(glob.glob, _NVIDIA_FILES)):
        warnings.warn(
            f'this machine has an NVIDIA GPU that {framework} cannot use, so device="auto" stays on the CPU; {remedy}',
            stacklevel=2,
        )


def numeric_arrays(batch: Batch) -> list[Array]:
    """Returns the arrays of all keys that do not hold strings. Row splits that several keys share are listed once."""
    arrays_by_id = {}
    for value in batch.values():
        if value.dtype.kind == "O":
            continue
        components = (value.flat_values, *value.nested_row_splits) if isinstance(value, Ragged) else (value,)
        for array in components:
            arrays_by_id[id(array)] = array
    return list(arrays_by_id.values())


def convert_arrays(
    batch: Batch, convert: Callable[[list[Array]], Iterable[Any]], ragged_type: type[Ragged] = Ragged
) -> Batch:
    """Returns the batch with its numeric arrays replaced, using a single call to `convert`.

    Strings are not converted, and neither are their row splits.
    """
    arrays = numeric_arrays(batch)
    converted = dict(zip(map(id, arrays), convert(arrays), strict=True))

    def replace_arrays(value: Any) -> Any:
        if value.dtype.kind == "O":
            return value
        if isinstance(value, Ragged):
            nested_splits = tuple(converted[id(splits)] for splits in value.nested_row_splits)
            return ragged_type(converted[id(value.flat_values)], nested_splits)
        return converted[id(value)]

    return {key: replace_arrays(value) for key, value in batch.items()}


def plan_packing(arrays: list[Array]) -> Packing:
    """Assigns each array an aligned slot in the buffer of its dtype."""
    packing = Packing([], {})
    for array in arrays:
        start = packing.sizes.get(array.dtype, 0)
        packing.slots.append(Slot(array.dtype, start, start + array.size, array.shape))
        alignment_items = _ALIGNMENT // array.itemsize
        aligned_size = -(-array.size // alignment_items) * alignment_items  # Rounded up.
        packing.sizes[array.dtype] = start + aligned_size
    return packing


def pack(arrays: list[Array], packing: Packing, buffers: dict[np.dtype[Any], Array]) -> None:
    for array, (dtype, start, stop, _) in zip(arrays, packing.slots, strict=True):
        buffers[dtype][start:stop] = array.ravel()


def prefetch_batches(batches: Generator[Batch, None, None], move: Callable[[Batch], T]) -> Generator[T, None, None]:
    """Yields `move(batch)` for each batch, computed ahead of time in the background.

    `move` is called for one batch at a time, in order, and always on the same thread.
    """
    # JAX and Torch release the GIL to free an array. The user's loop would then wait for the thread that it has just
    # woken. So that thread keeps each batch until the user has taken the next one, and frees it.
    in_use: deque[T] = deque(maxlen=PREFETCH_BATCHES + 1)

    def move_and_keep(batch: Batch) -> T:
        moved = move(batch)
        in_use.append(moved)
        return moved

    try:
        with ThreadGroup() as thread_group:
            work_items = (partial(move_and_keep, batch) for batch in batches)
            yield from thread_group.run(work_items, threads=1, ahead=PREFETCH_BATCHES)
    finally:
        in_use.clear()
        # `close` raises ValueError if the thread is still inside the generator, waiting for a slow read. In that case
        # the thread drops the generator when it ends.
        with suppress(ValueError):
            batches.close()
