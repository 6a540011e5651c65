"""Determines the keys, types and shapes of batches from the spec, before any batch is read."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from typing import Any, cast

import numpy as np

from readers.padding import Pad
from readers.threads import lazy_property
from readers.udf.batch_function import BatchFunction, Signature
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError
from seqcodecs.plan import Node, Plan
from seqcodecs.preprocess.matching import RESULT_DTYPES, Transform

ROW_MASK = "row.mask"
NULL_LABEL = "the label is null; filter such rows out, or give the value to put there as null_label"


@dataclass(frozen=True)
class BatchField:
    """One entry of a batch: either the values of a leaf, or the null flags of a node."""

    key: str
    node: Node
    is_nulls: bool
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # The shape of one row, after any padding.
    ragged_rank: int  # How many outer dimensions of a row have row splits, before any padding.
    fill: Any  # The value that is used for padding.
    mask: str | None  # The key of the field's padding mask.
    multiples: tuple[int, ...]  # For each dimension of `shape`: the number to which padding rounds a size of None up.

    @lazy_property
    def ragged_lists(self) -> tuple[int, ...]:
        """The indices of the list nodes that have row splits before any padding, outermost first."""
        return self.node.lists[: self.ragged_rank]

    @lazy_property
    def item_shape(self) -> tuple[int, ...]:
        """The dimensions inside the ragged lists. They all have a fixed length."""
        return cast(tuple[int, ...], self.shape[self.ragged_rank :])


@dataclass(frozen=True)
class BatchSpec:
    """The keys, types and shapes that every batch has."""

    spec: Spec
    exact_spec: Spec  # The same columns, before `floats` narrowed any.
    fields: tuple[BatchField, ...]
    pad: Pad | None
    rows: int | None  # If this is set, a short batch is padded to this number of rows.
    transforms: Mapping[str, Transform]  # What a preprocessor does to leaves, by their names. `fields` has the results.
    # For each leaf that is a label, by its index: the value to put in place of a null, or None if a null is an error.
    label_fills: Mapping[int, Any] = dataclass_field(default_factory=dict)
    functions: tuple[BatchFunction, ...] = ()  # Those of `Batches.map`. `fields` describes what the first one gets.

    @lazy_property
    def keys(self) -> list[str]:
        return list(self.signature())

    def result_signature(self) -> Signature:
        """Works like `signature`, for the batches that the last function returns."""
        return self.functions[-1].signature if self.functions else self.signature()

    def signature(self) -> Signature:
        """Maps each key of a batch, in order, to its type, the shape of one row, and its ragged rank (0 if dense)."""
        signature = {}
        for field in self.fields:
            ragged_rank = 0 if self.pad else field.ragged_rank
            signature[field.key] = (field.dtype, field.shape, ragged_rank)
            if field.mask:
                signature[field.mask] = (np.dtype(np.bool_), field.shape[: field.ragged_rank], 0)
        if self.rows:
            signature[ROW_MASK] = (np.dtype(np.bool_), (), 0)
        return signature


@dataclass(frozen=True)
class SupervisedKeys:
    """The keys of a batch that are its label and its weight."""

    label: str | Sequence[str] | None
    weight: str | None

    def check(self, batch_spec: BatchSpec) -> None:
        if self.weight is not None and self.label is None:
            raise UsageError("weight needs a label too")
        keys = batch_spec.result_signature()
        for key in self._non_feature_keys():
            if key not in keys:
                raise Error(f"batches have no key {key!r}; their keys are {', '.join(list(keys)[:50])}")

    def mark_labels(self, batch_spec: BatchSpec, null_label: Any) -> BatchSpec:
        """Checks the user's `null_label`, and returns the BatchSpec with its `label_fills`."""
        if null_label is not None and self.label is None:
            raise UsageError("null_label needs a label too")
        fill = _as_fill(null_label)
        keys = self._label_keys()
        for function in reversed(batch_spec.functions):
            keys = [function.unchanged.get(key, key) for key in keys]
        labels = [field for field in batch_spec.fields if field.key in keys and not field.is_nulls]
        if fill is not None and batch_spec.functions and not labels:
            raise UsageError("null_label cannot fill a label that map computes; replace the nulls in its function")
        nullable = batch_spec.spec.profile.nulls
        for field in labels:
            if fill is not None and field.node.id in nullable and not _can_represent(field.dtype, fill):
                raise UsageError(f"null_label is {null_label!r}, which {field.key} cannot hold as {field.dtype}")
        return replace(batch_spec, label_fills={field.node.index: fill for field in labels})

    def split(self, batch: dict[str, Any]) -> Any:
        """Returns (features, label) or (features, label, weight). Without a label, returns the batch itself.

        If `label` is a sequence of keys, the returned label is a dict.
        """
        if self.label is None:
            return batch
        non_features = self._non_feature_keys()
        features = {key: value for key, value in batch.items() if key not in non_features}
        label = batch[self.label] if isinstance(self.label, str) else {key: batch[key] for key in self.label}
        return (features, label) if self.weight is None else (features, label, batch[self.weight])

    def _non_feature_keys(self) -> list[str]:
        return self._label_keys() if self.weight is None else [*self._label_keys(), self.weight]

    def _label_keys(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else list(self.label or ())


def make_batch_spec(
    spec: Spec,
    pad: bool | Pad,
    floats: str | None,
    rows: int | None = None,
    transforms: Mapping[str, Transform] | None = None,
) -> BatchSpec:
    """Checks the user's `pad` and `floats`, and returns the BatchSpec for data that has this spec."""
    if floats not in (None, "float32"):
        raise UsageError(f'floats is "float32" or None, not {floats!r}')
    if not isinstance(pad, bool | Pad):
        raise UsageError(f"pad is True, False or a seqrecords.Pad, not {pad!r}")
    transforms = transforms or {}
    exact_spec = spec
    if floats is not None:  # Standardizing starts from the exact values, and whole decimals are integers.
        keep = {*transforms, *(leaf.name for leaf in spec.plan.leaves if leaf.is_whole_decimal)}
        spec = spec.view(narrow=True, keep=keep)
    if pad is True:
        pad = Pad()
    padding = pad or None
    sizes = _resolve_sizes(spec.plan, padding.sizes) if padding else {}
    fills = _resolve_fills(spec.plan, padding.fill, transforms) if padding else {}
    multiple_by_list = _resolve_multiples(spec.plan, padding.multiple_of if padding else None)
    fields = []
    for node in spec.plan.nodes:
        stored_shape = spec.shape(node)
        shape = tuple(sizes.get(index, length) for index, length in zip(node.lists, stored_shape, strict=True))
        multiples = tuple(multiple_by_list[index] for index in node.lists)
        # Row splits are needed down to the innermost dimension that varies, or that is padded to another size.
        ragged_rank = 0
        for axis, stored_length in enumerate(stored_shape):
            if stored_length is None or stored_length != shape[axis]:
                ragged_rank = axis + 1
        if node.is_leaf:
            dtype = _result_dtype(node, transforms)
            fill = fills.get(node.index, b"" if dtype.kind == "O" else 0)
            mask = f"{node.name}.mask" if padding and ragged_rank else None
            fields.append(BatchField(node.name, node, False, dtype, shape, ragged_rank, fill, mask, multiples))
        if node.id in spec.profile.nulls:
            key = f"{node.name}.null{node.depth}"
            fields.append(BatchField(key, node, True, np.dtype(np.bool_), shape, ragged_rank, False, None, multiples))
    _check_unique_keys(fields, has_row_mask=bool(rows))
    return BatchSpec(spec, exact_spec, tuple(fields), padding, rows, transforms)


def _result_dtype(leaf: Node, transforms: Mapping[str, Transform]) -> np.dtype[Any]:
    return RESULT_DTYPES[type(transforms[leaf.name])] if leaf.name in transforms else leaf.batch_dtype


def _check_unique_keys(fields: list[BatchField], *, has_row_mask: bool) -> None:
    keys = [field.key for field in fields] + [field.mask for field in fields if field.mask]
    if has_row_mask:
        keys.append(ROW_MASK)
    if len(set(keys)) < len(keys):
        duplicate = next(key for key in keys if keys.count(key) > 1)
        raise Error(
            f"a batch would have two entries called {duplicate!r}, a column and a mask; rename or leave out that column"
        )


def _resolve_sizes(plan: Plan, sizes_by_name: Mapping[str, Sequence[int | None] | int]) -> dict[int, int]:
    """Checks `Pad.sizes`, and returns the padded sizes by the index of their list node.

    A size belongs to a list and not to a leaf, so that all fields and null flags of one list stay aligned.
    """
    sizes: dict[int, int] = {}
    for name, shape in sizes_by_name.items():
        shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        node = plan.nodes_named(name)[-1]
        if len(shape) > node.depth:
            raise UsageError(f"sizes gives {name} {len(shape)} dimensions, and it has {node.depth}")
        for index, size in zip(node.lists, shape, strict=False):
            if size is None:
                continue
            if not isinstance(size, int | np.integer) or size is True or size < 1:
                raise UsageError(f"sizes gives {name} the size {size!r}; each must be at least 1, or None")
            if sizes.setdefault(index, int(size)) != size:
                raise UsageError(f"sizes gives the list {plan.nodes[index].name} two different sizes")
    return sizes


def _resolve_multiples(plan: Plan, multiple_of: Mapping[str, int] | int | None) -> list[int]:
    """Returns the multiple of each list node, by its index. A list that several fields share satisfies all of them."""
    if not isinstance(multiple_of, Mapping):
        return [int(multiple_of or 1)] * len(plan.nodes)
    multiples = [1] * len(plan.nodes)
    for name, multiple in multiple_of.items():
        lists = {index for node in plan.subtree(plan.nodes_named(name)[0]) for index in node.lists}
        if not lists:
            raise UsageError(f"multiple_of names {name}, which has no lists")
        for index in lists:
            multiples[index] = math.lcm(multiples[index], multiple)
    return multiples


def _resolve_fills(plan: Plan, fills_by_name: Mapping[str, Any], transforms: Mapping[str, Transform]) -> dict[int, Any]:
    """Checks `Pad.fill`, and returns the padding values by the index of their leaf."""
    fills = {}
    # Longer names come later, so that the value for a field overrides the value for its column.
    for name in sorted(fills_by_name, key=len):
        leaves = (node for node in plan.subtree(plan.nodes_named(name)[0]) if node.is_leaf)
        for leaf in leaves:
            fill = _as_fill(fills_by_name[name])
            dtype = _result_dtype(leaf, transforms)
            if not _can_represent(dtype, fill):
                type_ = f"after preprocess, {dtype}," if leaf.name in transforms else leaf.arrow
                raise UsageError(
                    f"fill gives {leaf.name} the value {fills_by_name[name]!r}, which its type {type_} cannot hold"
                )
            fills[leaf.index] = fill
    return fills


def _as_fill(value: Any) -> Any:
    """Returns a user's value as a Python number or as bytes."""
    if isinstance(value, str):
        return value.encode()
    return value.item() if isinstance(value, np.generic) else value


def _can_represent(dtype: np.dtype[Any], value: Any) -> bool:
    """Returns whether `dtype` can represent `value`. A float type may round the value, but not to infinity."""
    if dtype.kind == "O":
        return isinstance(value, bytes)
    if not isinstance(value, int | float):
        return False
    try:
        with np.errstate(all="raise", under="ignore"):
            converted = np.array(value, dtype).item()
    except (ArithmeticError, ValueError):
        return False
    return dtype.kind == "f" or converted == value
