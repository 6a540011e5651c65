"""Helps the Torch and JAX adapters to copy batches to a device: packed into a few buffers, and ahead of time."""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from readers.batching.assemble import Batch
from readers.ragged import Ragged
from readers.threads import ThreadGroup
from seqcodecs.columns import Array

_ALIGNMENT = 64  # Bytes. Vectorised kernels are slower on less, or copy their input first.

T = TypeVar("T")

AHEAD = 3


class Slot(NamedTuple):
    dtype: np.dtype[Any]
    start: int
    stop: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Packing:
    slots: list[Slot]  # One for each array.
    sizes: dict[np.dtype[Any], int]  # How many items each buffer needs.


def numeric_arrays(batch: Batch) -> list[Array]:
    """All arrays but those of strings. Row splits that several keys share come once."""
    found = {}
    for value in batch.values():
        if value.dtype.kind != "O":
            for array in (value.flat_values, *value.nested_row_splits) if isinstance(value, Ragged) else (value,):
                found[id(array)] = array
    return list(found.values())


def convert_arrays(
    batch: Batch, convert: Callable[[list[Array]], Iterable[Any]], ragged: type[Ragged] = Ragged
) -> Batch:
    """The batch with its numeric arrays replaced, all in one call. Strings stay as they are, row splits and all."""
    arrays = numeric_arrays(batch)
    new = dict(zip(map(id, arrays), convert(arrays), strict=True))

    def replaced(value: Any) -> Any:
        if value.dtype.kind == "O":
            return value
        if isinstance(value, Ragged):
            return ragged(new[id(value.flat_values)], tuple(new[id(splits)] for splits in value.nested_row_splits))
        return new[id(value)]

    return {key: replaced(value) for key, value in batch.items()}


def lay_out(arrays: list[Array]) -> Packing:
    packing = Packing([], {})
    for array in arrays:
        start, unit = packing.sizes.get(array.dtype, 0), _ALIGNMENT // array.itemsize
        packing.slots.append(Slot(array.dtype, start, start + array.size, array.shape))
        packing.sizes[array.dtype] = start + -(-array.size // unit) * unit
    return packing


def pack(arrays: list[Array], packing: Packing, buffers: dict[np.dtype[Any], Array]) -> None:
    for array, (dtype, start, stop, _) in zip(arrays, packing.slots, strict=True):
        buffers[dtype][start:stop] = array.ravel()


def prefetch_batches(batches: Generator[Batch, None, None], move: Callable[[Batch], T]) -> Generator[T, None, None]:
    """`move` is called for one batch at a time, in order, and always on the same thread."""
    try:
        with ThreadGroup() as thread_group:
            yield from thread_group.run((partial(move, batch) for batch in batches), threads=1, ahead=AHEAD)
    finally:
        with suppress(ValueError):  # The thread still waits for a slow read, and drops the generator when it ends.
            batches.close()
