"""Helps the adapters to use a device: converts the arrays of a batch, prefetches, and notices an unusable GPU."""

import glob
import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from readers.batching.assemble import Batch
from readers.ragged import Ragged
from readers.threads import ThreadGroup
from seqcodecs.columns import Array

PREFETCH_BATCHES = 3  # How many batches are copied before the user asks for them.
_NVIDIA_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")  # The second is for WSL.

T = TypeVar("T")


@cache
def warn_of_unusable_gpu(framework: str, remedy: str) -> None:
    """For a framework that sees no GPU: warns once if the machine has one of NVIDIA that the user has not hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and any(map(glob.glob, _NVIDIA_FILES)):
        warnings.warn(
            f'this machine has an NVIDIA GPU that {framework} cannot use, so device="auto" stays on the CPU; {remedy}',
            stacklevel=2,
        )


def convert_arrays(
    batch: Batch, convert: Callable[[list[Array]], Iterable[Any]], ragged_type: type[Ragged] = Ragged
) -> Batch:
    """Returns the batch with its numeric arrays replaced, using a single call to `convert`.

    Strings are not converted, and neither are their row splits. Row splits that several keys share are converted once.
    """
    numeric = {key: value for key, value in batch.items() if value.dtype.kind != "O"}
    arrays_by_id = {
        id(array): array
        for value in numeric.values()
        for array in ((value.flat_values, *value.nested_row_splits) if isinstance(value, Ragged) else (value,))
    }
    converted = dict(zip(arrays_by_id, convert(list(arrays_by_id.values())), strict=True))

    def replace_arrays(value: Any) -> Any:
        if isinstance(value, Ragged):
            nested_splits = tuple(converted[id(splits)] for splits in value.nested_row_splits)
            return ragged_type(converted[id(value.flat_values)], nested_splits)
        return converted[id(value)]

    return batch | {key: replace_arrays(value) for key, value in numeric.items()}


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
