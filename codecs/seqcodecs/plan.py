"""Walks an Arrow schema once, into the nodes and keys that everything else reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.errors import Error, UsageError
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS, no_such_column

MAX_LEAVES = 100_000

NodeId = tuple[str, int]
"""A node's name and depth, which identify it in every plan that has it."""


# These three have the same numbers in plan.h.
class Type(IntEnum):
    LIST = 0
    STRUCT = 1
    INT = 2
    FLOAT = 3
    DOUBLE = 4
    BYTES = 5
    DECIMAL = 6


class Role(IntEnum):
    VALUES = 0
    LENGTHS = 1
    EXACT = 2
    NULLS = 3
    IGNORED = 4


class Kind(IntEnum):
    BYTES = 1
    FLOAT = 2
    INT = 3


@dataclass(frozen=True)
class Layout:
    """The choices that move leaves within a record."""

    example: bool = False
    sequence: tuple[str, ...] = ()
    foreign: bool = False  # Another tool's records have no #exact or #null keys, and may use those names.


_USUAL = Layout()


@dataclass(frozen=True)
class Node:
    index: int
    name: str
    column: str
    type: Type
    field: pa.Field
    parent: int  # -1 for a column
    lists: tuple[int, ...]  # The list nodes above it, outermost first.

    @property
    def depth(self) -> int:
        return len(self.lists)

    @cached_property
    def id(self) -> NodeId:
        return self.name, self.depth

    @property
    def is_leaf(self) -> bool:
        return self.type > Type.STRUCT

    @cached_property
    def arrow(self) -> pa.DataType:
        """The type without dictionary encoding or extension."""
        return arrow_types.plain(self.field.type)

    @cached_property
    def is_number(self) -> bool:
        """Whether Arrow stores its values as NumPy does."""
        return pa.types.is_integer(self.arrow) or pa.types.is_floating(self.arrow)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """What a leaf's values are in NumPy."""
        if pa.types.is_integer(self.arrow):
            return np.dtype(str(self.arrow))
        if pa.types.is_floating(self.arrow):
            return np.dtype(f"float{self.arrow.bit_width}")
        others = {Type.BYTES: "O", Type.DECIMAL: "float64"}
        return np.dtype("bool" if self.arrow == pa.bool_() else others.get(self.type, "int64"))


@dataclass(frozen=True)
class Key:
    name: str
    in_feature_lists: bool  # In feature_lists, not in context.
    kind: Kind
    role: Role
    node: int
    level: int = 0  # For lengths: the depth of the lists that it measures.


@dataclass(frozen=True)
class Plan:
    schema: pa.Schema
    layout: Layout
    nodes: tuple[Node, ...]  # Each is followed by all that are under it.
    keys: tuple[Key, ...]  # In the order that they are written.

    @cached_property
    def leaves(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.is_leaf)

    @cached_property
    def children(self) -> dict[int, list[Node]]:
        """By the index of their parent, with the columns under -1."""
        found: dict[int, list[Node]] = {}
        for node in self.nodes:
            found.setdefault(node.parent, []).append(node)
        return found

    @cached_property
    def by_name(self) -> dict[str, list[Node]]:
        """Lists share their name with what they hold, so a name has one node at each of some depths."""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            found.setdefault(node.name, []).append(node)
        return found

    def named(self, name: str) -> list[Node]:
        if name not in self.by_name:
            raise no_such_column(name, self.schema)
        return self.by_name[name]

    def subtree(self, node: Node) -> Iterator[Node]:
        yield node
        for child in self.children.get(node.index, ()):
            yield from self.subtree(child)

    def compile(self, ignored: tuple[Key, ...] = (), *, strict: bool = True) -> object:
        """The plan for the native codec. With `strict`, a key that is neither its own nor ignored is an error."""
        nodes = [(int(node.type), node.lists[-1] if node.lists else -1) for node in self.nodes]
        keys = [
            (key.name, key.in_feature_lists, int(key.kind), int(key.role), key.node, key.level) for key in self.keys
        ]
        keys += [(key.name, key.in_feature_lists, int(key.kind), int(Role.IGNORED), -1, 0) for key in ignored]
        return _native.compile(nodes, keys, self.layout.example, strict)


def make_plan(schema: pa.Schema, layout: Layout = _USUAL) -> Plan:
    """Refuses a schema that the record layout cannot hold."""
    if not len(schema):
        raise Error("the table has no columns")
    nodes: list[Node] = []
    for field in schema if len(schema) <= MAX_LEAVES else ():
        _add_nodes(nodes, field, field.name, None, 1)
    if not nodes or sum(node.is_leaf for node in nodes) > MAX_LEAVES:
        raise Error(f"the table has more leaves than the limit of {MAX_LEAVES:,}; choose fewer columns")
    if layout.example and layout.sequence:
        raise UsageError("--sequence needs feature lists, which --record example does not have")
    keys = [key for node in nodes for key in _keys(node, layout)]
    _refuse_clashes(nodes, keys)
    keys.sort(key=lambda key: (key.in_feature_lists, key.name.encode()))
    return Plan(schema, layout, tuple(nodes), tuple(keys))


def _add_nodes(nodes: list[Node], field: pa.Field, name: str, parent: Node | None, level: int) -> None:
    if level > MAX_LEVELS:
        raise Error(f"column {name} nests deeper than the limit of {MAX_LEVELS} levels")
    type_ = _classify(arrow_types.plain(field.type), name)
    if parent is None:
        node = Node(len(nodes), name, name, type_, field, -1, ())
    else:
        lists = (*parent.lists, parent.index) if parent.type is Type.LIST else parent.lists
        node = Node(len(nodes), name, parent.column, type_, field, parent.index, lists)
    nodes.append(node)
    for child in arrow_types.children(field.type):
        _add_nodes(nodes, child, name if type_ is Type.LIST else f"{name}.{child.name}", node, level + 1)


def _classify(type_: pa.DataType, name: str) -> Type:
    if arrow_types.is_list(type_):
        return Type.LIST
    if pa.types.is_struct(type_):
        if not type_.num_fields:
            raise Error(f"column {name} is a struct with no fields, which a record cannot hold; leave it out")
        return Type.STRUCT
    if pa.types.is_integer(type_):
        return Type.INT
    if pa.types.is_floating(type_):
        return Type.DOUBLE if type_.bit_width == 64 else Type.FLOAT
    if pa.types.is_decimal(type_):
        return Type.DECIMAL
    if arrow_types.is_bytes(type_):
        return Type.BYTES
    counted = pa.types.is_temporal(type_) and not pa.types.is_interval(type_)
    if counted or type_ in (pa.bool_(), pa.null()):
        return Type.INT
    raise Error(f"column {name} has the type {type_}, which a record cannot hold; cast it or leave it out")


def _keys(node: Node, layout: Layout) -> Iterator[Key]:
    if not layout.foreign and (node.depth or not node.is_leaf):
        yield Key(f"{node.name}#null{node.depth}", False, Kind.INT, Role.NULLS, node.index)
    if not node.is_leaf:
        return
    in_feature_lists = not layout.example and node.depth >= (1 if node.column in layout.sequence else 2)
    kind = {Type.INT: Kind.INT, Type.BYTES: Kind.BYTES}.get(node.type, Kind.FLOAT)
    yield Key(node.name, in_feature_lists, kind, Role.VALUES, node.index)
    for level in range(1 + in_feature_lists, node.depth):
        yield Key(f"{node.name}#len{level}", in_feature_lists, Kind.INT, Role.LENGTHS, node.index, level)
    if node.type in (Type.DOUBLE, Type.DECIMAL) and not layout.foreign:
        yield Key(
            f"{node.name}#exact", False, Kind.INT if node.type is Type.DOUBLE else Kind.BYTES, Role.EXACT, node.index
        )


def _refuse_clashes(nodes: list[Node], keys: list[Key]) -> None:
    names = [(node.name, node) for node in nodes if node.parent < 0 or nodes[node.parent].type is Type.STRUCT]
    for claims in (names, [(key.name, nodes[key.node]) for key in keys]):
        owners: dict[str, Node] = {}
        for name, node in claims:
            if (other := owners.setdefault(name, node)) is not node:
                raise Error(
                    f"the columns {other.column!r} and {node.column!r} clash: both need the name {name!r} in the"
                    " records; rename one, or leave it out"
                )
