"""The profile of a dataset: which lists have a fixed length, which nodes have nulls, and which categories there are."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from seqcodecs.categories import merge_categories
from seqcodecs.columns import Array, Columns
from seqcodecs.errors import Error, MismatchError, NullError, ShapeError
from seqcodecs.plan import Node, NodeId, Plan, Type
from seqcodecs.schema import arrow_types
from seqcodecs.schema.folding import parse_shape


@dataclass
class Profile:
    """The facts about rows that their types do not give. `observe` and `merge` add to them."""

    # A length is None if it varies. A list node has no entry until one of its lists has been seen.
    lengths: dict[NodeId, int | None] = field(default_factory=dict)
    nulls: set[NodeId] = field(default_factory=set)
    categories: dict[NodeId, pa.Array] = field(default_factory=dict)

    def observe(self, columns: Columns) -> None:
        for node, column in zip(columns.plan.nodes, columns.nodes, strict=True):
            if column.nulls is not None:
                self.nulls.add(node.id)
            if node.type is not Type.LIST or len(column.offsets) <= 1:
                continue
            if self.lengths.get(node.id, 1):  # This skips the nodes whose lengths are already known to vary.
                lengths = np.diff(column.offsets)
                # Lists that are always empty count as ragged: a dimension of size 0 would say nothing about them.
                is_fixed = lengths[0] and (lengths == lengths[0]).all()
                self._add_length(node.id, int(lengths[0]) if is_fixed else None)
        merge_categories(self.categories, columns.categories)

    def merge(self, other: "Profile") -> None:
        for node_id, length in other.lengths.items():
            self._add_length(node_id, length)
        self.nulls |= other.nulls
        merge_categories(self.categories, other.categories)

    def _add_length(self, node_id: NodeId, length: int | None) -> None:
        if self.lengths.setdefault(node_id, length) != length:
            self.lengths[node_id] = None

    def finalized(self, plan: Plan, declared: "Profile | None" = None) -> "Profile":
        """Returns the profile for a spec: it covers only the plan's nodes, and has a length or None for every list.

        Declared lengths replace the observed lengths. Declared nulls and categories are added to the observed ones.
        """
        declared = declared or Profile()
        node_ids = {node.id for node in plan.nodes}
        known_lengths = {**self.lengths, **declared.lengths}
        nulls = (self.nulls | declared.nulls) & node_ids
        lengths: dict[NodeId, int | None] = {}
        for node in plan.nodes:
            if node.type is not Type.LIST:
                continue
            if node.id in nulls:  # A null list is stored as an empty list.
                lengths[node.id] = None
            elif node.id in known_lengths:
                lengths[node.id] = known_lengths[node.id]
            else:  # No list was seen, so only a fixed-size list type can give the length.
                lengths[node.id] = getattr(node.arrow, "list_size", 0) or None
        categories: dict[NodeId, pa.Array] = {}
        for source in (declared, self):
            for node in plan.leaves:
                if node.id in source.categories and is_ordered(node):
                    merge_categories(categories, {node.id: source.categories[node.id].cast(node.arrow)})
        return Profile(lengths, nulls, categories)


def refuse_too_many_categories(plan: Plan, profile: Profile) -> None:
    """Checks that the indices of each ordered dictionary can number the categories of all files together."""
    for leaf in plan.leaves:
        if leaf.id in profile.categories:
            index_type = getattr(leaf.field.type, "storage_type", leaf.field.type).index_type
            if (count := len(profile.categories[leaf.id])) > np.iinfo(str(index_type)).max + 1:
                raise Error(f"column {leaf.name} has {count:,} categories, more than {index_type} can number; cast it")


def is_ordered(node: Node) -> bool:
    """Returns whether the node is an ordered dictionary, or an extension that is stored as one."""
    type_ = getattr(node.field.type, "storage_type", node.field.type)
    return isinstance(type_, pa.DictionaryType) and bool(type_.ordered)


def declare(plan: Plan, shapes: Mapping[str, Sequence[int | None]], nullable: Iterable[str]) -> Profile:
    """Returns the profile that a user declares.

    `shapes` gives the list lengths of columns, with None for any length. `nullable` names those that may have nulls.
    """
    declared = Profile()
    never_null: set[int] = set()
    for name, lengths in shapes.items():
        shape = parse_shape(name, lengths)
        innermost = plan.nodes_named(name)[-1]
        if len(shape) != innermost.depth:
            column_type = arrow_types.format_type(plan.schema.field(innermost.column).type)
            raise Error(f"the shape of {name} needs {innermost.depth} lengths, one for each list in {column_type}")
        for index, length in zip(innermost.lists, shape, strict=True):
            node = plan.nodes[index]
            if declared.lengths.setdefault(node.id, length) != length:
                raise Error(f"the shape of {name} disagrees with that of another field of the list {node.name}")
            # A null list is stored as an empty list. So a list of fixed length cannot be null, and neither can the
            # structs that directly contain it.
            while length and index >= 0 and plan.nodes[index].depth == node.depth:
                never_null.add(index)
                index = plan.nodes[index].parent
    for name in nullable:
        for node in plan.subtree(plan.nodes_named(name)[0]):
            parent = plan.nodes[node.parent] if node.parent >= 0 else None
            in_nullable_struct = parent is not None and parent.type is Type.STRUCT and parent.id in declared.nulls
            if node.index not in never_null and (node.field.nullable or in_nullable_struct):
                declared.nulls.add(node.id)
    return declared


def check(columns: Columns, lengths: Mapping[NodeId, int | None], nulls: Collection[NodeId] | None) -> None:
    """Checks the lists against `lengths`. Unless `nulls` is None, also checks that only those nodes have nulls."""
    for error in find_mismatches(columns, lengths, nulls):
        raise error


def find_mismatches(
    columns: Columns, lengths: Mapping[NodeId, int | None], nulls: Collection[NodeId] | None
) -> Iterator[MismatchError]:
    """Yields the errors of `check`, at most two for each node and row."""
    for node, column in zip(columns.plan.nodes, columns.nodes, strict=True):
        if column.nulls is not None and nulls is not None and node.id not in nulls:
            subject = "an entry in its lists" if node.lists else "it"
            for row, _ in _first_in_each_row(columns, node, column.nulls):
                yield NullError(row, node.name, f"{subject} is null or missing, and the spec has no nulls there")
        if expected := lengths.get(node.id):
            actual = np.diff(column.offsets)
            wrong = actual != expected
            for row, entry in _first_in_each_row(columns, node, wrong) if wrong.any() else ():
                is_null = column.nulls is not None and column.nulls[entry]
                problem = "is null" if is_null else f"has {actual[entry]} elements"
                yield ShapeError(row, node.name, f"a list {problem}, where the shape says {expected}", node.depth)


def _first_in_each_row(columns: Columns, node: Node, mask: Array) -> Iterable[tuple[int, int]]:
    """Returns each row that has a true entry of the node, with the first such entry."""
    rows = entries = np.flatnonzero(mask)
    for index in reversed(node.lists):
        rows = np.searchsorted(columns.nodes[index].offsets, rows, "right") - 1
    distinct, first = np.unique(rows, return_index=True)
    return zip(distinct.tolist(), entries[first].tolist(), strict=True)
