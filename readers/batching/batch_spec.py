"""The keys, types and shapes that every batch has, worked out from the spec before the first."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from readers.padding import Pad
from seqcodecs import Error, Spec
from seqcodecs.errors import UsageError
from seqcodecs.plan import Node, Plan, Type

ROW_MASK = "row.mask"


@dataclass(frozen=True)
class BatchField:
    """A leaf's values, or where a node is null."""

    key: str
    node: Node
    is_nulls: bool
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # Of one row, after any padding.
    ragged_rank: int  # Before any padding: how many of its dimensions, from the outermost, have row splits.
    fill: Any
    mask: str | None  # The key of its padding mask.


@dataclass(frozen=True)
class BatchSpec:
    spec: Spec
    fields: tuple[BatchField, ...]
    pad: Pad | None
    rows: int | None  # The size that short batches are filled to.

    def signature(self) -> dict[str, tuple[np.dtype[Any], tuple[int | None, ...], int]]:
        """For each key of a batch, in order: its type, the shape of one row, and its ragged rank (0 if dense)."""
        found = {}
        for field in self.fields:
            found[field.key] = field.dtype, field.shape, 0 if self.pad else field.ragged_rank
            if field.mask:
                found[field.mask] = np.dtype(np.bool_), field.shape[: field.ragged_rank], 0
        return found | ({ROW_MASK: (np.dtype(np.bool_), (), 0)} if self.rows else {})


def make_batch_spec(spec: Spec, pad: bool | Pad, floats: str | None, rows: int | None = None) -> BatchSpec:
    if floats not in (None, "float32"):
        raise UsageError(f'floats is "float32" or None, not {floats!r}')
    if not isinstance(pad, bool | Pad):
        raise UsageError(f"pad is True, False or a readers.Pad, not {pad!r}")
    spec = spec.view(narrow=floats is not None)
    padding = Pad() if pad is True else pad or None
    sizes = _sizes(spec.plan, padding.sizes) if padding else {}
    fills = _fills(spec.plan, padding.fill) if padding else {}
    fields = []
    for node in spec.plan.nodes:
        stored = spec.shape(node)
        shape = tuple(sizes.get(index, length) for index, length in zip(node.lists, stored, strict=True))
        rank = max((at + 1 for at in range(node.depth) if stored[at] is None or stored[at] != shape[at]), default=0)
        if node.is_leaf:
            fill = fills.get(node.index, b"" if node.type is Type.BYTES else 0)
            mask = f"{node.name}.mask" if padding and rank else None
            fields.append(BatchField(node.name, node, False, node.dtype, shape, rank, fill, mask))
        if node.id in spec.profile.nulls:
            fields.append(
                BatchField(f"{node.name}.null{node.depth}", node, True, np.dtype(np.bool_), shape, rank, False, None)
            )
    keys = [field.key for field in fields] + [field.mask for field in fields if field.mask] + [ROW_MASK] * bool(rows)
    if len(set(keys)) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise Error(
            f"a batch would have two entries called {twice!r}, a column and a mask; rename or leave out that column"
        )
    return BatchSpec(spec, tuple(fields), padding, rows)


def _sizes(plan: Plan, given: Mapping[str, Sequence[int | None] | int]) -> dict[int, int]:
    """By list node, so that the fields of one list and its null masks stay aligned."""
    sizes: dict[int, int] = {}
    for name, shape in given.items():
        shape, node = tuple(shape) if isinstance(shape, Iterable) else (shape,), plan.named(name)[-1]
        if len(shape) > node.depth:
            raise UsageError(f"sizes gives {name} {len(shape)} dimensions, and it has {node.depth}")
        for index, size in zip(node.lists, shape, strict=False):
            if size is not None and (not isinstance(size, int | np.integer) or size is True or size < 1):
                raise UsageError(f"sizes gives {name} the size {size!r}; each must be at least 1, or None")
            if size is not None and sizes.setdefault(index, int(size)) != size:
                raise UsageError(f"sizes gives the list {plan.nodes[index].name} two different sizes")
    return sizes


def _fills(plan: Plan, given: Mapping[str, Any]) -> dict[int, Any]:
    fills = {}
    for name in sorted(given, key=len):  # A field's own comes last, and wins.
        for leaf in (node for node in plan.subtree(plan.named(name)[0]) if node.is_leaf):
            fill = given[name].encode() if isinstance(given[name], str) else given[name]
            fill = fill.item() if isinstance(fill, np.generic) else fill
            if not _holds(leaf.dtype, fill):
                raise UsageError(
                    f"fill gives {leaf.name} the value {given[name]!r}, which its type {leaf.arrow} cannot hold"
                )
            fills[leaf.index] = fill
    return fills


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    """Floats may round, but not to infinity."""
    if dtype.kind == "O" or not isinstance(value, int | float):
        return dtype.kind == "O" and isinstance(value, bytes)
    try:
        with np.errstate(all="raise", under="ignore"):
            held = np.array(value, dtype).item()
    except (ArithmeticError, ValueError):
        return False
    return dtype.kind == "f" or held == value


@dataclass(frozen=True)
class SupervisedKeys:
    """Which keys of a batch are its label and weight."""

    label: str | Sequence[str] | None
    weight: str | None

    def check(self, batch_spec: BatchSpec) -> None:
        if self.weight is not None and self.label is None:
            raise UsageError("weight needs a label too")
        keys = batch_spec.signature()
        for key in self._taken():
            if key not in keys:
                raise Error(f"batches have no key {key!r}; their keys are {', '.join(list(keys)[:50])}")

    def _taken(self) -> list[str]:
        labels = [self.label] if isinstance(self.label, str) else list(self.label or ())
        return labels if self.weight is None else [*labels, self.weight]

    def split(self, batch: dict[str, Any]) -> Any:
        """The batch itself without a label, else (features, label[, weight]). Several labels are a dict."""
        if self.label is None:
            return batch
        taken = self._taken()
        features = {key: value for key, value in batch.items() if key not in taken}
        label = batch[self.label] if isinstance(self.label, str) else {key: batch[key] for key in self.label}
        return (features, label) if self.weight is None else (features, label, batch[self.weight])
