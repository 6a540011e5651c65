"""Calls a user's function on a batch of NumPy arrays, and checks that all its results are alike."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from readers.ragged import Ragged
from readers.udf.function import name_of
from seqcodecs import Error
from seqcodecs.columns import Array

Signature = dict[str, tuple[np.dtype[Any], tuple[int | None, ...], int]]
"""For each key of a batch: its type, the shape of one row, and its ragged rank, which is 0 if it is dense."""

_ALIKE = "all its results must have the same keys, types and ranks"


@dataclass(frozen=True)
class BatchFunction:
    """The operation of `Batches.map`."""

    call: Callable[[dict[str, Any]], Any]
    signature: Signature  # Of its results.
    first_shapes: Mapping[str, tuple[int, ...]]  # Of the arrays of its first result. For a Ragged, of its flat values.
    unchanged: Mapping[str, str]  # For each result that is an array which it was given, the key that this had there.

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        name = name_of(self.call)
        result = _call(self.call, batch)
        if result.keys() != self.signature.keys():
            raise Error(f"{name} returned the keys {list(result)}, and {list(self.signature)} at first; {_ALIKE}")
        for key, (dtype, shape, ragged_rank) in self.signature.items():
            value = result[key]
            first = (dtype, len(self.first_shapes[key]) + ragged_rank, ragged_rank)
            if (kind := _kind_of(value)) != first:
                raise Error(f"{name} returned {_describe(*kind)} for {key}, and {_describe(*first)} at first; {_ALIKE}")
            found = flat_values_of(value).shape
            if any(size not in (None, found[axis]) for axis, size in enumerate(shape[ragged_rank:], 1)):
                raise Error(f"{name} returned the shape {found} for {key}, and left it unchanged at first")
        return {key: result[key] for key in self.signature}


def make_batch_function(
    call: Callable[[dict[str, Any]], Any], sample: dict[str, Any], given: Signature
) -> BatchFunction:
    """Calls the function on a batch that has the signature `given`, to find that of its results."""
    result = _call(call, dict(sample))
    given_keys = {id(value): key for key, value in sample.items()}
    unchanged = {key: given_keys[id(value)] for key, value in result.items() if id(value) in given_keys}
    signature: Signature = {}
    for key, value in result.items():
        dtype, rank, ragged_rank = _kind_of(value)
        # A ragged dimension keeps no size. The rows that pad a batch are empty, even if all others are equally long.
        sizes = given[unchanged[key]][1] if key in unchanged else (None,) * (rank - 1)
        signature[key] = (dtype, (None,) * ragged_rank + sizes[ragged_rank:], ragged_rank)
    first_shapes = {key: flat_values_of(value).shape for key, value in result.items()}
    return BatchFunction(call, signature, first_shapes, unchanged)


def empty_batch(signature: Signature) -> dict[str, Any]:
    """Returns a batch without rows, to stand for the first batch of a dataset that has none."""

    def empty(dtype: np.dtype[Any], shape: tuple[int | None, ...], ragged_rank: int) -> Any:
        flat = np.zeros([0, *(size or 0 for size in shape[ragged_rank:])], dtype)
        return Ragged(flat, (np.zeros(1, np.int64),) * ragged_rank) if ragged_rank else flat

    return {key: empty(*entry) for key, entry in signature.items()}


def flat_values_of(value: Array | Ragged) -> Array:
    return value.flat_values if isinstance(value, Ragged) else value


def _kind_of(value: Array | Ragged) -> tuple[np.dtype[Any], int, int]:
    """Returns the type, the rank and the ragged rank."""
    if isinstance(value, Ragged):
        return value.dtype, value.ragged_rank + value.flat_values.ndim, value.ragged_rank
    return value.dtype, value.ndim, 0


def _describe(dtype: np.dtype[Any], rank: int, ragged_rank: int) -> str:
    return f"{dtype} of rank {rank}" + (f" with {ragged_rank} ragged dimension(s)" if ragged_rank else "")


def _call(call: Callable[[dict[str, Any]], Any], batch: dict[str, Any]) -> dict[str, Any]:
    result = call(batch)
    if not isinstance(result, Mapping) or not result or not all(isinstance(key, str) for key in result):
        raise Error(f"{name_of(call)} must return a dict of NumPy arrays by their names, not {result!r:.100}")

    def as_array(key: str, value: Any) -> Array:
        """Returns an array that every framework can take as it is."""
        if not isinstance(value, np.ndarray | np.generic | int | float) or isinstance(value, np.ma.MaskedArray):
            raise Error(f"{name_of(call)} returned a {type(value).__name__} for {key}, and not a NumPy array")
        array = np.require(np.asarray(value), requirements=["C", "W"])
        if array.dtype.kind not in "biufcO":
            raise Error(f"{name_of(call)} returned {array.dtype} for {key}; use numbers, or bytes with dtype=object")
        # An array counts as contiguous even if a dimension of size 1 is reversed.
        return array.copy() if min(array.strides, default=0) < 0 else array

    def convert(key: str, value: Any) -> Any:
        if not isinstance(value, Ragged):
            return as_array(key, value)
        flat = as_array(key, value.flat_values)
        splits = tuple(np.require(each, np.int64, ["C", "W"]) for each in value.nested_row_splits)
        is_same = flat is value.flat_values and all(map(operator.is_, splits, value.nested_row_splits))
        return value if is_same else Ragged(flat, splits)

    return {key: convert(key, value) for key, value in result.items()}
