"""Turns an Arrow schema into a plan: the nodes of its columns, and the keys that store them in a record."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from seqcodecs import _native
from seqcodecs.errors import Error, UsageError
from seqcodecs.schema import arrow_types
from seqcodecs.schema.arrow_types import MAX_LEVELS, no_such_column
from seqcodecs.schema.folding import Shape
from seqcodecs.schema.leaf_types import LeafTypes, dtype_name

MAX_LEAVES = 100_000

NodeId = tuple[str, int]
"""A node's name and depth, which identify it in every plan that has it."""


# The numbers of Type, Role and Kind must be the same as in plan.h.
class Type(IntEnum):
    """What a node holds. All types after STRUCT are leaves."""

    LIST = 0
    STRUCT = 1
    INT = 2
    FLOAT = 3
    DOUBLE = 4
    BYTES = 5
    DECIMAL = 6


class Role(IntEnum):
    """What a key stores about its node."""

    VALUES = 0
    LENGTHS = 1
    EXACT = 2
    NULLS = 3
    IGNORED = 4


class Kind(IntEnum):
    """The kind of a Feature: BytesList, FloatList or Int64List."""

    BYTES = 1
    FLOAT = 2
    INT = 3


_INT_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
RAW_DTYPES = ("bool", "float16", "float32", "float64", *_INT_DTYPES)


@dataclass(frozen=True)
class RawTensor:
    """A tensor that is stored as one string, which has the little-endian bytes of its numbers."""

    dtype: str  # One of RAW_DTYPES.
    shape: Shape
    zlib: bool = False
    shape_key: str | None = None  # The key that has the shape of each tensor, if several lengths are open.


@dataclass(frozen=True)
class Placement:
    """How the records store a leaf, if that is not what docs/format.md says for its type.

    With a `key`, the leaf's lists are those of `lengths`, then those of `shape`, and then those of `tensor`.
    Without one, those of `shape` and of `tensor` are its innermost lists.
    """

    leaf: str
    shape: Shape  # The lists that are stored as one flat list. At most one length is open.
    key: str | None = None  # The key that has the values of all lists. Without it, the flat list has the usual keys.
    lengths: tuple[str, ...] = ()  # The keys that have the lengths of the lists at depth 1, 2, ...
    tensor: RawTensor | None = None  # Set if each stored value is a whole tensor.

    @property
    def depth(self) -> int:
        """The number of lists that this placement describes."""
        return len(self.lengths) + len(self.shape) + len(self.tensor.shape if self.tensor else ())

    @property
    def keys(self) -> list[str]:
        """All keys that this placement names."""
        keys = (self.key, *self.lengths, self.tensor.shape_key if self.tensor else None)
        return [key for key in keys if key is not None]


@dataclass(frozen=True)
class Layout:
    """The options that decide where in a record the leaves are stored."""

    example: bool = False  # The records are Examples, not SequenceExamples.
    sequence: tuple[str, ...] = ()  # The columns whose leaves of depth 1 are stored in feature_lists.
    foreign: bool = False  # Another tool's records have no #exact or #null keys, and may use those names for data.
    placements: tuple[Placement, ...] = ()  # Only readers add these. No dataset is written with them.


_DEFAULT_LAYOUT = Layout()


def _copy_state(instance: object) -> dict[str, Any]:
    """Returns what to pickle. It is a copy, because another thread may fill a cached property meanwhile."""
    return vars(instance).copy()


@dataclass(frozen=True)
class Node:
    """A list, struct or leaf in the type of a column."""

    index: int
    name: str  # The column's name, followed by `.field` for each struct on the path to the node.
    column: str
    type: Type
    field: pa.Field
    parent: int  # The index of the parent node, or -1 for a column.
    lists: tuple[int, ...]  # The indexes of the list nodes above this node, outermost first.

    __getstate__ = _copy_state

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
        """Whether the node is an integer or a float. Arrow stores such values in the same way as NumPy."""
        return pa.types.is_integer(self.arrow) or pa.types.is_floating(self.arrow)

    @property
    def is_whole_decimal(self) -> bool:
        return self.type is Type.DECIMAL and self.arrow.scale <= 0

    @property
    def batch_dtype(self) -> np.dtype[Any]:
        """The NumPy type of a leaf's values in a batch."""
        return np.dtype("int64") if self.is_whole_decimal else self.dtype

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of a leaf's values in a Column."""
        if self.is_number or self.arrow == pa.bool_():
            return np.dtype(dtype_name(self.arrow))
        return np.dtype({Type.BYTES: "O", Type.DECIMAL: "float64"}.get(self.type, "int64"))


@dataclass(frozen=True)
class Key:
    """The name of a Feature or FeatureList in a record, and what it stores."""

    name: str
    in_feature_lists: bool  # If false, the key is in context.
    kind: Kind
    role: Role
    node: int  # The index of the node.
    level: int = 0  # For Role.LENGTHS: the depth of the lists whose lengths the key stores.


@dataclass(frozen=True)
class Plan:
    """The nodes and keys of a schema."""

    schema: pa.Schema
    layout: Layout
    nodes: tuple[Node, ...]  # In depth-first order: each node is followed by its descendants.
    keys: tuple[Key, ...]  # In the order in which they are written. With placements, use `Spec.as_stored`.
    # The types that the user chose, which `schema` already has. `flatten` casts values of any type for these leaves.
    types: LeafTypes = field(default_factory=dict, compare=False)
    casts_later: bool = field(default=False, compare=False)  # If set, `cast_batch` returns a batch as it is.

    def with_schema(self, schema: pa.Schema) -> "Plan":
        """Returns the plan of another schema, with the same layout and the same chosen types."""
        return make_plan(schema, self.layout, self.types)

    __getstate__ = _copy_state

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """The placement of each leaf that has one, by the leaf's name."""
        by_name = {placement.leaf: placement for placement in self.layout.placements}
        return {leaf.name: by_name[leaf.name] for leaf in self.leaves if leaf.name in by_name} if by_name else {}

    @cached_property
    def leaves(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.is_leaf)

    @cached_property
    def children(self) -> dict[int, list[Node]]:
        """The children of each node, by the node's index. The columns are the children of -1."""
        by_parent: dict[int, list[Node]] = {}
        for node in self.nodes:
            by_parent.setdefault(node.parent, []).append(node)
        return by_parent

    @cached_property
    def by_name(self) -> dict[str, list[Node]]:
        """The nodes of each name, outermost first. There can be several: a list has the same name as its element."""
        by_name: dict[str, list[Node]] = {}
        for node in self.nodes:
            by_name.setdefault(node.name, []).append(node)
        return by_name

    def nodes_named(self, name: str) -> list[Node]:
        """Returns the nodes with this name, outermost first. Raises an Error if there are none."""
        if name not in self.by_name:
            raise no_such_column(name, self.schema)
        return self.by_name[name]

    def subtree(self, node: Node) -> Iterator[Node]:
        yield node
        for child in self.children.get(node.index, ()):
            yield from self.subtree(child)

    def int_type(self, key: Key) -> tuple[int, int, int, str]:
        """Returns the fields of IntType in plan.h. A 32-bit date or time must fit in int32, but is decoded to int64."""
        node = self.nodes[key.node]
        is_integer = key.role is Role.VALUES and node.type is Type.INT and node.arrow != pa.null()
        bits = node.arrow.bit_width if is_integer else 64
        if bits == 64:  # Every stored value fits. A uint64 is stored as the int64 with the same bits.
            return 8, 64, 0, ""
        return node.dtype.itemsize, bits, -(2 ** (bits - 1)) if node.dtype.kind == "i" else 0, str(node.arrow)

    def compile(self, ignored: tuple[Key, ...] = (), *, strict: bool = True) -> object:
        """Returns the plan in the form that the native codec takes.

        With `strict`, decoding fails on a key that is neither in the plan nor in `ignored`.
        """
        if self.placements:
            name = next(iter(self.placements))
            raise Error(f"this spec is only for reading, because {name} is folded or stored raw; convert the data")
        nodes = [(int(node.type), node.lists[-1] if node.lists else -1) for node in self.nodes]
        keys: list[tuple[Any, ...]] = [
            (key.name, key.in_feature_lists, int(key.kind), int(key.role), key.node, key.level, *self.int_type(key))
            for key in self.keys
        ]
        keys += [(key.name, key.in_feature_lists, int(key.kind), int(Role.IGNORED), -1, 0) for key in ignored]
        return _native.compile(nodes, keys, self.layout.example, strict)


# The plans in use, by the identity of their schemas. A spec is often copied with other rows, shards or lengths.
_plans: WeakValueDictionary[tuple[int, Layout], Plan] = WeakValueDictionary()


def make_plan(schema: pa.Schema, layout: Layout = _DEFAULT_LAYOUT, types: LeafTypes | None = None) -> Plan:
    """Returns the plan of a schema. Raises an Error if records cannot hold the schema."""
    plan = _plans.get((id(schema), layout))
    if plan is None:
        plan = _plans[id(schema), layout] = _new_plan(schema, layout)
    return replace(plan, types=types) if types else plan


def _new_plan(schema: pa.Schema, layout: Layout) -> Plan:
    if not len(schema):
        raise Error("the table has no columns")
    nodes: list[Node] = []
    if len(schema) <= MAX_LEAVES:  # More columns would fail the check below anyway.
        for column in schema:
            _add_nodes(nodes, column, column.name, parent=None, level=1)
    if not nodes or sum(node.is_leaf for node in nodes) > MAX_LEAVES:
        raise Error(f"the table has more leaves than the limit of {MAX_LEAVES:,}; choose fewer columns")
    if layout.example and layout.sequence:
        raise UsageError("--sequence needs feature lists, which --record example does not have")
    keys = [key for node in nodes for key in _make_keys(node, layout)]
    _check_name_conflicts(nodes, keys)
    keys.sort(key=lambda key: (key.in_feature_lists, key.name.encode()))
    return Plan(schema, layout, tuple(nodes), tuple(keys))


def _add_nodes(nodes: list[Node], field: pa.Field, name: str, parent: Node | None, level: int) -> None:
    """Appends the node of `field`, and then its descendants."""
    if level > MAX_LEVELS:
        raise Error(f"column {name} nests deeper than the limit of {MAX_LEVELS} levels")
    type_ = _classify(arrow_types.plain(field.type), name)
    if parent is None:
        node = Node(len(nodes), name, column=name, type=type_, field=field, parent=-1, lists=())
    else:
        lists = (*parent.lists, parent.index) if parent.type is Type.LIST else parent.lists
        node = Node(len(nodes), name, column=parent.column, type=type_, field=field, parent=parent.index, lists=lists)
    nodes.append(node)
    for child, child_name in () if node.is_leaf else arrow_types.named_children(field, name):
        _add_nodes(nodes, child, child_name, node, level + 1)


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
    is_date_or_time = pa.types.is_temporal(type_) and not pa.types.is_interval(type_)
    if is_date_or_time or type_ in (pa.bool_(), pa.null()):
        return Type.INT
    raise Error(f"column {name} has the type {type_}, which a record cannot hold; cast it or leave it out")


def _make_keys(node: Node, layout: Layout) -> Iterator[Key]:
    """Yields the keys that store a node, as docs/format.md describes them."""
    # A leaf at depth 0 needs no #null key: when it is null, its keys are left out of the record.
    if not layout.foreign and (node.depth or not node.is_leaf):
        yield Key(f"{node.name}#null{node.depth}", False, Kind.INT, Role.NULLS, node.index)
    if not node.is_leaf:
        return
    min_feature_list_depth = 1 if node.column in layout.sequence else 2
    in_feature_lists = not layout.example and node.depth >= min_feature_list_depth
    kind = {Type.INT: Kind.INT, Type.BYTES: Kind.BYTES}.get(node.type, Kind.FLOAT)
    yield Key(node.name, in_feature_lists, kind, Role.VALUES, node.index)
    # The record's structure gives the lengths of the outermost list, or of the outer two in feature_lists.
    first_level = 2 if in_feature_lists else 1
    for level in range(first_level, node.depth):
        yield Key(f"{node.name}#len{level}", in_feature_lists, Kind.INT, Role.LENGTHS, node.index, level)
    if node.type in (Type.DOUBLE, Type.DECIMAL) and not layout.foreign:
        exact_kind = Kind.INT if node.type is Type.DOUBLE else Kind.BYTES
        yield Key(f"{node.name}#exact", False, exact_kind, Role.EXACT, node.index)


def _check_name_conflicts(nodes: list[Node], keys: list[Key]) -> None:
    """Checks that no two columns or struct fields have the same name, and that no two nodes have the same key."""
    field_names = [(node.name, node) for node in nodes if node.parent < 0 or nodes[node.parent].type is Type.STRUCT]
    key_names = [(key.name, nodes[key.node]) for key in keys]
    for names in (field_names, key_names):
        owners: dict[str, Node] = {}
        for name, node in names:
            other = owners.setdefault(name, node)
            if other is not node:
                raise Error(
                    f"the columns {other.column!r} and {node.column!r} clash: both need the name {name!r} in the"
                    " records; rename one, or leave it out"
                )
