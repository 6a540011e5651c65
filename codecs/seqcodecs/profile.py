"""What rows show beyond their types: which lists have one length, which nodes hold nulls, and their categories."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from seqcodecs.categories import merge_categories
from seqcodecs.columns import Columns
from seqcodecs.errors import Error, NullError, ShapeError, UsageError
from seqcodecs.plan import Node, NodeId, Plan, Type
from seqcodecs.schema import arrow_types


@dataclass
class Profile:
    """Grows as it sees rows and other profiles."""

    lengths: dict[NodeId, int | None] = field(
        default_factory=dict
    )  # None where they vary; absent until a list is seen.
    nulls: set[NodeId] = field(default_factory=set)
    categories: dict[NodeId, pa.Array] = field(default_factory=dict)

    def observe(self, columns: Columns) -> None:
        for node, column in zip(columns.plan.nodes, columns.nodes, strict=True):
            if column.nulls is not None:
                self.nulls.add(node.id)
            if node.type is Type.LIST and len(column.offsets) > 1 and self.lengths.get(node.id, 1):
                lengths = np.diff(column.offsets)
                # Lists that are always empty count as ragged: a dimension of size 0 would say nothing about them.
                self._add_length(node.id, int(lengths[0]) if lengths[0] and (lengths == lengths[0]).all() else None)
        merge_categories(self.categories, columns.categories)

    def merge(self, other: "Profile") -> None:
        for place, length in other.lengths.items():
            self._add_length(place, length)
        self.nulls |= other.nulls
        merge_categories(self.categories, other.categories)

    def _add_length(self, place: NodeId, length: int | None) -> None:
        if self.lengths.setdefault(place, length) != length:
            self.lengths[place] = None

    def finalized(self, plan: Plan, declared: "Profile | None" = None) -> "Profile":
        """With what was declared in place of what was seen, and a length for every list of the plan and no other."""
        declared = declared or Profile()
        places = {node.id for node in plan.nodes}
        known = {**self.lengths, **declared.lengths}
        nulls = (self.nulls | declared.nulls) & places
        lengths = {
            node.id: None if node.id in nulls else known.get(node.id, getattr(node.arrow, "list_size", 0) or None)
            for node in plan.nodes
            if node.type is Type.LIST
        }
        categories: dict[NodeId, pa.Array] = {}
        for source in (declared, self):
            for node in plan.leaves:
                if node.id in source.categories and is_ordered(node):
                    merge_categories(categories, {node.id: source.categories[node.id].cast(node.arrow)})
        return Profile(lengths, nulls, categories)


def is_ordered(node: Node) -> bool:
    type_ = getattr(node.field.type, "storage_type", node.field.type)
    return isinstance(type_, pa.DictionaryType) and bool(type_.ordered)


def declare(plan: Plan, shapes: Mapping[str, Sequence[int | None]], nullable: Iterable[str]) -> Profile:
    """What a user says of the data: each column's list lengths (None for any), and the columns that may hold nulls."""
    declared = Profile()
    never_null: set[int] = set()
    for name, given in shapes.items():
        shape = given if isinstance(given, Collection) else (given,)
        innermost = plan.named(name)[-1]
        if len(shape) != innermost.depth:
            found = arrow_types.format_type(plan.schema.field(innermost.column).type)
            raise Error(f"the shape of {name} needs {innermost.depth} lengths, one for each list in {found}")
        for index, length in zip(innermost.lists, shape, strict=True):
            if length is not None and (not isinstance(length, int | np.integer) or length < 1):
                raise UsageError(
                    f"the shape of {name} has the length {length!r}; each must be at least 1, or left open"
                )
            node = plan.nodes[index]
            if declared.lengths.setdefault(node.id, length and int(length)) != length:
                raise Error(f"the shape of {name} disagrees with that of another field of the list {node.name}")
            while length and index >= 0 and plan.nodes[index].depth == node.depth:  # A null list would be empty.
                never_null.add(index)
                index = plan.nodes[index].parent
    for name in nullable:
        for node in plan.subtree(plan.named(name)[0]):
            parent = plan.nodes[node.parent] if node.parent >= 0 else None
            inherits = parent is not None and parent.type is Type.STRUCT and parent.id in declared.nulls
            if node.index not in never_null and (node.field.nullable or inherits):
                declared.nulls.add(node.id)
    return declared


def check(columns: Columns, lengths: Mapping[NodeId, int | None], nulls: Collection[NodeId] | None) -> None:
    """Raises for a list of another length than `lengths` gives and, if `nulls` is given, for a null outside it."""
    for node, column in zip(columns.plan.nodes, columns.nodes, strict=True):
        if column.nulls is not None and nulls is not None and node.id not in nulls:
            row = columns.row_of(node, column.nulls.argmax())
            raise NullError(row, node.name, "it is null or missing, and the spec has no nulls there")
        if length := lengths.get(node.id):
            found = np.diff(column.offsets)
            if (wrong := found != length).any():
                entry = wrong.argmax()
                has = "is null" if column.nulls is not None and column.nulls[entry] else f"has {found[entry]} elements"
                cause = f"a list {has}, where the shape says {length}"
                raise ShapeError(columns.row_of(node, entry), node.name, cause, node.depth)
